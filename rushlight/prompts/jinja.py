"""The layout of a Jinja chat template, given the variables that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rushlight.errors import RushlightError
from rushlight.prompts import sandbox
from rushlight.prompts.messages import Message, fold_system
from rushlight.prompts.notices import SYSTEM_FOLDED, Notices
from rushlight.prompts.tools import HERMES, LLAMA3, MISTRAL, CallSyntax, spell_tools
from rushlight.tokenizers import Tokenizer

_PROBE = "probe7431"
_PROBE_TOOL = {
    "name": _PROBE,
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]},
}
# The first of these in a template's source tells its syntax. The first two put XML, not JSON, inside Hermes' tags.
_SYNTAX_SIGNS = {
    "<function=": None,
    "<arg_key>": None,
    "<tool_call>": HERMES,
    "ipython": LLAMA3,
    "[TOOL_CALLS]": MISTRAL,
}


class JinjaLayout:
    def __init__(self, sources: Mapping[str, str], tokenizer: Tokenizer) -> None:
        """`sources` holds the "default" template, and maybe one for "tool_use". Neither is compiled until used."""
        self._plain_source = sources.get("default") or next(iter(sources.values()))
        self._tool_source = sources.get("tool_use", self._plain_source)
        self._tokens = {f"{name}_token": tokenizer.piece(token) for name, token in tokenizer.named_ids.items()}
        self._notices = Notices()
        sandbox.start()

    def lay_out(self, messages: list[Message], specs: list[dict[str, Any]], thinking: bool | None, reply: bool) -> str:
        notices = []
        uses_tools = specs or any(message.role == "tool" or message.tool_calls for message in messages)
        if uses_tools and not self._shows_tools:
            messages, specs = spell_tools(messages, specs, HERMES), []
            notices.append("this chat template has no place for tools, so they are described in the Hermes format")
        elif specs and self._own_syntax is None:
            notices.append("this model's way of calling tools is not known, so its calls may come as plain text")
        if any(message.role == "system" for message in messages) and not self._shows_system:
            messages = fold_system(messages)
            notices.append(SYSTEM_FOLDED)
        text = self._render(messages, specs, thinking, reply)
        self._notices.give(*notices)
        return text

    def call_syntax(self) -> CallSyntax:
        return (self._shows_tools and self._own_syntax) or HERMES

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        return next((syntax for sign, syntax in _SYNTAX_SIGNS.items() if sign in self._tool_source), None)

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows_probe([Message("system", _PROBE), Message("user", "Hi")], [])

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows_probe([Message("user", "Hi")], [_PROBE_TOOL])

    def _shows_probe(self, messages: list[Message], specs: list[dict[str, Any]]) -> bool:
        """A template with no place for something either refuses it or leaves it out without a word."""
        text = self._attempt(messages, specs)
        if text is None:
            return self._attempt([Message("user", "Hi")], []) is None  # if so, it failed for some other reason
        return _PROBE in text

    def _attempt(self, messages: list[Message], specs: list[dict[str, Any]]) -> str | None:
        try:
            return self._render(messages, specs, None, True)
        except sandbox.OverrunError:
            raise
        except RushlightError:
            return None

    def _render(self, messages: list[Message], specs: list[dict[str, Any]], thinking: bool | None, reply: bool) -> str:
        variables = {
            "messages": _message_data(messages),
            "tools": [{"type": "function", "function": spec} for spec in specs] or None,
            "documents": None,
            "add_generation_prompt": reply,
            **self._tokens,
        }
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}  # Qwen's name, and DeepSeek's
        return sandbox.render(self._tool_source if specs else self._plain_source, variables)


def _message_data(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Some templates pair calls and results by an id, which Mistral's wants nine characters long."""
    entries: list[dict[str, Any]] = []
    unanswered: list[dict[str, str]] = []
    count = 0
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.thinking:
            entry["reasoning_content"] = entry["thinking"] = message.thinking
        if message.tool_calls:
            entry["tool_calls"], unanswered = [], []
        for call in message.tool_calls:
            count += 1
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            entry["tool_calls"].append({"type": "function", "function": function, "id": f"call{count:05}"})
            unanswered.append({"name": call.name, "tool_call_id": f"call{count:05}"})
        if message.role == "tool" and unanswered:
            entry |= unanswered.pop(0)
        entries.append(entry)
    return entries
