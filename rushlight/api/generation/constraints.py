"""Output held to a JSON schema, a regular expression or a grammar: a sampler stage over llguidance."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import llguidance
import numpy as np

from rushlight.api.runtime import Runtime
from rushlight.core.sampling import Candidates
from rushlight.errors import RushlightError, log
from rushlight.prompts.call_grammar import JSON_BLANKS, Wanted, reply_grammar
from rushlight.prompts.reader import open_thinking
from rushlight.prompts.syntaxes import BARE_JSON
from rushlight.prompts.tools import function_specs
from rushlight.tokenizers.protocol import Tokenizer

LONGEST_SOURCE = 1_000_000  # characters
LONGEST_PIECE = 32  # bytes


class _Vocabulary:
    """A tokenizer as `llguidance.TokenizerWrapper` reads it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, markers: bool) -> None:
        """With `markers`, tags such as <think> are special tokens too, although they have a text."""
        self.tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_ids)
        self.tokens = [tokenizer.token_bytes(token) if token < tokenizer.size else b"" for token in range(size)]
        self.special_token_ids = [
            token
            for token in range(tokenizer.size)
            if not self.tokens[token]
            or token in tokenizer.end_ids
            or (markers and tokenizer.control_id(tokenizer.piece(token)) == token)
        ]
        special = self.special = set(self.special_token_ids)
        self.by_bytes = {data: token for token, data in enumerate(self.tokens) if token not in special}
        for token in self.special_token_ids:
            self.tokens[token] = tokenizer.piece(token).encode()

    def __call__(self, text: str) -> list[int]:
        """Ids for text that the grammar forces. They must spell it exactly, as in the middle of a reply."""
        data = text.encode()
        for lead in "", "\n":  # where the tokenizer puts a space before a text, the newline takes it
            ids = self.tokenizer.encode(lead + text)
            for skipped in range(3):
                if b"".join(self.tokens[token] for token in ids[skipped:]) == data and self.special.isdisjoint(ids):
                    return ids[skipped:]
        return list(self._longest_first(data))  # the tokenizer normalises this text

    def _longest_first(self, data: bytes) -> Iterator[int]:
        start = 0
        while start < len(data):
            pieces = (data[start : start + length] for length in range(LONGEST_PIECE, 0, -1))
            if (piece := next(filter(self.by_bytes.__contains__, pieces), None)) is None:
                return
            yield self.by_bytes[piece]
            start += len(piece)


_vocabularies: WeakKeyDictionary[Runtime, dict[bool, llguidance.LLTokenizer]] = WeakKeyDictionary()


def grammar_vocabulary(runtime: Runtime, markers: bool = False) -> llguidance.LLTokenizer:
    """Made once for each model."""
    tokenizer = runtime.tokenizer
    if not tokenizer.end_ids:
        raise RushlightError("constrained output needs an end-of-text token, and this model has none")
    if markers not in (made := _vocabularies.setdefault(runtime, {})):
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, runtime.spec.vocab_size, markers))
        made[markers] = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_ids))
    return made[markers]


def call_constraint(runtime: Runtime, settings: Mapping[str, Any], prompt_ids: Sequence[int]) -> "Constraint":
    specs, choice = function_specs(settings.get("tools")), settings.get("tool_choice", "auto")
    if choice not in ("auto", "required"):
        specs = [spec for spec in specs if spec["name"] == choice]
    if not specs:
        raise RushlightError(f"tool_choice is {choice!r}, and there is no such tool")
    for rival in "regex", "grammar", "ignore_eos":
        if settings.get(rival):
            raise RushlightError(f"{rival} cannot be used with tools whose calls are held to their schemas")
    syntax = (runtime.template and runtime.template.call_syntax()) or BARE_JSON
    wanted = Wanted(
        specs,
        required=choice != "auto",
        parallel=settings.get("parallel_tool_calls", True) and choice in ("auto", "required"),
        answer=settings.get("json_schema"),
        opened=open_thinking(runtime.tokenizer, prompt_ids),
        may_think=settings.get("thinking") is not False,
    )
    try:
        grammar = reply_grammar(syntax, wanted, runtime.tokenizer)
    except (TypeError, ValueError, RecursionError):
        raise RushlightError("cannot follow the tools' schemas: one of them is malformed") from None
    return Constraint(grammar_vocabulary(runtime, markers=True), "tools' schemas", grammar)


class Constraint:
    """Keeps the candidates that can continue a match. An end id is among them only when the match is whole."""

    def __init__(self, vocabulary: llguidance.LLTokenizer, kind: Any, source: str | dict[str, Any]) -> None:
        self.kind = kind
        try:
            text = source if isinstance(source, str) else json.dumps(source)
            if len(text) > LONGEST_SOURCE:
                raise ValueError(f"it has {len(text):,} characters, and the limit is {LONGEST_SOURCE:,}")
            if kind == "json_schema":
                grammar = llguidance.LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": JSON_BLANKS})
            else:
                grammar = llguidance.grammar_from(kind if kind in ("regex", "grammar") else "lark", text)
        except (TypeError, ValueError, RecursionError) as error:
            raise self._failure(str(error)) from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self.matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._check()
        for warning in self.matcher.get_grammar_warnings():
            log.warning("%s: %s", kind, warning)
        self.consumed: int | None = None  # the length of the history when it was last called

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if self.consumed is not None:
            self.matcher.consume_tokens(list(history[self.consumed :]))
        self.consumed = len(history)
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)
        self._check()
        return candidates.keep(allowed[candidates.ids] != 0)

    def _check(self) -> None:
        if self.matcher.is_error():
            raise self._failure(self.matcher.get_error().replace("NoExtensionBias", "no text can match it"))

    def _failure(self, reason: str) -> RushlightError:
        """llguidance goes on to quote the source, with a caret under the fault."""
        lines = [line for line in reason.splitlines() if not re.match(r"\s*(\d+ \||\||\^|<non-verbose/>|$)", line)]
        return RushlightError(f"cannot follow the {self.kind}: {' '.join(' '.join(lines).split())[:300]}")
