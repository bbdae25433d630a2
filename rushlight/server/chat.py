"""/v1/chat/completions."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rushlight.api.generation.results import Logprob
from rushlight.api.messages import parse_messages
from rushlight.api.model import Model
from rushlight.prompts import Message, ToolCall
from rushlight.prompts.tools import call_arguments, parse_calls
from rushlight.server.answers import Caller, Event
from rushlight.server.errors import Refusal
from rushlight.server.generation import Choices
from rushlight.server.requests import ChatRequest, Function, Tool
from rushlight.server.service import Service

NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def chat(service: Service, request: ChatRequest, caller: Caller) -> Iterator[Event | dict[str, Any]]:
    choices = Choices(service, request, caller, "chatcmpl")
    if len(limits := {request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise Refusal(400, "max_tokens and max_completion_tokens differ", param="max_tokens")
    choices.start([parse_messages(request.messages)], "messages", next(iter(limits), None), _settings(request))
    if request.stream:
        yield from choices.events("chat.completion.chunk", _deltas(choices, request))
    else:
        yield choices.whole("chat.completion", [_choice(choices, request, index) for index in range(request.n)])


def _settings(request: ChatRequest) -> dict[str, Any]:
    settings = request.settings()
    if request.top_logprobs and not request.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    if request.logprobs:
        settings["logprobs"] = request.top_logprobs or 0
    if request.reasoning_effort == "none":
        settings["thinking"] = False
    if request.tools and request.tool_choice != "none":
        settings["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
    constrained = any(settings[name] is not None for name in ("json_schema", "regex", "grammar"))
    if constrained and settings.get("tools"):
        message = 'response_format, regex and grammar leave no way to call tools; set tool_choice to "none"'
        raise Refusal(400, message, param="tool_choice")
    if _must_call(request):
        settings["json_schema"] = {"anyOf": [_call_schema(*pair) for pair in enumerate(_callable(request))]}
    elif "tools" in settings and any(tool.function.strict for tool in request.tools):
        message = (
            'a strict tool needs tool_choice to be "required" or a function: only then is a call held to its schema'
        )
        raise Refusal(400, message, param="tools")
    return settings


def _must_call(request: ChatRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def _callable(request: ChatRequest) -> list[Function]:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise Refusal(400, "tool_choice asks for a function that is not in tools", param="tool_choice")
    return functions


def _call_schema(number: int, function: Function) -> dict[str, Any]:
    """With an id of their own, the parameters keep their `$ref`s to themselves."""
    arguments = {"type": "object", "$id": f"urn:tool:{number}", **(function.parameters or NO_PARAMETERS)}
    properties = {"name": {"const": function.name}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _ending(choices: Choices, request: ChatRequest, index: int) -> tuple[Message, str]:
    """The whole message and the finish reason. A call that was required is bare JSON, whatever the model's own way."""
    result = choices.streams[index].result()
    message, reason = result.message, result.finish_reason
    if _must_call(request) and (calls := parse_calls(choices.model.detokenize(result.output_ids))):
        message, reason = Message("assistant", tool_calls=tuple(calls)), "tool_calls"
    return message if request.parallel_tool_calls else replace(message, tool_calls=message.tool_calls[:1]), reason


def _choice(choices: Choices, request: ChatRequest, index: int) -> dict[str, Any]:
    message, reason = _ending(choices, request, index)
    data: dict[str, Any] = {"role": "assistant", "content": message.content, "refusal": None}
    if message.thinking:
        data["reasoning_content"] = message.thinking
    if message.tool_calls:
        data |= {"content": message.content or None, "tool_calls": [_call(call) for call in message.tool_calls]}
    logprobs = choices.streams[index].result().logprobs
    scores = None if logprobs is None else _logprobs(choices.model, logprobs)
    return {"index": index, "message": data, "logprobs": scores, "finish_reason": reason}


def _deltas(choices: Choices, request: ChatRequest) -> Iterator[dict[str, Any]]:
    """Tool calls come whole, at the end."""

    def choice(index: int, delta: dict[str, Any], **more: Any) -> dict[str, Any]:
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more}

    withheld = _must_call(request)
    for index in range(request.n):
        yield choice(index, {"role": "assistant", "content": ""})
    for index, chunk in choices.chunks():
        if chunk is None:
            message, reason = _ending(choices, request, index)
            if withheld and message.content:  # a call that was cut short
                yield choice(index, {"content": message.content})
            for number, call in enumerate(message.tool_calls):
                yield choice(index, {"tool_calls": [{"index": number, **_call(call)}]})
            yield choice(index, {}, finish_reason=reason)
            continue
        texts = {"content": chunk.text, "reasoning_content": chunk.thinking}
        delta = {key: text for key, text in texts.items() if text and not withheld}
        if chunk.logprob and chunk.id is not None:
            yield choice(index, delta, logprobs=_logprobs(choices.model, [chunk.logprob]))
        elif delta:
            yield choice(index, delta)


def _call(call: ToolCall) -> dict[str, Any]:
    parsed = call_arguments(call)
    arguments = call.arguments if parsed is None else json.dumps(parsed, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _logprobs(model: Model, logprobs: Sequence[Logprob]) -> dict[str, Any]:
    def entry(token: Logprob) -> dict[str, Any]:
        return {
            "token": token.text,
            "logprob": token.logprob,
            "bytes": [*model.tokenizer.token_bytes(token.id)] or None,
        }

    content = [{**entry(token), "top_logprobs": [entry(rival) for rival in token.top]} for token in logprobs]
    return {"content": content, "refusal": None}
