"""LoRA adapters against peft, whose answers tests/oracles/tiny_families.py records."""

import pytest

from rushlight.core.formats import open_checkpoint, with_adapter
from rushlight.errors import RushlightError
from tests.checkpoints import FAMILIES, answers, assert_matches, build, copy_case


@pytest.mark.parametrize("base_file", [".", "model.gguf"])
@pytest.mark.parametrize("case", sorted(path.name for path in FAMILIES.glob("*+*")))
def test_peft_folder(case, base_file, backend):
    base = open_checkpoint(FAMILIES / case.partition("+")[0] / base_file)
    assert_matches(answers(with_adapter(base, FAMILIES / case), backend), case)


@pytest.mark.parametrize("file", ["adapter.gguf", "adapter_model.safetensors", "adapter_config.json"])
def test_adapter_named_by_a_file(file, backend):
    adapted = with_adapter(open_checkpoint(FAMILIES / "llama"), FAMILIES / "llama+all" / file)
    assert_matches(answers(adapted, backend), "llama+all")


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
