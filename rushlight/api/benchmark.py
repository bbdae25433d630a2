"""Times a model through `Model.stream`, so sampling and decoding to text count as they do in `generate`."""

import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass

from rushlight.api.model import Model
from rushlight.core.engine.engine import MOST_RUNNING
from rushlight.errors import RushlightError


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float  # the median run
    milliseconds_per_token: dict[str, float]  # by kind of step, slowest first; empty unless profiled


class Benchmark:
    """Works on random tokens, after `depth` tokens that are already in the cache. Speculation should be off."""

    def __init__(self, model: Model, depth: int, repeats: int, profile: bool = False) -> None:
        self.model, self.repeats, self.profile = model, repeats, profile
        self.random = random.Random(0)
        self._require_room(depth + 1)
        self.history = self._random_ids(depth + 1)
        model.generate(self.history, max_tokens=3, ignore_eos=True)  # also compiles and touches everything once
        self.cached = model.engine.cached(self.history[:depth])

    def prompt(self, tokens: int) -> Speed:
        self._require_room(len(self.cached.ids) + tokens)
        return self._measure(tokens, 0, 1)

    def generation(self, tokens: int, sequences: int = 1) -> Speed:
        if sequences > MOST_RUNNING:
            raise RushlightError(f"at most {MOST_RUNNING} sequences run at once")
        self._require_room(len(self.cached.ids) + 1 + tokens)
        return self._measure(1, tokens, sequences)

    def _measure(self, read: int, written: int, sequences: int) -> Speed:
        model, ops = self.model, self.model.engine.model.ops
        tokens, rates, steps, seconds = (written or read) * sequences, [], Counter[str](), 0.0
        for _ in range(self.repeats):
            model.engine.forget()
            model.engine.remember(self.cached)
            prompts = [[*self.cached.ids, *self._random_ids(read)] for _ in range(sequences)]
            streams = [model.stream(ids, max_tokens=written or 1, ignore_eos=True, seed=0) for ids in prompts]
            ops.profile = steps if self.profile else None
            started = time.perf_counter()
            for stream in streams:
                for _ in stream:
                    pass
            elapsed, ops.profile = time.perf_counter() - started, None
            rates.append(tokens / elapsed)
            seconds += elapsed
        if steps:
            steps["Python and sampling"] = round(seconds * 1e9) - steps.total()
        shares = {label: nanoseconds / 1e6 / tokens / self.repeats for label, nanoseconds in steps.most_common()}
        return Speed(statistics.median(rates), shares)

    def _random_ids(self, count: int) -> list[int]:
        return self.random.choices(range(min(self.model.tokenizer.size, self.model.config.vocab_size)), k=count)

    def _require_room(self, tokens: int) -> None:
        if tokens > self.model.context:
            raise RushlightError(f"the benchmark needs {tokens} tokens, but the context holds {self.model.context}")
