"""Pulls and imports Ollama models through a private, temporary server.

That server shares the blobs of the real store but has manifests of its own. So nothing that it
does is visible to clients until `serve` publishes the manifest.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpunode.common import Json, files
from gpunode.common.models import gguf
from gpunode.common.models.model_files import is_in_parts
from gpunode.common.models.ollama_names import is_insecure
from gpunode.common.software.ollama import why_too_old
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node.engines.ollama_store import Store
from gpunode.node.job.context import TAIL_LINES, Job, kill_group, switch_to
from gpunode.node.serving import loopback
from gpunode.node.system import ownership, processes
from gpunode.node.system.explain import first_fatal

# Without NOPRUNE a starting server deletes unfinished downloads and models not yet published.
SETTINGS = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}

_IMPORTED = "imported"
_BASE = "gpunode.invalid/staged/base:latest"
_WEIGHTS = "application/vnd.ollama.image.model"
_ADVICE = {
    "file does not exist": "check the name and tag; a Hugging Face repository is written {hf: ...}",
    "newer version": "raise the engine's version",
    "unsupported architecture": "Ollama cannot convert this model; name a GGUF repository",
    "no space left": "free some space or set models_dir",
}


def expect_recent(version: str) -> None:
    """Raises if an installed Ollama is too old. The stack file can check only a written version."""
    if reason := why_too_old(version):
        raise StepError(f"{reason}; upgrade it, or remove install, url and version")


def _stub(values: Json) -> bytes:
    """Returns a GGUF with only the model's chat template. As an adapter, it is not rewritten."""
    kept = ("general.architecture", "tokenizer.chat_template")
    texts = {key: str(values[key]) for key in kept if key in values}
    return gguf.without_tensors(texts | {"general.type": "adapter"})


class Staging:
    def __init__(self, job: Job, store: Store, port: int) -> None:
        self._job = job
        self._store = store
        self._port = port

    def version(self) -> str:
        return str(loopback.call(self._port, "/api/version")["version"])

    def pull(self, name: str) -> str:
        self._job.note(f"pulling {name}")
        self._stream("/api/pull", {"model": name, "insecure": is_insecure(name)}, name)
        return self._take_manifest(name)

    def add_blobs(self, folder: Path, digests: dict[str, str]) -> None:
        """Puts verified files into the store. A link spares the copy that an upload would make."""
        for file, digest in digests.items():
            if not (blob := self._store.blob(f"sha256:{digest}")).exists():
                ownership.give_to_engine(self._job.layout, folder / file)
                os.link(folder / file, blob)

    def import_files(self, name: str, folder: Path, digests: dict[str, str]) -> str:
        """Makes a model of GGUF or safetensors files that are blobs, and returns its manifest."""
        self._job.note(f"importing {name}")
        blobs = {file: f"sha256:{digest}" for file, digest in digests.items()}
        main = next(iter(blobs))
        if main.endswith(".gguf") and not is_in_parts(main):
            try:
                return self._import_in_place(name, folder / main, blobs, main)
            except Stopped:
                raise
            except (StepError, ValueError) as error:
                self._job.note(f"importing {name} by Ollama's own way, since {error}")
        return self._create(name, {"files": blobs})

    def _import_in_place(self, name: str, file: Path, blobs: dict[str, str], main: str) -> str:
        """Makes the model that an import would, but of the downloaded file itself.

        Since 0.30, Ollama copies an imported GGUF twice, but not the weights of a model that it
        derives from another. Only an import chooses a template, so it gets a stub for that.
        """
        with file.open("rb") as opened:
            values = gguf.read(opened)
        if not values or values.get("general.type", "model") != "model":
            raise ValueError("the file is no plain model")
        stub = _stub(values)
        digest = f"sha256:{hashlib.sha256(stub).hexdigest()}"
        passing = [self._store.blob(digest)]
        with files.replacing(passing[0], 0o644) as written:
            written.write(stub)
        ownership.give_to_engine(self._job.layout, passing[0])  # Ollama sets its time
        try:
            base = json.loads(self._create(name, {"files": {**blobs, main: digest}}))
            passing.append(self._store.blob(base["config"]["digest"]))
            weights = {"mediaType": _WEIGHTS, "digest": blobs[main], "size": file.stat().st_size}
            base["layers"] = [weights if o["digest"] == digest else o for o in base["layers"]]
            if weights not in base["layers"]:
                raise ValueError("it has changed the stub")
            files.write(self._store.manifest_path(_BASE), json.dumps(base))
            made = json.loads(self._create(name, {"from": _BASE}))
            for layer in made["layers"]:
                layer.pop("from", None)  # which clients would show as the model's parent
            manifest = json.dumps(made)
            passing = [blob for blob in passing if blob not in self._store.layers(manifest)]
            return manifest
        finally:
            for blob in passing:
                blob.unlink(missing_ok=True)

    def _create(self, name: str, source: Json) -> str:
        self._stream("/api/create", {"model": _IMPORTED, **source}, name)
        return self._take_manifest(_IMPORTED)

    def _take_manifest(self, name: str) -> str:
        manifest = self._store.manifest(name)
        if manifest is None:
            raise StepError("this Ollama stores models in a way gpunode cannot read; lower version")
        for folder in files.children(self._store.manifests):
            files.remove(folder)
        return manifest

    def _stream(self, path: str, body: Json, name: str) -> None:
        # Errors also arrive under HTTP 200, and a stream that merely ends has failed.
        problem = "the answer broke off"
        with loopback.request(self._port, path, body) as response:
            for line in response:
                event = json.loads(line)
                if "error" in event:
                    problem = event["error"]
                    break
                if event.get("status") == "success":
                    return
                done, total = event.get("completed", 0) / 1e6, event.get("total", 0) / 1e6
                amount = f" {done:,.0f} of {total:,.0f} MB" if total else ""
                self._job.progress(f"{name}: {event.get('status')}{amount}")
        advice = next((fix for text, fix in _ADVICE.items() if text in problem), "check the model")
        raise StepError(f"Ollama could not get {name}: {problem}; {advice}")


@contextlib.contextmanager
def staging(job: Job, binary: Path, live: Store) -> Iterator[Staging]:
    """Runs the temporary server for as long as the block lasts."""
    layout, port = job.layout, loopback.free_port()
    store = Store(live.folder.with_name("ollama-staging"))
    processes.kill_marked(layout, job.name)
    files.remove(store.folder)
    store.folder.mkdir()
    store.blobs.symlink_to(live.blobs)
    ownership.give_to_engine(layout, store.folder)
    env = {
        **os.environ,
        **SETTINGS,
        "HOME": str(layout.engine_home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(store.folder),
        "CUDA_VISIBLE_DEVICES": "-1",
        processes.MARK: processes.mark(layout, job.name),
    }
    log = layout.steps / job.name / "ollama.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            [binary, "serve"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
            **switch_to(layout.engine_account()),
        )

    def answers() -> bool:
        return loopback.status_of(port, "/api/version") == 200

    try:
        processes.wait_until(lambda: server.poll() is not None or answers(), 120)
        if not answers():
            lines = log.read_text(errors="replace").splitlines()
            reason = first_fatal(lines) or "see its log"
            raise StepError(f"Ollama did not start: {reason}", lines[-TAIL_LINES:])
        started = Staging(job, store, port)
        expect_recent(started.version())
        yield started
    finally:
        kill_group(server)
        files.remove(store.folder)
