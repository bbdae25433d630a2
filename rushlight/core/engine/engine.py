"""Continuous batching: each step advances every running job in one forward pass.

The engine has no thread of its own. Whoever waits for a token runs the next step, for everybody. Any number of
threads and interleaved readers may share it, and on the native backend each job gives what it would give alone.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rushlight.core.cache import Cache
from rushlight.core.engine.job import NO_ID, Job, Logprobs
from rushlight.core.engine.prefix_cache import IdleCaches, Prefix, shared_length
from rushlight.core.engine.speculation import LONGEST_DRAFT, Drafter
from rushlight.core.machine import require_memory
from rushlight.core.models.transformer import BATCH_ROWS, Feed, Transformer
from rushlight.core.sampling import NOTHING_LEFT
from rushlight.core.tensors.tensor import Floats
from rushlight.errors import RushlightError

MOST_RUNNING = 32
MOST_SPECULATING = 2  # a larger batch already keeps the processor busy
WORTH_WAITING = 16  # a job stays queued while another is about to read this many tokens of its prompt


@dataclass
class Running:
    job: Job
    cache: Cache
    drafter: Drafter | None
    draft: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model: Transformer, new_drafter: Callable[[], Drafter] | None = None) -> None:
        self.model, self.new_drafter = model, new_drafter
        self.queue: deque[Job] = deque()
        self.running: list[Running] = []
        self.idle = IdleCaches()
        self._changed = threading.Condition()
        self._busy = False
        self._callers_waiting = 0  # in `exclusive`; they go before the next step

    def require_decoder(self) -> None:
        if (config := self.model.config).mask == "full":
            raise RushlightError(f"a {config.family} model is an encoder: it can embed or rerank, but not write text")

    def submit(self, job: Job) -> Job:
        """Checks the job, so that it cannot spoil a batch, and queues it."""
        config = self.model.config
        self.require_decoder()
        if job.prompt_length < (2 if config.mask == "prompt" else 1):
            raise RushlightError("the prompt is empty")
        if job.prompt_length > config.context:
            raise RushlightError(f"the prompt has {job.prompt_length} tokens, but the context holds {config.context}")
        if job.score_prompt and (config.mask != "causal" or NO_ID in job.ids):
            raise RushlightError("a prompt can be scored only when it is all ids and read left to right")
        for part in job.prompt:
            self.model.check(part)
            if not isinstance(part, list) and not np.isfinite(part).all():
                raise RushlightError("the embedding rows hold a NaN or an infinity")
        with self._changed:
            if not self._busy:  # jobs that were cancelled before any step would otherwise pile up until there is one
                self.queue = deque(waiting for waiting in self.queue if not waiting.ending)
            self.queue.append(job)
        return job

    def tokens(self, job: Job) -> Iterator[int]:
        """A submitted job's output as it is made. Closing the iterator cancels the job."""
        try:
            for count in itertools.count(1):
                self.advance(job, count)
                if job.output_length < count:
                    return
                yield job.ids[job.prompt_length + count - 1]
        finally:
            job.cancel()

    def advance(self, job: Job, count: int) -> None:
        """Run steps until the job has `count` output tokens or has ended. Raises what went wrong in it."""
        job.wanted = count

        def arrived() -> bool:
            return job.ending is not None or job.output_length >= count

        while not arrived():
            with self._turn(lambda: not self._callers_waiting, unless=arrived) as mine:
                if mine:
                    self._step()
        if job.error and job.output_length < count:
            raise job.error

    @contextmanager
    def exclusive(self) -> Iterator[Transformer]:
        """The transformer, for the caller alone, between two steps."""
        with self._changed:
            self._callers_waiting += 1
        try:
            with self._turn(lambda: True):
                yield self.model
        finally:
            with self._changed:
                self._callers_waiting -= 1
                self._changed.notify_all()

    def cached(self, ids: Sequence[int]) -> Prefix:
        """A copy of the cache for the longest start of `ids` that has been read."""
        with self.exclusive():
            self._retire()
            return self._longest_prefix(ids)

    def remember(self, prefix: Prefix) -> None:
        """Offer a cache, such as one read from disk, to later jobs."""
        with self.exclusive():
            self.idle.add(prefix)

    def forget(self) -> None:
        with self.exclusive():
            self._retire()
            self.idle = IdleCaches()

    @contextmanager
    def _turn(self, allowed: Callable[[], bool], unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        mine = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: unless() or (not self._busy and allowed()))
                if not unless():
                    mine = self._busy = True
            yield mine
        finally:
            if mine:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()

    def _step(self) -> None:
        self._retire()
        self._admit()
        if not (batch := self._schedule()):
            return
        logits, row = self.model.logits([feed for _, feed in batch]), 0
        for running, feed in batch:
            try:
                self._absorb(running, logits[row : row + feed.outputs])
            except Exception as error:  # a user's sampler stage may raise anything; it belongs to that job's reader
                running.job.error, running.job.ending = error, "error"
            row += feed.outputs

    def _read(self, running: Running) -> int:
        return running.cache.length - self.model.prefix_slots

    def _retire(self) -> None:
        for running in list(self.running):
            job = running.job
            # The newest token has yet to be read, and a cache that is further on holds rejected guesses.
            # Settling this here, not at the end of a step, also mends whatever Ctrl-C cut short.
            valid = min(self._read(running), len(job.ids) - 1)
            running.cache.truncate(self.model.prefix_slots + valid)
            if job.ending:
                self.running.remove(running)
                if self.model.config.mask == "causal":
                    self.idle.add(Prefix(job.ids[:valid], running.cache))

    def _admit(self) -> None:
        for job in list(self.queue):
            if job.ending:
                self.queue.remove(job)
                continue
            active = [running for running in self.running if not _resting(running.job)]
            if len(active) >= MOST_RUNNING or sum(len(r.job.ids) - self._read(r) for r in active) >= BATCH_ROWS:
                return
            reusable = [] if job.score_prompt or self.model.config.mask != "causal" else job.ids[:-1]
            if any(shared_length(r.job.ids, reusable) >= self._read(r) + WORTH_WAITING for r in active):
                continue
            job.started_at = time.perf_counter()
            try:
                known, cache = self._longest_prefix(reusable)
                needed = (job.prompt_length - len(known)) * self.model.cache_shape.slot_bytes
                require_memory(needed, f"the cache for a prompt of {job.prompt_length} tokens")
            except RushlightError as error:
                job.error, job.ending = error, "error"
                continue
            job.reused_tokens = len(known)
            self.running.append(Running(job, cache, self.new_drafter() if self.new_drafter and not job.paced else None))
            self.queue.remove(job)

    def _longest_prefix(self, ids: Sequence[int]) -> Prefix:
        sources = self.idle.prefixes + [Prefix(r.job.ids[: self._read(r)], r.cache) for r in self.running]
        matches = [(shared_length(source.ids, ids), source.cache) for source in sources]
        length, cache = max(matches, key=lambda match: match[0], default=(0, None))
        if cache is None or length == 0:
            return Prefix([], self.model.new_cache())
        return Prefix(ids[:length], cache.fork(self.model.prefix_slots + length))

    def _schedule(self) -> list[tuple[Running, Feed]]:
        """Jobs that are writing go first, and prompts share the rows that are left."""
        config, room, batch = self.model.config, BATCH_ROWS, []
        active = [running for running in self.running if not _resting(running.job)]
        for running in sorted(active, key=lambda running: running.job.output_length == 0):
            if room <= 0:
                break
            job, start = running.job, self._read(running)
            tokens = job.unread(start, room if config.mask == "causal" else config.context, self.model.embed)
            outputs = int(start + len(tokens) == len(job.ids))
            running.draft = self._draft(running) if job.output_length and len(active) <= MOST_SPECULATING else []
            if running.draft:
                tokens = [job.ids[-1], *running.draft]
            if running.draft or job.score_prompt:
                outputs = len(tokens)
            batch.append((running, Feed(running.cache, tokens, outputs, job.prompt_length)))
            room -= len(tokens)
        return batch

    def _draft(self, running: Running) -> list[int]:
        job, config = running.job, self.model.config
        if running.drafter is None:
            return []
        left = config.context - len(job.ids)
        if job.max_tokens is not None:
            left = min(left, job.max_tokens - job.output_length - 1)
        draft = running.drafter.propose(job.ids, min(LONGEST_DRAFT, left))
        return list(itertools.takewhile(lambda token: 0 <= token < config.vocab_size, draft))

    def _absorb(self, running: Running, logits: Floats) -> None:
        """`logits` belong to the last tokens that this job's cache has taken in."""
        job, accepted = running.job, 0
        for position, row in enumerate(logits, start=self._read(running) - len(logits) + 1):
            if job.ending:
                break
            if position < job.prompt_length:
                job.prompt_logprobs.append(Logprobs.of(row, job.ids[position], job.top_logprobs or 0))
                continue
            job.prompt_read_at = job.prompt_read_at or time.perf_counter()
            if job.max_tokens == 0:
                job.ending = "length"
                break
            token = self._sample(job, row)
            job.record(token, row, self.model.config.context)
            if running.draft[accepted : accepted + 1] != [token]:
                break
            accepted += 1
        if running.drafter and running.draft:
            running.drafter.learn(len(running.draft), accepted)
            job.drafted_tokens += len(running.draft)
            job.accepted_tokens += accepted

    def _sample(self, job: Job, logits: Floats) -> int:
        ids, scores = self.model.ops.sample(logits, job.chain, job.ids)
        best = scores.argmax() if len(ids) > 1 else 0
        if len(ids) == 0 or not scores.item(best) > -np.inf:
            raise RushlightError(NOTHING_LEFT)
        token = int(ids.item(best))
        self.model.check([token])
        return token


def _resting(job: Job) -> bool:
    return job.paced and job.output_length >= job.wanted
