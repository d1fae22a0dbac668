"""The shapes of published models, as their config.json has them, and their billions of weights."""

import json
import struct


def _dense(layers, width, heads, kv_heads, limit, **more):
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(keys, (layers, width, heads, kv_heads), strict=True))
    return {**sizes, "max_position_embeddings": limit, "torch_dtype": "bfloat16", **more}


_LLAMA_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
MODELS = {  # each with the bytes of its weights, in billions
    "Qwen/Qwen2.5-7B-Instruct": (
        _dense(28, 3584, 28, 4, 32768, sliding_window=131072, use_sliding_window=False),
        2 * 7.616,
    ),
    "meta-llama/Llama-3.1-8B-Instruct": (
        _dense(32, 4096, 32, 8, 131072, rope_scaling=_LLAMA_ROPE),
        2 * 8.03,
    ),
    "Qwen/Qwen3-32B": (_dense(64, 5120, 64, 8, 40960, head_dim=128), 2 * 32.76),
    "meta-llama/Llama-3.3-70B-Instruct": (
        _dense(80, 8192, 64, 8, 131072, rope_scaling=_LLAMA_ROPE),
        2 * 70.55,
    ),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": (
        _dense(32, 4096, 32, 8, 32768, num_local_experts=8, sliding_window=None),
        2 * 46.7,
    ),
    "Qwen/Qwen3-30B-A3B": (
        _dense(48, 2048, 32, 4, 40960, head_dim=128, num_experts=128),
        2 * 30.53,
    ),
    "deepseek-ai/DeepSeek-V3": (
        _dense(
            61, 7168, 128, 128, 163840, kv_lora_rank=512, qk_rope_head_dim=64, rope_scaling=_YARN
        ),
        688.6,
    ),
    "google/gemma-2-9b-it": (
        _dense(42, 3584, 16, 8, 8192, head_dim=256, sliding_window=4096, model_type="gemma2"),
        2 * 9.24,
    ),
    "openai/gpt-oss-120b": (
        _dense(36, 2880, 64, 8, 131072, head_dim=64, sliding_window=128)
        | {"layer_types": ["sliding_attention", "full_attention"] * 18},
        65.25,
    ),
}
GGUF = "test/Llama-3.1-8B-Instruct-GGUF"  # at Q4_K_M


def gguf_header(**values):
    def text(word):
        return struct.pack("<Q", len(word)) + word.encode()

    def entry(value):
        return (
            struct.pack("<I", 8) + text(value)
            if isinstance(value, str)
            else struct.pack("<II", 4, value)
        )

    entries = b"".join(text(key) + entry(value) for key, value in values.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(values)) + entries


def publish(downloads):
    """Only listings, configurations and headers: the weights are empty."""
    for name, (config, billions) in MODELS.items():
        shards = dict.fromkeys((f"model-0000{n}-of-00002.safetensors" for n in "12"), b"")
        files = {
            "config.json": json.dumps(config).encode(),
            "consolidated.safetensors": b"",
            **shards,
        }
        sizes = {file: int(billions * 1e9 / 2) for file in files if file != "config.json"}
        downloads.add_repository(name, files, sizes=sizes)
    keys = {"block_count": 32, "context_length": 131072, "embedding_length": 4096}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    header = gguf_header(
        **{"general.architecture": "llama"}, **{f"llama.{k}": v for k, v in keys.items()}
    )
    downloads.add_repository(
        GGUF, {"m-Q4_K_M.gguf": header}, sizes={"m-Q4_K_M.gguf": 4_920_000_000}
    )
    return downloads
