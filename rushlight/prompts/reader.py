"""Reads a reply that may open with `<think>` ... `</think>` and may hold tool calls in JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from rushlight.prompts.messages import Message, ToolCall
from rushlight.prompts.protocol import Delta
from rushlight.prompts.tools import CallSyntax, parse_calls
from rushlight.tokenizers import Tokenizer

THINK, END_THINK = "<think>", "</think>"


class Tag(str):
    """A piece of the reply's syntax, as opposed to text that only spells the same."""


class TagScanner:
    """Turns ids into text and tags. A tag that has a token of its own counts only as that token."""

    def __init__(self, tokenizer: Tokenizer, tags: Sequence[str]) -> None:
        self._stream = tokenizer.stream()
        self._by_id = {tokenizer.control_id(tag): Tag(tag) for tag in tags}
        spelled = [tag for tag in tags if tokenizer.control_id(tag) is None]
        self._pattern = re.compile(f"({'|'.join(map(re.escape, spelled)) or '(?!)'})")
        self._beginnings = tuple(tag[:length] for tag in spelled for length in range(1, len(tag)))
        self._held = ""  # may yet turn out to be a tag

    def push(self, token: int) -> Iterator[str]:
        text = self._stream.push(token)
        if token in self._by_id:
            yield self._held + text.removesuffix(self._by_id[token])
            yield self._by_id[token]
            self._held = ""
            return
        *done, rest = self._pattern.split(self._held + text)
        for index, part in enumerate(done):
            yield Tag(part) if index % 2 else part
        self._held = max((start for start in self._beginnings if rest.endswith(start)), key=len, default="")
        yield rest.removesuffix(self._held)

    def flush(self) -> str:
        text, self._held = self._held + self._stream.flush(), ""
        return text


class Trimmed:
    """Passes text on without the given characters at its start, and holds them back at its end."""

    def __init__(self, blanks: str) -> None:
        self._blanks = blanks
        self._held: str | None = None  # None until something has been passed on

    def push(self, text: str) -> str:
        text = text.lstrip(self._blanks) if self._held is None else self._held + text
        certain = text.rstrip(self._blanks)
        if text:
            self._held = text[len(certain) :]
        return certain


class TaggedReader:
    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], syntax: CallSyntax | None) -> None:
        """With no `syntax`, tool calls are not looked for."""
        self._syntax = syntax
        call_tags = [tag for tag in (syntax.opening, syntax.closing) if tag] if syntax else []
        self._scanner = TagScanner(tokenizer, [THINK, END_THINK, *call_tags])
        self._may_think = not _opens_thinking(tokenizer, prompt_ids)
        self._state: Literal["start", "thinking", "content", "call"] = "start" if self._may_think else "thinking"
        self._trimmed = Trimmed("\n")
        self._blank = ""  # white space that goes if a tag follows it
        self._call: list[str] = []  # the open call, from its opening tag on
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []
        self._given = (0, 0)

    def push(self, token: int) -> Delta:
        for part in self._scanner.push(token):
            self._read(part)
        return self._news()

    def flush(self) -> Delta:
        self._read(self._scanner.flush())
        if self._state == "call":
            self._close_call("")
        if not self._calls:
            self._content.append(self._blank)
        self._blank = ""
        return self._news()

    def message(self) -> Message:
        return Message("assistant", "".join(self._content), tuple(self._calls), "".join(self._thinking))

    def _news(self) -> Delta:
        content, thinking = self._given
        self._given = len(self._content), len(self._thinking)
        return Delta("".join(self._content[content:]), "".join(self._thinking[thinking:]))

    def _read(self, part: str) -> None:
        tag = part if isinstance(part, Tag) else None
        if self._state == "thinking":
            if tag == END_THINK:
                self._state = "start"
            else:
                self._thinking.append(self._trimmed.push(part))
        elif self._state == "call":
            if self._syntax and tag == self._syntax.closing:
                self._close_call(part)
            else:
                self._call.append(part)
        elif self._syntax and tag == self._syntax.opening:
            self._state, self._call = "call", [part]
        elif self._state == "start":
            self._read_start(part, tag)
        else:
            self._add_content(part)

    def _read_start(self, part: str, tag: str | None) -> None:
        """Only the first thing in a reply can open its thinking, or be a bare call."""
        if not self._may_think and not self._blank:
            part = part.lstrip("\n")  # the blank line after the thinking
        if tag == THINK and self._may_think:
            self._state, self._may_think, self._blank = "thinking", False, ""
        elif not part.strip():
            self._blank += part
        elif self._syntax and self._syntax.bare and part.lstrip().startswith("{"):
            self._state, self._call = "call", ["", part]
        else:
            self._add_content(part)

    def _add_content(self, part: str) -> None:
        self._state = "content"
        text = self._blank + part
        certain = text.rstrip() if self._syntax else text
        self._content.append(certain)
        self._blank = text[len(certain) :]

    def _close_call(self, closing: str) -> None:
        opening, body = self._call[0], "".join(self._call[1:])
        calls = parse_calls(body)
        bare_syntax = self._syntax is not None and self._syntax.bare
        if bare_syntax and not opening and '"parameters"' not in body and '"arguments"' not in body:
            calls = []  # an answer in JSON that happens to have a "name"
        elif bare_syntax and opening and not calls and body.strip():
            calls = [ToolCall("interpreter", body, "code")]  # Llama 3 puts Python after its tag too
        self._state = "content"
        if calls:
            self._calls += calls
            self._blank = self._blank if any(self._content) else ""
        else:
            self._add_content(opening + body + closing)


def _opens_thinking(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the template ended the prompt with `<think>`, so that the reply starts inside it."""
    scanner = TagScanner(tokenizer, [THINK])
    opened = False
    for token in prompt_ids[-16:]:
        opened = opened and bool(tokenizer.token_bytes(token))  # a control token starts another turn
        for part in scanner.push(token):
            opened = isinstance(part, Tag) or (opened and not part.strip())
    return opened and not scanner.flush()
