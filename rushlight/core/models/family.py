"""What a family may state about itself. The defaults suit a Llama-shaped decoder, so each says only what differs.

A family has two halves. One turns a Hugging Face model into GGUF's keys, names and conventions, as llama.cpp's
converter does. The other, `configure`, reads those keys into a `Config`, whatever file they came from.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.core.config import Activation, Config
from rushlight.core.models import scaling
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.fields import Fields, quoted
from rushlight.core.tensors.tensor import Ints, Tensor
from rushlight.errors import RushlightError

MAX_LAYERS = MAX_HEADS = MAX_HEAD_DIM = MAX_EXPERTS = 1024

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}

# Wrappers that put their own name in front of a model's tensors.
ROOTS = re.compile(r"((base_model|model|language_model|transformer|bert|roberta)\.)*")

RowOrders = dict[str, Ints | None]


class Header(Fields):
    """A checkpoint's `{architecture}.*` keys, without that prefix."""

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any] | None = None) -> None:
        prefix = f"{checkpoint.metadata['general.architecture']}."
        own = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
        super().__init__({**(defaults or {}), **own}, "the model's header")
        self.tensors = checkpoint.tensors
        self.layers = self.integer("block_count", most=MAX_LAYERS)
        self.hidden = self.integer("embedding_length")
        self.heads = self.integer("attention.head_count", most=MAX_HEADS)
        self.kv_heads = self.integer("attention.head_count_kv", self.heads, most=self.heads)
        self.head_dim = self.integer("attention.key_length", self.hidden // self.heads, most=MAX_HEAD_DIM)
        if self.heads % self.kv_heads:
            raise RushlightError(f"the model's {self.heads} heads cannot share {self.kv_heads} key heads evenly")

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self.tensors:
                raise RushlightError(f"the model has no tensor {name}")


def head_rows(shape: tuple[int, ...], *axes: int) -> Ints:
    """The row numbers of a matrix or a bias, arranged along the given axes."""
    if len(shape) > 2 or shape[0] != np.prod(axes):
        raise RushlightError(
            f"an attention tensor has shape {list(shape)}, but the config implies {np.prod(axes)} rows"
        )
    return np.arange(shape[0]).reshape(axes)


def paired(rows: Ints) -> Ints:
    """Reorders the rows of heads, [..., head_dim], so that rotary's partners i and i + head_dim / 2 are neighbours."""
    if rows.shape[-1] % 2:
        raise RushlightError(f"rotary positions need heads of an even size, not {rows.shape[-1]}")
    return rows.reshape(-1, 2, rows.shape[-1] // 2).swapaxes(1, 2).ravel()


class Family:
    architecture: str  # GGUF's `general.architecture`
    model_types: tuple[str, ...] = ()  # config.json's `model_type`
    activation: Activation = "silu"
    centred_norm = False
    adjacent_pairs = False  # rotary turns dimensions (2i, 2i + 1) of a head, rather than (i, i + half)
    window_period = 0  # every layer but each nth has the sliding window; 0 is every layer
    header_defaults: Mapping[str, Any] = {}  # for keys that early GGUF files lack
    required: tuple[str, ...] = ()  # modules of each block that the transformer would otherwise take as optional

    aliases: Mapping[str, str] = {}  # the family's own config keys, and the usual names for them
    defaults: Mapping[str, Any] = {}  # for keys that a config may leave out
    assumed: Mapping[str, Any] = {}  # keys that change the maths, with the one value that is implemented
    ignored = r".*\.inv_freq"  # stored tensors that play no part
    block = "layers"
    names: Mapping[str, str] = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
    block_names: Mapping[str, str] = {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.qkv_proj": "attn_qkv",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.gate_up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }

    def accepts(self, config: Fields) -> bool:
        return config.get("model_type") in self.model_types

    def settings(self, config: Fields) -> Fields:
        """The config under the usual names, with its defaults filled in."""
        config = config.with_defaults(self.defaults)
        aliased = {usual: config.get(own) for own, usual in self.aliases.items() if own in config}
        config = Fields({**config.values, **aliased}, config.source)
        config.assume({"is_causal": True, "use_bidirectional_attention": False, **self.assumed})
        return config

    def metadata(self, config: Fields) -> dict[str, Any]:
        """The `{architecture}.*` keys, without that prefix."""
        heads, head_dim = config.integer("num_attention_heads"), scaling.head_size(config)
        eps = "attention.layer_norm_epsilon" if self.centred_norm else "attention.layer_norm_rms_epsilon"
        keys: dict[str, Any] = {
            "block_count": config.integer("num_hidden_layers", most=MAX_LAYERS),
            "context_length": config.integer("max_position_embeddings"),
            "embedding_length": config.integer("hidden_size"),
            "feed_forward_length": config.integer("intermediate_size", 4 * config.integer("hidden_size")),
            "attention.head_count": heads,
            "attention.head_count_kv": config.integer("num_key_value_heads", heads),
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            eps: config.number(config.first("rms_norm_eps", "layer_norm_eps"), 1e-6, least=0),
        }
        if "hidden_act" in config and _activation(config, "hidden_act") != self.activation:
            keys["hidden_activation"] = config.text("hidden_act")
        return keys | self.position_metadata(config)

    def position_metadata(self, config: Fields) -> dict[str, Any]:
        return scaling.rotary_metadata(config)

    def extra_tensors(self, config: Fields) -> dict[str, Tensor]:
        """What GGUF keeps in tensors and Hugging Face in the config."""
        return scaling.factor_tensors(config)

    def folder_metadata(self, folder: Path, config: Fields) -> dict[str, Any]:
        """Whatever only the other files of a Hugging Face folder reveal."""
        return {}

    def tensor_name(self, stored: str) -> str | None:
        name = ROOTS.sub("", stored, count=1)
        if re.fullmatch(self.ignored, name):
            return None
        module, _, suffix = name.rpartition(".")
        if suffix in ("weight", "bias"):
            if module in self.names:
                return f"{self.names[module]}.{suffix}"
            if found := re.fullmatch(rf"{self.block}\.(\d{{1,9}})\.(.*?)(?:(?<=experts)(\.\d{{1,9}})(.*))?", module):
                index, head, expert, tail = found.groups("")
                if head + tail in self.block_names:
                    return f"blk.{index}.{self.block_names[head + tail]}{expert}.{suffix}"
        raise RushlightError(f"tensor {quoted(stored)} has no place in a {self.architecture} model")

    def row_orders(self, module: str, shape: tuple[int, ...], header: Header) -> RowOrders:
        """The modules that a stored one becomes, and the rows that each takes; None is all, in order.

        This applies alike to its weight, its bias and a LoRA adapter's B.
        """
        return {module: None}

    def adjust(self, tensors: dict[str, Tensor], config: Fields, metadata: dict[str, Any]) -> dict[str, Tensor]:
        """Any other change to the renamed tensors. It may add to the checkpoint's `metadata`."""
        return tensors

    def complete(self, checkpoint: Checkpoint) -> Checkpoint:
        """The last step of opening a file of any format: the place for a dialect and sampling defaults."""
        return checkpoint

    def configure(self, header: Header, context: int | None) -> Config:
        """`context` is what the user asked for, if anything."""
        table = header.tensors["token_embd.weight"]
        context = context or scaling.default_context(header, header.tensors)
        experts = header.integer("expert_count", 0, least=0, most=MAX_EXPERTS)
        header.assume({"attention.value_length": header.head_dim})
        eps = header.first("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
        return Config(
            family=self.architecture,
            vocab_size=table.rows,
            context=context,
            hidden=header.hidden,
            layers=header.layers,
            heads=header.heads,
            kv_heads=header.kv_heads,
            head_dim=header.head_dim,
            ffn=header.integer(header.first("expert_feed_forward_length", "feed_forward_length")),
            norm_eps=header.number(eps, least=0),
            centred_norm=self.centred_norm,
            activation=_activation(header, "hidden_activation") if "hidden_activation" in header else self.activation,
            mask="causal" if header.flag("attention.causal", True) else "full",
            rotaries=(scaling.rotary(header, header.tensors, header.head_dim, context, adjacent=self.adjacent_pairs),),
            windows=self.windows(header),
            attention_scale=header.number("attention.scale", 0, least=0) or None,
            attention_cap=header.number("attn_logit_softcapping", 0, least=0),
            logit_cap=header.number("final_logit_softcapping", 0, least=0),
            experts=experts,
            experts_used=header.integer("expert_used_count", most=experts) if experts else 0,
            normalize_experts=header.flag("expert_weights_norm", True),
        )

    def windows(self, header: Header) -> tuple[int, ...]:
        window, key = header.integer("attention.sliding_window", 0, least=0), "attention.sliding_window_pattern"
        if isinstance(header.get(key), list):
            return tuple(window if slides else 0 for slides in header.series(key, length=header.layers))
        period = header.integer(key, self.window_period, least=0, most=MAX_LAYERS)
        return (window,) * (period - 1) + (0,) if period else (window,)


def _activation(settings: Fields, key: str) -> Activation:
    if settings.text(key) not in ACTIVATIONS:
        raise RushlightError(f"{settings.source}: the activation {quoted(settings.text(key))} is not supported")
    return ACTIVATIONS[settings.text(key)]


def window_metadata(config: Fields, slides: list[bool] | None = None) -> dict[str, Any]:
    """The keys for a config's sliding window. `slides` says which layers have it where the config does not."""
    if "sliding_window" not in config:
        return {}
    if "layer_types" in config:
        kinds = config.series("layer_types", length=config.integer("num_hidden_layers"))
        if any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
            config.assume({"layer_types": None})
        slides = [kind == "sliding_attention" for kind in kinds]
    keys = {"attention.sliding_window": config.integer("sliding_window", least=0)}
    return keys if slides is None else keys | {"attention.sliding_window_pattern": slides}


def with_defaults(checkpoint: Checkpoint, dialect: str, sampling: Mapping[str, float]) -> Checkpoint:
    """Sets the dialect, and the sampling settings that the checkpoint does not bring itself."""
    defaults = {f"general.sampling.{key}": value for key, value in sampling.items()}
    metadata = {**defaults, **checkpoint.metadata, "tokenizer.rushlight.dialect": dialect}
    if "general.sampling.penalty_repeat" in defaults.keys() - checkpoint.metadata.keys():
        metadata["rushlight.sampling.family_penalty"] = True  # mere advice, which greedy decoding leaves aside
    return Checkpoint(metadata, checkpoint.tensors, checkpoint.files)
