"""The maths of one model, stated so that the transformer needs to know nothing about its family.

What shows in the tensors is not repeated here: biases, a gated MLP, experts, query and key norms, norms after
each half of a block, and learned positions all take part exactly when their tensors are present.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Rotary:
    """Turns dimensions `pairs[i]` of every query and key head by `position * frequencies[i]` radians."""

    pairs: tuple[tuple[int, int], ...]
    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # YaRN and LongRoPE lengthen what they turn
    # ChatGLM-6B's 2-D positions: this many pairs, the last ones, count the tokens since the prompt's end,
    # while the others stop counting there.
    reply_pairs: int = 0


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    context: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of one expert, where there are experts
    norm_eps: float
    centred_norm: bool = False  # LayerNorm rather than RMSNorm
    activation: Activation = "silu"
    # "pre":    x + f(norm(x))
    # "post":   norm(x + f(x)), as in BERT
    # "scaled": residual_scale * norm(x) + f(norm(x)), as in ChatGLM-6B
    residual: Literal["pre", "post", "scaled"] = "pre"
    residual_scale: float = 1.0
    # "prompt" is causal, except that all of the prompt but its last token sees all of itself. "full" is an encoder.
    mask: Literal["causal", "prompt", "full"] = "causal"
    # These two repeat over the layers. A window counts the query's own token; 0 is no window.
    rotaries: tuple[Rotary | None, ...] = (None,)
    windows: tuple[int, ...] = (0,)
    alibi_slopes: tuple[float, ...] = ()  # one per query head
    attention_scale: float | None = None  # None is 1 / sqrt(head_dim)
    attention_cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    logit_cap: float = 0.0
    embedding_scale: float = 1.0
    headless: bool = False  # saved without its output matrix, for which the token table is no substitute
    experts: int = 0
    experts_used: int = 0
    normalize_experts: bool = True  # the chosen experts' weights are rescaled to sum to one
