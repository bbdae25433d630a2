"""Threads for NumPy and for the encoders' kernels, both of which let go of the interpreter lock.

Work is always cut into the same pieces, so that no result depends on the number of threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rushlight.core.jit.compiler import Source, compiler_for
from rushlight.core.jit.memory import address
from rushlight.core.jit.target import choose_target
from rushlight.core.machine import MAX_THREADS, default_threads
from rushlight.core.tensors.tensor import Floats
from rushlight.errors import RushlightError

Progress = Callable[[str, int, int], None]  # the stage, the work done in it, and all of its work

STRIP_ROWS = 256  # of a matrix or a product, that one thread works out at a time


def run_kernel(
    source: Source, count: int, *arguments: NDArray[Any] | int, **constants: object
) -> None:
    """Run a kernel on this thread, compiling it for these `constants` if it is new."""
    words = []
    for argument in arguments:
        if isinstance(argument, int):
            words.append(argument)
        elif argument.flags.c_contiguous:
            words.append(address(argument))
        else:
            raise ValueError("a kernel needs contiguous arrays")
    kernel = compiler_for(choose_target()).kernel(source, **constants)
    kernel(count, *words)


class Workers:
    """A pool of threads, and the matrix products that are shared among them."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = default_threads() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise RushlightError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
        compiler_for(choose_target())  # made here, so that two threads do not each make one
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process id

    def for_each_slice(self, function: Callable[[slice], None], count: int, step: int) -> None:
        """Call `function` for consecutive slices of `step` items, which cover `count` of them."""
        pieces = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        if len(pieces) > 1 and self.threads > 1:
            list(self._executor().map(function, pieces))  # which waits, and raises any error
        else:
            for piece in pieces:
                function(piece)

    def _executor(self) -> ThreadPoolExecutor:
        """Return this process's threads. A forked child has none of its parent's."""
        process_id = os.getpid()
        if process_id not in self._executors:
            self._executors[process_id] = ThreadPoolExecutor(self.threads, "rushlight-quantize")
        return self._executors[process_id]

    def product(self, a: Floats, b: Floats) -> Floats:
        """Return a @ b."""
        result = np.empty((len(a), b.shape[1]), np.float32)

        def fill_strip(rows: slice) -> None:
            np.matmul(a[rows], b, out=result[rows])

        self.for_each_slice(fill_strip, len(a), STRIP_ROWS)
        return result

    def gram(self, x: Floats) -> Floats:
        """Return x.T @ x. It is symmetric, so only one triangle is worked out."""
        result = np.empty((x.shape[1], x.shape[1]), np.float32)

        def fill_strip(rows: slice) -> None:
            strip = x[:, rows].T @ x[:, rows.start :]
            result[rows, rows.start :] = strip
            result[rows.start :, rows] = strip.T

        self.for_each_slice(fill_strip, len(result), STRIP_ROWS)
        return result
