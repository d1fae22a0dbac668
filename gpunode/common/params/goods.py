"""The things that a node would download. The preflight asks whether it holds them already."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.params.engine import EngineSoftware
from gpunode.common.params.models import Model
from gpunode.common.params.tools import ToolSettings


class Good(TypedDict, total=False):
    """Names one thing: an `engine`, one `model` of that `engine`, or one of the other programs."""

    engine: EngineSoftware
    model: Model
    caddy: ToolSettings
    supervisor: bool
    router: bool  # its dependencies
