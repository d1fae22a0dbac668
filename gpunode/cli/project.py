"""The Pulumi project around the working folder, asked through the `pulumi` command."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from gpunode.errors import GpunodeError
from gpunode.plan.fleet import FleetPlan, plan_fleet
from gpunode.plan.setting import Setting


def _root(start: Path) -> Path:
    for folder in (start, *start.parents):
        if any((folder / name).is_file() for name in ("Pulumi.yaml", "Pulumi.yml")):
            return folder
    raise GpunodeError(f"there is no Pulumi.yaml in {start} or above; change to the project")


class Project:
    def __init__(self, stack: str | None) -> None:
        self._stack = ["--stack", stack] if stack else []
        self.started_in = Path.cwd()
        self.folder = _root(self.started_in)
        os.chdir(self.folder)  # paths in the stack file and in the state are relative to it

    def pulumi(self, *arguments: str) -> str:
        search = os.pathsep.join([os.environ.get("PATH", ""), str(self.folder / ".tools" / "bin")])
        if not (program := shutil.which("pulumi", path=search)):
            raise GpunodeError("the pulumi command is missing; install it, or run scripts/setup")
        done = subprocess.run(
            [program, *arguments, *self._stack, "--non-interactive"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, "PULUMI_SKIP_UPDATE_CHECK": "true"},
        )
        if done.returncode:
            said = " ".join(done.stderr.split()).removeprefix("error: ")
            raise GpunodeError(f"pulumi {arguments[0]} fails: {said}")
        return done.stdout

    def resources(self) -> list[dict[str, Any]]:
        exported = json.loads(self.pulumi("stack", "export", "--show-secrets"))
        return (exported.get("deployment") or {}).get("resources") or []

    def plan(self) -> tuple[Setting, FleetPlan]:
        """What the stack file asks for now, which the state may not hold yet."""
        name = self.pulumi("stack", "--show-name", "--fully-qualify-stack-names").strip()
        project, stack = name.split("/")[-2:]
        setting = Setting(project, stack, self.folder, os.environ)
        entries = json.loads(self.pulumi("config", "--json", "--show-secrets"))
        values = {key: entry.get("value") for key, entry in entries.items()}
        secret_keys = [key for key, entry in entries.items() if entry.get("secret")]
        return setting, plan_fleet(values, secret_keys, setting)
