"""Every kernel against the NumPy backend, at awkward sizes, on each instruction set and a GPU."""

from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest

from rushlight.core.backends import formula
from rushlight.core.backends.native import backend
from rushlight.core.backends.native.backend import NativeOps
from rushlight.core.backends.ops import Recurrence, Routing, Scoring, Selection, Span, Sparsity
from rushlight.core.backends.reference import ReferenceOps
from rushlight.core.backends.state import KV, Recurrent, StateLayout
from rushlight.core.jit import instructions
from rushlight.core.jit.target import supported_targets
from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.tensor import Tensor, TensorType

pytestmark = pytest.mark.usefixtures("guard_pages")


@cache
def gpu_ops(adapter, plain):
    from rushlight.core.backends.gpu.backend import GpuOps
    from rushlight.core.backends.gpu.device import Device, device_for

    if not plain:
        return GpuOps(device_for(adapter))
    device = Device(adapter, features=())
    device.max_bindings = 8  # the least that WebGPU allows
    return GpuOps(device)


BEST_ISA, *OTHER_ISAS = supported_targets()


@pytest.fixture(
    params=[
        BEST_ISA,
        *(pytest.param(isa, marks=pytest.mark.other_isa) for isa in OTHER_ISAS),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "plain gpu")),
    ]
)
def tested(request):
    if "gpu" in request.param:
        return gpu_ops(request.getfixturevalue("adapter"), "plain" in request.param)
    return NativeOps(2, request.param)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_tensor(kind, *shape):
    """Return random weights. Quantized blocks are random bits, so that every code occurs."""
    if kind == TensorType.F8_E4M3:
        codes = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
        return Tensor.from_bytes(kind, shape, np.where(codes & 127 == 127, 0, codes))
    if kind not in FORMATS:
        return Tensor.from_bytes(kind, shape, gguf.quantize(normal(*shape), kind).view(np.uint8))
    form = FORMATS[kind]
    rng = np.random.default_rng(shape)
    blocks = rng.integers(0, 256, (np.prod(shape) // form.size, form.nbytes), np.uint8)
    if kind == TensorType.MXFP4:
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    elif kind == TensorType.NVFP4:
        blocks[:, :4] &= 127
    elif kind == TensorType.IQ1_M:  # the top of its scattered half
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x20
    if len(form.d) == 1:
        for at in {form.d_at, form.m_at} - {None}:
            halves = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
            blocks[:, at : at + 2] = halves.view(np.uint8)
    return Tensor.from_bytes(kind, shape, blocks)


def run(ops, build, *inputs, outputs=0):
    span = Span(ops.new_state(StateLayout()), len(inputs[0]), outputs)
    return ops.read(ops.compile(build(ops))([span], *inputs)).copy()


def assert_agree(tested, build, *inputs, tolerance=2e-6, outputs=0):
    got, want = (run(ops, build, *inputs, outputs=outputs) for ops in (tested, ReferenceOps()))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def product(*tensors, bias=None):
    def build(ops):
        matrix = ops.matrix(dict(enumerate(tensors)), bias)
        return lambda x: ops.linear(x, matrix)

    return build


def whole_bytes(rows, columns):
    """Return inputs that eight bits hold exactly, so that no fault can hide behind rounding."""
    x = np.random.default_rng(1).integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x * 2.0 ** (np.arange(columns, dtype=np.float32) // 32 % 3)


# Whole bytes, split codes with minima, groups of 16, a table of levels, and a codebook.
TYPICAL_TYPES = ("Q8_0", "Q5_K", "Q6_K", "IQ4_NL", "IQ3_S")
EVERY_TYPE = [
    pytest.param(kind, marks=() if kind.name in TYPICAL_TYPES else pytest.mark.other_type)
    for kind in FORMATS
]


@pytest.mark.parametrize("kind", EVERY_TYPE, ids=lambda kind: kind.name)
def test_quantized_product(tested, kind):
    tensor = random_tensor(kind, 75, 768)
    x = normal(7, 768)
    together = run(tested, product(tensor), x)
    if tested.name == "native":
        for interleave in True, False:
            tested.loader.interleave = interleave
            tested.loader.expand_codebooks = interleave
            assert np.array_equal(run(tested, product(tensor), x[:1]), together[:1])
            assert np.array_equal(run(tested, product(tensor), x[1:]), together[1:])
    assert np.array_equal(run(tested, product(tensor), x[-1:]), together[-1:])
    build = product(tensor, bias=normal(75))
    assert_agree(tested, build, whole_bytes(11, 768))
    assert_agree(tested, build, normal(9, 768), tolerance=0.01)
    each_weight = run(tested, product(tensor), 127 * np.eye(768, dtype=np.float32)).T / 127
    wanted = tensor.floats()
    np.testing.assert_allclose(
        each_weight, wanted, rtol=3e-7, atol=3e-7 * wanted.max() * bool(FORMATS[kind].m_at)
    )


def assert_a_few_tokens_get_the_bits_of_many(ops, build, x):
    """Check rows as they are stored, and interleaved."""
    for interleave in True, False:
        ops.loader.interleave = interleave
        ops.loader.expand_codebooks = interleave
        assert_agree(ops, build, x)
        together = run(ops, build, x)
        for count in 1, 2, 3:
            assert np.array_equal(run(ops, build, x[:count]), together[:count])


@pytest.mark.other_isa
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q2_K"])
def test_a_few_tokens_with_the_16_lanes_of_avx512(monkeypatch, kind):
    """The instructions are plain ones, so that any processor runs them."""
    wide = replace(supported_targets()["portable"], lanes=16)
    monkeypatch.setattr(backend, "choose_target", lambda isa: wide)
    monkeypatch.setattr(instructions, "pinned", lambda register: register)
    build = product(random_tensor(TensorType[kind], 600, 256), bias=normal(600))
    assert_a_few_tokens_get_the_bits_of_many(NativeOps(2), build, whole_bytes(5, 256))


def test_a_few_tokens_reach_every_row_of_several_sections():
    tensors = [random_tensor(TensorType.Q8_0, rows, 4096) for rows in (320, 32, 253)]
    build = product(*tensors, bias=normal(605))
    assert_a_few_tokens_get_the_bits_of_many(NativeOps(2), build, whole_bytes(5, 4096))


def test_a_few_tokens_reach_every_row_of_each_head():
    def build(ops):
        matrix = ops.matrix({"": random_tensor(TensorType.Q8_0, 3, 600, 64)})
        return lambda x: ops.linear_by_head(x, matrix)

    assert_a_few_tokens_get_the_bits_of_many(NativeOps(2), build, whole_bytes(5, 192))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"])
def test_the_highest_codes_do_not_overflow_a_few_tokens_sums(kind):
    form = FORMATS[TensorType[kind]]
    blocks = np.full((32 * 256 // form.size, form.nbytes), 0x7F if kind == "Q8_0" else 0xFF, "u1")
    for at in {form.d_at, form.m_at} - {None}:
        blocks[:, at : at + 2] = np.float16([0.01]).view(np.uint8)
    build = product(Tensor.from_bytes(form.type, (32, 256), blocks))
    x = np.outer([127, -127, 127, -127], np.ones(256)).astype(np.float32)
    assert_a_few_tokens_get_the_bits_of_many(NativeOps(2), build, x)


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("F32", 2e-6), ("F16", 2e-4), ("BF16", 2e-4), ("F8_E4M3", 2e-6)]
)
def test_float_products(tested, kind, tolerance):
    tensor = random_tensor(TensorType[kind], 41, 173)
    assert_agree(tested, product(tensor), normal(11, 173), tolerance=tolerance)


@pytest.mark.parametrize(
    "kind", [TensorType.Q8_0, TensorType.Q4_0, TensorType.F16], ids=lambda kind: kind.name
)
def test_integer_sums_do_not_overflow_at_the_extremes(tested, kind):
    weights = np.outer([1, -1, 0.99], np.ones(512)).astype(np.float32)
    weights[2, ::32] = -1
    tensor = Tensor.from_bytes(kind, weights.shape, gguf.quantize(weights, kind).view(np.uint8))
    assert_agree(tested, product(tensor), weights[:2] * 3, tolerance=2e-4)


@pytest.mark.parametrize("kind", [TensorType.F16, TensorType.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("outlier", [1000, 30_000])
def test_an_outlier_does_not_blur_the_weights_beside_it(tested, kind, outlier):
    weights = normal(41, 173)
    weights[40, 70] = outlier
    tensor = Tensor.from_bytes(kind, weights.shape, gguf.quantize(weights, kind).view(np.uint8))
    x = normal(11, 173)
    x[:, 70] = 0  # so that the outlier's own product hides nothing
    assert_agree(tested, product(random_tensor(kind, 64, 173), tensor), x, tolerance=2e-4)


def test_fused_matrices_of_several_types_and_ragged_sizes(tested):
    kinds = [
        (TensorType.Q4_0, 64),
        (TensorType.Q4_0, 5),
        (TensorType.Q4_0, 33),
        (TensorType.Q8_0, 7),
    ]
    tensors = [random_tensor(kind, rows, 512) for kind, rows in kinds]
    assert_agree(tested, product(*tensors, bias=normal(109)), whole_bytes(300, 512))


@pytest.mark.parametrize("kind", [TensorType.Q8_0, TensorType.F16], ids=lambda kind: kind.name)
def test_a_nan_input_is_not_rounded_away(tested, kind):
    x = normal(3, 512)
    x[1, 77] = np.nan
    result = run(tested, product(random_tensor(kind, 8, 512)), x)
    assert np.isnan(result).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(("run_width", "layer_norm"), [(75, True), (25, False)])
def test_norm(tested, run_width, layer_norm):
    def build(ops):
        weight = ops.vector(normal(run_width))
        bias = ops.vector(normal(run_width, seed=1)) if layer_norm else None
        return lambda x: ops.norm(x, weight, bias, 1e-5, layer_norm)

    assert_agree(tested, build, normal(5, 75) + 2)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "softplus"])
def test_each_function_of_a_formula(tested, name):
    for spread in (2, 300):
        assert_agree(
            tested, lambda ops: lambda x: ops.map(getattr(formula, name), x), spread * normal(5, 74)
        )


def test_softplus_keeps_its_precision_near_zero(tested):
    x = np.linspace(-30, 5, 74, dtype=np.float32)[None]
    got = run(tested, lambda ops: lambda x: ops.map(formula.softplus, x), x)
    np.testing.assert_allclose(got, np.log1p(np.exp(x.astype(np.float64))), rtol=3e-6)


def test_a_formula_of_rows_a_vector_and_a_column(tested):
    def build(ops):
        vector = ops.vector(normal(37))
        return lambda x: ops.map(
            lambda a, b, c, d: (1 - a) * d / 3 + b / (2 + formula.tanh(c)),
            *ops.split(x, [37, 37, 1]),
            vector,
        )

    assert_agree(tested, build, normal(9, 75))


def test_add_split_concat_and_outputs(tested):
    def build(ops):
        return lambda x: ops.outputs(
            ops.concat([ops.add(*ops.split(x, [35, 35]), 7.5), *ops.split_heads(x, 7, [3, 7])], 7)
        )

    assert_agree(tested, build, 4 * normal(9, 70), outputs=4)


def test_rotate(tested):
    partners = (5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 11, 10, *range(12, 20))
    assert_agree(
        tested,
        lambda ops: lambda x, cos_sin: ops.rotate(x, cos_sin, partners),
        normal(5, 60),
        normal(5, 40),
    )


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3),
        Routing(3, renormalize=False, groups=4, groups_used=2),
        Routing(3, sigmoid=True, scale=2.5, groups=4, groups_used=2),
        Routing(3, renormalize=False, sigmoid=True),
    ],
)
def test_moe(tested, routing):
    def build(ops):
        experts = {rows: random_tensor(TensorType.F32, 12, rows, 45) for rows in (32, 13)}
        matrix = ops.matrix(experts, normal(12, 45))
        bias = ops.vector(normal(12, seed=1))
        scales = ops.vector(normal(12, seed=2))

        def moe(x, logits):
            routes = ops.route(logits, routing, bias, scales)
            return ops.combine(ops.linear(ops.dispatch(x, routes), matrix, routes), routes)

        return moe

    assert_agree(tested, build, normal(23, 45), normal(23, 12))


def test_a_routers_bias_is_added_to_the_softmax_and_not_to_the_logits(tested):
    bias = tested.vector(np.array([0, 0.5], np.float32))

    def weight_of_the_best(logits):
        routes = tested.route(logits, Routing(1, renormalize=False), bias)
        ones = tested.map(lambda x: 0 * x + 1, logits)
        return tested.combine(tested.dispatch(ones, routes), routes)

    # With the bias, the second expert's 0.3 beats 0.7, but its 0.2 does not beat 0.8.
    logits = np.log(np.array([[0.7, 0.3], [0.8, 0.2]], np.float32))
    result = tested.compile(weight_of_the_best)([Span(tested.new_state(StateLayout()), 2)], logits)
    np.testing.assert_allclose(tested.read(result)[:, 0], [0.3, 0.8], atol=1e-5)


@pytest.mark.parametrize("outputs", [32, 21])
def test_linear_by_head(tested, outputs):
    def build(ops):
        matrix = ops.matrix({"": random_tensor(TensorType.Q8_0, 3, outputs, 64)})
        return lambda x: ops.linear_by_head(x, matrix)

    assert_agree(tested, build, whole_bytes(11, 192))


def in_pieces(ops, build, pieces, cache_type="f16", **span):
    layout = StateLayout(cache_type)
    function, width = build(ops, layout)
    program = ops.compile(function)
    state = ops.new_state(layout)
    x = normal(sum(pieces), width)
    results = []
    for count in pieces:
        rows = x[state.length : state.length + count]
        result = program([Span(state, count, **span)], rows)
        results.append(ops.read(result).copy())
        state.commit()
    return np.vstack(results)


def attention(heads, kv, scoring, sparsity=None):
    def build(ops, layout):
        layout.add_kv(kv)  # so that the cache under test does not start its page
        cache = layout.add_kv(kv)
        index = layout.add_kv(KV(1, 16, 16, values_in_keys=True))
        widths = [heads * kv.key_dim, kv.heads * kv.key_dim, kv.heads * kv.value_dim, 48, 16]

        def attend(x):
            q, k, v, index_q, index_k = ops.split(x, widths)
            ops.store_kv(k, None if kv.values_in_keys else v, cache)
            if sparsity:
                ops.store_kv(index_k, None, index)
            return ops.attend(q, cache, scoring, sparsity and Selection(index_q, index, sparsity))

        return attend, sum(widths)

    return build


def convolution(channels, taps, dilation=1):
    def build(ops, layout):
        spec = Recurrent((taps - 1) * dilation * channels, channels)
        weight = ops.vector(normal(taps, channels) / 4)
        layout.add_recurrent(spec)  # so that the state under test does not start its buffer
        state = layout.add_recurrent(spec)
        return lambda x: ops.conv1d(x, weight, state, dilation), channels

    return build


def delta_rule(heads):
    def build(ops, layout):
        spec = Recurrent(heads.key_dim * heads.widths[1], sum(heads.widths))
        widths = [heads.widths[0], *heads.widths]
        layout.add_recurrent(spec)  # so that the state under test does not start its buffer
        state = layout.add_recurrent(spec)

        def scan(x):
            q, k, v, g, beta = ops.split(ops.map(lambda x: x / heads.key_dim**0.5, x), widths)
            g = ops.map(lambda g: -0.1 * formula.softplus(g), g)
            return ops.scan(q, k, v, g, ops.map(formula.sigmoid, beta), heads, state)

        return scan, sum(widths)

    return build


STATEFUL = {
    "gqa": (attention(6, KV(2, 64, 64), Scoring(0.125)), "f16"),
    "window, softcap, alibi": (
        attention(2, KV(1, 20, 20, 70), Scoring(0.3, 3.0, (0.5, 0.01))),
        "f16",
    ),
    "q8_0, narrower values": (attention(1, KV(1, 80, 40), Scoring(0.1)), "q8_0"),
    "sinks": (attention(4, KV(2, 16, 16, 40), Scoring(0.25, sinks=(3.0, -1.0, 0.0, 50.0))), "f16"),
    "chunks": (attention(2, KV(1, 16, 16, 150), Scoring(0.25, chunked=True)), "f16"),
    "values in keys": (attention(5, KV(1, 72, 64, values_in_keys=True), Scoring(0.1)), "f16"),
    "sparse": (attention(4, KV(2, 16, 16), Scoring(0.25), Sparsity(4, 9)), "f16"),
    "dilated convolution": (convolution(45, 4, 3), "f16"),
    "mamba": (delta_rule(Recurrence(2, 4, 16, 24, "grouped", delta_rule=False)), "f16"),
    "convolution": (convolution(1024, 4), "f16"),
    "odd convolution": (convolution(45, 3), "f16"),
    "delta rule": (delta_rule(Recurrence(2, 4, 32, 128, "tiled")), "f16"),
    "odd delta rule": (delta_rule(Recurrence(2, 6, 21, 10, "grouped")), "f16"),
}


@pytest.mark.parametrize(("build", "cache_type"), STATEFUL.values(), ids=STATEFUL)
def test_a_layer_with_a_state_is_right_and_the_same_in_any_pieces(tested, build, cache_type):
    whole = in_pieces(tested, build, [530], cache_type)
    np.testing.assert_allclose(
        whole, in_pieces(ReferenceOps(), build, [530], cache_type), atol=5e-6
    )
    assert np.array_equal(
        whole, in_pieces(tested, build, [1, 250, 3, 1, 1, 1, 250, 11, 1, 11], cache_type)
    )


@pytest.mark.parametrize("window", [0, 33])
def test_attention_in_both_directions(tested, window):
    scoring = Scoring(0.125)
    if not window:
        scoring = Scoring(0.125, distance_bias=tuple(map(tuple, normal(6, 21).tolist())))
    build = attention(6, KV(2, 64, 64, window), scoring)
    runs = [range(3, 8), range(20, 269)]
    got, want = (
        in_pieces(ops, build, [270, 270], bidirectional=runs) for ops in (tested, ReferenceOps())
    )
    np.testing.assert_allclose(got, want, atol=5e-6)


@pytest.mark.parametrize(
    "kind", [*FORMATS, TensorType.F32, TensorType.F16, TensorType.BF16], ids=lambda kind: kind.name
)
def test_table_rows_equal_the_reference_s(tested, kind):
    tensor = random_tensor(kind, 9, 512 if kind in FORMATS else 45)
    assert np.array_equal(tested.table(tensor)([8, 0, 3]), tensor.floats()[[8, 0, 3]])


def test_high_precision_keeps_what_eight_bit_inputs_lose(tested):
    tensor = random_tensor(TensorType.Q8_0, 40, 512)
    x = normal(3, 512)
    x[:, ::32] *= 50
    program = tested.compile(product(tensor, bias=normal(40))(tested), high_precision=True)
    got = program([Span(tested.new_state(StateLayout()), 3, 0)], x)
    want = x @ tensor.floats().T + normal(40)
    np.testing.assert_allclose(tested.read(got), want, atol=1e-4 * np.abs(want).max())
