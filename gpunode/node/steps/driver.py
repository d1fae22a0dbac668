"""Makes the NVIDIA driver work, and Docker's way to it. One that works is left alone."""

from __future__ import annotations

from gpunode.node import Json, docker, facts, files, nvidia
from gpunode.node.errors import NeedsReboot, StepError
from gpunode.node.explain import first_fatal
from gpunode.node.job import Job

INTERRUPTIBLE = False


def _problem(job: Job, found: Json) -> str | None:
    if found["gpu_error"]:
        return f"nvidia-smi fails: {found['gpu_error']}"
    if not found["gpus"]:
        return "there is no NVIDIA driver"
    driver, oldest = found["gpus"][0]["driver"], job.params["oldest"]
    return (
        f"the driver {driver} is older than {oldest}"
        if int(driver.split(".")[0]) < oldest
        else None
    )


def _look(job: Job) -> Json:
    return facts.gpus(job.context["nvidia_smi"])


def _lacks_toolkit(job: Job) -> bool:
    return bool(job.params["toolkit"] and not docker.has_toolkit() and docker.is_running())


def check(job: Job) -> list[str]:
    problems = [_problem(job, _look(job))]
    problems.append("Docker lacks NVIDIA's toolkit" if _lacks_toolkit(job) else None)
    return list(filter(None, problems))


def apply(job: Job) -> Json:
    mark = job.layout.steps / job.name / "reboot.json"  # the boot in which we asked for another
    asked_in = files.read_json(mark).get("boot")
    mark.unlink(missing_ok=True)
    if problem := _problem(job, found := _look(job)):
        if asked_in not in (None, facts.boot_id()):
            reason = first_fatal([problem]) or f"{problem}; check dkms status and Secure Boot"
            raise StepError(f"also after a reboot, {reason}")
        if "version mismatch" not in problem:
            job.note(f"{problem}, so one is installed")
            nvidia.install_driver(job, job.context["nvidia_driver"], replaces=bool(found["gpus"]))
        if problem := _problem(job, found := _look(job)):
            if not job.params["reboot"]:
                raise StepError(f"reboot needed ({problem}); reboot the host, or set driver.reboot")
            files.write_json(mark, {"boot": facts.boot_id()})
            raise NeedsReboot
    if _lacks_toolkit(job):
        nvidia.install_toolkit(job, job.context["nvidia_toolkit"])
    return {"gpus": found["gpus"]}


def remove(job: Job) -> None:
    """The driver stays, like all system packages."""
