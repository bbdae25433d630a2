"""Named tensors as the two kinds of layer that hold weights. Every shape is checked here, before a kernel sees it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rushlight.core.backends.ops import Matrix, Ops, Rows, Vector
from rushlight.core.config import Config
from rushlight.core.tensors.tensor import Floats, Tensor
from rushlight.errors import RushlightError


@dataclass(frozen=True)
class Linear:
    ops: Ops
    matrix: Matrix
    adapter: tuple[Matrix, Matrix] | None = None  # LoRA's A and B, kept apart so that the base stays as stored

    def __call__(self, x: Rows) -> Rows:
        y = self.ops.linear(x, self.matrix)
        if self.adapter is None:
            return y
        narrow, widen = self.adapter
        return self.ops.add(y, self.ops.linear(self.ops.linear(x, narrow), widen))


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Vector | None  # a norm that the model lacks changes nothing
    bias: Vector | None
    eps: float
    centred: bool

    def __call__(self, x: Rows) -> Rows:
        return x if self.weight is None else self.ops.norm(x, self.weight, self.bias, self.eps, self.centred)


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`. A LoRA adapter adds `NAME.weight.lora_a` and a scaled `.lora_b`."""

    ops: Ops
    config: Config
    tensors: Mapping[str, Tensor]
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """`None` in the shape stands for any size."""
        tensor = self.tensors.get(self.prefix + name)
        if tensor is None:
            raise RushlightError(f"the model has no tensor {self.prefix}{name}")
        wrong_rank = len(tensor.shape) != len(shape)
        if wrong_rank or any(
            have < 1 or want not in (None, have) for have, want in zip(tensor.shape, shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise RushlightError(f"tensor {self.prefix}{name} has shape {list(tensor.shape)}, not [{wanted}]")
        return tensor

    def norm(self, name: str, width: int, *, required: bool = False) -> Norm:
        weight, bias = (
            self.ops.vector(self.tensor(key, width).floats()) if key in self or needed else None
            for key, needed in ((f"{name}.weight", required), (f"{name}.bias", False))
        )
        return Norm(self.ops, weight, bias, self.config.norm_eps, self.config.centred_norm)

    def linear(self, inputs: int, outputs: Mapping[str, int], experts: tuple[int, ...] = ()) -> Linear:
        """One product for all the named matrices, which read the same input."""
        tensors = [self.tensor(f"{name}.weight", *experts, rows, inputs) for name, rows in outputs.items()]
        return Linear(self.ops, self.ops.matrix(tensors, self._bias(outputs)), self._adapter(inputs, outputs))

    def _bias(self, outputs: Mapping[str, int]) -> Floats | None:
        if not any(f"{name}.bias" in self for name in outputs):
            return None
        parts = [
            self.tensor(f"{name}.bias", rows).floats() if f"{name}.bias" in self else np.zeros(rows, np.float32)
            for name, rows in outputs.items()
        ]
        return np.concatenate(parts)

    def _adapter(self, inputs: int, outputs: Mapping[str, int]) -> tuple[Matrix, Matrix] | None:
        narrow, widen, before = [], [], 0
        for name, rows in outputs.items():
            if f"{name}.weight.lora_a" in self:
                narrow.append(self.tensor(f"{name}.weight.lora_a", None, inputs).floats())
                own = self.tensor(f"{name}.weight.lora_b", rows, len(narrow[-1])).floats()
                widen.append(np.pad(own, ((before, sum(outputs.values()) - before - rows), (0, 0))))
            before += rows
        if not narrow:
            return None
        a, b = (self.ops.matrix([Tensor.from_floats(factor)]) for factor in (np.vstack(narrow), np.hstack(widen)))
        return a, b
