"""Fetches a model's files from a Hugging Face repository or a URL.

huggingface_hub is not used because it starts a file again once its process has ended.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from gpunode.common.models import hub
from gpunode.common.models.model_files import choose_files, whole_name
from gpunode.common.params.models import FileFormat, ModelSource, source_kind
from gpunode.common.params.step import Context, Secrets
from gpunode.common.step_errors import StepError
from gpunode.node.install import download
from gpunode.node.job.context import Job

_PARALLEL_FILES = 4  # they share the node's budget of connections


class _Absent(StepError):
    pass


def _refusal(model: ModelSource, error: download.HttpRefusal) -> StepError:
    advice = hub.ADVICE.get(error.status, "try again later")
    if error.wait:
        advice = f"try again in {error.wait:.0f} s; gpunode:hf_token raises its rate limit"
    kind = _Absent if error.status == 404 else StepError
    return kind(f"the Hub answered HTTP {error.status} for {model['hf']}; {advice}")


def _token(job: Job[object, Context, Secrets]) -> str | None:
    return job.secrets.get("hf_token")


def repository_of(job: Job, model: ModelSource) -> hub.Repository:
    """Returns the model's repository, read with the job's token and from its Hub or mirror."""

    def get(url: str) -> hub.Reply:
        try:
            text, headers = download.read(url, _token(job), job)
        except download.HttpRefusal as error:
            raise _refusal(model, error) from None
        return hub.Reply(json.loads(text), headers.get("Link", ""))

    return hub.Repository(job.context["hub"], model, get, absent=_Absent)


def pin(job: Job, model: ModelSource) -> str | None:
    """Returns the commit that the model's revision stands for now, if it is on the Hub."""
    return repository_of(job, model).latest_commit() if source_kind(model) == "hf" else None


def fetch_model(
    job: Job,
    model: ModelSource,
    commit: str | None,
    folder: Path,
    form: FileFormat,
    validate: Callable[[str], None] | None = None,
) -> dict[str, str]:
    """Downloads a model into `folder`, and returns its files, each with its SHA-256.

    The main file comes first. `validate` may refuse it by its name, before anything is downloaded.
    """
    if commit is None:
        target = folder / "model.gguf"
        return {target.name: download.fetch(job, model["url"], target, model["sha256"])}
    repository = repository_of(job, model)
    listing = {name: hub.sha256_of(entry) for name, entry in repository.listing(commit).items()}
    checksum: str | None = model.get("sha256")
    read = functools.partial(repository.read, commit)
    try:
        names = choose_files(list(listing), model, form, read)
        # Of several layouts, a written checksum names one.
        for name in (n for n in listing if checksum and listing[n] == checksum):
            if whole_name(name) == whole_name(names[0]) and name.endswith(".gguf"):
                names = choose_files(list(listing), {**model, "file": name}, form, read)
        if validate:
            validate(names[0])
    except StepError as error:
        raise StepError(f"{model['hf']}: {error}") from None
    digests = {name: listing[name] for name in names}
    digests[names[0]] = checksum or digests[names[0]]

    def fetch(name: str) -> str:
        url = repository.url(commit, name)
        try:
            return download.fetch(job, url, folder / name, digests[name], _token(job))
        except download.HttpRefusal as error:
            raise _refusal(model, error) from None

    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        fetches = {name: pool.submit(fetch, name) for name in names}
        for ended in as_completed(fetches.values()):
            ended.result()  # a failure does not wait for the files before it
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return {name: fetched.result() for name, fetched in fetches.items()}
