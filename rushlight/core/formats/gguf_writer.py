"""Lays a checkpoint out as a GGUF file, version 3."""

import struct
from typing import Any

import numpy as np
from gguf import GGUFValueType as ValueType

from rushlight.core.formats.gguf_reader import SCALARS
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.tensor import Tensor

ALIGNMENT = 32


def gguf_contents(checkpoint: Checkpoint) -> list[bytes | Tensor]:
    """The file's parts in order. No tensor is read. The vocabulary must already be in GGUF's own keys."""
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != "general.alignment"}
    header = [struct.pack("<4sIQQ", b"GGUF", 3, len(checkpoint.tensors), len(metadata))]
    header += [_string(key) + _value(value) for key, value in metadata.items()]
    data: list[bytes | Tensor] = []
    offset = 0
    for name, tensor in checkpoint.tensors.items():
        rank, padding = len(tensor.shape), -tensor.nbytes % ALIGNMENT
        header.append(_string(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type, offset))
        data += tensor, bytes(padding)
        offset += tensor.nbytes + padding
    start = b"".join(header)
    return [start, bytes(-len(start) % ALIGNMENT), *data]


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(8, "little") + data


def _value(value: Any) -> bytes:
    if isinstance(value, bytes):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.UINT8, len(value)) + value
    items = value if isinstance(value, list) else [value]
    kind = _type_of(items, in_list=items is value)
    start = struct.pack("<IIQ", ValueType.ARRAY, kind, len(items)) if items is value else struct.pack("<I", kind)
    if kind == ValueType.STRING:
        return start + b"".join(map(_string, items))
    return start + np.array(items, f"<{SCALARS[kind]}").tobytes()


def _type_of(items: list[Any], in_list: bool) -> ValueType:
    """llama.cpp insists on the usual type of each key: unsigned for a lone integer, and signed in a list."""
    kinds = set(map(type, items))
    if kinds <= {str}:
        return ValueType.STRING
    if kinds == {bool}:
        return ValueType.BOOL
    if kinds != {int}:
        return ValueType.FLOAT32
    low, high = min(items), max(items)
    if low >= 0 and high < 2**32 and not in_list:
        return ValueType.UINT32
    if low >= -(2**31) and high < 2**31:
        return ValueType.INT32
    return ValueType.INT64 if low < 0 else ValueType.UINT64
