"""Downloads an engine's models beside those in use. `serve` switches to them, and prunes."""

from __future__ import annotations

import os

from gpunode.node import Json, engines
from gpunode.node.errors import StepError
from gpunode.node.job import Job

INTERRUPTIBLE = True


def _engine(job: Job) -> engines.Engine:
    # How the engine is installed is only context here: a new version needs no new models.
    return engines.of(job, {**job.params, "install": job.context["install"]})


def check(job: Job) -> list[str]:
    engine = _engine(job)
    missing = [model["name"] for model in engine.models if not engine.has(model)]
    return [f"the model {name} is missing or was changed" for name in missing]


def apply(job: Job) -> Json:
    engine = _engine(job)
    engine.folder.mkdir(parents=True, exist_ok=True)
    if job.attempt(["test", "-x", engine.folder], account=job.layout.engine_account()).status:
        raise StepError(
            f"the engine's user cannot enter {engine.folder}; "
            "choose another models_dir, or run chmod o+x on its parents"
        )
    with engine.ledger.locked(job):
        engine.add_models()
    if job.layout.privileged:  # a rented machine is deleted without being shut down
        job.attempt(["sync", "-f", engine.folder])
    if (before := job.remembered.get("folder", str(engine.folder))) != str(engine.folder):
        job.warn(f"the models in {before} are no longer used; delete them when you like")
    job.memory["folder"] = str(engine.folder)
    return {"folder": str(engine.folder)}


def remove(job: Job) -> None:
    """The models stay, and pass to root: the engine's user id may go to someone else."""
    engine = _engine(job)
    if not engine.ledger.read():
        return
    if job.layout.privileged:
        for path in engine.folder.rglob("*"):
            os.chown(path, 0, 0, follow_symlinks=False)
    job.warn(f"the models are kept in {engine.folder}")
