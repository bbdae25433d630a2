"""Messages to and from plain data, in the shape that OpenAI's API and transformers use."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rushlight.api.validation import validate
from rushlight.prompts.messages import Message

MOST_MESSAGES = 100_000
ROLE_NAMES = {"developer": "system", "observation": "tool", "function": "tool", "ipython": "tool"}


def _text(content: object) -> object:
    """Content may come as a list of parts."""
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("should have only text parts")
    return "".join(part["text"] for part in content)


def _call(call: object) -> object:
    if not isinstance(call, Mapping):
        return call
    if call.get("type") == "code" and isinstance(code := call.get("code"), Mapping):
        return {"name": "interpreter", "arguments": code.get("input"), "kind": "code"}
    if not isinstance(function := call.get("function", call), Mapping):
        return function
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {"name": function.get("name"), "arguments": text, "id": call.get("id") or ""}


def _fields(message: object) -> object:
    if not isinstance(message, Mapping):
        return vars(message) if isinstance(message, Message) else message
    role, calls = str(message.get("role")).strip().lower(), message.get("tool_calls") or []
    if "role" not in message or ("content" not in message and not calls):
        raise ValueError('should have a "role" and a "content"')
    content = message.get("content")
    thoughts = (
        [part for part in content if isinstance(part, Mapping) and part.get("type") == "thinking"]
        if isinstance(content, list)
        else []
    )
    thinking = "".join(str(_text(part.get("thinking"))) for part in thoughts)
    return {
        "role": ROLE_NAMES.get(role, role),
        "content": _text([part for part in content if part not in thoughts] if isinstance(content, list) else content),
        "tool_calls": [_call(call) for call in calls] if isinstance(calls, list | tuple) else calls,
        "thinking": message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or thinking,
        "name": message.get("name") or message.get("tool_name") or "",
        "tool_call_id": message.get("tool_call_id") or "",
    }


Messages = Annotated[list[Annotated[Message, BeforeValidator(_fields)]], Field(max_length=MOST_MESSAGES)]


def parse_messages(messages: Sequence[Message | Mapping[str, Any]]) -> list[Message]:
    parsed: list[Message] = validate(Messages, messages, "messages")
    return parsed


def message_data(message: Message) -> dict[str, Any]:
    """What `parse_messages` reads back as the same message."""
    data: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.thinking:
        data["reasoning_content"] = message.thinking
    data |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key))}
    if message.tool_calls:
        data["tool_calls"] = [
            {"type": "code", "code": {"input": call.arguments}}
            if call.kind == "code"
            else {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"id": call.id} if call.id else {})
            for call in message.tool_calls
        ]
    return data
