"""One sequence being generated: what was asked for, and what has come of it so far."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rushlight.core.sampling import NOT_FINITE, Stage
from rushlight.core.tensors.tensor import Floats
from rushlight.errors import RushlightError

NO_ID = -1  # stands in `Job.ids` for a row of embeddings

Ending = Literal["stop", "length", "cancelled", "error"]


class Logprobs(NamedTuple):
    """From the model's own distribution, before any sampler stage."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # best first

    @classmethod
    def of(cls, logits: Floats, token: int, top: int) -> "Logprobs":
        if not np.isfinite(logits).all():
            raise RushlightError(NOT_FINITE)
        shifted = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
        best = np.argpartition(-shifted, min(top, len(shifted) - 1))[:top].tolist()
        best.sort(key=lambda other: (-shifted[other], other))
        return cls(token, float(shifted[token]), [(other, float(shifted[other])) for other in best])


@dataclass(eq=False)
class Job:
    prompt: Sequence[list[int] | Floats]  # runs of ids and of embedding rows [n, hidden]
    chain: Sequence[Stage] = ()  # the best candidate that it leaves is the token, so an empty chain is greedy
    max_tokens: int | None = None  # None runs to the end of the context
    stop_ids: Collection[int] = ()
    # Hears each output token in whichever thread runs the step, and ends the job by returning True.
    on_token: Callable[[int], bool] | None = None
    top_logprobs: int | None = None  # None computes no log-probabilities
    score_prompt: bool = False  # also give them for every prompt token but the first
    # A paced job never runs ahead of its reader, so a change of `chain` applies to the very next token.
    paced: bool = False

    ids: list[int] = field(init=False)  # the prompt, then the output without its stop id
    prompt_length: int = field(init=False)
    logprobs: list[Logprobs] = field(init=False, default_factory=list)
    prompt_logprobs: list[Logprobs] = field(init=False, default_factory=list)
    ending: Ending | None = field(init=False, default=None)
    stop_id: int | None = field(init=False, default=None)
    error: Exception | None = field(init=False, default=None)
    wanted: int = field(init=False, default=0)  # output tokens that its reader has asked for
    reused_tokens: int = field(init=False, default=0)  # of the prompt, found in a cache
    drafted_tokens: int = field(init=False, default=0)
    accepted_tokens: int = field(init=False, default=0)
    # `time.perf_counter` readings: when it left the queue, when its prompt was read, and its latest token.
    started_at: float | None = field(init=False, default=None)
    prompt_read_at: float | None = field(init=False, default=None)
    last_token_at: float | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.ids = [
            token for part in self.prompt for token in (part if isinstance(part, list) else [NO_ID] * len(part))
        ]
        self.prompt_length = len(self.ids)

    @property
    def output(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def output_length(self) -> int:
        return len(self.ids) - self.prompt_length

    def cancel(self) -> None:
        """Safe from any thread. The job leaves the batch before the next step."""
        self.ending = self.ending or "cancelled"

    def unread(self, start: int, limit: int, embed: Callable[[list[int]], Floats]) -> list[int] | Floats:
        """Up to `limit` tokens from position `start`: as ids where all have one, else as rows."""
        ids = self.ids[start : start + limit]
        if NO_ID not in ids:
            return ids
        rows, stop = [], start + limit
        for part in self.prompt:
            if len(piece := part[max(start, 0) : max(stop, 0)]):
                rows.append(embed(piece) if isinstance(piece, list) else piece)
            start, stop = start - len(part), stop - len(part)
        return np.concatenate(rows)

    def record(self, token: int, logits: Floats, context: int) -> None:
        self.last_token_at = time.perf_counter()
        if self.top_logprobs is not None:  # of the stop id too
            self.logprobs.append(Logprobs.of(logits, token, self.top_logprobs))
        if token in self.stop_ids:
            self.stop_id, self.ending = token, "stop"
            return
        stopped = self.on_token is not None and self.on_token(token)
        self.ids.append(token)  # after the two above, so that a reader who sees the token finds their results too
        if stopped:
            self.ending = "stop"
        elif self.output_length == self.max_tokens or len(self.ids) > context:
            self.ending = "length"
