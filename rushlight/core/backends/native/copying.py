"""Replaces a program's mapped weights by interleaved copies, a few at each step of decode.

A copy takes as long as twenty steps or more, and saves about a tenth of each later one. So a short
reply is better off without it, and a long one should not stop for it.
"""

from collections.abc import Sequence

from rushlight.core.backends.native.matrices import Matrix, MatrixLoader, has_room_to_copy
from rushlight.core.jit.memory import ceil_div
from rushlight.core.tensors.tensor import Tensor

STEPS_BEFORE_COPYING = 256
COMPILING_STEPS = 8  # in which other cores make the new kernels
COPYING_STEPS = 32


class GradualCopy:
    """The recording goes on with the mapped parts, which hold the same weights, until the end."""

    def __init__(self, loader: MatrixLoader, matrices: Sequence[Matrix]) -> None:
        self._loader = loader
        self._steps = 0
        self._tensors: list[Tensor] = []
        self._places: list[tuple[Matrix, int]] = []  # of the parts that are still to be copied
        for matrix in matrices:
            for index, part in enumerate(matrix.parts):
                if part.awaiting_copy:
                    self._tensors += part.awaiting_copy
                    self._places.append((matrix, index))
        if not has_room_to_copy(self._tensors):
            self._places = []
        self._parts_per_step = ceil_div(len(self._places), COPYING_STEPS)
        loader.compile_for_copies([matrix.parts[index] for matrix, index in self._places])

    def advance(self) -> bool:
        """Do one step's share. Return True once, when it is time to record the program again."""
        self._steps += 1
        if not self._places:
            return False
        if self._loader.is_hurried:
            self._parts_per_step = len(self._places)
        elif self._steps <= COMPILING_STEPS:
            return False

        for matrix, index in self._places[: self._parts_per_step]:
            matrix.parts[index] = self._loader.copied(matrix.parts[index])
        del self._places[: self._parts_per_step]
        if self._places:
            return False

        for tensor in self._tensors:
            tensor.release()
        return True
