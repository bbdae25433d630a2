"""The short causal convolution of recurrent layers."""

from dataclasses import dataclass

from rushlight.core.backends.state import Recurrent
from rushlight.core.layers.weights import RowFunction, Weights


@dataclass(frozen=True)
class CausalConv:
    """Each channel on its own, over the last `taps` tokens."""

    name: str
    channels: int
    taps: int

    def build(self, w: Weights) -> RowFunction:
        ops, weight = w.ops, w.vector(w.floats(f"{self.name}.weight", self.channels, self.taps).T)
        state = w.recurrent(Recurrent((self.taps - 1) * self.channels, self.channels))
        return lambda x: ops.conv1d(x, weight, state)
