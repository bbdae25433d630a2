"""A mixture of experts (MoE): a router sends each token to a few of many MLPs."""

from dataclasses import dataclass

from rushlight.core.backends.formula import sigmoid
from rushlight.core.backends.ops import Routing, Rows
from rushlight.core.layers.inputs import Pass
from rushlight.core.layers.mlp import MLP
from rushlight.core.layers.weights import Layer, LayerSpec, Weights


@dataclass(frozen=True)
class MoE:
    experts: int
    expert: MLP
    routing: Routing
    shared: LayerSpec | None = None  # an expert that every token takes

    def build(self, w: Weights) -> Layer:
        ops, router = w.ops, w.linear(self.expert.hidden, {"ffn_gate_inp": self.experts})
        experts, shared = self.expert.build_experts(w, self.experts), self.shared.build(w) if self.shared else None

        def moe(x: Rows, p: Pass) -> Rows:
            routes = ops.route(router(x), self.routing)
            routed = ops.combine(experts(ops.dispatch(x, routes), routes), routes)
            return ops.add(routed, shared(x, p)) if shared else routed

        return moe


@dataclass(frozen=True)
class GatedExpert:
    """Qwen's shared expert, of which each token takes as much as a gate says."""

    mlp: MLP

    def build(self, w: Weights) -> Layer:
        ops, mlp, gate = w.ops, self.mlp.build(w), w.linear(self.mlp.hidden, {"ffn_gate_inp_shexp": 1})
        return lambda x, p: ops.map(lambda y, gate: y * sigmoid(gate), mlp(x, p), gate(x))
