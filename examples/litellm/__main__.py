"""Reads a gpunode stack's outputs, and writes litellm.yaml: one deployment a model and node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pulumi
import yaml

from components.errors import plainly
from gpunode.spec.outputs import Outputs

config = pulumi.Config()
source = pulumi.StackReference(config.require("source"))  # organization/project/stack
client = config.get("client") or "default"


def deployments(outputs: Outputs) -> list[dict[str, Any]]:
    """LiteLLM spreads its requests over those of one name."""
    return [
        {
            "model_name": model,
            "litellm_params": {
                "model": f"openai/{model}",
                "api_base": url,
                "api_key": "os.environ/GPUNODE_API_KEY",  # so that the file holds no secret
            },
        }
        for engines in outputs.endpoints.values()
        for endpoint in engines.values()
        for url in endpoint.urls.values()
        for model in endpoint.models
    ]


@plainly()
def configure(raw: Mapping[str, Any]) -> str:
    outputs = Outputs.read(raw)
    key = outputs.api_key(client)
    if not pulumi.runtime.is_dry_run():
        settings = {"master_key": "os.environ/LITELLM_MASTER_KEY"}  # which its own clients send
        text = yaml.safe_dump({"model_list": deployments(outputs), "general_settings": settings})
        Path("litellm.yaml").write_text(text, encoding="utf-8")
    return key


pulumi.export("api_key", pulumi.Output.secret(source.outputs.apply(configure)))
