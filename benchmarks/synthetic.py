"""Random-weight Llama files in the shapes of real models. They are good for timing and nothing else."""

from pathlib import Path

import gguf
import numpy as np

from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.tensor import TensorType

# hidden, layers, feed-forward, heads, kv heads
SHAPES = {"1b": (2048, 22, 5632, 32, 4), "6b": (4096, 28, 13696, 32, 2)}  # TinyLlama-1.1B, ChatGLM3-6B
BLOCK_SCALES = {TensorType.Q4_0: 4e-3, TensorType.Q8_0: 2e-4, TensorType.Q4_K: 5e-5, TensorType.Q6_K: 1e-5}


def random_blocks(kind: TensorType, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    form = FORMATS[kind]
    blocks = np.frombuffer(bytearray(rng.bytes(rows * columns // form.size * form.nbytes)), np.uint8)
    blocks = blocks.reshape(-1, form.nbytes)
    for at in {form.d_at, form.m_at} - {None}:
        scales = rng.choice([-1, 1], (len(blocks), 1)) * BLOCK_SCALES[kind]
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_synthetic(path: Path, vocabulary_from: Path, shape: str, kind: TensorType) -> None:
    hidden, layers, ffn, heads, kv_heads = SHAPES[shape]
    keys, rng = hidden // heads * kv_heads, np.random.default_rng(0)
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    fields = gguf.GGUFReader(vocabulary_from).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    vocab_size = len(fields["tokenizer.ggml.tokens"].data)

    def add_matrix(name: str, rows: int, columns: int, kind: TensorType = kind) -> None:
        writer.add_tensor(f"{name}.weight", random_blocks(kind, rows, columns, rng), raw_dtype=kind)

    add_matrix("token_embd", vocab_size, hidden)
    add_matrix("output", vocab_size, hidden, kind if kind == TensorType.Q8_0 else TensorType.Q6_K)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    outputs = {"attn_q": hidden, "attn_k": keys, "attn_v": keys, "attn_output": hidden, "ffn_gate": ffn, "ffn_up": ffn}
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden, np.float32))
        for name, rows in outputs.items():
            add_matrix(f"blk.{layer}.{name}", rows, hidden)
        add_matrix(f"blk.{layer}.ffn_down", hidden, ffn)
    unfinished = path.with_suffix(".part")
    writer.write_header_to_file(unfinished)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)
