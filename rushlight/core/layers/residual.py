"""A block, and the ways in which each of its branches joins the residual stream."""

from dataclasses import dataclass

from rushlight.core.backends.ops import Rows
from rushlight.core.layers.inputs import Pass
from rushlight.core.layers.norm import Norm, optional
from rushlight.core.layers.weights import Layer, LayerSpec, Weights


@dataclass(frozen=True)
class Block:
    mixer: LayerSpec  # the only part in which a token sees others: attention, or a recurrent layer
    mlp: LayerSpec

    def build(self, w: Weights) -> Layer:
        ops, last, mixer, mlp = w.ops, w.last, self.mixer.build(w), self.mlp.build(w)

        def block(x: Rows, p: Pass) -> Rows:
            x = mixer(x, p)
            return mlp(ops.outputs(x), p.outputs(ops)) if last else mlp(x, p)

        return block


@dataclass(frozen=True)
class PreNorm:
    """x + branch(norm(x)). Gemma and GLM-4 norm the branch's result too."""

    norm: Norm
    branch: LayerSpec
    result_norm: Norm | None = None

    def build(self, w: Weights) -> Layer:
        ops, norm, branch, result_norm = w.ops, self.norm.build(w), self.branch.build(w), optional(self.result_norm, w)
        return lambda x, p: ops.add(x, result_norm(branch(norm(x), p)))


@dataclass(frozen=True)
class PostNorm:
    """norm(x + branch(x)), as in BERT."""

    branch: LayerSpec
    norm: Norm

    def build(self, w: Weights) -> Layer:
        ops, branch, norm = w.ops, self.branch.build(w), self.norm.build(w)
        return lambda x, p: norm(ops.add(x, branch(x, p)))
