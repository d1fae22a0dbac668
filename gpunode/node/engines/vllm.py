"""vLLM."""

from __future__ import annotations

from pathlib import Path

from gpunode.node.engines.torch_server import TorchServer, flags


class Vllm(TorchServer):
    PROGRAM = "vllm"
    READY_PATH = "/health"
    CACHE_VARIABLE = "VLLM_CACHE_ROOT"
    ADDRESS_VARIABLE = "VLLM_HOST_IP"

    def options(self, folder: Path, context: int, tensor: int, pipeline: int) -> list[str]:
        params, cluster, [model] = self.params, self.cluster, self.models
        values = {
            "--served-model-name": model["name"],
            "--max-model-len": context,
            "--gpu-memory-utilization": params["memory_share"],
            "--tensor-parallel-size": tensor,
            "--pipeline-parallel-size": pipeline,
            "--enable-auto-tool-choice": "tool_parser" in params,
            "--tool-call-parser": params.get("tool_parser"),
            "--reasoning-parser": params.get("reasoning_parser"),
            "--runner": "pooling" if self.embeds(model) else None,
            "--nnodes": cluster.get("size"),
            "--node-rank": cluster.get("rank"),
            "--master-addr": cluster.get("head"),
            "--master-port": cluster.get("port"),
            "--headless": bool(cluster.get("rank")),
        }
        return [str(folder), *flags(values)]


ENGINE = Vllm
