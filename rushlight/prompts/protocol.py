"""What the rest of Rushlight knows about a chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rushlight.prompts.messages import Message

# Each is {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}, or its inner object.
Tools = Sequence[Mapping[str, Any]]


class Delta(NamedTuple):
    """New text of a reply."""

    content: str = ""
    thinking: str = ""


class Reader(Protocol):
    """Reads a reply as its ids arrive. The syntax of thinking and of tool calls is withheld from the text."""

    def push(self, token: int) -> Delta:
        """The text that is now certain. Push the end id too: ChatGLM marks a tool call by it."""

    def flush(self) -> Delta:
        """The rest, once the reply is over. A call that does not parse comes out as content."""

    def message(self) -> Message:
        """The whole reply, after `flush`."""


class Template(Protocol):
    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools | None = None,
        thinking: bool | None = None,
        reply: bool = True,
    ) -> list[int]:
        """The whole prompt, BOS included. With `reply` it ends by opening the assistant's turn.

        Messages and tools are plain text: only the template makes control ids. `thinking` switches a reasoning
        model's thinking on or off; None leaves it to the template.
        """

    def reader(self, prompt_ids: Sequence[int], *, tools: Tools | None = None) -> Reader:
        """A reader for the reply to this prompt."""
