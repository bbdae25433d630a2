"""Write a replica of a published GGUF file, with random weights.

    python benchmarks/replicas.py LLAMA_CPP_SOURCE NAME OUT.gguf

It has the file's keys, shapes, vocabulary size and template. Which tensor has which type is a guess
that follows llama.cpp's rules for Q4_K_M. The two large MoEs keep only their first layers, so that
they are quick to write and to time. llama.cpp's source supplies the vocabularies and templates; one
that is too short is padded with unused tokens.
"""

import sys
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import gguf
import numpy as np

Q = gguf.GGMLQuantizationType
Tensors = dict[str, tuple[Q, tuple[int, ...]]]

# For each type: the byte at which a block's scale lies, a size for it that keeps activations
# finite, and its minimum as a multiple of that.
SCALES = {
    Q.Q4_0: (0, 4e-3, 0),
    Q.Q8_0: (0, 2.5e-4, 0),
    Q.Q4_K: (0, 7e-5, 7.5),
    Q.Q5_K: (0, 3.5e-5, 15.5),
    Q.Q6_K: (208, 1.5e-5, 0),
}


@dataclass
class Replica:
    architecture: str
    keys: dict
    tensors: Tensors
    vocabulary: str
    template: str


def in_layer(index: int, tensors: Tensors) -> Tensors:
    def suffix(name: str) -> str:
        return "" if name == "ssm_a" or name.endswith(".bias") else ".weight"

    return {f"blk.{index}.{name}{suffix(name)}": spec for name, spec in tensors.items()}


def qwen35(layers: int, hidden: int, kv_heads: int, mlp: int = 0, experts: int = 0) -> Replica:
    vocabulary = 248320
    keys = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": hidden,
        "attention.head_count": 16,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
        "full_attention_interval": 4,
    }
    tensors = {
        "token_embd.weight": (Q.Q6_K, (vocabulary, hidden)),
        "output_norm.weight": (Q.F32, (hidden,)),
    }
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
        tensors |= {
            "token_embd.weight": (Q.Q4_K, (vocabulary, hidden)),
            "output.weight": (Q.Q6_K, (vocabulary, hidden)),
        }
    else:
        keys["feed_forward_length"] = mlp
    for index in range(layers):
        layer = {"attn_norm": (Q.F32, (hidden,)), "post_attention_norm": (Q.F32, (hidden,))}
        if (index + 1) % 4:
            layer |= {
                "attn_qkv": (Q.Q5_K, (8192, hidden)),
                "attn_gate": (Q.Q4_K, (4096, hidden)),
                "ssm_out": (Q.Q5_K, (hidden, 4096)),
                "ssm_alpha": (Q.Q8_0, (32, hidden)),
                "ssm_beta": (Q.Q8_0, (32, hidden)),
                "ssm_conv1d": (Q.F32, (8192, 4)),
                "ssm_a": (Q.F32, (32,)),
                "ssm_dt.bias": (Q.F32, (32,)),
                "ssm_norm": (Q.F32, (128,)),
            }
        else:
            layer |= {
                "attn_q": (Q.Q4_K, (8192, hidden)),
                "attn_k": (Q.Q4_K, (kv_heads * 256, hidden)),
                "attn_v": (Q.Q6_K, (kv_heads * 256, hidden)),
                "attn_output": (Q.Q4_K, (hidden, 4096)),
                "attn_q_norm": (Q.F32, (256,)),
                "attn_k_norm": (Q.F32, (256,)),
            }
        if experts:
            layer |= {
                "ffn_gate_inp": (Q.F32, (experts, hidden)),
                "ffn_gate_inp_shexp": (Q.F32, (hidden,)),
                "ffn_gate_exps": (Q.Q4_K, (experts, 512, hidden)),
                "ffn_up_exps": (Q.Q4_K, (experts, 512, hidden)),
                "ffn_down_exps": (Q.Q5_K, (experts, hidden, 512)),
                "ffn_gate_shexp": (Q.Q8_0, (512, hidden)),
                "ffn_up_shexp": (Q.Q8_0, (512, hidden)),
                "ffn_down_shexp": (Q.Q8_0, (hidden, 512)),
            }
        else:
            layer |= {
                "ffn_gate": (Q.Q4_K, (mlp, hidden)),
                "ffn_up": (Q.Q4_K, (mlp, hidden)),
                "ffn_down": (Q.Q6_K if index % 2 else Q.Q4_K, (hidden, mlp)),
            }
        tensors |= in_layer(index, layer)
    return Replica("qwen35moe" if experts else "qwen35", keys, tensors, "qwen35", "Qwen3.5-4B")


def gemma4_e2b() -> Replica:
    layers, shared, hidden, per_layer, vocabulary = 35, 20, 1536, 256, 262144
    windowed = [(index + 1) % 5 != 0 for index in range(layers)]
    mlps = [6144 if index < layers - shared else 12288 for index in range(layers)]
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": hidden,
        "feed_forward_length": mlps,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "rope.dimension_count": 512,
        "rope.freq_base": 1e6,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 1e4,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": 30.0,
    }
    tensors = {
        "token_embd.weight": (Q.Q4_K, (vocabulary, hidden)),
        "output_norm.weight": (Q.F32, (hidden,)),
        "rope_freqs.weight": (Q.F32, (256,)),
        "per_layer_token_embd.weight": (Q.Q5_K, (vocabulary, layers * per_layer)),
        "per_layer_model_proj.weight": (Q.BF16, (layers * per_layer, hidden)),
        "per_layer_proj_norm.weight": (Q.F32, (per_layer,)),
    }
    for index, mlp in enumerate(mlps):
        head = 256 if windowed[index] else 512
        layer = dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"),
            (Q.F32, (hidden,)),
        )
        layer |= {
            "attn_q": (Q.Q4_K, (8 * head, hidden)),
            "attn_k": (Q.Q4_K, (head, hidden)),
            "attn_v": (Q.Q6_K, (head, hidden)),
            "attn_output": (Q.Q4_K, (hidden, 8 * head)),
            "attn_q_norm": (Q.F32, (head,)),
            "attn_k_norm": (Q.F32, (head,)),
            "ffn_gate": (Q.Q4_K, (mlp, hidden)),
            "ffn_up": (Q.Q4_K, (mlp, hidden)),
            "ffn_down": (Q.Q6_K if index % 2 else Q.Q4_K, (hidden, mlp)),
            "inp_gate": (Q.F32, (per_layer, hidden)),
            "proj": (Q.F32, (hidden, per_layer)),
            "layer_output_scale": (Q.F32, (1,)),
        }
        tensors |= in_layer(index, layer)
    return Replica("gemma4", keys, tensors, "gemma-4", "google-gemma-4-31B-it")


def qwen35_4b_drafter() -> Replica:
    """Return the 4B's layer for multi-token prediction, alone, as in an `mtp-` file."""
    model = REPLICAS["qwen3.5-4b"]()
    layers = model.keys["block_count"]
    hidden = model.keys["embedding_length"]
    last_layer = f"blk.{layers - 1}."
    tensors = {name: model.tensors[name] for name in ("token_embd.weight", "output_norm.weight")}
    for name, spec in model.tensors.items():
        if name.startswith(last_layer):
            tensors[name.replace(last_layer, f"blk.{layers}.")] = spec
    joining = {"nextn.eh_proj": (Q.Q8_0, (hidden, 2 * hidden))}
    for norm in "enorm", "hnorm", "shared_head_norm":
        joining[f"nextn.{norm}"] = (Q.F32, (hidden,))
    keys = model.keys | {"block_count": layers + 1, "nextn_predict_layers": 1}
    return replace(model, keys=keys, tensors=tensors | in_layer(layers, joining))


def gemma4_e2b_drafter() -> Replica:
    """Return the E2B's assistant, with its sparse head."""
    model = gemma4_e2b()
    vocabulary, model_hidden = model.tensors["token_embd.weight"][1]
    hidden, mlp, heads, clusters = 256, 2048, 4, 2048
    windowed = [True, True, True, False]
    keys = model.keys | {
        "block_count": len(windowed),
        "embedding_length": hidden,
        "embedding_length_out": model_hidden,
        "feed_forward_length": mlp,
        "attention.head_count": heads,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": len(windowed),
        "embedding_length_per_layer_input": 0,
    }
    del keys["final_logit_softcapping"]
    tensors = {
        "token_embd.weight": (Q.Q8_0, (vocabulary, hidden)),
        "output_norm.weight": (Q.F32, (hidden,)),
        "rope_freqs.weight": (Q.F32, (256,)),
        "nextn.pre_projection.weight": (Q.Q8_0, (hidden, 2 * model_hidden)),
        "nextn.post_projection.weight": (Q.Q8_0, (model_hidden, hidden)),
        "mtp.centroids.weight": (Q.Q8_0, (clusters, hidden)),
        "mtp.token_ordering.weight": (Q.F32, (vocabulary,)),
    }
    for index, slides in enumerate(windowed):
        head = 256 if slides else 512
        layer = dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (Q.F32, (hidden,))
        )
        layer |= {
            "attn_q": (Q.Q8_0, (heads * head, hidden)),
            "attn_q_norm": (Q.F32, (head,)),
            "attn_output": (Q.Q8_0, (hidden, heads * head)),
            "ffn_gate": (Q.Q8_0, (mlp, hidden)),
            "ffn_up": (Q.Q8_0, (mlp, hidden)),
            "ffn_down": (Q.Q8_0, (hidden, mlp)),
            "layer_output_scale": (Q.F32, (1,)),
        }
        tensors |= in_layer(index, layer)
    return replace(model, architecture="gemma4-assistant", keys=keys, tensors=tensors)


def gpt_oss(layers: int) -> Replica:
    hidden, experts, vocabulary = 2880, 32, 201088
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": hidden,
        "feed_forward_length": hidden,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": hidden,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    tensors = {"output_norm.weight": (Q.F32, (hidden,))}
    tensors |= dict.fromkeys(("token_embd.weight", "output.weight"), (Q.Q8_0, (vocabulary, hidden)))
    matrices = {
        "attn_q": (Q.Q8_0, (4096, hidden)),
        "attn_k": (Q.Q8_0, (512, hidden)),
        "attn_v": (Q.Q8_0, (512, hidden)),
        "attn_output": (Q.Q8_0, (hidden, 4096)),
        "ffn_gate_inp": (Q.F32, (experts, hidden)),
        **{
            f"ffn_{name}_exps": (Q.MXFP4, (experts, hidden, hidden))
            for name in ("gate", "up", "down")
        },
    }
    layer = matrices | {
        f"{name}.bias": (Q.F32, shape[:-1]) for name, (_, shape) in matrices.items()
    }
    layer |= {
        "attn_norm": (Q.F32, (hidden,)),
        "post_attention_norm": (Q.F32, (hidden,)),
        "attn_sinks": (Q.F32, (64,)),
    }
    for index in range(layers):
        tensors |= in_layer(index, layer)
    # llama.cpp ships no gpt-oss vocabulary, so this one needs --raw.
    return Replica("gpt-oss", keys, tensors, "qwen35", "")


REPLICAS = {
    "qwen3.5-4b": lambda: qwen35(layers=32, hidden=2560, kv_heads=4, mlp=9216),
    "qwen3.5-35b-a3b": lambda: qwen35(
        layers=8, hidden=2048, kv_heads=2, experts=256
    ),  # of 40 layers
    "qwen3.5-4b-drafter": qwen35_4b_drafter,
    "gemma-4-e2b": gemma4_e2b,
    "gemma-4-e2b-drafter": gemma4_e2b_drafter,
    "gpt-oss-20b": lambda: gpt_oss(layers=6),  # of 24
}


def random_floats(name: str, count: int, rng: np.random.Generator) -> np.ndarray:
    if "rope_freqs" in name:
        return np.where(np.arange(count) < count // 4, 1, 1e30)
    if "token_ordering" in name:
        return rng.permutation(count)
    if name.endswith("ssm_a"):
        return -np.exp(rng.normal(-2, 1.5, count))
    if "norm" in name or "scale" in name:
        return 1 + 0.1 * rng.standard_normal(count)
    return rng.standard_normal(count, np.float32) * (0.4 if "conv" in name else 0.02)


def random_bytes(name: str, kind: Q, count: int, rng: np.random.Generator) -> np.ndarray:
    if kind in (Q.F32, Q.BF16):
        floats = random_floats(name, count, rng).astype(np.float32)
        return floats if kind == Q.F32 else (floats.view(np.uint32) >> 16).astype(np.uint16)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    total = count // values * size
    blocks = rng.bit_generator.random_raw(total // 8 + 1).view(np.uint8)[:total].reshape(-1, size)
    if kind == Q.MXFP4:
        blocks[:, 0] = 120
        return blocks
    offset, scale, minimum = SCALES[kind]
    scales = rng.choice(np.array([-scale, scale], np.float16), (len(blocks), 1))
    blocks[:, offset : offset + 2] = scales.view(np.uint8)
    if minimum:
        blocks[:, 2:4] = (scales * np.float16(minimum)).view(np.uint8)
    return blocks


def add_vocabulary(writer: gguf.GGUFWriter, replica: Replica, models: Path) -> None:
    size = replica.tensors["token_embd.weight"][1][0]
    for name, field in gguf.GGUFReader(
        models / f"ggml-vocab-{replica.vocabulary}.gguf"
    ).fields.items():
        if not name.startswith("tokenizer.ggml."):
            continue
        value = field.contents()
        if name.endswith(".tokens"):
            value += [f"[PAD{index}]" for index in range(len(value), size)]
        elif name.endswith(".token_type"):
            value += [int(gguf.TokenType.UNUSED)] * (size - len(value))
        writer.add_key_value(name, value, *field.types[:2])
    if replica.template:
        writer.add_chat_template(
            (models / "templates" / f"{replica.template}.jinja").read_text(encoding="utf-8")
        )


def write_replica(llama_cpp: str | Path, name: str, out: str | Path) -> None:
    replica = REPLICAS[name]()
    writer = gguf.GGUFWriter(out, replica.architecture)
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in replica.keys.items():
        adders[type(value)](f"{replica.architecture}.{key}", value)
    add_vocabulary(writer, replica, Path(llama_cpp) / "models")
    for tensor, (kind, shape) in replica.tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            tensor, shape, np.dtype(np.float32), prod(shape) // values * size, raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for tensor, (kind, shape) in replica.tensors.items():
        writer.write_tensor_data(random_bytes(tensor, kind, prod(shape), rng))
    writer.close()


if __name__ == "__main__":
    write_replica(*sys.argv[1:])
