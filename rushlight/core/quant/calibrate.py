"""Quantizes a model block by block, while text flows through the original and the quantized model side by side.

Each matrix sees the inputs that it will really get, damaged by the matrices before it, and aims at the outputs of
the original. So it first moves to make up for what it can of that damage, and is then rounded with error feedback.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rushlight.core.quant.calibration_ops import Named, WatchingOps
from rushlight.core.quant.encode import checked_floats, converted, encode
from rushlight.core.quant.gptq import Feedback, damped
from rushlight.core.quant.layerwise import Layerwise, Tensors
from rushlight.core.quant.presets import HEAD, TABLE, head_name, role
from rushlight.core.quant.spool import Spool
from rushlight.core.quant.workers import Workers
from rushlight.core.tensors.tensor import Bytes, Floats, Tensor, TensorType, row_bytes
from rushlight.errors import RushlightError

Progress = Callable[[str, int, int], None]  # the stage, the work done in it, and all of its work

DAMPING = 0.15  # far more than GPTQ's 0.01, which does no better on like text and much worse on other kinds
TABLE_DAMPING = 0.05  # for a table that is the head too
CORRECTION = 0.4  # of the least-squares move: all of it would fit the text too closely
PIECE_ROWS = 192
TABLE_WINDOWS = 16


@dataclass(frozen=True)
class Encoder:
    """What the stages of calibration share."""

    tensors: Tensors
    workers: Workers
    spool: Spool
    progress: Progress

    def covariance(self, x: Floats) -> Floats:
        covariance = self.workers.gram(x)
        if not np.isfinite(covariance.diagonal()).all():
            raise RushlightError("the model's activations are not finite on this text, so its weights may be damaged")
        return covariance

    def head_feedback(self, x: Floats, name: str) -> Feedback:
        return Feedback(damped(self.covariance(x), len(x), TABLE_DAMPING if name == TABLE else DAMPING))

    def encode(
        self,
        name: str,
        matrix: Tensor,
        kind: TensorType,
        feedback: Feedback | None,
        move: Callable[[Floats, slice], Floats] | None = None,
        expert: int | None = None,
    ) -> Tensor:
        """Encodes `matrix`, which is tensor `name` or one of its experts, and adds it to the spool."""
        result = np.empty((matrix.rows, row_bytes(kind, matrix.columns)), np.uint8)
        if feedback:
            feedback.prepare(kind)

        def encoded(piece: slice) -> Bytes:
            rows = checked_floats(name, matrix, matrix.read(piece.start, piece.stop), kind)
            if feedback is None:
                return encode(rows, kind, np.ones(matrix.columns, np.float32))
            return feedback.encode(rows + move(rows, piece) if move else rows, kind)

        self.workers.each(lambda piece: np.copyto(result[piece], encoded(piece)), matrix.rows, PIECE_ROWS)
        matrix.release()
        self.spool.add(name, self.tensors[name], kind, (expert or 0) * matrix.rows, result)
        return Tensor.from_bytes(kind, matrix.shape, result)


class _SideBySide(WatchingOps):
    """A stream's first half is the original model's, and its second half the quantized model's."""

    copies = 2

    def __init__(self, model: Layerwise, encoder: Encoder, types: dict[str, TensorType]) -> None:
        super().__init__(model, encoder.tensors)
        self.encoder, self.types = encoder, types
        self.residual: Floats  # the stream that the next result will join

    def add(self, x: Floats, y: Floats, scale: float = 1.0) -> Floats:
        self.residual = super().add(x, y, scale)
        return self.residual

    def product(self, x: Floats, matrices: Named) -> Floats:
        original, damaged = np.split(x, 2)
        quantized = replace(matrices, tensors=self.quantize(original, damaged, matrices.tensors))
        result = np.empty((len(x), matrices.outputs), np.float32)
        self.multiply(original, matrices, result[: len(original)])
        self.multiply(damaged, quantized, result[len(original) :])
        return result

    def quantize(self, original: Floats, damaged: Floats, matrices: dict[str, Tensor]) -> dict[str, Tensor]:
        if not matrices.keys() <= self.types.keys():
            return matrices
        product, missing = self.encoder.workers.product, original - damaged
        feedback = Feedback(damped(self.encoder.covariance(damaged), len(damaged), DAMPING))
        joins_residual = self._joins_residual(name := next(iter(matrices)))
        if joins_residual:
            missing = product(missing, matrices[name].floats().T)
            missing += self._drift()
        # By least squares, the matrix that makes from the damaged inputs what is missing from them, or from the sum.
        pull = product(missing.T, damaged)
        repair = (CORRECTION * np.linalg.solve(feedback.covariance, pull.T).T).astype(np.float32, order="C")
        del missing, pull

        def move(rows: Floats, piece: slice) -> Floats:
            return repair[piece] if joins_residual else rows @ repair

        return {
            name: self.encoder.encode(name, matrix, self.types[name], feedback, move, self.expert)
            for name, matrix in matrices.items()
        }

    def _joins_residual(self, name: str) -> bool:
        """Whether the product is added to the stream as it is, and so can also make up for the stream's own errors."""
        plain = self.model.config.residual == "pre" and "blk.0.post_attention_norm.weight" not in self.encoder.tensors
        return plain and role(name) in ("attn_output", "ffn_down")

    def _drift(self) -> Floats:
        """What the quantized stream lacks. A few tokens have huge activations, and are kept from outvoting the rest."""
        original, damaged = np.split(self.residual, 2)
        drift: Floats = original - damaged
        sizes = np.linalg.norm(drift, axis=1, keepdims=True) + np.float32(1e-30)
        drift *= np.minimum(1, 4 * np.median(sizes) / sizes)
        return drift


def calibrated(model: Layerwise, encoder: Encoder, types: dict[str, TensorType]) -> dict[str, Tensor]:
    """Every tensor of the quantized model. `types` names the matrices."""
    tensors, config, head = encoder.tensors, model.config, head_name(encoder.tensors, model.config)
    steps = config.layers + 2
    encoder.progress("calibrating", 0, steps)
    feedback = None
    if head == TABLE:
        few = Layerwise(model.ops, config, tensors, model.sample.thinned(TABLE_WINDOWS))
        feedback = encoder.head_feedback(few.head_inputs(tensors, few.final_stream(tensors)), TABLE)
    table = encoder.encode(TABLE, tensors[TABLE], types[TABLE], feedback)
    x = np.concatenate([model.embedded(tensors), model.embedded({**tensors, TABLE: table})])
    del table, feedback

    ops = _SideBySide(model, encoder, types)
    for index in range(config.layers):
        encoder.progress("calibrating", index + 1, steps)
        ops.residual = x
        x = model.block(tensors, index, ops)(x)
    if head == HEAD:
        original, damaged = np.split(model.head_inputs(tensors, x), 2)
        ops.quantize(original, damaged, {HEAD: tensors[HEAD]})
    encoder.progress("calibrating", steps, steps)
    unused = {name: converted(name, tensors[name], kind, encoder.workers) for name, kind in types.items()}
    return {**tensors, **unused, **encoder.spool.tensors}
