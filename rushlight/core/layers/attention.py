"""Multi-head attention, with GQA, RoPE, a sliding window and an output gate where a family has them."""

from dataclasses import dataclass

from rushlight.core.backends.formula import sigmoid
from rushlight.core.backends.ops import Rows, Scoring
from rushlight.core.backends.state import KV
from rushlight.core.layers.inputs import Pass
from rushlight.core.layers.norm import Norm, optional
from rushlight.core.layers.rope import Rope
from rushlight.core.layers.weights import Layer, Weights


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv: KV
    scoring: Scoring
    rope: Rope | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    output_gate: bool = False  # each query head is followed by a gate for its result

    def build(self, w: Weights) -> Layer:
        ops, heads, kv = w.ops, self.heads, self.kv
        widths = heads * kv.key_dim * (1 + self.output_gate), kv.heads * kv.key_dim, kv.heads * kv.value_dim
        separate = dict(zip(("attn_q", "attn_k", "attn_v"), widths, strict=True))
        qkv = w.linear(self.hidden, {"attn_qkv": sum(widths)} if "attn_qkv.weight" in w else separate)
        output = w.linear(heads * kv.value_dim, {"attn_output": self.hidden})
        q_norm, k_norm = optional(self.q_norm, w), optional(self.k_norm, w)
        rope, cache = self.rope.build(w) if self.rope else lambda x, p: x, w.kv_cache(kv)

        def attention(x: Rows, p: Pass) -> Rows:
            q, k, v = ops.split(qkv(x), widths)
            if self.output_gate:
                q, gate = (ops.pick(q, kv.key_dim, range(first, 2 * heads, 2)) for first in (0, 1))
            q, k = rope(q_norm(q), p), rope(k_norm(k), p)
            ops.store_kv(k, v, cache)
            mixed = ops.attend(q, cache, self.scoring)
            if self.output_gate:
                mixed = ops.map(lambda mixed, gate: mixed * sigmoid(gate), mixed, gate)
            return output(mixed)

        return attention
