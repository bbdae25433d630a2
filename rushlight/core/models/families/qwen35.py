"""The text model of Qwen3.5, dense or with experts: three Gated DeltaNet layers to each of gated attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from rushlight.core.backends.ops import Recurrence
from rushlight.core.layers.gated_delta import GatedDeltaNet
from rushlight.core.layers.moe import GatedExpert, MoE
from rushlight.core.layers.residual import Block, PreNorm
from rushlight.core.layers.weights import LayerSpec
from rushlight.core.models.families.qwen import Qwen3, Qwen3Moe
from rushlight.core.models.family import Family, RowOrders, head_rows, layer_kinds, with_norms_from_one
from rushlight.core.models.header import MAX_HEAD_DIM, MAX_HEADS, Header
from rushlight.core.tensors import views
from rushlight.core.tensors.fields import Fields
from rushlight.core.tensors.tensor import Ints, Tensor
from rushlight.errors import RushlightError


class Qwen35(Qwen3):
    architecture = "qwen35"
    model_types: tuple[str, ...] = ("qwen3_5", "qwen3_5_text")
    mrope_sections = (11, 11, 10)
    defaults = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
    assumed = {"attn_output_gate": True, "mlp_only_layers": [], "output_gate_type": "silu"}
    ignored = r"(visual|mtp)\..*"
    block_names = {
        **Family.block_names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }

    def metadata(self, config: Fields) -> dict[str, Any]:
        value_heads = config.integer("linear_num_value_heads")
        keys = super().metadata(config) | {
            "ssm.conv_kernel": config.integer("linear_conv_kernel_dim", 4),
            "ssm.state_size": config.integer("linear_key_head_dim"),
            "ssm.group_count": config.integer("linear_num_key_heads"),
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * config.integer("linear_value_head_dim"),
            "full_attention_interval": config.integer("full_attention_interval", 4),
        }
        if "layer_types" in config:
            keys["attention.recurrent_layers"] = layer_kinds(config, "linear_attention")
        return keys

    def row_orders(self, module: str, shape: tuple[int, ...], header: Header) -> RowOrders:
        heads = _recurrence(header)
        keys = 2 * heads.key_heads * heads.key_dim
        match module.rpartition(".")[2]:
            case "attn_qkv" | "ssm_conv1d":
                order = np.concatenate([np.arange(keys), keys + _tiled(heads, heads.value_dim)])
            case "attn_gate":
                order = _tiled(heads, heads.value_dim)
            case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
                order = _tiled(heads, 1)
            case _:
                return {module: None}
        return {module: head_rows(shape, len(order))[order]}

    def column_order(self, module: str, header: Header) -> Ints | None:
        return _tiled(heads := _recurrence(header), heads.value_dim) if module.endswith("ssm_out") else None

    def adjust(self, tensors: dict[str, Tensor], config: Fields, metadata: dict[str, Any]) -> dict[str, Tensor]:
        rates = {
            name: views.mapped(tensors[name], lambda log: -np.exp(log)) for name in tensors if name.endswith("ssm_a")
        }
        return with_norms_from_one(tensors, but="ssm_norm.weight") | rates

    def layer(self, h: Header, index: int) -> LayerSpec:
        mixer: LayerSpec
        if h.pattern("attention.recurrent_layers", h.integer("full_attention_interval", 4), index):
            mixer = GatedDeltaNet(h.hidden, _recurrence(h), h.integer("ssm.conv_kernel", most=16), h.norm_eps)
        else:
            mixer = replace(self.attention(h, index), output_gate=True)
        mlp = PreNorm(self.norm(h, "post_attention_norm"), self.feed_forward(h, index))
        return Block(PreNorm(self.norm(h, "attn_norm"), mixer), mlp)


class Qwen35Moe(Qwen35, Qwen3Moe):
    architecture = "qwen35moe"
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = {**Qwen35.defaults, "norm_topk_prob": True}
    assumed = {**Qwen35.assumed, "norm_topk_prob": True}
    block_names = {**Qwen3Moe.block_names, **Qwen35.block_names, "mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
    block_names |= {f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")}

    def metadata(self, config: Fields) -> dict[str, Any]:
        shared = config.integer("shared_expert_intermediate_size")
        return super().metadata(config) | {"expert_shared_feed_forward_length": shared}

    def moe(self, h: Header) -> MoE:
        shared = self.mlp(h, h.integer(h.first("expert_shared_feed_forward_length", "feed_forward_length")), "_shexp")
        return replace(super().moe(h), shared=GatedExpert(shared))


def _recurrence(h: Header) -> Recurrence:
    key_heads, value_heads = (h.integer(key, most=MAX_HEADS) for key in ("ssm.group_count", "ssm.time_step_rank"))
    value_dim, rest = divmod(h.integer("ssm.inner_size", most=value_heads * MAX_HEAD_DIM), value_heads)
    if rest or value_heads % key_heads:
        raise RushlightError(f"the model's {value_heads} value heads do not fit its {key_heads} key heads or its width")
    return Recurrence(key_heads, value_heads, h.integer("ssm.state_size", most=MAX_HEAD_DIM), value_dim, "tiled")


def _tiled(heads: Recurrence, size: int) -> Ints:
    """A folder groups the value heads by their key head, and GGUF deals them out in turn."""
    return np.arange(heads.value_heads * size).reshape(heads.key_heads, -1, size).swapaxes(0, 1).ravel()
