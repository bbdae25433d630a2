"""The built-in layouts that put fixed text around each message."""

from dataclasses import dataclass, replace
from typing import Any

from rushlight.errors import RushlightError
from rushlight.prompts.messages import Message, check_alternation, fold_system
from rushlight.prompts.notices import SYSTEM_DROPPED, SYSTEM_FOLDED, Notices
from rushlight.prompts.tools import HERMES, LLAMA3, CallSyntax, spell_tools
from rushlight.tokenizers import Tokenizer


@dataclass(frozen=True)
class Turns:
    """Each role's text, around `{content}`. `{round}` counts the user's messages; `{bos}` and `{eos}` are tokens."""

    user: str
    assistant: str  # what stands before its content, less any space, also opens a reply
    system: str  # or, where there is none, "fold" (into the user's message) or "drop"
    tool: str = ""
    default_system: str = ""
    alternates: bool = True
    first_round: int = 1
    lone_user: str = ""  # takes the place of all else when the user's first message is the whole conversation
    syntax: CallSyntax = HERMES


def _alike(pattern: str, **others: Any) -> Turns:
    """A layout in which the turns differ only by the role's name, and may come in any order."""
    system, user, assistant = (pattern.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return Turns(user, assistant, system, alternates=False, **others)


_CHATML = _alike("<|im_start|>ROLE\n{content}<|im_end|>\n")
_LLAMA3 = "<|start_header_id|>ROLE<|end_header_id|>\n\n{content}<|eot_id|>"

TURNS = {
    "alpaca": Turns(
        "### Instruction:\n{content}\n\n",
        "### Response:\n{content}\n\n",
        "{content}\n\n",
        default_system="Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.",
    ),
    "chatglm": Turns(
        "[Round {round}]\n问：{content}\n", "答：{content}\n", "drop", first_round=0, lone_user="{content}"
    ),
    "chatglm2": Turns("[Round {round}]\n\n问：{content}\n\n", "答：{content}\n\n", "drop"),
    "chatml": _CHATML,
    "gemma": Turns(
        "<start_of_turn>user\n{content}<end_of_turn>\n", "<start_of_turn>model\n{content}<end_of_turn>\n", "fold"
    ),
    "internlm": Turns("<|User|>:{content}<eoh>\n", "<|Bot|>:{content}<eoa>\n", "drop"),
    "internlm2": _CHATML,
    "llama2": Turns("{bos}[INST] {system}{content} [/INST]", " {content} {eos}", "<<SYS>>\n{content}\n<</SYS>>\n\n"),
    "llama3": _alike(_LLAMA3, tool=_LLAMA3.replace("ROLE", "ipython"), syntax=LLAMA3),
    "mistral": Turns("[INST] {system}{content} [/INST]", " {content}{eos}", "{content}\n\n"),
    "phi3": _alike("<|ROLE|>\n{content}<|end|>\n"),
    "vicuna": Turns(
        "USER: {content} ",
        "ASSISTANT: {content}{eos}",
        "{content} ",
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
    "zephyr": _alike("<|ROLE|>\n{content}{eos}\n"),
}


class TurnLayout:
    def __init__(self, turns: Turns, tokenizer: Tokenizer) -> None:
        self._turns = turns
        self._tokens = {name: tokenizer.piece(tokenizer.named_ids.get(name, -1)) for name in ("bos", "eos")}
        self._notices = Notices()
        closing = turns.assistant.partition("{content}")[2].strip()
        if closing.startswith("<") and tokenizer.control_id(closing) is None:
            self._notices.give(f"this model has no {closing} token, so the chat template may not suit it")

    def call_syntax(self) -> CallSyntax:
        return self._turns.syntax

    def lay_out(self, messages: list[Message], specs: list[dict[str, Any]], thinking: bool | None, reply: bool) -> str:
        turns = self._turns
        if turns.system == "drop" and (specs or any(message.role == "tool" for message in messages)):
            raise RushlightError("this chat template has no place for tools or their results")
        if turns.alternates:
            check_alternation(messages, reply)
        if turns.default_system and messages[0].role != "system":
            messages = [Message("system", turns.default_system), *messages]
        messages = self._place_system(spell_tools(_with_recent_thinking(messages), specs, turns.syntax))
        if turns.lone_user and len(messages) == 1 and reply:
            return turns.lone_user.format(content=messages[0].content)

        texts: list[str] = []
        system = ""  # waits here if the layout has it inside the user's turn
        rounds = turns.first_round - 1
        for message in messages:
            rounds += message.role == "user"
            pattern: str = getattr(turns, message.role)
            if message.role == "assistant" and message.content.startswith(" "):
                pattern = pattern.replace(" {content}", "{content}")  # the model wrote that space itself
            text = pattern.format(content=message.content, round=rounds, system=system, **self._tokens)
            if message.role == "system" and "{system}" in turns.user:
                system += text
            else:
                texts.append(text)
                system = "" if message.role == "user" else system
        opening = turns.assistant.partition("{content}")[0].rstrip(" ")
        return "".join(texts) + system + (opening if reply else "")

    def _place_system(self, messages: list[Message]) -> list[Message]:
        if self._turns.system not in ("fold", "drop") or all(message.role != "system" for message in messages):
            return messages
        if self._turns.system == "fold":
            self._notices.give(SYSTEM_FOLDED)
            return fold_system(messages)
        self._notices.give(SYSTEM_DROPPED)
        return [message for message in messages if message.role != "system"]


def _with_recent_thinking(messages: list[Message]) -> list[Message]:
    """Thinking stays in the prompt while the model is still working, through tool calls, on the same question."""
    question = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    return [
        replace(message, content=f"<think>\n{message.thinking}\n</think>\n\n{message.content}")
        if message.thinking and index > question
        else message
        for index, message in enumerate(messages)
    ]
