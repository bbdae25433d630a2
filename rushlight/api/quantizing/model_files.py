"""Writing a model: as which bytes, where that is safe, and so that a failure leaves nothing behind."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import gguf

from rushlight.core.formats.chatglm_bin_writer import bin_contents
from rushlight.core.formats.gguf_writer import gguf_contents
from rushlight.core.models.spec import ModelSpec
from rushlight.core.quant.presets import SHORT_NAMES, TABLE
from rushlight.core.tensors import views
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.tensor import Tensor
from rushlight.errors import RushlightError
from rushlight.files import remove_leftovers, replacing
from rushlight.tokenizers import gguf_vocabulary, load_tokenizer, tokenizer_blob

Contents = list[bytes | Tensor]
Format = Callable[[Mapping[str, Tensor]], Contents]


def gguf_format(source: Checkpoint, spec: ModelSpec, preset: str | None) -> Format:
    """With no preset, the file is labelled by the type that takes most of it."""
    kept = {key: value for key, value in source.metadata.items() if not key.startswith(("tokenizer.", "quantize."))}
    vocabulary = gguf_vocabulary(source.metadata, spec.vocab_size)

    def contents(tensors: Mapping[str, Tensor]) -> Contents:
        sizes = sum((Counter({tensor.type.name: tensor.nbytes}) for tensor in tensors.values()), Counter[str]())
        name = preset or max(sizes, key=sizes.__getitem__)
        label = gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{SHORT_NAMES.get(name, name)}"]
        labels = {"general.file_type": int(label), "general.quantization_version": gguf.GGML_QUANT_VERSION}
        return gguf_contents(Checkpoint(kept | labels | vocabulary, dict(tensors)))

    return contents


def projector_contents(projector: Checkpoint) -> Contents:
    """Float matrices become halves, since a tower is small and feels rounding more than a text model."""

    def stored(name: str, tensor: Tensor) -> Tensor:
        halved = tensor.type in views.PLAIN_TYPES and len(tensor.shape) > 1 and "position_embd" not in name
        return views.mapped(tensor, half=True) if halved else tensor

    tensors = {name: stored(name, tensor) for name, tensor in projector.tensors.items()}
    return gguf_contents(
        Checkpoint({"general.file_type": int(gguf.LlamaFileType.MOSTLY_F16)} | projector.metadata, tensors)
    )


def bin_format(source: Checkpoint, spec: ModelSpec) -> Format:
    blob, ids = tokenizer_blob(source.metadata), dict(load_tokenizer(source.metadata).named_ids)
    if end_ids := source.metadata.get("tokenizer.rushlight.end_ids"):
        ids["eos"] = end_ids[0]
    return lambda tensors: bin_contents(replace(source, tensors=dict(tensors)), spec, tensors[TABLE].type, blob, ids)


def size_of(contents: Contents) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in contents)


def check_destination(path: Path, inputs: Iterable[Path], force: bool) -> None:
    if path.is_dir():
        raise RushlightError(f"{path} is a folder; name the file to write")
    if not path.parent.is_dir():
        raise RushlightError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise RushlightError(f"cannot write {path}: the folder {path.parent} is read-only")
    if path.exists():
        if any(each.exists() and path.samefile(each) for each in inputs):
            raise RushlightError(f"{path} is one of the inputs; write to another file")
        if not path.is_file():
            raise RushlightError(f"{path} is not an ordinary file")
        if not force:
            raise RushlightError(f"{path} exists; pass --force to replace it")


def make_room(path: Path, needed: int) -> None:
    remove_leftovers(path)
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise RushlightError(f"writing {path} needs {needed / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free")


def write_contents(path: Path, contents: Contents, progress: Callable[[int, int], None]) -> None:
    """A slab of rows at a time."""
    total = size_of(contents)
    with replacing(path) as file:
        for part in contents:
            if isinstance(part, bytes):
                file.write(part)
                continue
            for start, stop in part.slabs():
                file.write(part.read(start, stop).tobytes())
                progress(file.tell(), total)
