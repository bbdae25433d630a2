"""Loads weights from their file into panels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core.backends.native.compiler import Compiler
from rushlight.core.backends.native.kernels.decode import decode
from rushlight.core.backends.native.kernels.repack import repack
from rushlight.core.backends.native.layout import Layout, layout_for, runs_natively
from rushlight.core.backends.native.memory import Arena, round_up
from rushlight.core.backends.native.pool import Pool
from rushlight.core.tensors.tensor import SLAB_VALUES, Bytes, Floats, Tensor, TensorType, row_bytes
from rushlight.errors import log


@dataclass(frozen=True)
class Part:
    """Consecutive outputs of a matrix whose weights have one layout."""

    layout: Layout
    first_output: int
    data: Bytes  # [experts, panels, blocks, bytes of a block]
    bias: Floats  # [experts, outputs padded to whole panels]


@dataclass(frozen=True)
class Matrix:
    inputs: int
    outputs: int
    parts: list[Part]


class MatrixLoader:
    def __init__(self, compiler: Compiler, pool: Pool) -> None:
        self.compiler, self.pool = compiler, pool
        self.arena = Arena()
        self.widened: set[TensorType] = set()

    def layout(self, tensor: Tensor) -> Layout:
        return layout_for(tensor.type if runs_natively(tensor.type) else TensorType.F16, self.compiler.target)

    def nbytes(self, tensor: Tensor) -> int:
        layout = self.layout(tensor)
        return tensor.rows * -(-tensor.columns // layout.block) * layout.block_bytes // layout.panel

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        if not runs_natively(tensor.type):
            return tensor.take
        kernel = self.compiler.kernel(decode, kind=tensor.type, columns=tensor.columns)
        columns, size = tensor.columns, row_bytes(tensor.type, tensor.columns)

        def take(rows: list[int]) -> Floats:
            stored = np.ascontiguousarray(tensor.pick(rows))
            if stored.nbytes != len(rows) * size:
                raise ValueError("a row lies outside the tensor")
            out = np.empty((len(rows), columns), np.float32)
            kernel(len(rows), stored, out)
            return out

        return take

    def load(self, tensors: Sequence[Tensor], bias: Floats | None) -> Matrix:
        if len({(*tensor.shape[:-2], tensor.columns) for tensor in tensors}) != 1:
            raise ValueError("the tensors of one matrix must read the same inputs")
        # Neighbours share a part, and so one step, when the first of them ends on a whole panel.
        series: list[list[Tensor]] = []
        for before, tensor in zip([None, *tensors], tensors, strict=False):
            layout = self.layout(tensor)
            if before is None or self.layout(before) != layout or before.shape[-2] % layout.panel:
                series.append([])
            series[-1].append(tensor)
        parts, outputs = [], 0
        for members in series:
            parts.append(self._part(members, outputs, bias))
            outputs += sum(tensor.shape[-2] for tensor in members)
        return Matrix(tensors[0].columns, outputs, parts)

    def _part(self, tensors: list[Tensor], first_output: int, bias: Floats | None) -> Part:
        layout, columns = self.layout(tensors[0]), tensors[0].columns
        experts, outputs = tensors[0].rows // tensors[0].shape[-2], sum(tensor.shape[-2] for tensor in tensors)
        shape = experts, -(-outputs // layout.panel), -(-columns // layout.block), layout.block_bytes
        data = self.arena.take(int(np.prod(shape))).reshape(shape)
        slab, before = max(1, SLAB_VALUES // columns // layout.panel) * layout.panel, 0
        for tensor in tensors:
            rows = tensor.shape[-2]
            for expert in range(experts):
                for start in range(0, rows, slab):
                    stored = tensor.read(expert * rows + start, expert * rows + min(start + slab, rows))
                    self._repack(tensor, stored, layout, data[expert, (before + start) // layout.panel :])
                    tensor.release()
            before += rows
        own_bias = np.zeros((experts, round_up(outputs, layout.panel)), np.float32)
        if bias is not None:
            own_bias[:, :outputs] = bias[..., first_output : first_output + outputs]
        return Part(layout, first_output, data, own_bias)

    def _repack(self, tensor: Tensor, stored: Bytes, layout: Layout, panels: Bytes) -> None:
        if tensor.type != layout.type:
            if tensor.type not in self.widened:
                self.widened.add(tensor.type)
                log.warning("%s tensors have no kernel, so they are widened to 16 bits a weight", tensor.type.name)
            stored = tensor.decode(stored).astype(np.float16).view(np.uint8)
        blocks = panels.shape[1]
        whole = round_up(len(stored), layout.panel), row_bytes(layout.type, blocks * layout.block)
        if stored.shape != whole:
            stored = np.pad(stored, [(0, want - have) for want, have in zip(whole, stored.shape, strict=True)])
        stored, count = np.ascontiguousarray(stored), whole[0] // layout.panel
        if count > len(panels):
            raise ValueError("a tensor gave more rows than it was asked for")
        self.pool.run_items(self.compiler.kernel(repack, layout=layout), count, stored, panels, blocks)
