"""Tells the preflight whether a node already holds what it would download."""

from __future__ import annotations

from gpunode.common.params.goods import Good
from gpunode.common.params.models import Model, without_models
from gpunode.common.params.tools import ToolSettings
from gpunode.node import engines
from gpunode.node.install import installations, tools
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.node.router import software as router_software


def _has(layout: Layout, good: Good, models_dir: str | None) -> bool:
    caddy: ToolSettings | None = good.get("caddy")
    is_supervisor: bool = good.get("supervisor", False)
    model: Model | None = good.get("model")
    is_router: bool = good.get("router", False)
    if is_router:
        return router_software.has_any(layout)
    if caddy:
        return bool(installations.installed(tools.caddy_folder(layout, caddy)))
    if is_supervisor:
        return bool(installations.installed(tools.package_folder(layout, tools.SUPERVISOR)))
    setup = without_models(good["engine"])
    if models_dir:
        setup["models_dir"] = models_dir
    engine = engines.to_prepare(Job(layout, "", {}, {}, {}, {}), setup)
    if model:
        return engine.has(model)
    main = installations.installed(engine.installation)
    return bool(main and engine.is_whole(main))


def has_all(layout: Layout, goods: list[Good], models_dir: str | None) -> bool:
    """Says whether all the goods are there, so that their source need not be reachable."""
    try:
        return bool(goods) and all(_has(layout, good, models_dir) for good in goods)
    except OSError:  # as on a disk that this user cannot read
        return False
