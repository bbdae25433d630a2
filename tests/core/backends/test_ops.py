"""Every native kernel against the NumPy backend, on each instruction set that this processor has, at awkward sizes."""

import gguf
import numpy as np
import pytest

from rushlight.core.backends.native.backend import NativeOps
from rushlight.core.backends.native.target import supported_targets
from rushlight.core.backends.ops import Attention, Span
from rushlight.core.backends.reference import ReferenceOps
from rushlight.core.cache import CacheShape
from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.tensor import Tensor, TensorType

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.fixture(params=supported_targets())
def native(request):
    return NativeOps(2, request.param)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_tensor(kind, *shape):
    """Quantized blocks are random bits, so that every code and scale occurs."""
    if kind not in FORMATS:
        return Tensor.from_bytes(kind, shape, gguf.quantize(normal(*shape), kind).view(np.uint8))
    form, rng = FORMATS[kind], np.random.default_rng(shape)
    blocks = rng.integers(0, 256, (np.prod(shape) // form.size, form.nbytes), np.uint8)
    for at in {form.d_at, form.m_at} - {None}:
        blocks[:, at : at + 2] = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return Tensor.from_bytes(kind, shape, blocks)


def run(ops, build, *inputs, outputs=0):
    span = Span(ops.new_cache(CacheShape(1, 1, 1)), len(inputs[0]), outputs)
    return ops.compile(build(ops))([span], *inputs).copy()


def assert_agree(native, build, *inputs, tolerance=2e-6, outputs=0):
    got, want = (run(ops, build, *inputs, outputs=outputs) for ops in (native, ReferenceOps()))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def product(*tensors, bias=None):
    def build(ops):
        matrix = ops.matrix(tensors, bias)
        return lambda x: ops.linear(x, matrix)

    return build


def whole_bytes(rows, columns):
    """Inputs that eight bits hold exactly, so that a quantized product has no rounding to hide behind."""
    x = np.random.default_rng(1).integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x * 2.0 ** (np.arange(columns, dtype=np.float32) // 32 % 3)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_quantized_product(native, kind):
    build = product(random_tensor(kind, 75, 512), bias=normal(75))
    assert_agree(native, build, whole_bytes(11, 512))
    assert_agree(native, build, normal(9, 512), tolerance=0.01)


@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 2e-6), ("F16", 2e-4), ("BF16", 2e-4), ("TQ2_0", 5e-4)])
def test_float_and_widened_products(native, kind, tolerance):
    columns = 256 if kind == "TQ2_0" else 173
    assert_agree(
        native, product(random_tensor(TensorType[kind], 41, columns)), normal(11, columns), tolerance=tolerance
    )


@pytest.mark.parametrize("kind", [TensorType.Q8_0, TensorType.Q4_0, TensorType.F16], ids=lambda kind: kind.name)
def test_integer_sums_do_not_overflow_at_the_extremes(native, kind):
    weights = np.outer([1, -1, 0.99], np.ones(512)).astype(np.float32)
    weights[2, ::32] = -1
    tensor = Tensor.from_bytes(kind, weights.shape, gguf.quantize(weights, kind).view(np.uint8))
    assert_agree(native, product(tensor), weights[:2] * 3, tolerance=2e-4)


def test_fused_matrices_of_several_types_and_ragged_sizes(native):
    kinds = [(TensorType.Q4_0, 64), (TensorType.Q4_0, 5), (TensorType.Q4_0, 33), (TensorType.Q8_0, 7)]
    tensors = [random_tensor(kind, rows, 512) for kind, rows in kinds]
    assert_agree(native, product(*tensors, bias=normal(109)), whole_bytes(300, 512))


@pytest.mark.parametrize("kind", [TensorType.Q8_0, TensorType.F16], ids=lambda kind: kind.name)
def test_a_nan_input_is_not_rounded_away(native, kind):
    x = normal(3, 512)
    x[1, 77] = np.nan
    assert np.isnan(run(native, product(random_tensor(kind, 8, 512)), x)).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("run_width", "centred"), [(75, True), (25, False)])
def test_norm(native, run_width, centred):
    weight, bias = normal(run_width), normal(run_width, seed=1) if centred else None
    assert_agree(native, lambda ops: lambda x: ops.norm(x, weight, bias, 1e-5, centred), normal(5, 75) + 2)


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu", False), ("gelu_tanh", True)])
def test_activation(native, activation, gated):
    for spread in (2, 300):
        assert_agree(native, lambda ops: lambda x: ops.activate(x, activation, gated), spread * normal(5, 74))


def test_add_cap_split_and_outputs(native):
    def build(ops):
        return lambda x: ops.outputs(ops.cap(ops.add(*ops.split(x, [37, 37]), 7.5), 30.0))

    assert_agree(native, build, 4 * normal(9, 74), outputs=4)


def test_rotate(native):
    partners = (5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 11, 10, *range(12, 20))
    assert_agree(native, lambda ops: lambda x, turns: ops.rotate(x, turns, partners), normal(5, 60), normal(5, 40))


@pytest.mark.parametrize("normalize", [True, False])
def test_mixture(native, normalize):
    def build(ops):
        matrix = ops.matrix([random_tensor(TensorType.F32, 7, rows, 45) for rows in (32, 13)])
        return lambda x, scores: ops.mixture(x, scores, 3, normalize, lambda rows: ops.linear(rows, matrix))

    assert_agree(native, build, normal(23, 45), normal(23, 7))


ATTENTIONS = {
    "grouped": Attention(CacheShape(2, 2, 64), layer=1, heads=6, scale=0.125),
    "window, cap, alibi": Attention(CacheShape(1, 1, 20), 0, 2, 0.3, window=70, cap=3.0, slopes=(0.5, 0.01)),
    "q8_0": Attention(CacheShape(1, 1, 80, "q8_0"), layer=0, heads=1, scale=0.1),
}


def attend_in_pieces(ops, attention, pieces, horizon=0):
    keys = attention.shape.kv_heads * attention.shape.head_dim
    widths = [attention.heads * attention.shape.head_dim, keys, keys]
    program = ops.compile(lambda x: ops.attend(*ops.split(x, widths), attention))
    cache, x, results = ops.new_cache(attention.shape), normal(sum(pieces), sum(widths)), []
    for count in pieces:
        cache.reserve(cache.length + count)
        results.append(program([Span(cache, count, 0, horizon)], x[cache.length :][:count]).copy())
        cache.length += count
    return np.vstack(results)


@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_is_right_and_the_same_in_any_pieces(native, attention):
    whole = attend_in_pieces(native, attention, [530])
    np.testing.assert_allclose(whole, attend_in_pieces(ReferenceOps(), attention, [530]), atol=5e-6)
    assert np.array_equal(whole, attend_in_pieces(native, attention, [1, 250, 3, 1, 1, 1, 250, 11, 1, 11]))


def test_attention_in_both_directions(native):
    got, want = (attend_in_pieces(ops, ATTENTIONS["grouped"], [270, 1], 269) for ops in (native, ReferenceOps()))
    np.testing.assert_allclose(got, want, atol=5e-6)


@pytest.mark.parametrize(
    "kind", [*FORMATS, TensorType.F32, TensorType.F16, TensorType.BF16], ids=lambda kind: kind.name
)
def test_table_rows_equal_the_gguf_package_s(native, kind):
    tensor = random_tensor(kind, 9, 512 if kind in FORMATS else 45)
    assert np.array_equal(native.table(tensor)([8, 0, 3]), gguf.dequantize(tensor.read(0, 9), kind)[[8, 0, 3]])


def test_a_fine_program_keeps_what_eight_bit_inputs_lose(native):
    tensor, x = random_tensor(TensorType.Q8_0, 40, 512), normal(3, 512)
    x[:, ::32] *= 50
    program = native.compile(product(tensor, bias=normal(40))(native), fine=True)
    got, want = program([Span(native.new_cache(CacheShape(1, 1, 1)), 3, 0)], x), x @ tensor.floats().T + normal(40)
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
