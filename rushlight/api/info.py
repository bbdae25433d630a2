"""What a model is, from its header alone."""

import math
from collections import Counter
from typing import Any

from rushlight.core.cache import CacheShape
from rushlight.core.config import Config
from rushlight.core.models.families import configure
from rushlight.core.models.family import Header
from rushlight.core.models.scaling import FACTOR_TENSORS, trained_context
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.fields import Fields
from rushlight.errors import RushlightError


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """Plain values, fit for JSON. For a file that cannot run, `problem` says why, and the maths is left out."""
    metadata = Fields(checkpoint.metadata, "the model's header")
    weights = [tensor for name, tensor in checkpoint.tensors.items() if name not in FACTOR_TENSORS]
    parameters, size = sum(tensor.rows * tensor.columns for tensor in weights), sum(tensor.nbytes for tensor in weights)
    types: Counter[str] = Counter()
    for tensor in weights:
        types[tensor.type.name] += tensor.nbytes
    description = {
        "name": metadata.text("general.name", ""),
        "family": metadata.text("general.architecture"),
        "parameters": parameters,
        "bytes": size,
        "bits_per_weight": 8 * size / parameters if parameters else None,
        "types": dict(types.most_common()),
        "context": None,
        "problem": None,
    }
    try:
        description |= _maths(configure(checkpoint), checkpoint)
    except RushlightError as error:
        description["problem"] = str(error)
    return description | {
        "files": [str(path) for path in checkpoint.files],
        "metadata": {key: _brief(value) for key, value in checkpoint.metadata.items()},
        "tensors": [
            {"name": name, "type": tensor.type.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            for name, tensor in checkpoint.tensors.items()
        ],
    }


def _maths(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    encoder = config.mask == "full"
    cache = CacheShape(0 if encoder else config.layers, config.kv_heads, config.head_dim)
    shape = ("vocab_size", "hidden", "layers", "heads", "kv_heads", "head_dim", "ffn", "experts", "experts_used")
    return {
        "kind": "encoder" if encoder else "decoder",
        "context": trained_context(Header(checkpoint)),
        "default_context": config.context,
        **{name: getattr(config, name) for name in shape},
        "cache_bytes_per_token": cache.slot_bytes,
    }


def _brief(value: object) -> object:
    """A vocabulary's lists and files are summed up, and so are numbers that JSON cannot hold."""
    match value:
        case bytes():
            return f"({len(value):,} bytes)"
        case list() | dict():
            return f"({len(value):,} items)" if len(value) > 16 else [_brief(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)
    return value
