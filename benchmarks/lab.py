"""The hosts, the download server and the stacks of one benchmark."""

import compileall
import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpunode.common import Json
from tests.support.downloads import Downloads
from tests.support.machines.hosts import BRIDGE, Host, Hosts
from tests.support.stacks import REPOSITORY, Stack

PARALLEL = ("--parallel", "64")
RELEASE = "release 0.1.0"


class NotDone(Exception):
    """A side did not do the work, so its time means nothing."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise NotDone(problem)


def up(stack: Stack, *options: str) -> str:
    return str(stack.pulumi("up", "--yes", "--skip-preview", *options))


class Lab:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.cleanup = cleanup
        self._numbers = itertools.count()
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.downloads = cleanup.enter_context(Downloads(BRIDGE))
        self.hosts = cleanup.enter_context(Hosts(self.folder))

    def start(self, count: int) -> list[Host]:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: self.hosts.start(), range(count)))

    def empty_stack(self) -> Stack:
        folder = self.folder / f"project-{next(self._numbers)}"
        made = Stack(folder, self.downloads.environment, secrets_provider="passphrase")
        stack: Stack = self.cleanup.enter_context(made)
        return stack

    def stack(self, hosts: Sequence[Host], group: Json) -> Stack:
        stack = self.empty_stack()
        machine = self.hosts.machine(**{host.name: host for host in hosts})
        stack.configure({"bench": {"machine": machine, **group}})
        return stack

    def released(self, stack: Stack) -> Stack:
        """Has the stack run the code of the last release."""
        code = self.folder / f"release-{next(self._numbers)}"
        shutil.unpack_archive(REPOSITORY / "tests/upgrade/saved/0.1.0.tar.gz", code)
        compileall.compile_dir(code, quiet=1)
        stack.environment["PYTHONPATH"] = str(code)
        return stack

    def ssh(self, host: Host) -> list[str]:
        options = ["-F", str(self.hosts.ssh_config), "-o", "StrictHostKeyChecking=no"]
        return ["ssh", "-q", *options, host.address]


@contextlib.contextmanager
def opened() -> Iterator[Lab]:
    with contextlib.ExitStack() as cleanup:
        yield Lab(cleanup)
