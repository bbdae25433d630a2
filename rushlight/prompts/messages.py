"""The messages of a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rushlight.errors import RushlightError

Role = Literal["system", "user", "assistant", "tool"]  # ChatGLM's "observation" is "tool"


@dataclass(frozen=True)
class ToolCall:
    """A model's request that something be run. Rushlight never runs it."""

    name: str  # "interpreter" for a code call
    arguments: str  # as the model wrote them: JSON, ChatGLM3's Python call, or the code
    kind: Literal["function", "code"] = "function"


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    thinking: str = ""  # a reasoning model's thoughts before its reply


def check_not_empty(messages: Sequence[Message]) -> None:
    if not messages:
        raise RushlightError("a conversation needs at least one message")


def check_alternation(messages: Sequence[Message], reply: bool) -> None:
    """System messages aside, the user speaks first and the two take turns. Tool results are the user's turn."""
    previous = "assistant"
    for number, message in enumerate(messages, 1):
        if message.role == "system" or message.role == previous == "tool":
            continue
        if (message.role == "assistant") == (previous == "assistant"):
            due = "user" if previous == "assistant" else "assistant"
            raise RushlightError(
                f"this chat template needs user and assistant to take turns, but message {number} is "
                f"the {message.role}'s where the {due}'s is due"
            )
        previous = message.role
    if reply and previous == "assistant":
        raise RushlightError("this chat template needs the conversation to end with a message from the user")


def separate_thinking(message: Message) -> Message:
    """Some clients send an earlier reply back with its thinking still at the front of the content."""
    content = message.content.lstrip()
    if message.role != "assistant" or message.thinking or not content.startswith("<think>"):
        return message
    thinking, closed, rest = content.removeprefix("<think>").partition("</think>")
    return replace(message, content=rest.lstrip("\n"), thinking=thinking.strip("\n")) if closed else message


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """For a template with no system role: each system message opens the user's message that follows it."""
    folded: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message.role == "system":
            waiting.append(message.content)
        elif message.role == "user":
            folded.append(Message("user", "\n\n".join([*waiting, message.content])))
            waiting = []
        else:
            folded.append(message)
    return [*folded, Message("user", "\n\n".join(waiting))] if waiting else folded
