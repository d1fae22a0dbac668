"""Engines that are started on a model's files, and keep no store of their own."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import ClassVar

from gpunode.node import Json, files, hub
from gpunode.node.engines.base import Engine
from gpunode.node.errors import StepError
from gpunode.node.model_files import source_id


class OnFiles(Engine):
    FORMAT: ClassVar[str]

    def has(self, model: Json) -> bool:
        folder, entry = self.download_folder(source_id(model)), self.ledger.entry(model)
        if "files" not in entry or self._other_commit(model):
            return False
        return all(files.stamp(folder / name) == stamp for name, stamp in entry["files"].items())

    def _other_commit(self, model: Json) -> str | None:
        """A cluster's nodes must agree, whatever an earlier stack left on one of them."""
        pinned: str | None = self.job.context.get("commits", {}).get(source_id(model))
        differs = self.params.get("same_commit") and pinned != self.ledger.entry(model).get(
            "commit"
        )
        return pinned if differs else None

    def add_models(self) -> None:
        for model in self.models:
            if self.has(model):
                continue
            folder = self.download_folder(source_id(model))
            commit = self._other_commit(model) or self.ledger.commit_of(self.job, model)
            names = list(hub.fetch_model(self.job, model, commit, folder, self.FORMAT))
            for former in self.ledger.entry(model).get("files", {}).keys() - set(names):
                files.remove(folder / former)
            self.ledger.update(
                model,
                commit=commit,
                files={name: files.stamp(folder / name) for name in names},
                main=names[0],
                embedding=self.is_embedding_model(folder, names),
            )

    def entry(self, model: Json) -> Json:
        if "main" not in (entry := self.ledger.entry(model)):
            raise StepError(f"the model {model['name']} is missing; run pulumi up, with a refresh")
        return entry

    def embeds(self, model: Json) -> bool:
        return bool(model.get("embedding", self.ledger.entry(model).get("embedding")))

    @abc.abstractmethod
    def is_embedding_model(self, folder: Path, names: list[str]) -> bool: ...
