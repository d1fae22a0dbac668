"""Engines that are started on a model's files, and keep no store of their own."""

from __future__ import annotations

import abc
import os
from pathlib import Path
from typing import ClassVar

from gpunode.common import files
from gpunode.common.models.model_files import source_id, without_selectors
from gpunode.common.params.models import FileFormat, Model, ModelSource, Task
from gpunode.common.step_errors import StepError
from gpunode.node.engines import tasks
from gpunode.node.engines.base import Engine
from gpunode.node.engines.ledger import Entry
from gpunode.node.install import model_download
from gpunode.node.system import ownership


class OnFiles(Engine):
    FORMAT: ClassVar[FileFormat]

    def has(self, model: ModelSource) -> bool:
        folder, entry = self.download_folder(source_id(model)), self.ledger.entry(model)
        if "files" not in entry or self._other_commit(model):
            return False
        return all(files.stamp(folder / name) == stamp for name, stamp in entry["files"].items())

    def _other_commit(self, model: ModelSource) -> str | None:
        """Returns the pinned commit if a cluster's node holds another one.

        All nodes must serve the same files, whatever an earlier stack left on one of them.
        """
        pinned: str | None = self.job.context.get("commits", {}).get(source_id(model))
        held: str | None = self.ledger.entry(model).get("commit")
        must_agree: bool = self.setup.get("same_commit", False)
        return pinned if must_agree and pinned != held else None

    def add_models(self) -> None:
        for model in self.models:
            if self.has(model):
                continue
            folder = self.download_folder(source_id(model))
            borrowed = self._borrow(model)
            commit = self._other_commit(model) or self.ledger.commit_of(self.job, model)
            names = list(model_download.fetch_model(self.job, model, commit, folder, self.FORMAT))
            for former in {*borrowed, *self.ledger.entry(model).get("files", {})} - set(names):
                files.remove(folder / former)
            entry = Entry(
                commit=commit,
                files={name: files.stamp(folder / name) for name in names},
                main=names[0],
                task=self.task_of(folder, names[0]),
            )
            self.ledger.update(model, entry)
        self.compile_cache.mkdir(exist_ok=True)
        ownership.lend(self.job.layout, self.compile_cache)

    def _borrow(self, model: ModelSource) -> list[str]:
        """Links the files that were fetched for the model before it had a drafter or layout.

        That spares downloading them again. Returns their names.
        """
        plain = without_selectors(model)
        if plain == model or "files" in self.ledger.entry(model) or not self.has(plain):
            return []
        entry = self.ledger.entry(plain)
        source, target = (self.download_folder(source_id(one)) for one in (plain, model))
        self.ledger.update(model, {"commit": entry["commit"]})
        for name in (name for name in entry["files"] if not (target / name).exists()):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(source / name, target / name)
        return list(entry["files"])

    def entry(self, model: Model) -> Entry:
        if "main" not in (entry := self.ledger.entry(model)):
            raise StepError(f"the model {model['name']} is missing; run pulumi up, with a refresh")
        return entry

    def own_task(self, model: Model) -> Task:
        entry = self.ledger.entry(model)
        if "task" in entry or "main" not in entry:
            return entry.get("task", tasks.CHAT)
        embeds: bool = entry.get("embedding", False)
        if embeds:
            return tasks.EMBEDDING
        return self.task_of(self.download_folder(source_id(model)), entry["main"])

    @abc.abstractmethod
    def task_of(self, folder: Path, main: str) -> Task: ...
