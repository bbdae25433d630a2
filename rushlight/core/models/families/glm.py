"""GLM-4 as transformers ships it: the `-hf` copies of GLM-4-9B, the later models with four norms a block,
and GLM-4.5 with its experts."""

from dataclasses import replace
from typing import Any

from rushlight.core.layers.attention import Attention
from rushlight.core.models.experts import SIGMOID, expert_metadata
from rushlight.core.models.families.chatglm import ChatGLM
from rushlight.core.models.family import EXPERT_NAMES, SHARED_EXPERT_NAMES, Family
from rushlight.core.models.header import Header
from rushlight.core.tensors.fields import Fields


class Glm4(Family):
    architecture = "glm4"
    model_types = ("glm4",)
    adjacent_pairs = True
    result_norms = True
    defaults = {"partial_rotary_factor": 0.5, "head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-7}
    block_names = {
        **Family.block_names,
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
    }


class Glm4Moe(Family):
    architecture = "glm4moe"
    model_types = ("glm4_moe",)
    mlp_norm = "post_attention_norm"
    header_defaults = {"expert_weights_norm": False}
    defaults = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "norm_topk_prob": True, "first_k_dense_replace": 1}
    block_names = {**Family.block_names, **EXPERT_NAMES, **SHARED_EXPERT_NAMES}
    block_names |= {"post_attention_layernorm": "post_attention_norm"}

    def metadata(self, config: Fields) -> dict[str, Any]:
        return super().metadata(config) | expert_metadata(config) | {"expert_gating_func": SIGMOID}

    def attention(self, h: Header, index: int) -> Attention:
        """Only the larger model norms its heads, and its header does not say so."""
        if f"blk.{index}.attn_q_norm.weight" not in h.tensors:
            return super().attention(h, index)
        q_norm, k_norm = (self.norm(h, f"attn_{name}_norm", h.head_dim) for name in "qk")
        return replace(super().attention(h, index), q_norm=q_norm, k_norm=k_norm)


class Glm(ChatGLM):
    model_types = ("glm",)
    aliases, defaults, assumed = {}, Glm4.defaults, {}
    block, names, block_names = Family.block, {**Family.names}, {**Family.block_names}

    def accepts(self, config: Fields) -> bool:
        return Family.accepts(self, config)

    def settings(self, config: Fields) -> Fields:
        return Family.settings(self, config)
