"""Scoring documents against a query with a cross-encoder, which reads the two as one text."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import TypeVar

from pydantic import PositiveInt, StrictStr

from rushlight.api.embedding.embedder import (
    Cuts,
    Framed,
    is_reranker,
    model_header,
    numbered,
    pool_each,
    token_limit,
    too_long,
)
from rushlight.api.generation.prompt import check_text
from rushlight.api.runtime import Runtime
from rushlight.api.validation import validate
from rushlight.core.tasks.embedding import RankHead, Text
from rushlight.errors import RushlightError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranked:
    index: int  # of the document, from 0
    score: float
    text: str
    tokens: int  # of the query and the document together, as they were read
    cut_tokens: int


class Reranker:
    """A model and one query."""

    def __init__(self, runtime: Runtime, query: str, truncate: bool = False) -> None:
        self.runtime, self.head, self.truncate = runtime, _head(runtime), truncate
        self.query = self._encode(query, "the query")
        self.limit = token_limit(runtime, None)
        self.room = self.limit - len(runtime.tokenizer.encode_pair([], [])[0])
        if self.room < 2:
            raise RushlightError(f"the limit of {self.limit} tokens leaves no room for a query and a document")

    def __call__(self, documents: Iterable[str]) -> Iterator[Ranked]:
        """In the documents' order. A bad one raises in its turn."""
        ahead, behind = tee(documents)
        for index, (framed, state) in enumerate(pool_each(self.runtime, map(self._frame, ahead), "cls")):
            if not math.isfinite(score := self.head(state)):
                raise RushlightError("the score is not a finite number; the model's weights may be damaged")
            yield Ranked(index, score, next(behind), len(framed.text.ids), framed.cut_tokens)

    def _encode(self, text: str, what: str) -> list[int]:
        return self.runtime.tokenizer.encode(check_text(validate(StrictStr, text, what)))

    def _frame(self, text: str) -> Framed:
        """The longer of the two gives way first, as in transformers."""
        query, document = self.query, self._encode(text, "a document")
        if (excess := len(query) + len(document) - self.room) > 0:
            if not self.truncate:
                raise too_long("with the query, the document", self.limit + excess, self.limit)
            shorter = min(len(query), len(document), self.room // 2)
            of_query = shorter if len(query) <= len(document) else self.room - shorter
            query, document = query[:of_query], document[: self.room - of_query]
        return Framed(Text(*self.runtime.tokenizer.encode_pair(query, document)), max(0, excess))


def best_first(scored: Iterable[T], top: int | None, score: Callable[[T], float]) -> list[T]:
    """Equal scores keep their order. No more than `top` documents are ever held."""
    if top is None:
        return sorted(scored, key=score, reverse=True)
    return heapq.nlargest(validate(PositiveInt, top, "top"), scored, key=score)


def rerank(runtime: Runtime, query: str, documents: Iterable[str], top: int | None, truncate: bool) -> list[Ranked]:
    if isinstance(documents, str):
        raise RushlightError("documents should be a list of texts, not one text")
    cuts = Cuts()

    def scored() -> Iterator[Ranked]:
        for ranked in numbered(Reranker(runtime, query, truncate)(documents), "document"):
            cuts.note(ranked.cut_tokens, f"document {ranked.index}")
            yield ranked

    ranking = best_first(scored(), top, lambda ranked: ranked.score)
    cuts.report()
    return ranking


def _head(runtime: Runtime) -> RankHead:
    tensors = runtime.checkpoint.tensors
    if not is_reranker(runtime) or runtime.spec.kind != "encoder":
        raise RushlightError(
            f"{runtime.name} is not a BERT or RoBERTa cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2"
        )
    if "cls.weight" not in tensors:
        raise RushlightError(
            f"{runtime.name} lacks the pooler layer (cls.weight), so its scores would be wrong; use the original model"
        )
    if (labels := tensors["cls.output.weight"].rows) != 1:
        raise RushlightError(f"{runtime.name} is a classifier with {labels} labels, and reranking needs a single score")
    activation = model_header(runtime).text("rushlight.rerank.activation", "sigmoid")
    if activation not in ("sigmoid", "identity"):
        raise RushlightError(f"the model's scores go through {activation!r}: only sigmoid and identity are supported")
    return RankHead(runtime.engine.model.weights, runtime.spec.hidden, activation == "sigmoid")
