"""Smaller weights: the block encoders, calibration on text, and the choice of a type for each tensor."""

from dataclasses import replace

from rushlight.core.checkpoint import Checkpoint
from rushlight.core.models.families import configure
from rushlight.core.quant.encode import converted
from rushlight.core.quant.presets import FLOATS, matrices, plan_for, preset_name
from rushlight.core.quant.workers import Workers
from rushlight.errors import log

__all__ = ["quantize_checkpoint", "warn_of_second_rounding"]


def quantize_checkpoint(checkpoint: Checkpoint, type_name: str, threads: int | None = None) -> Checkpoint:
    """The model as `quantize --type` would write it. Rows are encoded as they are read, and an adapter stays apart."""
    plan, workers = plan_for(checkpoint.tensors, configure(checkpoint), preset_name(type_name)), Workers(threads)
    warn_of_second_rounding(checkpoint)
    if plan.fallbacks:
        log.warning(
            "%d matrices have rows that do not fit their type's blocks, and get a larger one", len(plan.fallbacks)
        )
    tensors = {name: converted(name, tensor, plan.types[name], workers) for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def warn_of_second_rounding(checkpoint: Checkpoint) -> None:
    types = {checkpoint.tensors[name].type for name in matrices(checkpoint.tensors)}
    if found := {kind.name for kind in types if kind not in FLOATS}:
        log.warning(
            "the model is already quantized (%s): what that lost stays lost, so start from the original if you can",
            ", ".join(sorted(found)),
        )
