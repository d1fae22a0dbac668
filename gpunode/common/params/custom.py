"""The user's own steps: a shell script, a Python script or an upload."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.params.step import Context, Secrets


class UploadedFile(TypedDict):
    sha256: str
    mode: str  # in octal


Listing = dict[str, UploadedFile]  # by the files' paths below `to`


class Upload(TypedDict, total=False):
    to: str
    digest: str  # of its `Listing`
    count: int  # of its files
    mode: str  # set if the user wrote one


class CustomParams(TypedDict, total=False):
    """It has a script, which is `run` or `python`, or an `upload`, or both."""

    run: str
    python: str
    upload: Upload
    check: str
    remove: str
    sudo: bool
    env: dict[str, str]
    secrets: dict[str, str]  # the name of each variable's secret


class CustomContext(Context, total=False):
    upload_from: str  # on the operator's machine
    # These are set where each stop undoes the step's work.
    is_wiped: bool
    follows_an_engine: bool


class CustomMemory(TypedDict, total=False):
    disk: str  # that it last ran on, where each stop wipes that


class CustomSecrets(Secrets, total=False):
    env: dict[str, str]
