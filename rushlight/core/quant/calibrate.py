"""Quantizes a model layer by layer, while text flows through the original and the result together.

Each matrix sees the inputs that it will really get, changed by the matrices before it, and aims at
the outputs of the original. So it first moves to make up for what it can of that change, and is
then rounded by GPTQ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core.backends.ops import Rows
from rushlight.core.quant.calibration_ops import CalibrationOps, Product
from rushlight.core.quant.encode import checked_floats, converted, encode
from rushlight.core.quant.gptq import GPTQ, TRIES, damped
from rushlight.core.quant.layerwise import Layerwise, Tensors
from rushlight.core.quant.presets import HEAD, TABLE, head_name
from rushlight.core.quant.spool import Spool
from rushlight.core.quant.workers import STRIP_ROWS, Progress, Workers
from rushlight.core.quant.workspace import Workspace
from rushlight.core.tensors.tensor import Floats, Tensor, TensorType, row_bytes
from rushlight.errors import RushlightError

Correction = Callable[[Floats, slice], Floats]  # from rows and their place to what to add to them
RareExperts = dict[str, list[int]]  # by the name of their tensor

# GPTQ's own damping, 0.01, does no better on like text and much worse on other kinds.
DAMPING = 0.15
TABLE_DAMPING = 0.05  # for a table that is the head too
TABLE_WINDOWS = 12
MAX_CORRECTION_SHARE = 0.7  # of the least-squares move: all of it would fit the text too closely
MIN_EXPERT_TOKENS = 32  # an expert that fewer reach is rounded without feedback


@dataclass(frozen=True)
class Encoder:
    """Encodes a model's matrices into a spool."""

    tensors: Tensors
    workers: Workers
    spool: Spool
    progress: Progress

    def gptq_for(self, x: Floats, damping: float) -> GPTQ:
        """Return the encoder for matrices whose inputs are the rows of x."""
        hessian = self.workers.gram(x)
        if not np.isfinite(hessian.diagonal()).all():
            raise RushlightError(
                "the model's activations are not finite on this text, so its weights may be damaged"
            )
        return GPTQ(damped(hessian, len(x), damping), self.workers)

    def encode(
        self,
        name: str,
        matrix: Tensor,
        kind: TensorType,
        gptq: GPTQ | None,
        *,
        correction: Correction | None = None,
        expert: int | None = None,
        tries: int = TRIES,
    ) -> Tensor:
        """Return `matrix` encoded, and spool it. It is the tensor `name` or one of its experts."""
        result = np.empty((matrix.rows, row_bytes(kind, matrix.columns)), np.uint8)
        if gptq is not None:
            gptq.prepare(kind)

        def encode_piece(piece: slice) -> None:
            rows = checked_floats(name, matrix, matrix.read(piece.start, piece.stop), kind)
            if correction is not None:
                rows = rows + correction(rows, piece)
            if gptq is None:
                result[piece] = encode(rows, kind, np.ones(matrix.columns, np.float32))
            else:
                result[piece] = gptq.encode(rows, kind, tries)

        self.workers.for_each_slice(encode_piece, matrix.rows, STRIP_ROWS)
        matrix.release()
        first_row = (expert or 0) * matrix.rows
        self.spool.add(name, self.tensors[name], kind, first_row, result)
        return Tensor.from_bytes(kind, matrix.shape, result)


class _SideBySide(CalibrationOps):
    """Quantizes each matrix when its product is first needed.

    A stream's first half is the original model's, and its second half the quantized model's.
    """

    copies = 2

    def __init__(self, model: Layerwise, encoder: Encoder, types: dict[str, TensorType]) -> None:
        super().__init__(model)
        self.encoder = encoder
        self.types = types
        self.rare_experts: RareExperts = {}

    def prepare(self, product: Product, residual: Floats | None) -> Sequence[Tensors]:
        return product.tensors, self.quantize(product, residual)

    def quantize(self, product: Product, residual: Floats | None = None) -> Tensors:
        """Return a product's matrices, with those that take a new type encoded."""
        names = [name for name in product.tensors if name in self.types]
        _, quantized_x = np.split(product.x, 2)
        gptq = None
        correction = None
        if product.expert is not None and len(quantized_x) < MIN_EXPERT_TOKENS:
            for name in names:
                self.rare_experts.setdefault(name, []).append(product.expert)
        elif names:
            gptq = self.encoder.gptq_for(quantized_x, DAMPING)
            correction = self._correction(product, residual, gptq, self.types[names[0]])

        matrices = dict(product.tensors)
        for name in names:
            matrices[name] = self.encoder.encode(
                name,
                matrices[name],
                self.types[name],
                gptq,
                correction=correction,
                expert=product.expert,
            )
        return matrices

    def _correction(
        self, product: Product, residual: Floats | None, gptq: GPTQ, kind: TensorType
    ) -> Correction:
        """Return the move of a matrix's rows that makes up for the errors before it.

        Least squares finds the map from the quantized inputs to what is missing. That is missing
        from the inputs themselves; or, if the product joins a residual, from that whole sum.
        """
        original_x, quantized_x = np.split(product.x, 2)
        if residual is None:
            missing = original_x - quantized_x
        else:
            missing = _drift(residual) + self._product_of_difference(product)

        correlations = self.encoder.workers.product(missing.T, quantized_x)
        tokens, columns = quantized_x.shape
        repair = _correction_share(columns / tokens) * gptq.solve(correlations, kind)
        if residual is None:  # it is [inputs, inputs]
            return lambda rows, piece: rows @ repair
        return lambda rows, piece: repair[piece]  # it is [outputs, inputs], as the matrix is

    def _product_of_difference(self, product: Product) -> Floats:
        """Return what the quantized inputs lose of the original matrix's outputs."""
        backend = self.backend
        matrix = backend.matrix(product.tensors, None)

        def multiply(original: Rows, quantized: Rows) -> Rows:
            return backend.linear(backend.add(quantized, original, scale=-1), matrix)

        return self.model.by_window(multiply)(*np.split(product.x, 2))


def _correction_share(columns_per_token: float) -> float:
    """Return how much of the least-squares move to take.

    With few tokens for each column, damping has already shrunk the move, so more of it is taken.
    """
    return min(MAX_CORRECTION_SHARE, 0.3 + 3.2 * columns_per_token)


def _drift(residual: Floats) -> Floats:
    """Return what the quantized half of a stream lacks."""
    original, quantized = np.split(residual, 2)
    return tempered(original - quantized)


def tempered(rows: Floats) -> Floats:
    """Return rows with the few huge ones scaled down, so that they do not outvote the rest."""
    if len(rows) == 0:
        return rows
    lengths = np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-30)
    result: Floats = rows * np.minimum(1, 4 * np.median(lengths) / lengths)
    return result


def calibrated(
    model: Layerwise,
    encoder: Encoder,
    types: dict[str, TensorType],
    workspace: Workspace | None = None,
) -> tuple[dict[str, Tensor], RareExperts]:
    """Return every tensor of the quantized model, and the experts that too little text reached.

    `types` has the type of each matrix. A workspace keeps each layer as it is done, and gives back
    those of an earlier run.
    """
    tensors = encoder.tensors
    spool = encoder.spool
    ops = _SideBySide(model, encoder, types)
    layers = len(model.spec.layers)
    steps = layers + 2  # with the table and the head

    x, layers_done = _resume_or_start(ops, workspace, steps)
    for index in range(layers_done, layers):
        encoder.progress("calibrating", index + 1, steps)
        x = ops.layer(tensors, index)(x)
        if workspace is not None:
            notes = {"layers": index + 1, "rare": ops.rare_experts, "spooled": list(spool.tensors)}
            workspace.save_layer(spool, x, notes)

    if head_name(tensors, model.spec) == HEAD:
        ops.quantize(Product(model.head_inputs(tensors, x), {HEAD: tensors[HEAD]}, bias=None))
    encoder.progress("calibrating", steps, steps)

    result = {**tensors, **spool.tensors}
    for name, kind in types.items():
        if name not in spool.tensors:  # the text never reached it
            result[name] = converted(name, tensors[name], kind, encoder.workers)
    return result, ops.rare_experts


def _resume_or_start(
    ops: _SideBySide, workspace: Workspace | None, steps: int
) -> tuple[Floats, int]:
    """Return the stream to go on from, and the number of layers that are behind it."""
    encoder = ops.encoder
    saved = workspace.last_layer(encoder.spool) if workspace else None
    if saved is None:
        encoder.progress("calibrating", 0, steps)
        return _first_stream(ops.model, encoder, ops.types[TABLE]), 0

    stream, notes = saved
    ops.rare_experts = notes["rare"]
    for name in notes["spooled"]:
        encoder.spool.reserve(name, encoder.tensors[name], ops.types[name])
    return stream, notes["layers"]


def _first_stream(model: Layerwise, encoder: Encoder, kind: TensorType) -> Floats:
    """Quantize the table of embeddings, and return both models' stream before the first layer."""
    tensors = encoder.tensors
    gptq = None
    if head_name(tensors, model.spec) == TABLE:  # it is rounded as a head, on the original's inputs
        thinned = Layerwise(model.ops, model.spec, model.sample.thinned(TABLE_WINDOWS))
        head_inputs = thinned.head_inputs(tensors, thinned.final_stream(tensors))
        gptq = encoder.gptq_for(head_inputs, TABLE_DAMPING)
    table = encoder.encode(TABLE, tensors[TABLE], kind, gptq)
    return np.concatenate([model.embedded(tensors), model.embedded({**tensors, TABLE: table})])
