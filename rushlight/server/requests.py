"""The body of each route. A key that is not here, or a value that could not be honoured, is refused by its name."""

import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from rushlight.api.validation import parse_json
from rushlight.core.tasks.embedding import Normalization
from rushlight.server.errors import Refusal

MOST_CHOICES = 64  # prompts times n
MOST_INPUTS = 2048
MOST_RIVALS = 20


def _listed(value: object) -> object:
    """One text, or one list of ids, stands for a list of one."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


Inputs = Annotated[list[str | list[StrictInt]], Field(min_length=1, max_length=MOST_INPUTS), BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=0)]
Rivals = Annotated[int, Field(ge=0, le=MOST_RIVALS)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Body(Strict):
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """A null is the same as a key that was left out."""
        try:
            data = parse_json(raw.decode("utf-8-sig"), "the body")
        except UnicodeDecodeError as error:
            raise Refusal(400, f"the body is not UTF-8 (byte {error.start})") from None
        if not isinstance(data, dict):
            raise Refusal(400, "the body should be a JSON object")
        try:
            return cls.model_validate({key: value for key, value in data.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else "the body"
        place = ".".join(map(str, fault["loc"])) or param
        if fault["type"] == "extra_forbidden":
            raise Refusal(400, f"{place[:100]} is not supported", param=param[:100], code="unsupported_parameter")
        if fault["type"] == "missing":
            raise Refusal(400, f"{place} is missing", param=param, code="missing_required_parameter")
        message = f"{param} cannot be {reprlib.repr(fault['input'])}: {fault['msg'][0].lower()}{fault['msg'][1:]}"
        raise Refusal(400, message, param=param, code="invalid_value")


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'response_format has a json_schema exactly when its type is "json_schema"'
            raise Refusal(400, message, param="response_format")
        return self.json_schema.body if self.json_schema else {"type": "object"} if self.type != "text" else None


class Shared(Body):
    """Settings with the same name in the Python API, which checks them. Those from `top_k` on are not OpenAI's."""

    top_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop: Any = None
    top_k: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    ignore_eos: Any = None
    regex: Any = None
    grammar: Any = None


class Generation(Shared):
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def settings(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in Shared.model_fields if name not in Body.model_fields}
        schema = self.response_format and self.response_format.as_schema()
        return shared | {"temp": self.temperature, "json_schema": schema}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatRequest(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Rivals | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    # Labels, and options at the value that asks for nothing.
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = ["text"]
    store: Literal[False] = False


class CompletionRequest(Generation):
    prompt: Inputs
    echo: bool = False
    logprobs: Rivals | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""
    controls: bool = False


class EmbeddingRequest(Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str | None = None
    normalize: Normalization | None = None


def _text_of(document: object) -> object:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class RerankRequest(Body):
    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_text_of)]], Field(max_length=MOST_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False


class TokenizeRequest(Body):
    content: str
    add_special: bool = True
    controls: bool = False
