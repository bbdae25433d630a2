"""Times a model through its streams, so that sampling and decoding count as in `generate`."""

import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

from pydantic import NonNegativeInt, PositiveInt

from rushlight.api.generation.stream import Stream, start_stream
from rushlight.api.runtime import Runtime
from rushlight.api.settings import Settings
from rushlight.api.validation import validate
from rushlight.core.engine.engine import MAX_RUNNING, Engine
from rushlight.core.models.transformer import Transformer
from rushlight.errors import RushlightError

if TYPE_CHECKING:
    from rushlight.core.backends.native.backend import NativeOps

WARM_UP_TOKENS = 3


@dataclass(frozen=True)
class Speed:
    """How fast a model prefills, or how fast it decodes."""

    tokens_per_s: float  # of the median run
    # By kind of step, slowest first. It is empty unless the runs were profiled.
    milliseconds_per_token: dict[str, float]
    # On the processor, these are the steps between which its threads wait for one another.
    dispatches_per_token: float = 0.0
    # How long the calling thread works, where a GPU does the arithmetic.
    host_milliseconds_per_token: float | None = None


@dataclass(frozen=True)
class Benchmark:
    """A model's speeds, and what it ran on. A part that was skipped is None."""

    backend: str
    isa: str
    threads: int
    prefill: Speed | None
    decode: Speed | None


def benchmark(
    runtime: Runtime,
    prompt_tokens: int,
    gen_tokens: int,
    depth: int,
    sequences: int,
    repeats: int,
    profile: bool,
) -> Benchmark:
    """Time a prompt, and then `sequences` replies at once, each after `depth` cached tokens."""
    prompt_tokens = validate(NonNegativeInt, prompt_tokens, "prompt_tokens")
    gen_tokens = validate(NonNegativeInt, gen_tokens, "gen_tokens")
    depth = validate(NonNegativeInt, depth, "depth")
    sequences = validate(PositiveInt, sequences, "sequences")
    repeats = validate(PositiveInt, repeats, "repeats")
    if sequences > MAX_RUNNING:
        raise RushlightError(f"at most {MAX_RUNNING} sequences run at once")
    needed = depth + max(prompt_tokens, 1 + gen_tokens)
    if needed > runtime.context:
        raise RushlightError(
            f"the benchmark needs {needed} tokens, but the context holds {runtime.context}"
        )

    def measure(model: Transformer) -> Benchmark:
        if profile and model.ops.name == "numpy":
            raise RushlightError("a profile needs the native backend or a GPU")
        # An engine of its own has no speculation, and leaves the model's prefix cache alone.
        timer = _Timer(replace(runtime, engine=Engine(model)), depth, profile)
        prefill = None
        decode = None
        if prompt_tokens:
            if model.spec.experts:  # map every expert first, as in a model that is in use
                timer.measure(prompt_tokens, gen_tokens=0, sequences=1, repeats=1)
            prefill = timer.measure(prompt_tokens, gen_tokens=0, sequences=1, repeats=repeats)
        if gen_tokens:
            if model.ops.name == "native":
                timer.copy_weights()
            decode = timer.measure(1, gen_tokens, sequences, repeats)
        return Benchmark(model.ops.name, model.ops.isa, model.ops.threads, prefill, decode)

    return runtime.engine.exclusive(measure)


class _Run(NamedTuple):
    """How long one run took."""

    seconds: float
    host_seconds: float  # that the calling thread was at work


class _Timer:
    """Times runs on random tokens, after `depth` tokens that are already in the cache."""

    def __init__(self, runtime: Runtime, depth: int, profile: bool) -> None:
        self.runtime = runtime
        self.ops = runtime.engine.model.ops
        self.profile = profile
        self.random = random.Random(0)
        history = self._random_ids(depth + 1)
        self._stream(history, WARM_UP_TOKENS).result()  # also compiles and touches everything
        self.cached = runtime.engine.cached(history[:depth])

    def measure(self, prompt_tokens: int, gen_tokens: int, sequences: int, repeats: int) -> Speed:
        """Return the speed of decoding `gen_tokens`, or with none, of reading the prompt."""
        step_nanoseconds: Counter[str] = Counter()
        dispatches_before = self.ops.dispatches
        runs = []
        for _ in range(repeats):
            streams = self._start_streams(prompt_tokens, gen_tokens or 1, sequences)
            runs.append(self._time(streams, step_nanoseconds))

        run_tokens = (gen_tokens or prompt_tokens) * sequences
        all_tokens = run_tokens * repeats
        if step_nanoseconds:
            all_nanoseconds = round(1e9 * sum(run.seconds for run in runs))
            step_nanoseconds["Python and sampling"] = all_nanoseconds - step_nanoseconds.total()
        host_milliseconds = None
        if self.ops.name == "gpu":
            host_milliseconds = 1000 * sum(run.host_seconds for run in runs) / all_tokens
        return Speed(
            tokens_per_s=statistics.median(run_tokens / run.seconds for run in runs),
            milliseconds_per_token={
                label: nanoseconds / 1e6 / all_tokens
                for label, nanoseconds in step_nanoseconds.most_common()
            },
            dispatches_per_token=(self.ops.dispatches - dispatches_before) / all_tokens,
            host_milliseconds_per_token=host_milliseconds,
        )

    def copy_weights(self) -> None:
        """Have the native backend make the copy that it would make in a long reply."""
        loader = cast("NativeOps", self.ops).loader
        loader.is_hurried = True
        try:
            (stream,) = self._start_streams(prompt_tokens=1, gen_tokens=1, sequences=1)
            stream.result()
        finally:
            loader.is_hurried = False

    def _start_streams(self, prompt_tokens: int, gen_tokens: int, sequences: int) -> list[Stream]:
        """Queue the jobs of one run, with nothing in the cache but the first `depth` tokens."""
        engine = self.runtime.engine
        engine.forget()
        engine.remember(self.cached)
        history = self.cached.keys.tolist()
        prompts = [history + self._random_ids(prompt_tokens) for _ in range(sequences)]
        return [self._stream(ids, gen_tokens) for ids in prompts]

    def _time(self, streams: list[Stream], step_nanoseconds: Counter[str]) -> _Run:
        """Read the streams to their ends. A profile adds each step's time to `step_nanoseconds`."""
        if self.profile:
            self.ops.profile = step_nanoseconds
        started = time.perf_counter()
        host_started = time.thread_time()
        try:
            for stream in streams:
                for _ in stream:
                    pass
            return _Run(time.perf_counter() - started, time.thread_time() - host_started)
        finally:
            self.ops.profile = None

    def _stream(self, ids: list[int], gen_tokens: int) -> Stream:
        """Queue a job that writes exactly `gen_tokens`."""
        settings = Settings(max_tokens=gen_tokens, ignore_eos=True, seed=0)
        return start_stream(self.runtime, ids, settings)

    def _random_ids(self, count: int) -> list[int]:
        """Return ids that both the tokenizer and the model know."""
        vocab_size = min(self.runtime.tokenizer.size, self.runtime.spec.vocab_size)
        return self.random.choices(range(vocab_size), k=count)
