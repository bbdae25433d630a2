"""What a forward pass is given: some rows of each sequence, and the rows that the host makes from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rushlight.core.backends.ops import Ops, Rows
from rushlight.core.backends.state import State
from rushlight.core.tensors.tensor import Floats, Ints


@dataclass(frozen=True)
class SequenceInput:
    """One sequence's part in a pass, which runs its `rows`: from the end of its state up to `stop`."""

    state: State
    ids: Sequence[int]  # the whole sequence
    stop: int | None = None  # None is the end of `ids`
    outputs: int = 1  # results are wanted for this many of the last rows
    drafts: int = 0  # this many of the last rows may yet be rejected
    embeddings: Mapping[int, Floats] = field(default_factory=dict)  # [n, hidden] in place of n ids, by the first index
    bidirectional: Sequence[range] = ()  # rows that see one another; a pass has all of such a run or none
    token_types: Sequence[int] | None = None  # of the whole sequence, for BERT; 0 where not given
    positions: Ints | None = None  # [axes, rows], from the family; None is each row's index on every axis

    @property
    def rows(self) -> range:
        return range(self.state.length, len(self.ids) if self.stop is None else self.stop)

    def chunks(self, rows: int) -> "Iterator[SequenceInput]":
        """The same in passes of about so many rows. Commit each before asking for the next."""
        end = self.rows.stop
        while (start := self.state.length) < end:
            stop = min(end, start + rows)
            stop = next((run.stop for run in self.bidirectional if stop - 1 in run), stop)
            yield replace(self, stop=stop, outputs=max(0, stop - max(start, end - self.outputs)))


Input = Callable[[SequenceInput], Floats]  # rows that the host makes, such as RoPE's cos and sin


@dataclass(frozen=True)
class Pass:
    """A batch's inputs on the backend. A layer reads `p[input]`."""

    inputs: Mapping[Input, Rows]
    select: Callable[[Rows], Rows] = lambda rows: rows
    stored: dict[int, tuple[Rows, Rows]] = field(default_factory=dict)  # each layer's keys and values so far

    def __getitem__(self, which: Input) -> Rows:
        return self.select(self.inputs[which])

    def part(self, which: Input, columns: Callable[[Rows], Rows]) -> Rows:
        return self.select(columns(self.inputs[which]))

    def outputs(self, ops: Ops) -> "Pass":
        """For the layers that see only the rows that were asked for."""
        return replace(self, select=ops.outputs)
