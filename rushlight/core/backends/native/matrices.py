"""Readies weights for the matrix product.

Quantized rows can be multiplied where they lie in their file. All others are copied into panels.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rushlight.core.backends.native.kernels import matmul
from rushlight.core.backends.native.kernels.decode import decode
from rushlight.core.backends.native.kernels.interleave import expand, interleave
from rushlight.core.backends.native.kernels.repack import repack
from rushlight.core.backends.native.layout import InputFormat, Layout, expanded_format, layout_for
from rushlight.core.backends.native.pool import Pool
from rushlight.core.jit.compiler import Compiler, Recipe
from rushlight.core.jit.memory import Arena, address, ceil_div, round_up
from rushlight.core.machine import SMALL_BYTES, available_memory
from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.decoding import grid_words
from rushlight.core.tensors.tensor import (
    SLAB_VALUES,
    Bytes,
    Floats,
    Ints,
    StoredRows,
    Tensor,
    TensorType,
    row_bytes,
)
from rushlight.core.tensors.views import PLAIN_TYPES
from rushlight.errors import RushlightError

MAX_BYTES_COPIED_AT_ONCE = 256_000_000  # which takes a fraction of a second
# With more threads, a product keeps up with the memory in any layout, and fewer bytes are better.
MAX_COPYING_THREADS = 8


@dataclass(frozen=True)
class Part:
    """Consecutive outputs of a matrix, whose weights have one layout."""

    layout: Layout
    first_output: int
    blocks: int  # in a row
    addresses: Ints  # [experts, panels]
    memory: list[Bytes]  # what the addresses point into
    bias: Floats  # [experts, outputs padded to whole panels]
    awaiting_copy: Sequence[Tensor] = ()  # its tensors, while they are mapped only for a start


@dataclass(frozen=True)
class Matrix:
    """Loaded weights. A matrix that is fused from tensors of several types has several parts."""

    inputs: int
    outputs: int
    parts: list[Part]


class _OutliersError(Exception):
    """16-bit integers cannot hold both a run's outlier and the weights beside it."""


class MatrixLoader:
    """Loads the matrices of one model."""

    def __init__(self, compiler: Compiler, pool: Pool) -> None:
        self.compiler = compiler
        self.pool = pool
        self.arena = Arena()
        self.interleave = False
        self.interleave_later = False
        self.is_hurried = False  # then the later copy is made whole at the next step of decode
        self.expand_codebooks = False

    def plan(self, tensors: Sequence[Tensor]) -> int:
        """Choose which quantized weights to interleave. Return the bytes that loading will take.

        An interleaved copy decodes a little faster where cores are few, and checks drafts much
        faster. A small model gets one at once. A larger one starts mapped, and all but its experts
        are copied once it has decoded for a while. An expanded codebook type decodes two or three
        times as fast, which is worth half of the free memory.
        """
        choice = os.environ.get("RUSHLIGHT_WEIGHTS", "").lower()
        if choice in ("mapped", "copied"):
            self.interleave = self.expand_codebooks = choice == "copied"
            self.interleave_later = False
        elif choice:
            raise RushlightError(f"RUSHLIGHT_WEIGHTS is {choice!r}, and should be mapped or copied")
        else:
            has_few_threads = self.pool.threads <= MAX_COPYING_THREADS
            is_small = _total_bytes(tensors) <= MAX_BYTES_COPIED_AT_ONCE
            dense = [tensor for tensor in tensors if not _is_stacked(tensor)]
            self.interleave = is_small and has_room_to_copy(tensors)
            self.interleave_later = has_few_threads and has_room_to_copy(dense)
            self.expand_codebooks = has_few_threads and _has_room_to_expand(tensors)
        return sum(self._copy_bytes(tensor) for tensor in tensors)

    def compile_ahead(self, tensors: Sequence[Tensor]) -> None:
        """Set the other cores to compiling these tensors' products, the largest of the kernels."""
        self._compile_products(self._layout(tensor) for tensor in tensors)

    def compile_for_copies(self, parts: Sequence[Part]) -> None:
        """Do as `compile_ahead`, for parts that are about to be copied."""
        self._compile_products(replace(part.layout, interleaved=True) for part in parts)

    def copied(self, part: Part) -> Part:
        """Return a part interleaved, unless another program has had that done already."""
        if not part.awaiting_copy:
            return part
        layout = replace(part.layout, interleaved=True)
        unbiased = self._load_part(part.awaiting_copy, layout, part.first_output, None)
        return replace(unbiased, bias=part.bias)

    def load(self, tensors: Sequence[Tensor], bias: Floats | None) -> Matrix:
        """Return one matrix whose outputs are those of the tensors, side by side."""
        input_shapes = {(*tensor.shape[:-2], tensor.columns) for tensor in tensors}
        if len(input_shapes) != 1:
            raise ValueError("the tensors of one matrix must read the same inputs")
        parts = []
        outputs = 0
        for members in self._group_into_parts(tensors):
            layout = self._layout(members[0])
            arena_before = copy.copy(self.arena)
            try:
                part = self._load_part(members, layout, outputs, bias)
            except _OutliersError:
                # Float arithmetic loses nothing of the weights, at half the rate in prefill.
                self.arena = arena_before
                layout = replace(layout, inputs=InputFormat("floats"))
                part = self._load_part(members, layout, outputs, bias)
            if self._is_copied_later(members[0], layout):
                part = replace(part, awaiting_copy=members)
            parts.append(part)
            outputs += sum(map(_outputs, members))
        return Matrix(tensors[0].columns, outputs, parts)

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        """Return a function that decodes some rows of a tensor, which stays in its file."""
        if not _has_decode_kernel(tensor.type):
            return tensor.take
        columns = tensor.columns
        bytes_per_row = row_bytes(tensor.type, columns)
        kernel = self.compiler.kernel(decode, kind=tensor.type, columns=columns)

        def take(rows: list[int]) -> Floats:
            stored = np.ascontiguousarray(tensor.pick(rows))
            if stored.nbytes != len(rows) * bytes_per_row:
                raise ValueError("a row lies outside the tensor")
            out = np.empty((len(rows), columns), np.float32)
            kernel(len(rows), stored, out)
            return out

        return take

    def _compile_products(self, layouts: Iterable[Layout]) -> None:
        """Hand the helpers the product for each layout."""
        recipes = [Recipe(matmul.matmul, {"layout": layout}) for layout in dict.fromkeys(layouts)]
        self.compiler.compile_ahead(recipes, helpers=self.pool.threads - 1)

    def _layout(self, tensor: Tensor) -> Layout:
        """Return the layout that the plan gives a tensor."""
        layout = layout_for(tensor.type, self.compiler.target)
        if not layout.quantized:
            return layout
        if _has_codebook(tensor):
            return replace(layout, interleaved=self.expand_codebooks)
        if self._is_copied_later(tensor, layout) and not _stays_mapped(tensor, layout):
            return replace(layout, interleaved=True)  # it has to be copied now in any case
        return replace(layout, interleaved=self.interleave)

    def _is_copied_later(self, tensor: Tensor, layout: Layout) -> bool:
        if not self.interleave_later or not layout.quantized or layout.interleaved:
            return False
        return len(tensor.shape) == 2 and not _has_codebook(tensor)

    def _copy_bytes(self, tensor: Tensor) -> int:
        """Return the memory that loading a tensor takes."""
        layout = self._layout(tensor)
        if len(tensor.shape) > 1 and _stays_mapped(tensor, layout):
            return 0
        blocks = ceil_div(tensor.columns, layout.block)
        return tensor.rows * blocks * layout.block_bytes // layout.panel

    def _group_into_parts(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return the tensors in groups that can each be multiplied in one step.

        A tensor joins the one before if their layouts agree, and that one ends on a whole panel.
        """
        groups = [[tensors[0]]]
        for tensor in tensors[1:]:
            previous = groups[-1][-1]
            layout = self._layout(tensor)
            if self._layout(previous) == layout and _outputs(previous) % layout.panel == 0:
                groups[-1].append(tensor)
            else:
                groups.append([tensor])
        return groups

    def _load_part(
        self, tensors: Sequence[Tensor], layout: Layout, first_output: int, bias: Floats | None
    ) -> Part:
        experts = tensors[0].rows // _outputs(tensors[0])
        blocks = ceil_div(tensors[0].columns, layout.block)
        memory = []
        addresses = []  # [experts, panels] for each tensor
        for tensor in tensors:
            pieces = list(self._load_panels(tensor, layout, blocks))
            starts = [_panel_addresses(piece, blocks * layout.block_bytes) for piece in pieces]
            addresses.append(np.concatenate(starts).reshape(experts, -1))
            memory += pieces

        outputs = sum(map(_outputs, tensors))
        padded_bias = np.zeros((experts, round_up(outputs, layout.panel)), np.float32)
        if bias is not None:
            padded_bias[:, :outputs] = bias[..., first_output : first_output + outputs]
        return Part(layout, first_output, blocks, np.hstack(addresses), memory, padded_bias)

    def _load_panels(self, tensor: Tensor, layout: Layout, blocks: int) -> Iterator[Bytes]:
        """Yield a tensor in pieces of memory that each hold some whole panels."""
        expert_rows = _outputs(tensor)
        if _stays_mapped(tensor, layout):
            # A stack that is put together from several tensors has each expert somewhere else.
            piece_rows = tensor.rows if isinstance(tensor.read, StoredRows) else expert_rows
            for start in range(0, tensor.rows, piece_rows):
                yield np.ascontiguousarray(tensor.read(start, start + piece_rows))
            return

        slab_rows = max(1, SLAB_VALUES // tensor.columns // layout.panel) * layout.panel
        for expert_start in range(0, tensor.rows, expert_rows):
            expert_stop = expert_start + expert_rows
            for start in range(expert_start, expert_stop, slab_rows):
                stored = tensor.read(start, min(start + slab_rows, expert_stop))
                yield self._copy_into_panels(stored, layout, blocks)
                tensor.release()

    def _copy_into_panels(self, stored: Bytes, layout: Layout, blocks: int) -> Bytes:
        """Return some rows, [rows, bytes], as panels. Zeros fill the last panel and block."""
        missing_rows = -len(stored) % layout.panel
        missing_bytes = row_bytes(layout.type, blocks * layout.block) - stored.shape[1]
        if missing_rows or missing_bytes:
            stored = np.pad(stored, [(0, missing_rows), (0, missing_bytes)])
        stored = np.ascontiguousarray(stored)

        count = len(stored) // layout.panel
        panels = self.arena.take(count * blocks * layout.block_bytes)
        if layout.expanded:
            kernel = self.compiler.kernel(expand, kind=layout.type)
            self.pool.run_items(kernel, 2 * count, stored, panels, blocks, grid_words(layout.type))
        elif layout.interleaved:
            kernel = self.compiler.kernel(interleave, kind=layout.type)
            self.pool.run_items(kernel, 2 * count, stored, panels, blocks)  # by half panels
        elif layout.quantized:
            panels[:] = stored.ravel()
        else:
            has_outliers = np.zeros(count, np.uint8)
            kernel = self.compiler.kernel(repack, layout=layout)
            self.pool.run_items(kernel, count, stored, panels, blocks, has_outliers)
            if has_outliers.any():
                raise _OutliersError
        return panels


def _outputs(tensor: Tensor) -> int:
    """Return the rows of a matrix, or of each one in a stack."""
    return tensor.shape[-2]


def _is_stacked(tensor: Tensor) -> bool:
    return len(tensor.shape) > 2


def _has_codebook(tensor: Tensor) -> bool:
    return tensor.type in FORMATS and FORMATS[tensor.type].grid is not None


def _has_room_to_expand(tensors: Sequence[Tensor]) -> bool:
    """Return whether a model with its codebook types expanded leaves half of the free memory."""
    nbytes = 0
    for tensor in tensors:
        if _has_codebook(tensor):
            blocks = tensor.nbytes // tensor.type.block_bytes
            nbytes += blocks * expanded_format(tensor.type).nbytes
        else:
            nbytes += tensor.nbytes
    return nbytes <= SMALL_BYTES or 2 * nbytes <= available_memory()


def _total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def has_room_to_copy(tensors: Sequence[Tensor]) -> bool:
    """Return whether a quarter of the free memory holds some tensors."""
    nbytes = _total_bytes(tensors)
    return nbytes <= SMALL_BYTES or 4 * nbytes <= available_memory()


def _stays_mapped(tensor: Tensor, layout: Layout) -> bool:
    """Return whether a tensor can be multiplied where it lies in its file."""
    if not layout.quantized or layout.interleaved or _outputs(tensor) % layout.panel:
        return False
    flags = tensor.read(0, 2).flags
    return flags.c_contiguous and not flags.writeable  # as only a view of a file is


def _has_decode_kernel(kind: TensorType) -> bool:
    if kind in FORMATS:
        return bool(FORMATS[kind].planes)
    return kind in PLAIN_TYPES


def _panel_addresses(piece: Bytes, panel_bytes: int) -> Ints:
    start = address(piece)
    return np.arange(start, start + piece.nbytes, panel_bytes)
