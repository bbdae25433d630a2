"""One transformer block: attention, then an MLP, each joined to the residual stream."""

from rushlight.core.backends.ops import Attention, Rows
from rushlight.core.cache import CacheShape
from rushlight.core.models.rotary import partners
from rushlight.core.models.weights import Norm, Weights


class SelfAttention:
    def __init__(self, weights: Weights, index: int, cache: CacheShape) -> None:
        config, self.ops = weights.config, weights.ops
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.widths = queries, keys, keys
        separate = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        fused = {"attn_qkv": sum(self.widths)}
        self.qkv = weights.linear(config.hidden, fused if "attn_qkv.weight" in weights else separate)
        self.q_norm = weights.norm("attn_q_norm", config.head_dim)
        self.k_norm = weights.norm("attn_k_norm", config.head_dim)
        self.output = weights.linear(queries, {"attn_output": config.hidden})
        self.rotary = config.rotaries[index % len(config.rotaries)]
        self.partners = partners(self.rotary, config.head_dim) if self.rotary else ()
        self.attention = Attention(
            cache,
            layer=index % cache.layers,
            heads=config.heads,
            scale=config.attention_scale or config.head_dim**-0.5,
            window=config.windows[index % len(config.windows)],
            cap=config.attention_cap,
            slopes=config.alibi_slopes,
        )

    def __call__(self, x: Rows, turns: Rows | None) -> Rows:
        """The heads' mixed values, before the output projection."""
        q, k, v = self.ops.split(self.qkv(x), self.widths)
        q, k = self.q_norm(q), self.k_norm(k)
        if turns is not None:
            q, k = self.ops.rotate(q, turns, self.partners), self.ops.rotate(k, turns, self.partners)
        return self.ops.attend(q, k, v, self.attention)


class Mlp:
    def __init__(self, weights: Weights) -> None:
        config = self.config = weights.config
        self.ops, hidden, ffn = weights.ops, config.hidden, config.ffn
        self.router = None
        suffix, experts = "", tuple[int, ...]()
        if "ffn_gate_inp.weight" in weights:
            self.router = weights.linear(hidden, {"ffn_gate_inp": config.experts})
            suffix, experts = "_exps", (config.experts,)
        gate, up, down = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
        if f"{gate}.weight" in weights:
            outputs = {gate: ffn, up: ffn}
        else:  # some families keep the gate in the first half of `up`, and others have none
            rows = weights.tensor(f"{up}.weight", *experts, None, hidden).shape[-2]
            outputs = {up: 2 * ffn if rows == 2 * ffn else ffn}
        self.gated = sum(outputs.values()) == 2 * ffn
        self.up = weights.linear(hidden, outputs, experts)
        self.down = weights.linear(ffn, {down: hidden}, experts)

    def expert(self, x: Rows) -> Rows:
        return self.down(self.ops.activate(self.up(x), self.config.activation, self.gated))

    def __call__(self, x: Rows) -> Rows:
        if self.router is None:
            return self.expert(x)
        return self.ops.mixture(x, self.router(x), self.config.experts_used, self.config.normalize_experts, self.expert)


class Residual:
    """The norms around one half of a block, and the way in which its result joins the stream."""

    def __init__(self, weights: Weights, before: str, on_result: str, after: str) -> None:
        self.ops, self.config = weights.ops, weights.config
        post, hidden = self.config.residual == "post", self.config.hidden
        self.before: Norm = weights.norm(before, hidden, required=not post)
        self.on_result: Norm = weights.norm(on_result, hidden)
        self.after: Norm = weights.norm(after, hidden, required=post)

    def branch(self, x: Rows) -> tuple[Rows, Rows]:
        """The stream that goes around this half, and the input that goes through it."""
        normed = self.before(x)
        return normed if self.config.residual == "scaled" else x, normed

    def join(self, stream: Rows, result: Rows) -> Rows:
        return self.after(self.ops.add(stream, self.on_result(result), self.config.residual_scale))


class Block:
    def __init__(self, weights: Weights, index: int, cache: CacheShape) -> None:
        self.ops = weights.ops
        self.attention = SelfAttention(weights, index, cache)
        self.mlp = Mlp(weights)
        self.around_attention = Residual(weights, "attn_norm", "post_attention_norm", "attn_output_norm")
        self.around_mlp = Residual(weights, "ffn_norm", "post_ffw_norm", "layer_output_norm")

    def __call__(self, x: Rows, turns: Rows | None, *, last: bool = False) -> Rows:
        stream, x = self.around_attention.branch(x)
        mixed = self.attention(x, turns)
        if last:  # no later layer attends to these rows, so only those asked for need finishing
            stream, mixed = self.ops.outputs(stream), self.ops.outputs(mixed)
        x = self.around_attention.join(stream, self.attention.output(mixed))
        stream, x = self.around_mlp.branch(x)
        return self.around_mlp.join(stream, self.mlp(x))
