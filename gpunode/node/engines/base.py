"""What the steps ask of an engine."""

from __future__ import annotations

import abc
import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import ClassVar

from gpunode.common import files
from gpunode.common.models.model_files import source_id
from gpunode.common.params.engine import Install, MakersInstall
from gpunode.common.params.models import EngineSetup, Model, Task
from gpunode.common.params.serve import ServeParams
from gpunode.common.step_errors import StepError
from gpunode.node.access import local_firewall
from gpunode.node.engines import tasks
from gpunode.node.engines.ledger import Entry, Ledger
from gpunode.node.engines.on_volume import Volume
from gpunode.node.install import conda, installations
from gpunode.node.job.context import Job
from gpunode.node.services import Service
from gpunode.node.serving import loopback
from gpunode.node.system.explain import trial_run


class Engine(abc.ABC):
    """Installs one engine, fetches its models, and describes the service that runs it."""

    PROGRAM: ClassVar[str]
    READY_PATH: ClassVar[str]
    VERSION_ARGUMENTS: ClassVar[tuple[str, ...]] = ("--version",)

    def __init__(self, job: Job, setup: EngineSetup, serving: ServeParams | None) -> None:
        self.job = job
        self.setup = setup
        self._serving = serving
        self.models = setup["models"]
        self.folder = job.layout.models(setup.get("models_dir")) / setup["name"]
        self.ledger = Ledger(self.folder / f"{setup['type']}.json")
        self._main: Path | None = None

    @property
    def params(self) -> ServeParams:
        """The settings that it runs with, which only the `serve` step has."""
        assert self._serving is not None, "this engine was made only to be prepared"
        return self._serving

    @property
    def compile_cache(self) -> Path:
        """The folder of its compiled kernels, beside the models so that a new machine has it."""
        return self.folder / f"{self.setup['type']}-cache"

    @property
    def writable_folders(self) -> list[Path]:
        """The folders beside the models that the engines' user owns while we are there."""
        return [self.compile_cache]

    @property
    def protects_itself(self) -> bool:
        """Whether it must keep the node's other users out, with a key or a socket."""
        agents_call_it: bool = self.params.get("agents_call_it", False)
        return not local_firewall.is_in_place(self.job) and not agents_call_it

    @property
    def address(self) -> loopback.Address:
        """Where the engine listens for its proxy."""
        return self.params["engine_port"]

    def takes_a_key(self) -> bool:
        return False

    def key(self) -> str | None:
        """Returns the key that the engine demands of its proxy, if it needs and can take one."""
        if not (self.takes_a_key() and self.protects_itself):
            return None
        path = self.job.layout.state / "engine-key.json"
        with self.job.exclusively("engine-key"):
            if "key" not in files.read_json(path):
                files.write_json(path, {"key": f"engine-{secrets.token_hex(24)}"})
        return str(files.read_json(path)["key"])

    @property
    def _own_place(self) -> Path:
        name = f"{self.setup['type']}-{files.fingerprint(self.setup['install'])}"
        return self.job.layout.engines / self.setup["name"] / name

    @property
    def installation(self) -> Path:
        own = self._own_place
        return own.readlink() if own.is_symlink() else own

    def _choose_place(self) -> None:
        """Links a new installation's place to the volume, if that has it already or has room."""
        own, volume = self._own_place, Volume.find(self.job, self.setup["name"])
        if not (volume or own.is_symlink()):
            return
        with self.job.exclusively(f"place-{self.setup['name']}"):
            if own.is_symlink() and not (volume and own.readlink().parent == volume.programs):
                own.unlink()  # the volume is no longer there
            # It keeps a step that asks later, with less or more room, from choosing otherwise.
            stays = own.with_name(f".{own.name}.stays")
            if not volume or os.path.lexists(own) or stays.exists():
                return
            own.parent.mkdir(parents=True, exist_ok=True)
            place = volume.place_for(own.name)
            if not (self.can_travel() and (place.exists() or volume.has_room())):
                stays.touch()
                return
            if place.exists():
                self.job.note(f"found {self.setup['type']} on the volume")
                self.install_system_packages(place)
            own.symlink_to(place)

    def can_travel(self) -> bool:
        """Says whether an installation would work on another machine of the same kind."""
        # A build from source is tuned to its processor.
        return self.setup["install"]["method"] not in ("path", "source")

    def install_system_packages(self, installation: Path) -> None:
        """Installs what an installation from another machine needs of this one."""
        return

    def ensure_installed(self, in_doubt: bool = False) -> Path:
        """Installs the engine if it is missing or damaged, and returns its program.

        With `in_doubt` an intact installation is also tried by running it, which can take long.
        """
        if self._main and not in_doubt:
            return self._main
        self._choose_place()
        main = installations.installed(self.installation)
        if main and self.is_whole(main) and not in_doubt:
            self._main = main
        else:
            self._main = installations.ensure(
                self.job,
                self.installation,
                lambda: self._install(self.setup["install"]),
                self.trial_run,
                uninstall=self.uninstall,
            )
        return self._main

    def is_whole(self, main: Path) -> bool:
        """Says whether what the installation has outside its folder is still there."""
        return True

    def runs_in_docker(self) -> bool:
        return False

    def trial_run(self, main: Path) -> None:
        trial_run(self.job, [main, *self.VERSION_ARGUMENTS])

    def expect_supported(self, main: Path) -> None:
        """Raises if the installed program is a version that gpunode cannot work with."""
        return

    def uninstall(self, installation: Path) -> None:
        files.remove(installation)

    def uninstall_all(self) -> None:
        """Removes each version from the node's own disk. A volume keeps its own."""
        for installation in files.children(self._own_place.parent):
            self.uninstall(installation)
        files.remove(self._own_place.parent)

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Returns a lock to hold while the engine starts, if it needs one."""
        return contextlib.nullcontext()

    def _install(self, settings: Install) -> Path:
        if settings["method"] == "path":
            found = shutil.which(Path(settings["path"]).expanduser())
            if not found:
                raise StepError(
                    f"{settings['path']} is no program on the node; correct install.path"
                )
            return Path(found).absolute()
        if settings["method"] == "conda":
            conda.create(self.job, self.installation, settings["packages"])
            return self.installation / "bin" / self.PROGRAM
        return self.install_from_makers(settings)

    def environment(self) -> dict[str, str]:
        env = dict(self.params["env"])
        # On GPUs for which a build has no machine code, the driver compiles for minutes.
        if self.params["device"] == "gpu" and self.compile_cache.is_dir():
            env.setdefault("CUDA_CACHE_PATH", str(self.compile_cache / "cuda"))
        if self.params["device"] == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = "-1"
        elif self.params["gpu_ids"]:
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order that nvidia-smi shows
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.params["gpu_ids"])
        return env

    def download_folder(self, source: str) -> Path:
        return self.folder / f"{self.setup['type']}-files" / source

    def prune(self) -> None:
        """Deletes the versions and the downloaded models that the settings no longer name."""
        for other in files.children(self._own_place.parent):
            if other != self._own_place:
                self.uninstall(other)
        if volume := Volume.find(self.job, self.setup["name"]):
            volume.prune(self.installation)
        with self.ledger.locked(self.job):
            self.withdraw_other_models()
            entries, wanted = self.ledger.read(), {source_id(model) for model in self.models}
            kept = {source: entry for source, entry in entries.items() if source in wanted}
            for source in entries.keys() - wanted:
                self.drop_model(entries[source], list(kept.values()))
                files.remove(self.download_folder(source))
            self.ledger.write(kept)

    @abc.abstractmethod
    def install_from_makers(self, settings: MakersInstall) -> Path:
        """Installs the engine by one of its makers' methods, and returns the program."""

    @abc.abstractmethod
    def has(self, model: Model) -> bool:
        """Says whether the model's files are all there. The engine need not run."""

    @abc.abstractmethod
    def add_models(self) -> None:
        """Downloads the missing models, without changing what is being served."""

    @abc.abstractmethod
    def service(self, name: str) -> Service: ...

    @abc.abstractmethod
    def own_task(self, model: Model) -> Task:
        """Returns the task that the model's files say it is for."""

    def task(self, model: Model) -> Task:
        """Returns the model's written task, or else its own."""
        return tasks.written(model) or self.own_task(model)

    @abc.abstractmethod
    def gpu_share(self, model: Model, log: list[str]) -> float:
        """Returns how much of a model that has just answered is on the GPU, from 0 to 1."""

    def has_left_the_gpu(self, name: str) -> bool:
        """Says whether the running service `name` is known to work on the CPU."""
        return False

    def undescribed_models(self) -> list[str]:
        """Returns the models for which the proxy must answer `GET /v1/models/NAME`."""
        return [model["name"] for model in self.models]

    # The rest is for engines that keep a store of models, rather than being started on files.

    def publish_models(self) -> list[Model]:
        """Gives the models their names in the running engine, and returns those that changed."""
        return []

    def unpublished_models(self) -> list[str]:
        return []

    def other_models(self) -> list[str]:
        """Returns the names that we published and the settings no longer hold."""
        return []

    def withdraw_other_models(self) -> None:
        """Takes those names back."""
        return

    def drop_model(self, entry: Entry, kept: list[Entry]) -> None:
        """Deletes what a model has outside its download folder."""
        return

    def is_listed(self, model: Model, listed: list[str]) -> bool:
        return model["name"] in listed
