"""/v1/completions: raw text, continued as it is."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rushlight.api.generation.results import Chunk, Logprob
from rushlight.server.answers import Caller, Event
from rushlight.server.errors import Refusal
from rushlight.server.generation import Choices
from rushlight.server.requests import CompletionRequest
from rushlight.server.service import Service

DEFAULT_TOKENS = 16  # OpenAI's


class Token(NamedTuple):
    text: str
    offset: int  # in the prompt's text and the reply's, joined
    logprob: Logprob | None  # the prompt's first has none


def complete(service: Service, request: CompletionRequest, caller: Caller) -> Iterator[Event | dict[str, Any]]:
    if request.best_of not in (None, request.n):
        raise Refusal(400, "best_of is supported only where it equals n", param="best_of")
    choices = Choices(service, request, caller, "cmpl")
    settings = request.settings() | {"raw": True, "controls": request.controls, "logprobs": request.logprobs}
    settings["prompt_logprobs"] = request.echo and request.logprobs is not None
    choices.start(
        request.prompt, "prompt", DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens, settings
    )
    texts = [_Text(choices, request, index) for index in range(len(choices.streams))]
    if request.stream:
        yield from choices.events("text_completion", _pieces(choices, texts))
        return
    for index, chunk in choices.chunks():
        texts[index].add(chunk)
    yield choices.whole("text_completion", [text.take() for text in texts])


def _pieces(choices: Choices, texts: list["_Text"]) -> Iterator[dict[str, Any]]:
    for index, chunk in choices.chunks():
        texts[index].add(chunk)
        if chunk is None or any(texts[index].pieces) or texts[index].tokens:
            yield texts[index].take()


class _Text:
    """One choice. It holds what has been added and not yet taken, so a stream's pieces join to the whole answer."""

    def __init__(self, choices: Choices, request: CompletionRequest, index: int) -> None:
        self.model, self.stream, self.request, self.index = choices.model, choices.streams[index], request, index
        prompt = request.prompt[index // request.n]
        self.prompt = prompt if isinstance(prompt, str) else self.model.detokenize(prompt)
        self.offset, self.echo_due = len(self.prompt), request.echo
        self.pieces: list[str] = []
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None

    def add(self, chunk: Chunk | None) -> None:
        if self.echo_due:
            self.echo_due = False
            self._echo()
        if chunk is None:
            self.finish_reason = self.stream.result().finish_reason
            return
        # The end token is listed too: evaluation harnesses drop the last entry, taking it for the one that was written.
        if chunk.logprob:
            self.tokens.append(Token(chunk.logprob.text, self.offset, chunk.logprob))
        self.pieces.append(chunk.text)
        self.offset += len(chunk.text)

    def _echo(self) -> None:
        self.pieces.append(self.prompt)
        if (logprobs := self.stream.prompt_logprobs) is None:
            return
        tokenizer, first = self.model.tokenizer, self.stream.prompt_ids[0]
        decoder = tokenizer.stream()
        self.tokens.append(Token(tokenizer.decode([first]) or tokenizer.piece(first), 0, None))
        offset = len(decoder.push(first))
        for logprob in logprobs:
            self.tokens.append(Token(logprob.text, offset, logprob))
            offset += len(decoder.push(logprob.id))

    def take(self) -> dict[str, Any]:
        text, tokens, self.pieces, self.tokens = "".join(self.pieces), self.tokens, [], []
        logprobs = None if self.request.logprobs is None else _columns(tokens)
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}


def _columns(tokens: list[Token]) -> dict[str, Any]:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob and token.logprob.logprob for token in tokens],
        "top_logprobs": [token.logprob and _rivals(token.logprob) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _rivals(token: Logprob) -> dict[str, float]:
    """The token itself is always among them. Of two that are spelled alike, the likelier stands."""
    rivals: dict[str, float] = {}
    for rival in (*token.top, token):
        rivals.setdefault(rival.text, rival.logprob)
    return rivals
