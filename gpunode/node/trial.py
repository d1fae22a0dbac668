"""The inference test: what a client would do, through the proxy."""

from __future__ import annotations

import json
import time

from gpunode.node import Json, loopback
from gpunode.node.errors import StepError

_CHAT = "/v1/chat/completions"
_QUESTION = "Name three rivers and say where each one flows."
_TOOL = "get_weather"
_TOKENS = 24
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")


def demands_key(port: int) -> None:
    for path, body in (("/v1/models", None), (_CHAT, {"model": "any"})):
        with loopback.request(port, path, body, timeout=30) as response:
            if response.status != 401:
                raise StepError(f"{path} answered HTTP {response.status} without a key, not 401")


def listed_models(port: int, key: str) -> list[str]:
    listing = loopback.call(port, "/v1/models", key=key, timeout=60)
    return [model["id"] for model in listing["data"] or []]


def embed(port: int, key: str, model: str) -> Json:
    reply = loopback.call(port, "/v1/embeddings", {"model": model, "input": _QUESTION}, key=key)
    vector = reply["data"][0]["embedding"]
    if not any(vector):
        raise StepError(f"{model} gave an empty embedding")
    return {"dimensions": len(vector)}


def chat(port: int, key: str, model: str) -> Json:
    question = {"model": model, "temperature": 0}
    # The first request loads the model, which is not what the figures are about.
    hello = [{"role": "user", "content": "Hello"}]
    loopback.call(port, _CHAT, {**question, "messages": hello, "max_tokens": 1}, key=key)
    body = {
        **question,
        "messages": [{"role": "user", "content": _QUESTION}],
        "max_tokens": _TOKENS,
        "stream": True,
    }
    arrivals, finished, started = [], False, time.monotonic()
    with loopback.request(port, _CHAT, body, key=key) as response:
        loopback.expect_ok(response, _CHAT)
        for line in response:
            data = line.removeprefix(b"data:").strip()
            finished = finished or data == b"[DONE]"
            if data.startswith(b"{") and _has_text(json.loads(data), model):
                arrivals.append(time.monotonic())
    if not arrivals or not finished:
        raise StepError(f"the answer of {model} {'broke off' if arrivals else 'was empty'}")
    span = arrivals[-1] - arrivals[0]
    return {
        "first_token_seconds": round(arrivals[0] - started, 3),
        "tokens_per_second": round((len(arrivals) - 1) / span, 1) if span else None,
    }


def call_tool(port: int, key: str, model: str) -> None:
    """The model chooses, since a forced call would pass by the parser."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": _TOOL, "description": "The weather in a city now.", "parameters": city}
    body = {
        "model": model,
        "temperature": 0,
        "messages": [{"role": "user", "content": f"Call {_TOOL} for Paris."}],
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": "auto",
    }
    message = loopback.call(port, _CHAT, body, key=key)["choices"][0]["message"]
    if _TOOL not in [call["function"]["name"] for call in message.get("tool_calls") or []]:
        said = " ".join(str(message.get("content")).split())[:200]
        raise StepError(
            f"{model} made no tool call, and said {said!r}; check that tool_parser suits it"
        )


def _has_text(chunk: Json, model: str) -> bool:
    if "error" in chunk:
        raise StepError(f"{model} failed while answering: {chunk['error']}")
    deltas = [choice.get("delta") or {} for choice in chunk.get("choices") or []]
    return any(delta.get(name) for delta in deltas for name in _TEXT_FIELDS)


def summary(model: str, figures: Json) -> str:
    if "dimensions" in figures:
        return f"{model} embeds in {figures['dimensions']} dimensions"
    speed = figures["tokens_per_second"]
    rate = f", {speed:.0f} tokens/s" if speed else ""
    tools = ", and calls tools" if figures.get("calls_tools") else ""
    return f"{model} answers: first token in {figures['first_token_seconds']:.2f} s{rate}{tools}"
