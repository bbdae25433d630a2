"""The `numpy` backend: every operation in plain float32 NumPy. It defines what the native kernels must compute."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core.backends.ops import Attention, Program, Span
from rushlight.core.cache import PAGE_SLOTS, Cache, CacheShape
from rushlight.core.config import Activation
from rushlight.core.sampling import Candidates, Stage
from rushlight.core.tensors.tensor import Bytes, Floats, Tensor

HALF_MAX = 65504.0


def _gelu(x: Floats) -> Floats:
    """NumPy has no erf, so this uses Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x) / math.sqrt(2))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    erf = np.copysign(1 - series * np.exp(-x * x / 2), x)
    return np.asarray(x / 2 * (1 + erf), np.float32)


ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


@dataclass(frozen=True)
class Matrix:
    weight: Floats  # [outputs, inputs], or [experts, outputs, inputs]
    bias: Floats | None


class ReferenceOps:
    name = "numpy"
    isa = "numpy"
    fingerprint = "numpy-1"

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self.profile: Counter[str] | None = None
        self.spans: Sequence[Span] = ()
        self.expert: int | None = None

    def matrix(self, tensors: Sequence[Tensor], bias: Floats | None = None) -> Matrix:
        weight = np.concatenate([tensor.floats() for tensor in tensors], axis=-2)
        tensors[0].release()
        return Matrix(weight, bias)

    def matrix_bytes(self, tensor: Tensor) -> int:
        return 4 * tensor.rows * tensor.columns

    def table(self, tensor: Tensor) -> Callable[[list[int]], Floats]:
        return tensor.take

    def vector(self, values: Floats) -> Floats:
        return values.copy()

    def new_cache(self, shape: CacheShape) -> Cache:
        page = (shape.layers, PAGE_SLOTS, 2, shape.kv_heads, shape.head_bytes)
        return Cache(lambda: np.zeros(page, np.uint8))

    def compile(self, function: Callable[..., Floats], *, fine: bool = False) -> Program:
        def program(spans: Sequence[Span], *inputs: Floats) -> Floats:
            self.spans = spans
            with np.errstate(all="ignore"):  # non-finite results are reported where they are used
                return function(*inputs)

        return program

    def linear(self, x: Floats, matrix: Matrix) -> Floats:
        y = x @ (matrix.weight if self.expert is None else matrix.weight[self.expert]).T
        return y if matrix.bias is None else y + matrix.bias

    def add(self, x: Floats, y: Floats, scale: float = 1.0) -> Floats:
        return scale * x + y

    def split(self, x: Floats, widths: Sequence[int]) -> list[Floats]:
        return np.split(x, np.cumsum(widths)[:-1], axis=1)

    def norm(self, x: Floats, weight: Floats, bias: Floats | None, eps: float, centred: bool) -> Floats:
        runs = x.reshape(-1, len(weight))
        if centred:
            runs = runs - runs.mean(-1, keepdims=True)
        y: Floats = runs / np.sqrt((runs * runs).mean(-1, keepdims=True) + eps) * weight
        return (y if bias is None else y + bias).reshape(x.shape)

    def rotate(self, x: Floats, turns: Floats, partners: tuple[int, ...]) -> Floats:
        heads = x.reshape(len(x), -1, len(partners))
        cos, sin = np.split(turns[:, None], 2, axis=-1)
        return (heads * cos + heads[..., partners] * sin).reshape(x.shape)

    def attend(self, q: Floats, k: Floats, v: Floats, attention: Attention) -> Floats:
        ends = np.cumsum([span.count for span in self.spans])[:-1]
        parts = zip(self.spans, np.split(q, ends), np.split(np.hstack([k, v]), ends), strict=True)
        return np.vstack([_attend_one(span, queries, kv, attention) for span, queries, kv in parts])

    def activate(self, x: Floats, activation: Activation, gated: bool) -> Floats:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = np.split(x, 2, axis=1)
        return ACTIVATIONS[activation](gate) * up

    def cap(self, x: Floats, limit: float) -> Floats:
        return np.asarray(limit * np.tanh(x / limit))

    def mixture(
        self, x: Floats, scores: Floats, used: int, normalize: bool, expert: Callable[[Floats], Floats]
    ) -> Floats:
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, :used]
        weights = np.take_along_axis(softmax(scores), chosen, axis=1)
        if normalize:
            weights /= weights.sum(1, keepdims=True)
        y = np.zeros_like(x)
        try:
            for self.expert in np.unique(chosen).tolist():
                rows, ranks = np.nonzero(chosen == self.expert)
                y[rows] += weights[rows, ranks, None] * expert(x[rows])
        finally:
            self.expert = None
        return y

    def outputs(self, x: Floats) -> Floats:
        return x[np.concatenate([np.arange(span.count) >= span.count - span.outputs for span in self.spans])]

    def sample(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        candidates = Candidates.everything(logits)
        for stage in chain:
            candidates = stage(candidates, history)
        return candidates


def _attend_one(span: Span, q: Floats, kv: Floats, attention: Attention) -> Floats:
    shape, pages = attention.shape, [page[attention.layer] for page in span.cache.pages]
    own = span.cache.length + np.arange(span.count)
    for slot, stored in zip(own, _store(kv.reshape(span.count, 2, shape.kv_heads, -1), shape), strict=True):
        pages[slot // PAGE_SLOTS][slot % PAGE_SLOTS] = stored
    slots = np.arange(own[-1] + 1)
    keys, values = _restore(np.concatenate(pages)[: len(slots)], shape).transpose(1, 2, 0, 3)[:, :, None]

    queries = q.reshape(span.count, shape.kv_heads, -1, shape.head_dim).transpose(1, 2, 0, 3)
    scores = queries @ keys.swapaxes(-1, -2) * attention.scale  # [kv heads, heads that share one, queries, slots]
    if attention.cap:
        scores = attention.cap * np.tanh(scores / attention.cap)
    distance = own[:, None] - slots
    if attention.slopes:
        scores -= np.reshape(attention.slopes, (shape.kv_heads, -1, 1, 1)) * distance
    visible = (distance >= 0) | (slots < span.horizon)
    if attention.window:
        visible &= distance < attention.window
    mixed: Floats = softmax(np.where(visible, scores, -np.inf)) @ values
    return mixed.transpose(2, 0, 1, 3).reshape(q.shape)


def _store(heads: Floats, shape: CacheShape) -> Bytes:
    if shape.type == "f16":
        return heads.clip(-HALF_MAX, HALF_MAX).astype(np.float16).view(np.uint8)
    scales = (np.maximum.reduceat(np.abs(heads), range(0, shape.head_dim, 32), axis=-1) / 127).astype(np.float16)
    steps = scales.repeat(32, axis=-1)[..., : shape.head_dim].astype(np.float32)
    codes = np.rint(heads / np.maximum(steps, 1e-30)).clip(-127, 127).astype(np.int8)
    return np.concatenate([codes.view(np.uint8), scales.view(np.uint8)], axis=-1)


def _restore(stored: Bytes, shape: CacheShape) -> Floats:
    if shape.type == "f16":
        return stored.view(np.float16).astype(np.float32)
    codes, scales = stored[..., : shape.head_dim].view(np.int8), stored[..., shape.head_dim :].view(np.float16)
    return codes.astype(np.float32) * scales.repeat(32, axis=-1)[..., : shape.head_dim]
