"""GLM-4 as transformers ships it: the `-hf` copies of GLM-4-9B, and the later models with four norms a block."""

from rushlight.core.models.families.chatglm import ChatGLM
from rushlight.core.models.family import Family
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


class Glm(ChatGLM):
    model_types = ("glm",)
    aliases, defaults, assumed = {}, Glm4.defaults, {}
    block, names, block_names = Family.block, {**Family.names}, {**Family.block_names}

    def accepts(self, config: Fields) -> bool:
        return Family.accepts(self, config)

    def settings(self, config: Fields) -> Fields:
        return Family.settings(self, config)
