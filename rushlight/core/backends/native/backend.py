"""`Ops` on compiled kernels. `core/backends/ops.py` says what each operation means.

An operation computes nothing when it is called. It checks its shapes, and adds its kernel calls to
the recording that is being made.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from rushlight.core.backends.formula import Formula, traced
from rushlight.core.backends.native.kernels import (
    attention,
    encode,
    experts,
    matmul,
    recurrent,
    rows,
    sparse,
)
from rushlight.core.backends.native.layout import InputFormat
from rushlight.core.backends.native.matrices import Matrix, MatrixLoader, Part
from rushlight.core.backends.native.planning import AttentionPlan
from rushlight.core.backends.native.pool import pool_for
from rushlight.core.backends.native.program import Batch, NativeProgram, Routes
from rushlight.core.backends.native.recording import Argument, Rows, RowSet, Scratch
from rushlight.core.backends.native.sampler import Sampler
from rushlight.core.backends.ops import FAR, Program, Recurrence, Routing, Scoring, Selection
from rushlight.core.backends.paged import HostMemory, PagedState
from rushlight.core.backends.state import MAX_DRAFTS, KVRef, Recurrent, RecurrentRef, StateLayout
from rushlight.core.jit.compiler import Kernel, Source, compiler_for
from rushlight.core.jit.memory import allocate_returnable
from rushlight.core.jit.target import choose_target
from rushlight.core.sampling import Candidates, Stage
from rushlight.core.tensors.decoding import grid_words
from rushlight.core.tensors.tensor import Floats, Tensor


class NativeOps:
    name = "native"

    # These are set while a program is being recorded.
    _batch: Batch
    _high_precision: bool

    def __init__(self, threads: int, isa: str | None = None) -> None:
        self.compiler = compiler_for(choose_target(isa))
        self.isa = self.compiler.target.isa
        self.fingerprint = self.compiler.fingerprint
        self.threads = threads
        self.pool = pool_for(self.compiler, threads)
        self.loader = MatrixLoader(self.compiler, self.pool)
        self.profile: Counter[str] | None = None
        self._samplers: dict[int, Sampler] = {}  # by the size of the vocabulary
        self._scratch: Scratch = WeakValueDictionary()

    @property
    def dispatches(self) -> int:
        return self.pool.steps_run

    # Weights, states and programs

    def matrix(self, tensors: Mapping[str, Tensor], bias: Floats | None = None) -> Matrix:
        return self.loader.load(list(tensors.values()), bias)

    def plan_memory(self, tensors: Sequence[Tensor]) -> int:
        needed = self.loader.plan(tensors)
        self.loader.compile_ahead(tensors)
        return needed

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        return self.loader.table(tensor)

    def vector(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def new_state(self, layout: StateLayout) -> PagedState:
        return PagedState(layout, HostMemory(layout, allocate_returnable))

    def compile(self, function: Callable[..., Rows], *, high_precision: bool = False) -> Program:
        def record(batch: Batch) -> Rows:
            self._batch = batch
            self._high_precision = high_precision
            try:
                return function(*batch.inputs)
            finally:
                del self._batch  # it holds the weights, which must go when their program does

        return NativeProgram(self.pool, self.loader, self._scratch, record, lambda: self.profile)

    def _by_row(
        self, source: Source, row_set: RowSet, *arguments: Argument, **constants: object
    ) -> None:
        """Record a call of a kernel whose item is one row."""
        kernel = self.compiler.kernel(source, **constants)
        self._batch.add_by_row(source.__name__, row_set, kernel, *arguments)

    # Matrix products

    def linear(self, x: Rows, matrix: Matrix, routes: Routes | None = None) -> Rows:
        """Record a product. `routes` is not needed, as dispatched rows know their experts."""
        self._batch.matrices.append(matrix)
        product = self._product(x, matrix)
        is_quantized = all(part.layout.quantized for part in matrix.parts)
        if not (self._high_precision and is_quantized):
            return product

        # A second product makes up for what rounding the inputs to 8 bits lost.
        lost = Rows.new(x.row_set, x.width)
        self._by_row(encode.rounding_error, x.row_set, x, lost, columns=x.width)
        unbiased = [replace(part, bias=np.zeros_like(part.bias)) for part in matrix.parts]
        correction = self._product(lost, replace(matrix, parts=unbiased))
        return self.add(product, correction)

    def linear_by_head(self, x: Rows, matrix: Matrix) -> Rows:
        (part,) = matrix.parts
        heads, panels = part.addresses.shape
        form = part.layout.inputs
        _require(x.width == heads * matrix.inputs, "linear_by_head")

        encoded = Rows.new(x.row_set, heads * form.row_words(matrix.inputs))
        self._by_row(
            encode.encode_heads, x.row_set, x, encoded, heads, columns=matrix.inputs, form=form
        )
        padded_outputs = panels * part.layout.panel
        out = Rows.new(x.row_set, heads * padded_outputs)
        self._multiply(encoded, part, out, heads)
        if padded_outputs == matrix.outputs:
            return out
        return self._slice_heads(out, heads, 0, matrix.outputs)

    def _product(self, x: Rows, matrix: Matrix) -> Rows:
        """Encode the inputs once for each format that the parts take, and multiply by each part."""
        _require(x.width == matrix.inputs, "linear")
        encoded: dict[InputFormat, Rows] = {}
        for form in dict.fromkeys(part.layout.inputs for part in matrix.parts):
            encoded[form] = Rows.new(x.row_set, form.row_words(x.width))
            self._by_row(
                encode.encode_inputs, x.row_set, x, encoded[form], columns=x.width, form=form
            )

        # The parts go in order, since one's last panel may run over into the next one's outputs.
        out = Rows.new(x.row_set, matrix.outputs)
        for part in matrix.parts:
            _require(len(part.addresses) >= x.row_set.experts, "linear")
            part_out = out.columns(part.first_output, matrix.outputs - part.first_output)
            self._multiply(encoded[part.layout.inputs], part, part_out)
        self._batch.work_per_token += matrix.inputs * matrix.outputs
        return out

    def _multiply(self, encoded: Rows, part: Part, out: Rows, heads: int = 1) -> None:
        """Record the step that multiplies encoded rows by one part of a matrix."""
        layout = part.layout
        row_set = encoded.row_set
        panels_per_head = part.addresses.shape[1]
        panels = heads * panels_per_head
        label = f"matmul {layout.type.name} {part.blocks * layout.block} -> {panels * layout.panel}"
        kernel = self.compiler.kernel(matmul.matmul, layout=layout)
        self._batch.add_step(
            label,
            row_set.group_count,
            panels,
            kernel,
            row_set.groups,
            part.addresses,
            part.bias,
            grid_words(layout.type),
            panels,
            panels_per_head,
            part.blocks,
            encoded,
            out,
        )
        self._batch.kept_alive.append(part)

    # Operations on each row

    def add(self, x: Rows, y: Rows, scale: float = 1.0) -> Rows:
        _require(x.row_set is y.row_set and x.width == y.width, "add")
        out = Rows.new(x.row_set, x.width)
        self._by_row(rows.add, x.row_set, x, y, out, float(scale), width=x.width)
        return out

    def map(self, formula: Formula, *operands: Rows | Floats) -> Rows:
        (row_set,) = {x.row_set for x in operands if isinstance(x, Rows)}
        widths = []
        tables: list[Argument] = []
        for operand in operands:
            if isinstance(operand, Rows):
                widths.append(operand.width)
                tables.append(operand)
            else:
                widths.append(operand.size)
                tables += [operand, 0]  # a vector is a table whose stride is 0
        _require(len(operands) <= rows.MAX_OPERANDS and set(widths) <= {1, max(widths)}, "map")

        out = Rows.new(row_set, max(widths))
        tables += [out] * (rows.MAX_OPERANDS - len(operands))  # these are never read
        term = traced(formula, len(operands))
        self._by_row(rows.elementwise, row_set, *tables, out, term=term, widths=tuple(widths))
        return out

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        _require(sum(widths) == x.width, "split")
        return [x.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def split_heads(self, x: Rows, heads: int, widths: Sequence[int]) -> list[Rows]:
        _require(heads * sum(widths) == x.width, "split_heads")
        return [
            self._slice_heads(x, heads, sum(widths[:index]), width)
            for index, width in enumerate(widths)
        ]

    def _slice_heads(self, x: Rows, heads: int, first: int, width: int) -> Rows:
        """Return a copy of `width` columns of each head, from its column `first` on."""
        out = Rows.new(x.row_set, heads * width)
        source = x.columns(first, x.width - first)
        head_width = x.width // heads
        self._by_row(rows.copy_heads, x.row_set, source, out, heads, head_width, width, width=width)
        return out

    def concat(self, parts: Sequence[Rows], heads: int = 1) -> Rows:
        row_set = parts[0].row_set
        out = Rows.new(row_set, sum(part.width for part in parts))
        head_width = out.width // heads
        first = 0
        for part in parts:
            _require(part.row_set is row_set and part.width % heads == 0, "concat")
            width = part.width // heads
            destination = out.columns(first, out.width - first)
            self._by_row(
                rows.copy_heads, row_set, part, destination, heads, width, head_width, width=width
            )
            first += width
        return out

    def norm(
        self, x: Rows, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool
    ) -> Rows:
        if bias is None:
            bias = np.zeros_like(weight)
        _require(x.width % len(weight) == 0 and bias.shape == weight.shape, "norm")
        out = Rows.new(x.row_set, x.width)
        arguments = (x, out, weight, bias, float(eps), x.width)
        self._by_row(rows.norm, x.row_set, *arguments, size=len(weight), layer_norm=layer_norm)
        return out

    def rotate(self, x: Rows, cos_sin: Rows, partners: tuple[int, ...]) -> Rows:
        _require(x.width % len(partners) == 0 and cos_sin.width == 2 * len(partners), "rotate")
        out = Rows.new(x.row_set, x.width)
        self._by_row(rows.rotate, x.row_set, x, cos_sin, out, x.width, partners=partners)
        return out

    # Attention

    def store_kv(self, k: Rows, v: Rows | None, cache: KVRef) -> None:
        spec = cache.spec
        _require(k.width == spec.heads * spec.key_dim, "store_kv")
        if v is None:
            _require(spec.values_in_keys and spec.value_dim <= spec.key_dim, "store_kv")
            v = k  # which the kernel does not read
        else:
            _require(not spec.values_in_keys and v.width == spec.heads * spec.value_dim, "store_kv")
        self._use_state(cache.layout, k, v)

        plan = self._batch.attention_plan(k.row_set, spec.window)
        heads = _heads(k, cache)
        self._by_row(attention.store, k.row_set, plan.header, k, v, cache.offset, heads=heads)

    def attend(
        self, q: Rows, cache: KVRef, scoring: Scoring, selection: Selection | None = None
    ) -> Rows:
        if q.row_set is self._batch.outputs and selection is None:
            self._use_state(cache.layout)
        else:
            self._use_state(cache.layout, q)
        heads = _heads(q, cache)
        for by_head in scoring.alibi_slopes, scoring.sinks, scoring.distance_bias:
            _require(len(by_head) in (0, heads.count), "attend")
        plan = self._batch.attention_plan(q.row_set, cache.spec.window, scoring.local)
        plan.partial_row_bytes = max(plan.partial_row_bytes, 4 * heads.partial_row_floats)

        if selection:
            self._select_blocks(selection, cache)
        self._make_partials(q, cache, scoring, plan, is_sparse=selection is not None)

        out = Rows.new(q.row_set, heads.count * cache.spec.value_dim)
        sinks = np.array(scoring.sinks, np.float32)
        has_sinks = bool(scoring.sinks)
        self._by_row(
            attention.finish, q.row_set, plan.header, out, sinks, heads=heads, has_sinks=has_sinks
        )
        return out

    def _make_partials(
        self, q: Rows, cache: KVRef, scoring: Scoring, plan: AttentionPlan, is_sparse: bool
    ) -> None:
        """Record attention's main step, which leaves its results in the plan's memory."""
        spec = cache.spec
        distance_bias = np.array(scoring.distance_bias, np.float32)
        if scoring.distance_bias:
            margins = (attention.BIAS_MARGIN, attention.BIAS_MARGIN)
            distance_bias = np.pad(distance_bias, [(0, 0), margins], mode="edge")
        kernel = self.compiler.kernel(
            attention.attend,
            heads=_heads(q, cache),
            softcap=float(scoring.softcap),
            alibi=bool(scoring.alibi_slopes),
            bias_count=distance_bias.shape[-1],
            sparse=is_sparse,
            chunked=scoring.chunked,
            past_only=scoring.past_only,
        )
        self._batch.add_step(
            "attention",
            plan.header,  # whose first word counts the tasks
            spec.heads,
            kernel,
            plan.header,
            q,
            cache.offset,
            min(spec.window or FAR, FAR),
            scoring.rows_ahead(spec.window),
            float(scoring.scale),
            np.array(scoring.alibi_slopes, np.float32),
            distance_bias,
        )

    def _select_blocks(self, selection: Selection, cache: KVRef) -> None:
        """Record the step that writes sparse attention's masks.

        It is a step of its own, since a row reads the keys that the rows before it have stored.
        """
        q = selection.queries
        keys = selection.keys
        self._use_state(keys.layout, q)
        has_no_windows = keys.spec.window == cache.spec.window == 0
        _require(keys.spec.heads == 1 and has_no_windows, "sparse attention")

        plan = self._batch.attention_plan(q.row_set, window=0)
        plan.sparse = True
        kernel = self.compiler.kernel(
            sparse.select_blocks, heads=_heads(q, keys), sparsity=selection.sparsity
        )
        self._batch.add_step(
            "select blocks", q.row_set.count, 1, kernel, plan.header, q, keys.offset
        )

    def _use_state(self, layout: StateLayout, *operands: Rows) -> None:
        """Note that the program runs on states of this layout, with a token for each row."""
        _require(self._batch.layout in (None, layout), "one program's states")
        _require(all(x.row_set is self._batch.tokens for x in operands), "a layer with a state")
        self._batch.layout = layout

    # Recurrent layers

    def conv1d(self, x: Rows, weight: Floats, state: RecurrentRef, dilation: int = 1) -> Rows:
        self._use_state(state.layout, x)
        taps, channels = weight.shape
        reach = (taps - 1) * dilation
        _require(x.width == channels, "conv1d")
        _require(state.spec == Recurrent(reach * channels, channels), "conv1d")

        out = Rows.new(x.row_set, channels)
        parts = channels // recurrent.conv_columns(channels)
        kernel = self.compiler.kernel(
            recurrent.conv1d, channels=channels, taps=taps, dilation=dilation
        )
        self._by_sequence("conv1d", parts, kernel, state, x, out, weight)
        return out

    def scan(
        self, q: Rows, k: Rows, v: Rows, g: Rows, beta: Rows, heads: Recurrence, state: RecurrentRef
    ) -> Rows:
        self._use_state(state.layout, q, k)
        _require((k.width, v.width, g.width, beta.width) == heads.widths, "scan")
        _require(q.width == k.width and heads.value_heads % heads.key_heads == 0, "scan")
        _require(state.spec == Recurrent(heads.key_dim * v.width, sum(heads.widths)), "scan")

        out = Rows.new(q.row_set, v.width)
        columns = recurrent.scan_columns(heads, self.compiler.target.lanes)
        kernel = self.compiler.kernel(recurrent.scan, heads=heads, columns=columns)
        inputs = self.concat([k, v, g, beta])
        self._by_sequence("scan", v.width // columns, kernel, state, q, inputs, out)
        return out

    def _by_sequence(
        self, label: str, parts: int, kernel: Kernel, state: RecurrentRef, *operands: Argument
    ) -> None:
        """Record a recurrent kernel's step, which has `parts` items for each sequence."""
        plan = self._batch.recurrent_plan.header  # whose first word counts the sequences
        journal_offset = MAX_DRAFTS * state.input_offset
        arguments = (plan, *operands, state.offset, journal_offset)
        self._batch.add_step(label, plan, parts, kernel, *arguments)

    # Mixtures of experts

    def route(
        self,
        logits: Rows,
        routing: Routing,
        bias: Floats | None = None,
        scales: Floats | None = None,
    ) -> Routes:
        count = logits.width
        constants = {"experts": count, "routing": routing, "biased": bias is not None}
        if bias is None:
            bias = np.zeros(count, np.float32)
        if scales is None:
            scales = np.ones(count, np.float32)
        _require(len(bias) == len(scales) == count, "route")
        _require(1 <= routing.used <= count and count % routing.groups == 0, "route")

        routes = self._batch.routes(logits.row_set, count, routing.used)
        arguments = (logits, bias, scales, routes.chosen, routes.weights)
        self._by_row(experts.choose, logits.row_set, *arguments, **constants)
        self._batch.add_step(
            "sort_pairs",
            np.ones(1, np.int64),  # one item sorts them all
            1,
            self.compiler.kernel(experts.sort_pairs, experts=count, used=routing.used),
            routes.rows.count,
            routes.chosen,
            routes.pairs.count,
            routes.pairs.group_count,
            routes.pairs.groups,
            routes.places,
            routes.source_rows,
        )
        return routes

    def dispatch(self, x: Rows, routes: Routes) -> Rows:
        _require(x.row_set is routes.rows, "dispatch")
        return self._gather(x, routes.source_rows, routes.pairs)

    def combine(self, y: Rows, routes: Routes) -> Rows:
        _require(y.row_set is routes.pairs, "combine")
        out = Rows.new(routes.rows, y.width)
        arguments = (y, routes.places, routes.weights, out)
        self._by_row(experts.combine, routes.rows, *arguments, width=y.width, used=routes.used)
        return out

    def _gather(self, x: Rows, source_rows: Argument, row_set: RowSet) -> Rows:
        """Return new rows, each a copy of the row of x that `source_rows` names."""
        out = Rows.new(row_set, x.width)
        self._by_row(rows.gather, row_set, x, source_rows, out, width=x.width)
        return out

    # Results

    def outputs(self, x: Rows) -> Rows:
        _require(x.row_set is self._batch.tokens, "outputs")
        return self._gather(x, self._batch.output_rows, self._batch.outputs)

    def read(self, result: Floats) -> Floats:
        return result

    def sample(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        vocab_size = len(logits)
        if vocab_size not in self._samplers:
            self._samplers[vocab_size] = Sampler(self.compiler, vocab_size)
        return self._samplers[vocab_size](logits, chain, history)


def _heads(x: Rows, cache: KVRef) -> attention.Heads:
    """Return the sizes of attention between a cache and rows of queries or keys."""
    spec = cache.spec
    _require(x.width % (spec.heads * spec.key_dim) == 0, "attention")
    count = x.width // spec.key_dim
    return attention.Heads(count, replace(spec, window=0), cache.layout.cache_type)


def _require(condition: bool, operation: str) -> None:
    """Raise unless shapes agree, since kernels trust their arguments."""
    if not condition:
        raise ValueError(f"the shapes given to {operation} do not agree")
