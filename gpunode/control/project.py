"""Finds a Pulumi project, and reads its stack file and its state through the `pulumi` command."""

import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict, TypeVar, cast

from gpunode.common import Json
from gpunode.common.errors import GpunodeError
from gpunode.state.login import Login

if TYPE_CHECKING:  # most commands make no plan, and start sooner without its modules
    from gpunode.plan.environment import Environment
    from gpunode.plan.fleet import FleetPlan

AnyLogin = TypeVar("AnyLogin", bound=Login)


class ExportedResource(TypedDict):
    """Holds the fields that we read of a resource in `pulumi stack export`."""

    urn: str
    type: str
    parent: NotRequired[str]
    delete: NotRequired[bool]  # it has been replaced, and waits to be deleted
    created: NotRequired[str]
    modified: NotRequired[str]
    inputs: NotRequired[Json]
    outputs: NotRequired[Json]


def _root(start: Path) -> Path:
    for folder in (start, *start.parents):
        if any((folder / name).is_file() for name in ("Pulumi.yaml", "Pulumi.yml")):
            return folder
    raise GpunodeError(f"there is no Pulumi.yaml in {start} or above; change to the project")


def exported_resources(export: str) -> list[Json]:
    return (json.loads(export).get("deployment") or {}).get("resources") or []


def failure(command: str, done: subprocess.CompletedProcess[str]) -> str:
    """Puts what a failed `pulumi` command said into one line."""
    return f"pulumi {command} fails: {' '.join(done.stderr.split()).removeprefix('error: ')}"


def find_pulumi(project: Path) -> str:
    # Inside a Pulumi program the parent is its language host, which lies beside the command.
    beside_parent = Path(os.path.realpath(f"/proc/{os.getppid()}/exe")).parent
    places = (project / ".tools" / "bin", beside_parent, Path.home() / ".pulumi" / "bin")
    search = os.pathsep.join([os.environ.get("PATH", ""), *map(str, places)])
    if not (program := shutil.which("pulumi", path=search)):
        raise GpunodeError("the pulumi command is not on PATH; install it, or run scripts/setup")
    return program


def run_pulumi(
    folder: Path, *arguments: str, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs `pulumi` in a project's folder, without a terminal, and captures its output."""
    return subprocess.run(
        [find_pulumi(folder), *arguments, "--non-interactive"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, "PULUMI_SKIP_UPDATE_CHECK": "true", **(environment or {})},
    )


class ConfigEntry(TypedDict):
    """Holds one key of `pulumi config --json --show-secrets`."""

    value: str
    secret: bool


def config_values(entries: Mapping[str, ConfigEntry]) -> dict[str, str | None]:
    return {key: entry.get("value") for key, entry in entries.items()}


class Project:
    """Stands for one stack of the project that lies in `start` or above it.

    Without `stack` it is the selected one, and without `start` the working folder is used.
    """

    def __init__(self, stack: str | None, start: Path | None = None) -> None:
        self.stack_flags = ["--stack", stack] if stack else []
        self.folder = _root((start or Path()).resolve())

    def with_full_paths(self, login: AnyLogin) -> AnyLogin:
        """Resolves a login's files against the project's folder, where Pulumi would look."""
        paths = {"key_file": login.key_file}
        if (login.ssh_config or "").lower() != "none":  # to `ssh -F`, that word is no file
            paths["ssh_config"] = login.ssh_config
        full = {
            field: os.path.join(self.folder, path)
            for field, path in paths.items()
            if path and not path.startswith("~")
        }
        return login.model_copy(update=full)

    def usage_folder(self, stack: str) -> Path:
        """Returns the folder of a router on this machine, for the stack with this first name."""
        return self.folder / ".gpunode" / "_usage" / stack

    def run(
        self, *arguments: str, environment: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs `pulumi` on the stack, and leaves its failure to the caller."""
        return run_pulumi(self.folder, *arguments, *self.stack_flags, environment=environment)

    def pulumi(self, *arguments: str) -> str:
        """Runs `pulumi` on the stack, and returns its output."""
        return self._output(*arguments, *self.stack_flags)

    def _output(self, *arguments: str) -> str:
        done = run_pulumi(self.folder, *arguments)
        if done.returncode:
            raise GpunodeError(failure(arguments[0], done))
        return done.stdout

    def full_name(self) -> str:
        """Returns the stack's name as ORGANIZATION/PROJECT/STACK."""
        return self.pulumi("stack", "--show-name", "--fully-qualify-stack-names").strip()

    def stay_with_stack(self) -> None:
        """Keeps to the stack that is selected now, whichever the user selects later."""
        self.stack_flags = self.stack_flags or ["--stack", self.full_name()]

    def follow_rename(self, token: str) -> None:
        """Turns to the stack that has this identity now, if exactly one has."""

        def has_it(resource: Json) -> bool:
            is_identity: bool = resource["type"].endswith(":Identity")
            return is_identity and resource.get("outputs", {}).get("token") == token

        names = [name for name, found in self.all_resources().items() if any(map(has_it, found))]
        if len(names) == 1:
            self.stack_flags = ["--stack", names[0]]

    def stamp(self) -> str:
        """Returns a text that changes with the state. It is cheap, since nothing is decrypted."""
        return hashlib.sha256(self.pulumi("stack", "export").encode()).hexdigest()

    def resources(self) -> list[ExportedResource]:
        export = self.pulumi("stack", "export", "--show-secrets")
        return cast("list[ExportedResource]", exported_resources(export))

    def config(self) -> dict[str, ConfigEntry]:
        return dict(json.loads(self.pulumi("config", "--json", "--show-secrets")))

    def all_resources(self) -> dict[str, list[Json]]:
        """Returns the resources of each of the project's stacks, with secrets concealed."""
        names = [stack["name"] for stack in json.loads(self._output("stack", "ls", "--json"))]
        return {n: exported_resources(self._output("stack", "export", "--stack", n)) for n in names}

    def plan(self) -> "tuple[Environment, FleetPlan]":
        """Plans what the stack file asks for now, which the state may not hold yet."""
        from gpunode.plan.environment import Environment
        from gpunode.plan.fleet import plan_fleet
        from gpunode.state.past import read_past

        past = read_past(exported_resources(self.pulumi("stack", "export")))
        project, stack = past.first_names or self.full_name().split("/")[-2:]
        environment = Environment(project, stack, self.folder, os.environ, past=past)
        entries = self.config()
        secret_keys = [key for key, entry in entries.items() if entry.get("secret")]
        return environment, plan_fleet(config_values(entries), secret_keys, environment)

    def informed_plan(self) -> "tuple[Environment, FleetPlan]":
        """Plans as `plan` does, and looks the models up as they are now."""
        from gpunode.models.lookup import look_up
        from gpunode.plan import models

        environment, fleet = self.plan()
        facts = {key: look_up(q, fleet.hf_token) for key, q in models.queries(fleet.nodes).items()}
        return environment, fleet.with_model_facts(facts)
