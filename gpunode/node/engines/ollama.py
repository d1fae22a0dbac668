"""Runs Ollama, which keeps its models in a store of its own."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

from gpunode.common import Json, files
from gpunode.common.models.model_files import is_in_parts, source_id
from gpunode.common.models.ollama_names import in_a_mirror, same_name
from gpunode.common.params.engine import MakersInstall
from gpunode.common.params.models import Model, Task, source_kind
from gpunode.common.software.ollama import why_no_parts
from gpunode.common.step_errors import SourceUnavailable, StepError
from gpunode.node.engines import ollama_registry, ollama_staging, tasks
from gpunode.node.engines.base import Engine
from gpunode.node.engines.ledger import Entry
from gpunode.node.engines.ollama_store import Store
from gpunode.node.install import model_download, tools
from gpunode.node.install.releases import Release, for_architecture
from gpunode.node.services import Service
from gpunode.node.serving import loopback
from gpunode.node.system import ownership
from gpunode.node.system.explain import trial_run

_NO_TEMPLATE = (None, "", "{{ .Prompt }}")
_HANDOVER = "gpunode.invalid/staged/model:latest"


class Ollama(Engine):
    PROGRAM = "ollama"
    READY_PATH = "/api/version"

    @property
    def _store(self) -> Store:
        return Store(self.folder / "ollama")

    @property
    def compile_cache(self) -> Path:
        return self._store.folder / "cache"  # the service may write nowhere else

    @property
    def writable_folders(self) -> list[Path]:
        return [self._store.folder]

    def install_from_makers(self, settings: MakersInstall) -> Path:
        assert settings["method"] == "release"
        release = Release(self.job, "ollama/ollama", f"v{settings['version']}", settings)
        name = f"ollama-linux-{for_architecture('amd64', 'arm64')}.tar.zst"
        try:
            tools.unpack_release(self.job, release.asset(name, "sha256sum.txt"), self.installation)
        except SourceUnavailable as error:
            raise StepError(f"{error}; check version, set url, or use install: conda") from None
        return self.installation / "bin" / "ollama"

    def expect_supported(self, main: Path) -> None:
        # It first names the version of any server that it reaches, and then its own.
        said = "\n".join(trial_run(self.job, [main, *self.VERSION_ARGUMENTS]))
        for version in re.findall(r"version is (\S+)", said)[-1:]:
            ollama_staging.expect_recent(version)

    def _manifest(self, model: Model) -> str | None:
        return self.ledger.entry(model).get("manifest")

    def has(self, model: Model) -> bool:
        return self._store.is_whole(self._manifest(model))

    def add_models(self) -> None:
        store = self._store
        store.folder.mkdir(exist_ok=True)
        ownership.lend(self.job.layout, store.folder)
        for folder in (store.blobs, store.manifests, self.compile_cache):
            if not folder.exists():
                folder.mkdir()
                ownership.give_to_engine(self.job.layout, folder)
        missing = list({source_id(m): m for m in self.models if not self.has(m)}.values())
        # Files come first: they need no engine, which may still be installing.
        fetched = list(map(self._fetch, missing))
        if not missing:
            return
        with ollama_staging.staging(self.job, self.ensure_installed(), store) as staging:
            for model, digests in zip(missing, fetched):
                for blob in store.damaged(self._manifest(model)):
                    blob.unlink(missing_ok=True)
                folder = self.download_folder(source_id(model))
                sources = [f"sha256:{digest}" for digest in digests.values()]
                try:
                    staging.add_blobs(folder, digests)
                    if source_kind(model) == "ollama":
                        manifest = staging.pull(self._origin(model))
                    else:
                        manifest = staging.import_files(model["name"], folder, digests)
                    self.ledger.update(model, {"manifest": manifest})
                finally:
                    known = [entry.get("manifest") for entry in self.ledger.read().values()]
                    store.delete_unused(map(store.blob, sources), known)
                files.remove(folder)

    def _origin(self, model: Model) -> str:
        return in_a_mirror(model["ollama"], self.job.context.get("mirror", {}).get("ollama"))

    def _expect_readable(self, main: str) -> None:
        """Raises for a GGUF in parts if this Ollama cannot join them.

        It would take the parts for several models, and then call the first one damaged.
        """
        if is_in_parts(main):
            with ollama_staging.staging(self.job, self.ensure_installed(), self._store) as staging:
                if refusal := why_no_parts(staging.version()):
                    raise StepError(refusal)

    def _fetch(self, model: Model) -> dict[str, str]:
        folder = self.download_folder(source_id(model))
        if source_kind(model) == "ollama":
            self.ledger.update(model, {})  # so that an unfinished download is pruned too
            return ollama_registry.fetch_blobs(self.job, model["ollama"], self._store, folder)
        commit = self.ledger.commit_of(self.job, model)
        return model_download.fetch_model(
            self.job, model, commit, folder, "either", self._expect_readable
        )

    def service(self, name: str) -> Service:
        # Ollama reads the path as a pattern when it lists models. The service runs in the store.
        is_pattern = re.search(r"[*?\[\\]", str(self._store.folder))
        env = {
            **ollama_staging.SETTINGS,
            "OLLAMA_CONTEXT_LENGTH": str(self.params["context"]),
            "OLLAMA_KEEP_ALIVE": "-1",  # the machine is there for these models
            **self.environment(),
            "OLLAMA_HOST": f"127.0.0.1:{self.params['engine_port']}",
            "OLLAMA_MODELS": "." if is_pattern else str(self._store.folder),
        }
        return Service(name, [str(self.ensure_installed()), "serve"], env, self._store.folder)

    def _call(self, path: str, body: Json | None = None, method: str | None = None) -> Json:
        return loopback.call(self.params["engine_port"], path, body, method=method) or {}

    def _is_users_own(self, name: str) -> bool:
        ours = any(same_name(name, other) for other in self.ledger.published())
        return not ours and self._store.manifest(name) is not None

    def _is_published(self, model: Model) -> bool:
        live, wanted = self._store.manifest(model["name"]), self._manifest(model)
        if not self._store.is_whole(live):
            return False
        if self._is_users_own(model["name"]) and same_name(model["name"], model.get("ollama", "")):
            return True  # pulled by hand before we came; it stays theirs
        return bool(live and wanted and json.loads(live) == json.loads(wanted))

    def unpublished_models(self) -> list[str]:
        return [model["name"] for model in self.models if not self._is_published(model)]

    def publish_models(self) -> list[Model]:
        changed = [model for model in self.models if not self._is_published(model)]
        for model in changed:
            name, manifest = model["name"], self._manifest(model)
            if manifest is None:
                raise StepError(f"the model {name} is missing; run pulumi up again, with a refresh")
            if self._is_users_own(name):
                raise StepError(
                    f"Ollama already has a model {name} that gpunode did not pull; "
                    "give yours another name, or remove that one"
                )
            self.ledger.write_published({**self.ledger.published(), name: source_id(model)})
            # By way of a copy, since newer servers list only what passed through their API.
            handover = self._store.manifest_path(_HANDOVER)
            files.write(handover, manifest)
            try:
                self._call("/api/copy", {"source": _HANDOVER, "destination": name})
            finally:
                files.remove(handover.parents[2])
        return changed

    def undescribed_models(self) -> list[str]:
        return [name for name in super().undescribed_models() if "/" in name]  # its route has none

    def other_models(self) -> list[str]:
        wanted = [model["name"] for model in self.models]
        published = self.ledger.published()
        return [name for name in published if not any(same_name(name, one) for one in wanted)]

    def withdraw_other_models(self) -> None:
        published = self.ledger.published()
        for name in self.other_models():
            self.job.note(f"removing {name}")
            if self._store.manifest(name) is not None:
                with contextlib.suppress(StepError):  # a broken model cannot even be unloaded
                    self._call("/api/generate", {"model": name, "keep_alive": 0})
                self._call("/api/delete", {"model": name}, "DELETE")
            del published[name]
            self.ledger.write_published(published)

    def drop_model(self, entry: Entry, kept: list[Entry]) -> None:
        blobs = self._store.layers(entry.get("manifest"))
        self._store.delete_unused(blobs, [other.get("manifest") for other in kept])

    def is_listed(self, model: Model, listed: list[str]) -> bool:
        return any(same_name(model["name"], name) for name in listed)

    def own_task(self, model: Model) -> Task:
        shown = self._call("/api/show", {"model": model["name"]})
        if "embedding" in shown.get("capabilities", []):
            return tasks.EMBEDDING
        return tasks.COMPLETION if shown.get("template") in _NO_TEMPLATE else tasks.CHAT

    def has_left_the_gpu(self, name: str) -> bool:
        loaded = self._call("/api/ps").get("models") or []
        return bool(loaded) and not any(entry.get("size_vram") for entry in loaded)

    def gpu_share(self, model: Model, log: list[str]) -> float:
        loaded = self._call("/api/ps").get("models") or []
        # Two names for the same weights share one entry, under the name that was loaded first.
        named = [entry for entry in loaded if same_name(entry["name"], model["name"])] or loaded
        return float(min((e.get("size_vram", 0) / max(e["size"], 1) for e in named), default=0))


ENGINE = Ollama
