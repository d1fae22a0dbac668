"""What each type of engine accepts and needs."""

from gpunode.plan.engines.base import EngineRules
from gpunode.plan.engines.llamacpp import LlamaCpp
from gpunode.plan.engines.ollama import Ollama

RULES: dict[str, EngineRules] = {"ollama": Ollama(), "llamacpp": LlamaCpp()}

__all__ = ["RULES", "EngineRules"]
