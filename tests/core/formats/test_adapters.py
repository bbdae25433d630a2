"""LoRA adapters against peft, whose answers tests/oracles/tiny_families.py records."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from rushlight.core.formats import open_checkpoint, with_adapter
from rushlight.errors import RushlightError
from tests.checkpoints import FAMILIES, answers, assert_matches, build, copy_case, edit_tensors


@pytest.mark.parametrize("base_file", [".", "model.gguf"])
@pytest.mark.parametrize("case", sorted(path.name for path in FAMILIES.glob("*+*")))
def test_peft_folder(case, base_file, backend):
    base = open_checkpoint(FAMILIES / case.partition("+")[0] / base_file)
    assert_matches(answers(with_adapter(base, FAMILIES / case), backend), case)


@pytest.mark.parametrize("file", ["adapter.gguf", "adapter_model.safetensors", "adapter_config.json"])
@pytest.mark.parametrize("base", ["llama", "qwen35"])
def test_adapter_named_by_a_file(base, file, backend):
    adapted = with_adapter(open_checkpoint(FAMILIES / base / "model.gguf"), FAMILIES / f"{base}+all" / file)
    assert_matches(answers(adapted, backend), f"{base}+all")


@pytest.mark.parametrize(
    ("base", "adapter", "message"),
    [
        ("qwen2", "llama+all/adapter.gguf", "an adapter for 'llama' models, not qwen2"),
        ("gpt2", "llama+all", "for another model"),
        ("mistral", "llama+all", "for another model"),
        ("llama", "llama/model.gguf", "is not a LoRA adapter"),
        ("llama", "llama", "has no adapter_config.json"),
        ("llama", "real", "holds no adapter"),
        ("llama", "absent", "does not exist"),
    ],
)
def test_the_wrong_adapter_is_refused(base, adapter, message):
    with pytest.raises(RushlightError, match=message):
        with_adapter(open_checkpoint(FAMILIES / base), FAMILIES / adapter)


@pytest.mark.parametrize("change", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}])
def test_other_kinds_of_adapter_are_refused(change, tmp_path):
    with pytest.raises(RushlightError, match=f"{next(iter(change))} = .* is not supported"):
        with_adapter(open_checkpoint(FAMILIES / "llama"), copy_case("llama+all", tmp_path, **change))


@pytest.mark.parametrize("file", [".", "adapter.gguf"])
def test_an_adapter_given_as_the_model(file):
    with pytest.raises(RushlightError, match="pass it to --lora"):
        build(FAMILIES / "llama+all" / file)


def test_an_adapter_reaches_a_cross_encoders_head(tmp_path):
    base, adapter, ones = copy_case("bert", tmp_path), copy_case("llama+all", tmp_path), np.ones((1, 32), np.float32)
    edit_tensors(base, lambda tensors: tensors | {"classifier.weight": ones})
    pooler = "base_model.model.bert.pooler.dense"
    trained = {f"{pooler}.lora_A.weight": ones, f"{pooler}.lora_B.weight": ones.reshape(32, 1)}
    save_file(trained | {"base_model.model.classifier.weight": 2 * ones}, adapter / "adapter_model.safetensors")
    before = open_checkpoint(base)
    after = with_adapter(before, adapter).tensors
    assert np.array_equal(after["cls.weight"].floats(), before.tensors["cls.weight"].floats() + 6)  # alpha 6, rank 1
    assert np.array_equal(after["cls.output.weight"].floats(), 2 * ones)
