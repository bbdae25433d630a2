"""A compiled function of rows. It is recorded on first use, and each call only replays it."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from rushlight.core.backends.native.copying import STEPS_BEFORE_COPYING, GradualCopy
from rushlight.core.backends.native.matrices import Matrix, MatrixLoader
from rushlight.core.backends.native.planning import AttentionPlan, RecurrentPlan
from rushlight.core.backends.native.pool import Pool
from rushlight.core.backends.native.recording import Recording, Rows, RowSet, Scratch
from rushlight.core.backends.ops import Span
from rushlight.core.backends.paged import Extent
from rushlight.core.backends.state import MAX_DRAFTS, StateLayout
from rushlight.core.tensors.tensor import Floats

MIN_CAPACITY = 256  # rows

# Multiply-adds before control returns to Python, where Ctrl-C takes effect.
WORK_BETWEEN_STOPS = 1 << 34
# What a step of several rows counts as, towards copying the weights. It gains so much more by that.
SEVERAL_ROWS_STEPS = 5


class Routes:
    """What an MoE layer keeps for each pair of a row and one of its chosen experts.

    `kernels/experts.py` fills in the arrays.
    """

    def __init__(self, rows: RowSet, experts: int, used: int) -> None:
        self.rows = rows
        self.used = used
        self.pairs = RowSet(rows.capacity * used, experts)
        self.chosen = np.zeros(self.pairs.capacity, np.int64)
        self.weights = np.zeros(self.pairs.capacity, np.float32)
        self.places = np.zeros(self.pairs.capacity, np.int64)
        self.source_rows = np.zeros(self.pairs.capacity, np.int64)


class Batch(Recording):
    """A recording, with the memory through which its steps learn about the batch."""

    def __init__(self, capacity: int, input_widths: list[int], threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.tokens = RowSet(capacity)
        self.outputs = RowSet(capacity)
        self.output_rows = np.zeros(capacity, np.int64)  # which of the tokens each output is
        self.inputs = [Rows.new(self.tokens, width) for width in input_widths]
        self.layout: StateLayout | None = None  # of the states that it reads and writes
        self.recurrent_plan = RecurrentPlan()
        self.kept_alive: list[object] = []  # memory that its steps reach only by address
        self.matrices: list[Matrix] = []  # that it multiplies by
        self.work_per_token = 1  # multiply-adds
        self._attention_plans: dict[tuple[RowSet, int, bool], AttentionPlan] = {}
        self._routes: dict[tuple[RowSet, int, int], Routes] = {}

    def attention_plan(self, rows: RowSet, window: int, local: bool = False) -> AttentionPlan:
        """Return the plan that all attention layers of one kind share, for tokens or outputs."""
        key = (rows, window, local)
        if key not in self._attention_plans:
            outputs_only = rows is self.outputs
            self._attention_plans[key] = AttentionPlan(window, local, self.threads, outputs_only)
        return self._attention_plans[key]

    def routes(self, rows: RowSet, experts: int, used: int) -> Routes:
        """Return routes that MoE layers take turns with, and so with their pairs' memory too."""
        key = (rows, experts, used)
        if key not in self._routes:
            self._routes[key] = Routes(rows, experts, used)
        return self._routes[key]

    def describe(
        self, spans: Sequence[Span], extents: Sequence[Extent], inputs: Sequence[Floats]
    ) -> None:
        """Write all that the steps read of one batch. `extents` are where it takes the states."""
        output_rows: list[int] = []
        row_count = 0
        for span in spans:
            if self.layout and span.state.layout is not self.layout:
                raise ValueError("a state belongs to another model")
            row_count += span.count
            output_rows += range(row_count - min(span.outputs, span.count), row_count)
        self.tokens.resize(row_count)
        self.outputs.resize(len(output_rows))
        self.output_rows[: len(output_rows)] = output_rows

        for plan in self._attention_plans.values():
            plan.write(spans)
        if self.layout and self.layout.floats:
            self.recurrent_plan.write(spans, extents)
        for rows, values in zip(self.inputs, inputs, strict=True):
            rows.array(row_count)[...] = values


class NativeProgram:
    """A `Program`. It is recorded again for a batch that outgrows its buffers, or new weights."""

    def __init__(
        self,
        pool: Pool,
        loader: MatrixLoader,
        scratch: Scratch,
        record: Callable[[Batch], Rows],
        current_profile: Callable[[], Counter[str] | None],
    ) -> None:
        self._pool = pool
        self._loader = loader
        self._scratch = scratch
        self._record = record
        self._current_profile = current_profile
        self._capacity = 0
        self._decode_steps = 0
        self._copy: GradualCopy | None = None

    def __call__(self, spans: Sequence[Span], *inputs: Floats) -> Floats:
        row_count = sum(span.count for span in spans)
        if self._capacity and row_count <= (1 + MAX_DRAFTS) * len(spans):
            self._count_decode_step(row_count)
        if row_count > self._capacity:
            self._record_for(row_count, inputs)
        extents = [span.state.begin(span.count, span.drafts) for span in spans]
        self._batch.describe(spans, extents, inputs)

        profile = self._current_profile()
        if profile is None:
            self._replay(row_count)
        else:
            self._replay_timed(profile)
        self._pool.steps_run += len(self._batch.steps)

        for span, extent in zip(spans, extents, strict=True):
            span.state.next = extent
        return self._result.array(self._result.row_set.count.item())

    def _count_decode_step(self, row_count: int) -> None:
        """Move to copied weights, once there have been enough steps."""
        self._decode_steps += 1 if row_count == 1 else SEVERAL_ROWS_STEPS
        if self._decode_steps <= STEPS_BEFORE_COPYING and not self._loader.is_hurried:
            return
        if self._copy is None:
            self._copy = GradualCopy(self._loader, self._batch.matrices)
        if self._copy.advance():
            self._capacity = 0  # so that it is recorded again

    def _record_for(self, row_count: int, inputs: Sequence[Floats]) -> None:
        """Record the function, with buffers for the next power of two of rows."""
        capacity = max(MIN_CAPACITY, 1 << (row_count - 1).bit_length())
        self._capacity = 0  # so that a recording which is interrupted is never replayed
        self._batch = Batch(capacity, [values.shape[1] for values in inputs], self._pool.threads)
        self._result = self._record(self._batch)
        kept = [*self._batch.inputs, self._result]
        self._step_addresses = self._batch.assemble(kept, self._scratch)
        self._capacity = capacity

    def _replay(self, row_count: int) -> None:
        addresses = self._step_addresses
        work = row_count * self._batch.work_per_token
        steps_between_stops = max(1, len(addresses) * WORK_BETWEEN_STOPS // work)
        self._pool.run([*addresses[:-1:steps_between_stops], addresses[-1]])

    def _replay_timed(self, profile: Counter[str]) -> None:
        """Stop after every step, and add its nanoseconds to the profile."""
        times = self._pool.run(self._step_addresses)
        for index, step in enumerate(self._batch.steps):
            profile[step.label] += times[index + 1] - times[index]
