"""RMSNorm and LayerNorm."""

from dataclasses import dataclass

from rushlight.core.layers.weights import RowFunction, Weights


@dataclass(frozen=True)
class Norm:
    """Of each run of `width` columns, so one that is as wide as a head norms every head. It may have a bias."""

    name: str
    width: int
    eps: float
    layer_norm: bool = False

    def build(self, w: Weights) -> RowFunction:
        ops, weight = w.ops, w.vector(w.floats(f"{self.name}.weight", self.width))
        bias = w.vector(w.floats(f"{self.name}.bias", self.width)) if f"{self.name}.bias" in w else None
        return lambda x: ops.norm(x, weight, bias, self.eps, self.layer_norm)


def optional(norm: Norm | None, w: Weights) -> RowFunction:
    return norm.build(w) if norm else lambda x: x
