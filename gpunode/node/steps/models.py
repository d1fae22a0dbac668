"""Downloads an engine's models beside those in use. `serve` switches to them, and prunes."""

from __future__ import annotations

from pathlib import Path

from gpunode.common import files
from gpunode.common.host import ENGINE_USER
from gpunode.common.params.models import ModelsContext, ModelsMemory, ModelsParams, ModelsResult
from gpunode.common.params.step import Secrets
from gpunode.common.step_errors import StepError
from gpunode.node import engines
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job
from gpunode.node.system import accounts, disks, ownership

ModelsJob = Job[ModelsParams, ModelsContext, Secrets, ModelsMemory, ModelsResult]


def _engine(job: ModelsJob) -> engines.Engine:
    return engines.to_prepare(job, {**job.params, "install": job.context["install"]})


def _borrowed(job: ModelsJob) -> Path:
    """Returns the file that lists the folders lent to the engines' user.

    It has those of every run, also of a failed one and of an earlier `models_dir`.
    """
    return job.layout.steps / job.name / "borrowed.json"


def _with_borrowed(job: ModelsJob, engine: engines.Engine) -> list[str]:
    known = files.read_json(_borrowed(job)).get("folders", [])
    return sorted({*known, *map(str, engine.writable_folders)})


def full_disk(job: ModelsJob) -> list[str]:
    folder = _engine(job).folder
    full = f"the disk of {folder} is full; free some space, drop a model or enlarge the disk"
    return [full] if disks.is_full(folder) else []


def check(job: ModelsJob) -> list[str]:
    engine = _engine(job)
    missing = [model["name"] for model in engine.models if not engine.has(model)]
    return [f"the model {name} is missing or was changed" for name in missing] + full_disk(job)


def apply(job: ModelsJob) -> ModelsResult:
    engine = _engine(job)
    engine.folder.mkdir(parents=True, exist_ok=True)
    if job.attempt(["test", "-x", engine.folder], account=job.layout.engine_account()).status:
        raise StepError(
            f"the engine's user cannot enter {engine.folder}; "
            "choose another models_dir, or run chmod o+x on its parents"
        )
    files.write_json(_borrowed(job), {"folders": _with_borrowed(job, engine)})
    fetches = not all(map(engine.has, engine.models))
    with engine.ledger.locked(job):
        engine.add_models()
    if fetches or job.layout.privileged:
        disks.sync(engine.folder)
    # No failure, since it is `serve` that frees the space of a dropped model.
    for text in full_disk(job):
        job.warn(text)
    before: str = job.remembered.get("folder", str(engine.folder))
    if before != str(engine.folder):
        job.warn(f"the models in {before} are no longer used; delete them when you like")
    job.memory["folder"] = str(engine.folder)
    return {"folder": str(engine.folder)}


def remove(job: ModelsJob) -> None:
    """Gives the lent folders back to their owners. The models stay."""
    engine = _engine(job)
    if borrower := accounts.owner(job.layout, ENGINE_USER):
        for folder in _with_borrowed(job, engine):
            ownership.give_back(Path(folder), borrower[0])
    if engine.ledger.read():
        job.warn(f"the models are kept in {engine.folder}")


CODE = StepCode(check, apply, remove, is_interruptible=True, status=full_disk)
