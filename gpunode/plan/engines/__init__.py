"""What each type of engine accepts and needs."""

from gpunode.plan.engines.base import EngineRules
from gpunode.plan.engines.llamacpp import LlamaCpp
from gpunode.plan.engines.ollama import Ollama
from gpunode.plan.engines.torch_server import Sglang, Vllm

RULES: dict[str, EngineRules] = {
    "ollama": Ollama(),
    "llamacpp": LlamaCpp(),
    "vllm": Vllm(),
    "sglang": Sglang(),
}

__all__ = ["RULES", "EngineRules"]
