"""Refuses tensors that the transformer would pass over. It takes optional parts as it finds them, so one that it does
not know, such as a misnamed bias, would otherwise change the answers in silence."""

from collections.abc import Iterable, Mapping
from functools import cache

import gguf
import numpy as np

from rushlight.core.config import Config
from rushlight.core.models.scaling import FACTOR_TENSORS
from rushlight.core.tensors.fields import quoted
from rushlight.core.tensors.tensor import Tensor, TensorType
from rushlight.errors import RushlightError

TABLES = ("token_embd", "position_embd", "token_types", "prefix_kv")
NORMS = ("token_embd_norm", "output_norm")
LINEARS = ("output", "cls", "cls.output")
BLOCK_NORMS = (
    *("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "attn_output_norm"),
    *("ffn_norm", "post_ffw_norm", "layer_output_norm"),
)
EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def check_tensors(tensors: Mapping[str, Tensor], config: Config, required: Iterable[str]) -> None:
    tables, norms, linears = list(TABLES), list(NORMS), list(LINEARS)
    for block in (f"blk.{index}." for index in range(config.layers)):
        for module in (*required, "ffn_gate_inp" if config.experts else "ffn_up"):
            if f"{block}{module}.weight" not in tensors:
                raise RushlightError(f"the model has no tensor {block}{module}.weight")
        attention = ("attn_qkv",) if f"{block}attn_qkv.weight" in tensors else ("attn_q", "attn_k", "attn_v")
        mlp = ("ffn_gate_inp",) if config.experts else ("ffn_gate", "ffn_up", "ffn_down")
        tables += [block + module for module in EXPERTS if config.experts]
        norms += [block + module for module in BLOCK_NORMS]
        linears += [block + module for module in (*attention, "attn_output", *mlp)]

    used = set(FACTOR_TENSORS)
    for modules, extras in ((tables, ()), (norms, ("bias",)), (linears, ("bias", "weight.lora_a", "weight.lora_b"))):
        present = [module for module in modules if f"{module}.weight" in tensors]
        used.update(f"{module}.{suffix}" for module in present for suffix in ("weight", *extras))
    for name in tensors:
        if name not in used or (name.endswith(".lora_b") and f"{name[:-1]}a" not in tensors):
            raise RushlightError(
                f"tensor {quoted(name)} has no place in a {config.family} model of {config.layers} layers"
            )


def check_types(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not _decodes(tensor.type):
            raise RushlightError(f"tensor {quoted(name)} has type {tensor.type.name}, which cannot be decoded")


@cache
def _decodes(kind: TensorType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
