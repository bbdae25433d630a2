"""The first ChatGLM-6B: a prompt that sees itself in both directions, 2-D positions and a scaled residual."""

import math
from dataclasses import replace
from typing import Any

from rushlight.core.config import Config, Rotary
from rushlight.core.models.family import Family, Header, RowOrders, head_rows, with_defaults
from rushlight.core.models.prefix import PREFIX_NAMES, with_prefix_computed
from rushlight.core.models.scaling import plain_rotary
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.fields import Fields

RESIDUAL_SCALE = math.sqrt(2 * 28)  # the published model's 28 layers, however many there are


class ChatGLM1(Family):
    architecture = "chatglm1"
    model_types = ("chatglm",)
    activation = "gelu_tanh"
    centred_norm = True
    aliases = {
        "num_layers": "num_hidden_layers",
        "inner_hidden_size": "intermediate_size",
        "layernorm_epsilon": "layer_norm_eps",
        "max_sequence_length": "max_position_embeddings",
    }
    defaults = {"tie_word_embeddings": True, "layer_norm_eps": 1e-5, "max_position_embeddings": 2048}
    assumed = {"position_encoding_2d": True}
    names = {"word_embeddings": "token_embd", "final_layernorm": "output_norm", "lm_head": "output", **PREFIX_NAMES}
    block_names = {
        "input_layernorm": "attn_norm",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }

    def accepts(self, config: Fields) -> bool:
        return super().accepts(config) and "multi_query_attention" not in config

    def position_metadata(self, config: Fields) -> dict[str, Any]:
        return {"rope.freq_base": 1e4}

    def row_orders(self, module: str, shape: tuple[int, ...], header: Header) -> RowOrders:
        if not module.endswith("attn_qkv"):
            return {module: None}
        return {module: head_rows(shape, header.heads, 3, header.head_dim).swapaxes(0, 1).ravel()}  # q, k, v by head

    def complete(self, checkpoint: Checkpoint) -> Checkpoint:
        return with_defaults(with_prefix_computed(checkpoint), "chatglm", {"temp": 0.95, "top_p": 0.7, "top_k": 0})

    def configure(self, header: Header, context: int | None) -> Config:
        header.require("output_norm.bias")  # the last record of a .bin, which may have been cut just before it
        config, half = super().configure(header, context), header.head_dim // 2
        prompt, reply = (plain_rotary(header.number("rope.freq_base", 1e4), half, first=first) for first in (0, half))
        rotary = Rotary(
            prompt.pairs + reply.pairs, prompt.frequencies + reply.frequencies, reply_pairs=len(reply.pairs)
        )
        return replace(config, rotaries=(rotary,), mask="prompt", residual="scaled", residual_scale=RESIDUAL_SCALE)
