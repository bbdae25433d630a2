"""How the native backend loads weights, and which of them it leaves in their file."""

import gc
import weakref

import gguf
import numpy as np
import pytest

from rushlight.core.backends.native import matrices
from rushlight.core.backends.native.backend import NativeOps
from rushlight.core.backends.native.copying import COMPILING_STEPS, STEPS_BEFORE_COPYING
from rushlight.core.backends.ops import Span
from rushlight.core.backends.state import StateLayout
from rushlight.core.tensors.tensor import Tensor, TensorType

MB = 1_000_000


def as_mapped(*shape):
    data = np.zeros(np.prod(shape) // 32 * 18, np.uint8)  # never touched, so it takes no memory
    data.flags.writeable = False
    return Tensor.from_bytes(TensorType.Q4_0, shape, data)


@pytest.mark.parametrize(
    ("rows", "available", "asked", "is_copied"),
    [
        (32768, 400 * MB, "", True),  # 75 MB
        (32768, 250 * MB, "", False),
        (131072, 9000 * MB, "", False),  # 302 MB
        (32768, 400 * MB, "mapped", False),
        (131072, 400 * MB, "copied", True),
    ],
)
def test_only_a_small_model_is_copied_as_it_loads(monkeypatch, rows, available, asked, is_copied):
    monkeypatch.setattr(matrices, "available_memory", lambda: available)
    monkeypatch.setenv("RUSHLIGHT_WEIGHTS", asked)
    tensor = as_mapped(rows, 4096)
    assert NativeOps(1).plan_memory([tensor]) == tensor.nbytes * is_copied


@pytest.mark.parametrize(
    ("rows", "available_later", "asked", "is_copied"),
    [
        (1, 9 * MB, "", True),
        (1, 0, "", False),
        (40, 9 * MB, "", False),
        (1, 9 * MB, "mapped", False),
    ],
)
def test_a_larger_model_is_copied_after_decoding_for_a_while_and_keeps_its_bits(
    monkeypatch, rows, available_later, asked, is_copied
):
    monkeypatch.setattr(matrices, "MAX_BYTES_COPIED_AT_ONCE", 0)
    monkeypatch.setattr(matrices, "SMALL_BYTES", 0)
    monkeypatch.setenv("RUSHLIGHT_WEIGHTS", asked)
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 64), np.float32)
    stored = gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0).ravel()
    stored.flags.writeable = False
    tensor = Tensor.from_bytes(TensorType.Q4_0, weights.shape, stored)
    ops = NativeOps(1)
    assert ops.plan_memory([tensor]) == 0
    matrix = ops.matrix({"": tensor}, bias=random.standard_normal(64, np.float32))
    x = random.standard_normal((rows, 64), np.float32)
    spans = [Span(ops.new_state(StateLayout()), rows)]
    program = ops.compile(lambda x: ops.linear(x, matrix))
    seldom_used = ops.compile(lambda x: ops.linear(x, matrix))
    expected = seldom_used(spans, x).copy()

    monkeypatch.setattr(matrices, "available_memory", lambda: available_later)
    for _ in range(2 + STEPS_BEFORE_COPYING + COMPILING_STEPS):
        assert not matrix.parts[0].layout.interleaved
        assert np.array_equal(program(spans, x), expected)
    assert matrix.parts[0].layout.interleaved == is_copied
    assert np.array_equal(seldom_used(spans, x), expected)


def test_the_experts_of_a_larger_model_stay_mapped(monkeypatch):
    monkeypatch.setattr(matrices, "MAX_BYTES_COPIED_AT_ONCE", 0)
    tensors = [as_mapped(64, 64), as_mapped(4, 64, 64)]
    ops = NativeOps(1)
    assert ops.plan_memory(tensors) == 0
    dense, experts = (ops.matrix({"": tensor}) for tensor in tensors)
    program = ops.compile(lambda x: ops.linear(ops.linear(x, dense), experts))
    ops.loader.is_hurried = True
    for _ in range(2):
        program([Span(ops.new_state(StateLayout()), 1)], np.ones((1, 64), np.float32))
    assert dense.parts[0].layout.interleaved
    assert not experts.parts[0].layout.interleaved


@pytest.mark.parametrize(("available", "copied"), [(160 * MB, 140 * 2**19), (140 * MB, 0)])
def test_a_codebook_type_is_expanded_into_half_the_memory(monkeypatch, available, copied):
    monkeypatch.setattr(matrices, "available_memory", lambda: available)
    data = np.zeros(74 * 2**19, np.uint8)  # so many blocks
    data.flags.writeable = False
    tensor = Tensor.from_bytes(TensorType.IQ2_XS, (32768, 4096), data)
    assert NativeOps(1).plan_memory([tensor]) == copied


def test_ordinary_sparse_and_empty_rows_keep_the_fast_arithmetic():
    random = np.random.default_rng(0)
    weights = random.standard_t(4, (96, 512)).astype(np.float16)  # with heavy tails
    weights[32:64] *= random.random((32, 512)) < 0.1
    weights[64:] = 0
    tensor = Tensor.from_bytes(TensorType.F16, weights.shape, weights.view(np.uint8))
    [part] = NativeOps(1).matrix({"": tensor}).parts
    assert part.layout.inputs.word == "shorts"


def test_the_backend_lets_go_of_mapped_weights_with_their_program():
    ops = NativeOps(1)

    def run_once():
        matrix = ops.matrix({"": as_mapped(32, 64)})
        program = ops.compile(lambda x: ops.linear(x, matrix))
        program([Span(ops.new_state(StateLayout()), 1)], np.ones((1, 64), np.float32))
        return weakref.ref(matrix.parts[0].memory[0])

    gc.disable()
    try:
        assert run_once()() is None
    finally:
        gc.enable()
