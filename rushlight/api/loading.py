"""From the name of a model to a `Model`."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import PositiveInt

from rushlight.api.model import Model
from rushlight.api.runtime import Origin, Runtime, stamps
from rushlight.api.validation import validate
from rushlight.core.backends import open_backend
from rushlight.core.backends.state import CacheType
from rushlight.core.engine.engine import Engine
from rushlight.core.engine.speculation import Drafter, DraftModel, PromptLookup
from rushlight.core.formats import open_checkpoint, with_adapter
from rushlight.core.models.families import configure
from rushlight.core.models.transformer import Transformer
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.errors import RushlightError, log
from rushlight.hub import open_header, resolve_model
from rushlight.tokenizers import load_tokenizer
from rushlight.tokenizers.protocol import Tokenizer

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

Name = str | os.PathLike[str]


def model_name(model: Name | None, default: str = STARTER) -> str:
    return os.fspath(model) if model is not None else os.environ.get("RUSHLIGHT_MODEL") or default


def open_model(model: Name | None, lora: Name | None = None, *, weights: bool = True) -> Checkpoint:
    """Reads only the headers. Without `weights`, it does not download them either."""
    name = model_name(model)
    checkpoint = open_checkpoint(resolve_model(name)) if weights else open_header(name)
    return checkpoint if lora is None else with_adapter(checkpoint, Path(lora))


def load(
    model: Name | None = None,
    *,
    backend: str = "native",
    threads: int | None = None,
    context: int | None = None,
    lora: Name | None = None,
    quantize: str | None = None,
    cache_type: CacheType = "f16",
    template: Name | None = None,
    draft: Name | None = None,
    speculate: bool = True,
    mmproj: Name | None = None,
    image_tokens: int | None = None,
) -> Model:
    """Open a GGUF file, a chatglm.cpp .bin, a Hugging Face folder, or a hub id such as "owner/name:Q4_K_M".

    With no name it is the one in RUSHLIGHT_MODEL, or else a small starter model. docs/python.md has the options.
    """
    started = time.perf_counter()
    check_cache_type(cache_type)
    if draft is not None and not speculate:
        raise RushlightError("a draft model is of no use with speculation switched off")
    image_tokens = image_tokens if image_tokens is None else validate(PositiveInt, image_tokens, "image_tokens")
    checkpoint = open_model(model, lora)
    spec = configure(checkpoint, context)
    if mmproj is not None:  # its weights wait for a picture, but a wrong file is refused now
        from rushlight.api.vision import open_tower

        open_tower(Path(mmproj), spec)
    tokenizer = load_tokenizer(checkpoint.metadata)
    ops = open_backend(backend, threads)
    if quantize is not None:
        from rushlight.core.quant import quantize_checkpoint

        checkpoint = quantize_checkpoint(checkpoint, spec, quantize, threads)
    new_drafter: Callable[[], Drafter] | None = PromptLookup if speculate else None
    if draft is not None:
        small = open_model(draft)
        _require_same_tokens(tokenizer, load_tokenizer(small.metadata))
        new_drafter = partial(DraftModel, Transformer(ops, configure(small), small.tensors, cache_type))
    engine = Engine(Transformer(ops, spec, checkpoint.tensors, cache_type), new_drafter)
    name = model_name(model)
    log.info(
        "loaded %s in %.2f s: %s, context %d, %s backend (%s), %d threads",
        *(name, time.perf_counter() - started, spec.family, spec.context, ops.name, ops.isa, ops.threads),
    )
    origin = {"model": anywhere(name), "lora": anywhere(lora), "template": anywhere(template)}
    origin |= {"context": context, "quantize": quantize, "mmproj": anywhere(mmproj), "image_tokens": image_tokens}
    given = {key: value for key, value in origin.items() if value is not None}
    return Model(Runtime(name, checkpoint, spec, tokenizer, engine, cast(Origin, given), stamps(checkpoint.files)))


def check_cache_type(cache_type: str) -> None:
    if cache_type not in get_args(CacheType):
        raise RushlightError(f"unknown cache type {cache_type!r}: choose {' or '.join(get_args(CacheType))}")


def anywhere(name: Name | None) -> Any:
    """A name that means the same from another working directory."""
    return name and os.fspath(Path(name).absolute() if os.path.exists(name) else name)  # noqa: PTH110


def _require_same_tokens(main: Tokenizer, draft: Tokenizer) -> None:
    """A sample is enough: a wrong draft costs time, and never changes the output."""
    sample = range(0, min(main.size, draft.size), 97)
    if sum(main.token_bytes(token) != draft.token_bytes(token) for token in sample) > len(sample) // 10:
        raise RushlightError("the draft model has another vocabulary than the main model")
