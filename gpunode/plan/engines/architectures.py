"""Finds the programs of a group that keep it off an arm64 machine.

Each pinned build of an engine also exists for arm64. What the user brings may not.
"""

import re
import urllib.parse
from collections.abc import Iterator, Mapping

from gpunode.common.urls import is_archive
from gpunode.spec.engines import Engine
from gpunode.spec.stack import Group
from gpunode.state.requirements import OwnProgram

_X86 = re.compile(r"(?<![a-z\d])(amd64|x86[_-]64|x64)(?![a-z\d])", re.IGNORECASE)
_ARM = re.compile(r"arm64|aarch64|\{arch\}|\{machine\}", re.IGNORECASE)


def _by_name(key: str, name: str) -> Iterator[OwnProgram]:
    if not _ARM.search(name):
        yield OwnProgram(key=key, is_for_x86=bool(_X86.search(name)))


def _file_name(url: str) -> str:
    return urllib.parse.urlsplit(url).path.rpartition("/")[2]


def own_programs(
    engines: Mapping[str, Engine], group: Group, built_for: Mapping[str, str]
) -> Iterator[OwnProgram]:
    """Yields each that is not known to run on arm64. `built_for` has the agents' local files."""
    for name, engine in engines.items():
        if engine.image:
            yield from _by_name(f"engines.{name}.image", engine.image)
        elif engine.url and is_archive(engine.url):
            yield from _by_name(f"engines.{name}.url", _file_name(engine.url))
        elif engine.sha256:  # it is of one architecture's archive
            yield OwnProgram(key=f"engines.{name}.sha256")
    for name, binary in ((name, agent.binary) for name, agent in group.agents.items()):
        key = f"agents.{name}.binary"
        if binary.file and built_for.get(binary.file) == "amd64":
            yield OwnProgram(key=f"{key}.file", is_for_x86=True)
        elif isinstance(binary.sha256, dict):
            if "arm64" not in binary.sha256:
                yield OwnProgram(key=f"{key}.sha256", is_for_x86=True)
        elif binary.url and binary.sha256 and re.search(r"\{(arch|machine)\}", binary.url):
            yield OwnProgram(key=f"{key}.sha256")
        elif binary.url:
            yield from _by_name(f"{key}.url", urllib.parse.urlsplit(binary.url).path)
