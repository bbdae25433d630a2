"""The operations that a backend provides. The forward pass is written against these and nothing else.

A backend owns its weights, cache pages and scratch memory, so `Rows`, `Matrix` and `Vector` are opaque. `Rows`
stands for one row of floats per token of a batch. Operations on rows may be called only inside a function given to
`Ops.compile`, because a backend may record them once and replay them for every later batch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from rushlight.core.cache import Cache, CacheShape
from rushlight.core.config import Activation
from rushlight.core.sampling import Candidates, Stage
from rushlight.core.tensors.tensor import Floats, Tensor

Rows: TypeAlias = Any
Matrix: TypeAlias = Any
Vector: TypeAlias = Any


@dataclass(frozen=True)
class Span:
    """One sequence's consecutive rows in a batch. They fill its cache from slot `cache.length` on."""

    cache: Cache
    count: int
    outputs: int  # how many of its last rows `Ops.outputs` keeps
    horizon: int = 0  # a row sees the slots up to its own, and also every slot below this one


@dataclass(frozen=True)
class Attention:
    shape: CacheShape
    layer: int  # within the cache
    heads: int
    scale: float
    window: int = 0
    cap: float = 0.0
    slopes: tuple[float, ...] = ()


class Program(Protocol):
    def __call__(self, spans: Sequence[Span], *inputs: Floats) -> Floats:
        """Run on one batch. The result may be scratch memory, valid until the backend next runs a program."""


class Ops(Protocol):
    name: str
    isa: str
    threads: int
    fingerprint: str  # cache pages mean the same to any backend that has the same one
    profile: Counter[str] | None  # while set, a backend that can adds up nanoseconds by kind of step in it

    def matrix(self, tensors: Sequence[Tensor], bias: Floats | None = None) -> Matrix:
        """Load weights whose outputs lie side by side. Tensors of rank 3 hold one matrix per expert."""

    def matrix_bytes(self, tensor: Tensor) -> int:
        """The memory that loading this tensor takes."""

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        """A function that gives some rows of a tensor, which stays in its file."""

    def vector(self, values: Floats) -> Vector: ...

    def new_cache(self, shape: CacheShape) -> Cache: ...

    def compile(self, function: Callable[..., Rows], *, fine: bool = False) -> Program:
        """`function` takes one `Rows` for each input array of the program.

        A backend may round the inputs of a product with quantized weights to 8 bits. In a fine program it keeps more.
        """

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """x @ matrix.T + bias."""

    def add(self, x: Rows, y: Rows, scale: float = 1.0) -> Rows:
        """scale * x + y."""

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]: ...

    def norm(self, x: Rows, weight: Vector, bias: Vector | None, eps: float, centred: bool) -> Rows:
        """RMSNorm, or LayerNorm when centred, of each run of columns as long as `weight`."""

    def rotate(self, x: Rows, turns: Rows, partners: tuple[int, ...]) -> Rows:
        """head * cos + head[partners] * sin for each head, where `turns` is [cos | sin], each as wide as a head."""

    def attend(self, q: Rows, k: Rows, v: Rows, attention: Attention) -> Rows:
        """Store k and v in each span's cache, then mix the values that each query sees."""

    def activate(self, x: Rows, activation: Activation, gated: bool) -> Rows:
        """f(x), or f(gate) * up when x is [gate | up]."""

    def cap(self, x: Rows, limit: float) -> Rows:
        """limit * tanh(x / limit)."""

    def mixture(self, x: Rows, scores: Rows, used: int, normalize: bool, expert: Callable[[Rows], Rows]) -> Rows:
        """The sum over each row's `used` best experts of softmax(scores) * expert(x).

        Inside `expert`, `linear` multiplies each row by its own expert's matrix.
        """

    def outputs(self, x: Rows) -> Rows:
        """Only the rows that the spans ask for."""

    def sample(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        """Run a sampler chain on one row of a program's result. What survives is valid until the next call."""
