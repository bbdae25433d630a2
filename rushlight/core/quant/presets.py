"""Which type each tensor gets under a named type. The mixes are llama.cpp's, so that a name means the same size."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rushlight.core.models.spec import ModelSpec
from rushlight.core.tensors.tensor import Tensor
from rushlight.core.tensors.tensor import TensorType as T
from rushlight.errors import RushlightError

FLOATS = (T.F32, T.F16, T.BF16)
TABLE, HEAD = "token_embd.weight", "output.weight"
PER_LAYER_TABLE = "per_layer_token_embd.weight"
KEPT = re.compile(r"_inp|conv1d|\.conv\.|norm|indexer|hc_")  # routers, convolutions, and the like

NAMES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"),
)
SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are not a whole number of super-blocks: the small block that is at least as accurate.
SMALL_BLOCKS = {T.Q2_K: T.IQ4_NL, T.Q3_K: T.IQ4_NL, T.IQ4_XS: T.IQ4_NL, T.Q4_K: T.Q5_0, T.Q5_K: T.Q5_1, T.Q6_K: T.Q8_0}


@dataclass(frozen=True)
class Plan:
    types: dict[str, T]  # of every tensor
    fallbacks: dict[str, T] = field(default_factory=dict)  # the type that was wanted, where the rows do not fit it


def preset_name(name: str) -> str:
    preset = SHORT_NAMES.get(name.upper(), name.upper())
    if preset not in NAMES:
        raise RushlightError(f"unknown type {name!r}: choose from {', '.join(NAMES)}")
    return preset


def main_type(preset: str) -> T:
    return T[preset[:4] if "_K" in preset else preset]


def fits(kind: T, tensor: Tensor) -> bool:
    return tensor.columns % kind.block_values == 0


def role(name: str) -> str:
    """A tensor's name without its layer: "attn_q" for "blk.3.attn_q.weight"."""
    return (name.split(".", 2)[2] if name.startswith("blk.") else name).removesuffix(".weight")


def head_name(tensors: Mapping[str, Tensor], spec: ModelSpec) -> str | None:
    """The tensor that makes the logits."""
    if not spec.predicts:
        return None
    return HEAD if HEAD in tensors else TABLE


def matrices(tensors: Mapping[str, Tensor]) -> list[str]:
    """The tensors that take a new type. The rest are small, and some engines need them as they are."""
    return [
        name
        for name, tensor in tensors.items()
        if name in (TABLE, HEAD, PER_LAYER_TABLE)
        or (name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) > 1 and not KEPT.search(name))
    ]


def plan_for(tensors: Mapping[str, Tensor], spec: ModelSpec, preset: str, *, pure: bool = False) -> Plan:
    """`pure` gives every matrix the preset's main type."""
    plan = Plan({name: tensor.type for name, tensor in tensors.items()})
    for name in matrices(tensors):
        wanted = main_type(preset)
        if not pure and wanted not in (*FLOATS, T.Q8_0):
            if name == (HEAD if HEAD in tensors else TABLE):
                wanted = T.Q6_K
            elif name not in (TABLE, PER_LAYER_TABLE):
                wanted = _raised(preset, role(name).removesuffix("_exps"), int(name.split(".")[1]), spec) or wanted
        choices = wanted, SMALL_BLOCKS.get(wanted, wanted), T.F16
        plan.types[name] = next(kind for kind in choices if fits(kind, tensors[name]))
        if plan.types[name] != wanted:
            plan.fallbacks[name] = wanted
    return plan


def _raised(preset: str, role: str, layer: int, spec: ModelSpec) -> T | None:
    """The more accurate type that a mix gives to the tensors that need it most."""
    eighth = len(spec.layers) // 8
    early, few_values = layer < eighth, spec.heads >= 4 * spec.kv_heads
    favoured = early or layer >= 7 * len(spec.layers) // 8 or (layer - eighth) % 3 == 2
    if spec.experts == 8 and role in ("attn_k", "attn_v", "attn_qkv"):  # beside the experts, these cost nothing
        return T.Q8_0
    match preset, role.replace("attn_qkv", "attn_v"):
        case (("Q4_K_M" | "Q5_K_M"), ("attn_v" | "ffn_down")) if favoured:
            return T.Q6_K
        case "Q4_K_S", "attn_v" if layer < 4:
            return T.Q5_K
        case (("Q4_K_S" | "IQ4_NL" | "IQ4_XS"), "ffn_down") if early:
            return T.Q5_K
        case (("IQ4_NL" | "IQ4_XS"), "attn_v") if few_values:
            return T.Q5_K
        case "Q3_K_L", ("attn_v" | "attn_output" | "ffn_down"):
            return T.Q5_K
        case "Q3_K_M", ("attn_v" | "attn_output" | "ffn_down"):
            first = {"attn_output": 0, "ffn_down": len(spec.layers) // 16}.get(role, 2)
            return T.Q5_K if layer < first else T.Q4_K
        case (("Q2_K" | "Q2_K_S"), "attn_v") if few_values:
            return T.Q4_K
        case "Q2_K", ("attn_v" | "attn_output" | "ffn_down"):
            return T.Q3_K
        case "Q2_K_S", "ffn_down" if early:
            return T.Q4_K
    return None
