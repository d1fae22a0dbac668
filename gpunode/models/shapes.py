"""Reads a model's shape from its config.json or its GGUF header."""

import re
from typing import Any

from gpunode.node import Json, model_config
from gpunode.plan.fit import Cache, Layers, Shape

_WINDOW_PATTERNS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "cohere2": 4, "gpt-oss": 2}
_STATE_KEY = re.compile(r"mamba|ssm|linear_|hybrid|attn_layer|recurrent|shared_(kv_)?layers")
# Neither loads all of a file: spare prediction layers are skipped, and llama.cpp leaves the
# embeddings in host memory.
_SURELY_LOADED = {"safetensors": 0.95, "gguf": 0.8}


def _number(value: Any) -> int:
    """A list has one for each layer."""
    if isinstance(value, list):
        return max(map(_number, value), default=0)
    return value if isinstance(value, int) and value > 0 else 0


def _layers(count: int, window: int, pattern: Any, is_plain: bool) -> tuple[Layers, Layers]:
    """The likely ones, and the fewest. `pattern` flags the windowed, or each nth is not."""
    if not window:
        likely = least = Layers(count, 0)
    elif pattern:
        windowed = sum(pattern) if isinstance(pattern, list) else count - count // pattern
        likely = least = Layers(count - windowed, windowed)
    else:
        likely, least = Layers(count, 0), Layers(0, count)
    return likely, least if is_plain else Layers(0, 0)


def _config_cache(text: Json, heads: tuple[int, int]) -> Cache | None:
    count = _number(text.get("num_hidden_layers") or text.get("n_layer"))
    width = _number(text.get("hidden_size") or text.get("n_embd"))
    if latent := _number(text.get("kv_lora_rank")):
        values = latent + _number(text.get("qk_rope_head_dim"))
    else:
        values = 2 * heads[1] * (_number(text.get("head_dim")) or width // (heads[0] or width + 1))
    if not (count and values):
        return None
    window = _number(text.get("sliding_window") or text.get("attention_chunk_size"))
    window = 0 if text.get("use_sliding_window") is False else window
    pattern = _number(text.get("sliding_window_pattern"))
    pattern = pattern or _WINDOW_PATTERNS.get(text.get("model_type", ""), 0)
    unusual = {key for key, value in text.items() if value and _STATE_KEY.search(key)}
    if isinstance(kinds := text.get("layer_types"), list):
        full = kinds.count("full_attention") + kinds.count("attention")
        windowed = sum("sliding" in kind or "chunked" in kind for kind in kinds)
        likely = Layers(full, windowed) if full + windowed else Layers(count, 0)
        is_plain = full + windowed and not any("shared" in key for key in unusual)
        layers = (likely, likely if is_plain else Layers(0, 0))
    else:
        layers = _layers(count, window, pattern, not unusual)
    return Cache(values=values, window=window, likely=layers[0], least=layers[1])


def of_config(config: Json, weights: int) -> Shape:
    text, heads = model_config.of_text(config), model_config.heads(config)
    if (text.get("dtype") or text.get("torch_dtype", "float32")) == "float32":
        halved = "quantization_config" not in config  # engines load those in 16 bits
        is_known = "dtype" in text or "torch_dtype" in text
        least = weights // 2 if halved else weights
        weights = least if is_known else weights
    else:
        least = weights
    return Shape(
        weights=weights,
        least_weights=int(least * _SURELY_LOADED["safetensors"]),
        heads=heads,
        context_limit=model_config.context_limit(config),
        cache=_config_cache(text, heads),
    )


def of_gguf(header: Json, weights: int) -> Shape:
    family = header.get("general.architecture", "")
    own = {key.removeprefix(f"{family}."): value for key, value in header.items()}
    count, heads = _number(own.get("block_count")), _number(own.get("attention.head_count"))
    per_layer = own.get("attention.head_count_kv", heads)
    if isinstance(per_layer, list):  # layers with a state of fixed size have none
        count = sum(map(bool, per_layer))
    usual = _number(own.get("embedding_length")) // heads if heads else 0
    sizes = [_number(own.get(f"attention.{part}_length")) or usual for part in ("key", "value")]
    values = _number(per_layer) * sum(sizes)
    if latent := _number(own.get("attention.kv_lora_rank")):
        values = latent + _number(own.get("rope.dimension_count"))
    window = _number(own.get("attention.sliding_window"))
    pattern = own.get("attention.sliding_window_pattern") or _WINDOW_PATTERNS.get(family, 0)
    is_embedding = "pooling_type" in own
    is_plain = not is_embedding and not any(map(_STATE_KEY.search, own))
    is_plain = is_plain and len(set(per_layer) - {0} if isinstance(per_layer, list) else [0]) == 1
    likely, least = _layers(count, window, pattern, is_plain)
    cache = Cache(values=values, window=window, likely=likely, least=least)
    return Shape(
        weights=weights,
        least_weights=int(weights * _SURELY_LOADED["gguf"]),
        heads=(heads, _number(per_layer)),
        context_limit=0 if is_embedding else _number(own.get("context_length")),
        cache=cache if count and values else None,
    )
