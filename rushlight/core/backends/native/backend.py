"""`Ops` on compiled kernels. Each operation checks its shapes and adds its kernel calls to a recording."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rushlight.core.backends.native.compiler import Source, compiler_for
from rushlight.core.backends.native.kernels import attention as attention_kernels
from rushlight.core.backends.native.kernels import experts, matmul, rows
from rushlight.core.backends.native.layout import InputFormat
from rushlight.core.backends.native.matrices import Matrix, MatrixLoader
from rushlight.core.backends.native.memory import allocate
from rushlight.core.backends.native.pool import pool_for
from rushlight.core.backends.native.program import Batch, NativeProgram
from rushlight.core.backends.native.recording import Argument, Extent, Rows
from rushlight.core.backends.native.sampler import Sampler
from rushlight.core.backends.native.target import choose_target
from rushlight.core.backends.ops import Attention, Program
from rushlight.core.cache import PAGE_SLOTS, Cache, CacheShape
from rushlight.core.config import Activation
from rushlight.core.sampling import Candidates, Stage
from rushlight.core.tensors.tensor import Floats, Tensor

NO_WINDOW = 1 << 30


def _require(condition: bool, operation: str) -> None:
    """Kernels trust their arguments."""
    if not condition:
        raise ValueError(f"the shapes given to {operation} do not agree")


class NativeOps:
    name = "native"

    def __init__(self, threads: int, isa: str | None = None) -> None:
        self.compiler = compiler_for(choose_target(isa))
        self.isa, self.fingerprint, self.threads = self.compiler.target.isa, self.compiler.fingerprint, threads
        self.pool = pool_for(self.compiler, threads)
        self.loader = MatrixLoader(self.compiler, self.pool)
        self.sampler = cache(partial(Sampler, self.compiler))
        self.profile: Counter[str] | None = None
        self.batch: Batch
        self.fine = False

    def matrix(self, tensors: Sequence[Tensor], bias: Floats | None = None) -> Matrix:
        return self.loader.load(tensors, bias)

    def matrix_bytes(self, tensor: Tensor) -> int:
        return self.loader.nbytes(tensor)

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        return self.loader.table(tensor)

    def vector(self, values: Floats) -> Floats:
        return np.array(values, np.float32)

    def new_cache(self, shape: CacheShape) -> Cache:
        return Cache(partial(allocate, PAGE_SLOTS * shape.slot_bytes))

    def compile(self, function: Callable[..., Rows], *, fine: bool = False) -> Program:
        def record(batch: Batch) -> Rows:
            self.batch, self.fine = batch, fine
            return function(*batch.inputs)

        return NativeProgram(self.pool, record, lambda: self.profile)

    def _by_row(self, source: Source, extent: Extent, *arguments: Argument, **constants: object) -> None:
        self.batch.by_row(source.__name__, extent, self.compiler.kernel(source, **constants), *arguments)

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._product(x, matrix)
        if not (self.fine and all(part.layout.quantized for part in matrix.parts)):
            return out
        lost = Rows.new(x.extent, x.width)
        self._by_row(matmul.rounding_error, x.extent, x, lost, columns=x.width)
        unbiased = [replace(part, bias=np.zeros_like(part.bias)) for part in matrix.parts]
        return self.add(out, self._product(lost, replace(matrix, parts=unbiased)))

    def _product(self, x: Rows, matrix: Matrix) -> Rows:
        _require(x.width == matrix.inputs, "linear")
        encoded: dict[InputFormat, Rows] = {}
        for form in dict.fromkeys(part.layout.inputs for part in matrix.parts):
            encoded[form] = Rows.new(x.extent, -(-x.width // form.run) * form.run_words)
            self._by_row(matmul.encode_inputs, x.extent, x, encoded[form], columns=x.width, form=form)
        out, groups = Rows.new(x.extent, matrix.outputs), x.extent.words[1:]
        for part in matrix.parts:  # in order, since each one's last panel may run over into the next one's outputs
            expert_count, panels, blocks, _ = part.data.shape
            _require(expert_count >= x.extent.experts, "linear")
            own = Rows(out.buffer, matrix.outputs - part.first_output, part.first_output)
            label = f"matmul {part.layout.type.name} {matrix.inputs} -> {panels * part.layout.panel}"
            kernel = self.compiler.kernel(matmul.matmul, layout=part.layout)
            arguments = groups[1:], part.data, part.bias, panels, blocks, encoded[part.layout.inputs], own
            self.batch.step(label, groups, panels, kernel, *arguments)
        self.batch.row_work += matrix.inputs * matrix.outputs
        return out

    def add(self, x: Rows, y: Rows, scale: float = 1.0) -> Rows:
        _require((x.extent, x.width) == (y.extent, y.width), "add")
        out = Rows.new(x.extent, x.width)
        self._by_row(rows.add, x.extent, x, y, out, float(scale), width=x.width)
        return out

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        _require(sum(widths) == x.width, "split")
        return [Rows(x.buffer, width, x.offset + sum(widths[:index])) for index, width in enumerate(widths)]

    def norm(self, x: Rows, weight: Floats, bias: Floats | None, eps: float, centred: bool) -> Rows:
        bias = np.zeros_like(weight) if bias is None else bias
        _require(x.width % len(weight) == 0 and bias.shape == weight.shape, "norm")
        out = Rows.new(x.extent, x.width)
        self._by_row(rows.norm, x.extent, x, out, weight, bias, float(eps), x.width, run=len(weight), centred=centred)
        return out

    def rotate(self, x: Rows, turns: Rows, partners: tuple[int, ...]) -> Rows:
        _require(x.width % len(partners) == 0 and turns.width == 2 * len(partners), "rotate")
        out = Rows.new(x.extent, x.width)
        self._by_row(rows.rotate, x.extent, x, turns, out, x.width, partners=partners)
        return out

    def attend(self, q: Rows, k: Rows, v: Rows, attention: Attention) -> Rows:
        shape, plan, layer = attention.shape, self.batch.plan, attention.layer
        heads = attention_kernels.Heads(attention.heads, shape.kv_heads, shape.head_dim, shape.type)
        _require(q.width == heads.count * heads.size and k.width == v.width == heads.kv_count * heads.size, "attend")
        _require(heads.count % heads.kv_count == 0 and 0 <= layer < shape.layers, "attend")
        _require(len(attention.slopes) in (0, heads.count) and q.extent is self.batch.tokens, "attend")
        plan.partial_bytes = max(plan.partial_bytes, 4 * heads.partial_floats)
        plan.page_bytes = max(plan.page_bytes, PAGE_SLOTS * shape.slot_bytes)
        self._by_row(attention_kernels.store, q.extent, plan.header, k, v, layer, heads=heads)
        kernel = self.compiler.kernel(
            attention_kernels.attend, heads=heads, cap=float(attention.cap), alibi=bool(attention.slopes)
        )
        window = attention.window if 0 < attention.window < NO_WINDOW else NO_WINDOW
        arguments = plan.header, q, layer, window, float(attention.scale), np.array(attention.slopes, np.float32)
        self.batch.step("attention", plan.header, heads.kv_count, kernel, *arguments)
        out = Rows.new(q.extent, q.width)
        self._by_row(attention_kernels.finish, q.extent, plan.header, out, heads=heads)
        return out

    def activate(self, x: Rows, activation: Activation, gated: bool) -> Rows:
        out = Rows.new(x.extent, x.width // 2 if gated else x.width)
        self._by_row(rows.activate, x.extent, x, out, width=out.width, activation=activation, gated=gated)
        return out

    def cap(self, x: Rows, limit: float) -> Rows:
        out = Rows.new(x.extent, x.width)
        self._by_row(rows.cap, x.extent, x, out, float(limit), width=x.width)
        return out

    def mixture(self, x: Rows, scores: Rows, used: int, normalize: bool, expert: Callable[[Rows], Rows]) -> Rows:
        _require(1 <= used <= scores.width, "mixture")
        pairs = self.batch.pairs(x.extent, scores.width, used)
        sizes = {"experts": scores.width, "used": used}
        self._by_row(experts.choose, x.extent, scores, pairs.chosen, pairs.shares, normalize=normalize, **sizes)
        arguments = x.extent.words, pairs.chosen, pairs.extent.words, pairs.places, pairs.sources
        kernel = self.compiler.kernel(experts.sort_pairs, **sizes)
        self.batch.step("sort_pairs", np.ones(1, np.int64), 1, kernel, *arguments)
        results = expert(self._gather(x, pairs.sources, pairs.extent))
        out = Rows.new(x.extent, results.width)
        self._by_row(experts.combine, x.extent, results, pairs.places, pairs.shares, out, width=out.width, used=used)
        return out

    def outputs(self, x: Rows) -> Rows:
        _require(x.extent is self.batch.tokens, "outputs")
        return self._gather(x, self.batch.output_rows, self.batch.outputs)

    def _gather(self, x: Rows, sources: Argument, extent: Extent) -> Rows:
        out = Rows.new(extent, x.width)
        self._by_row(rows.gather, extent, x, sources, out, width=x.width)
        return out

    def sample(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        return self.sampler(len(logits))(logits, chain, history)
