"""The estimates by which `--size` chooses types, against measuring each choice outright."""

import itertools
import tempfile

import gguf
import numpy as np
import pytest

from rushlight.core.formats import open_checkpoint
from rushlight.core.models.families import configure
from rushlight.core.quant import budget, sensitivity, speeds
from rushlight.core.quant.calibrate import Encoder
from rushlight.core.quant.calibration_ops import Product
from rushlight.core.quant.encode import converted
from rushlight.core.quant.presets import matrices, plan_for
from rushlight.core.quant.spool import Spool
from rushlight.core.quant.workers import Workers
from rushlight.core.tensors import views
from rushlight.core.tensors.tensor import Tensor, TensorType
from tests.checkpoints import FAMILIES
from tests.core.quant.test_calibration import layerwise

WINDOWS = np.random.default_rng(0).integers(0, 48, (12, 32)).tolist()


@pytest.fixture
def encoder_for():
    with tempfile.TemporaryFile() as file:
        yield lambda tensors: Encoder(tensors, Workers(1), Spool(file), lambda *progress: None)


def test_inputs_are_rounded_as_gguf_rounds_them():
    x = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    x[0] = 0
    kind = gguf.GGMLQuantizationType.Q8_0
    wanted = gguf.dequantize(gguf.quantize(x, kind), kind)
    # GGUF then rounds the scale to a half.
    np.testing.assert_allclose(sensitivity.rounded_to_bytes(x, 32), wanted, rtol=2**-10)
    np.testing.assert_allclose(sensitivity.rounded_to_bytes(x, 1), x, rtol=1e-6)


@pytest.mark.parametrize(("outlier", "better"), [(1, "Q5_K"), (100, "Q5_0")])
def test_outliers_among_the_inputs_call_for_small_blocks(encoder_for, outlier, better):
    random = np.random.default_rng(1)
    tensors = {"blk.0.ffn_up.weight": Tensor.from_floats(random.standard_normal((16, 256)))}
    x = random.standard_normal((3000, 256), np.float32)
    x[:, 7] *= outlier
    tensors["blk.0.ffn_up.weight"].read(0, 16).view(np.float32)[:, 7] /= outlier
    model = layerwise(open_checkpoint(FAMILIES / "llama"), WINDOWS)
    trials = sensitivity._Trials(model, encoder_for(tensors))
    trials.try_product(Product(x, tensors, bias=None))
    errors = trials.errors["blk.0.ffn_up.weight"]
    assert min(TensorType.Q5_K, TensorType.Q5_0, key=errors.get).name == better


def test_merged_probes_tell_about_what_each_does_alone(encoder_for):
    checkpoint = open_checkpoint(FAMILIES / "qwen35")
    tensors = checkpoint.tensors
    model = layerwise(checkpoint, WINDOWS)
    assert len(model.spec.layers) > sensitivity.LAYERS_APART
    probes = {}
    for name in matrices(tensors):
        if tensors[name].columns % 32 == 0 and not name.startswith("blk.4."):  # which only drafts
            probes[name] = views.mapped(converted(name, tensors[name], TensorType.Q5_0, Workers(1)))

    estimates = sensitivity.divergence_of_each(model, encoder_for(tensors), probes)
    changed = [{**tensors, name: probe} for name, probe in probes.items()]
    alone = model.divergences(tensors, changed).mean(axis=1)
    ratios = np.array([estimates[name] for name in probes]) / alone
    # A bit a weight is worth a factor of four, so no choice is more than half a bit off.
    assert 1 / 2 < ratios.min() <= ratios.max() < 2


def choice_of_two_types(monkeypatch, slow_types_damage):
    """Return the arguments of `quick_types` for a tiny model, at the size of its Q4_K_M."""
    monkeypatch.setitem(speeds.DECODE_TIMES, TensorType.Q5_1, (1, 3))  # slow only in llama.cpp
    checkpoint = open_checkpoint(FAMILIES / "llama")
    spec = configure(checkpoint)
    tensors = checkpoint.tensors
    usual = plan_for(tensors, spec, "Q4_K_M").types
    names = matrices(tensors)
    size = sum(budget.choices(tensors[name])[usual[name]] for name in names)

    divergences = {}
    for name, damage in zip(names, slow_types_damage, strict=False):
        divergences[name] = {TensorType.IQ4_NL: 1.0, TensorType.Q5_1: damage}
        if usual[name] == TensorType.F16:
            divergences[name] = {TensorType.F16: 0.0}
    return tensors, spec, divergences, size


@pytest.mark.parametrize(("small_weights", "share"), [(0, 1), (10**9, 1 / 1.06)])
def test_the_time_allowed_is_q4_k_ms_and_a_little_more_for_a_small_model(
    monkeypatch, small_weights, share
):
    monkeypatch.setattr(speeds, "SMALL_MODEL_WEIGHTS", small_weights)
    tensors, spec, divergences, size = choice_of_two_types(monkeypatch, itertools.repeat(1.0))
    usual = plan_for(tensors, spec, "Q4_K_M").types
    clock = speeds.DecodeClock(tensors, spec, size)
    assert clock.total({name: usual[name] for name in divergences}) == pytest.approx([share] * 2)


@pytest.mark.parametrize(("slow_types_damage", "is_quick"), [(0.95, True), (0.1, False)])
def test_speed_is_bought_unless_it_costs_much_damage(slow_types_damage, is_quick, monkeypatch):
    damages = itertools.repeat(slow_types_damage)
    tensors, spec, divergences, size = choice_of_two_types(monkeypatch, damages)
    clock = speeds.DecodeClock(tensors, spec, size)
    assert (clock.total(budget.best_types(tensors, divergences, size)) > 1).any()
    types = speeds.quick_types(tensors, spec, divergences, size)
    assert (clock.total(types) <= 1).all() == is_quick


def test_no_more_speed_is_bought_than_is_needed(monkeypatch):
    damages = np.linspace(0.7, 0.9, 30)
    tensors, spec, divergences, size = choice_of_two_types(monkeypatch, damages)
    clock = speeds.DecodeClock(tensors, spec, size)
    types = speeds.quick_types(tensors, spec, divergences, size)
    quick = [name for name, kind in types.items() if kind == TensorType.IQ4_NL]
    with_one_more_slow = [clock.total(types | {name: TensorType.Q5_1}).max() for name in quick]
    assert clock.total(types).max() <= 1 < max(with_one_more_slow)
