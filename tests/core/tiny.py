"""A small random Llama with no file behind it, for tests of the engine."""

import gguf
import numpy as np

from rushlight.core.backends import open_backend
from rushlight.core.config import Config, Rotary
from rushlight.core.models.transformer import Transformer
from rushlight.core.tensors.tensor import Tensor, TensorType

VOCAB, HIDDEN, FFN = 200, 64, 96


def tiny_llama(kind="Q4_0", threads=2, backend="native", seed=0, cache_type="f16", context=700):
    rng = np.random.default_rng(seed)
    rotary = Rotary(tuple((2 * i, 2 * i + 1) for i in range(8)), tuple(1e4 ** (-i / 8) for i in range(8)))
    config = Config("llama", VOCAB, context, HIDDEN, 2, 4, 2, 16, FFN, 1e-5, rotaries=(rotary,))
    shapes = {"token_embd": (VOCAB, HIDDEN), "output": (VOCAB, HIDDEN), "output_norm": (HIDDEN,)}
    for layer in range(config.layers):
        own = {"attn_norm": (HIDDEN,), "attn_qkv": (2 * HIDDEN, HIDDEN), "attn_output": (HIDDEN, HIDDEN)}
        own |= {"ffn_norm": (HIDDEN,), "ffn_up": (2 * FFN, HIDDEN), "ffn_down": (HIDDEN, FFN)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}

    def tensor(shape):
        if len(shape) == 1:
            return Tensor.from_floats(np.ones(shape))
        stored = gguf.quantize(0.2 * rng.standard_normal(shape, np.float32), TensorType[kind])
        return Tensor.from_bytes(TensorType[kind], shape, stored.view(np.uint8))

    tensors = {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}
    return Transformer(open_backend(backend, threads), config, tensors, cache_type)


def random_ids(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, VOCAB, count).tolist()
