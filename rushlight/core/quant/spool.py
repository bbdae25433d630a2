"""Encoded tensors wait on disk, in a file that the system removes however the process ends."""

from dataclasses import replace
from typing import IO

import numpy as np

from rushlight.core.tensors.tensor import Bytes, Tensor, TensorType, row_bytes


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.end = 0
        self.starts: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}

    def add(self, name: str, original: Tensor, kind: TensorType, first_row: int, rows: Bytes) -> None:
        """Some rows of the tensor that takes the place of `original`."""
        width = row_bytes(kind, original.columns)

        def read(start: int, stop: int) -> Bytes:
            self.file.seek(self.starts[name] + start * width)
            return np.frombuffer(self.file.read((stop - start) * width), np.uint8).reshape(-1, width)

        if name not in self.tensors:
            self.tensors[name] = replace(original, type=kind, read=read)
            self.starts[name], self.end = self.end, self.end + self.tensors[name].nbytes
        self.file.seek(self.starts[name] + first_row * width)
        self.file.write(rows.data)
