"""Says which of a node's files outlast a stop, and saves and restores them."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpunode.common import files
from gpunode.common.step_errors import StepError
from gpunode.node.job.context import Job, output_of
from gpunode.node.lasting import mount
from gpunode.node.lasting.vault import Vault
from gpunode.node.layout import Layout
from gpunode.node.limits.self_stop import SAVED_KEY
from gpunode.node.system import accounts, locks

_LARGE_BYTES = 1 << 20  # such a file is saved apart, so that a busy neighbor does not rewrite it


class Part(NamedTuple):
    """A folder that has a vault of its own."""

    name: str
    top: Path
    vault: Vault
    is_left_out: Callable[[Path], bool] = lambda path: False

    @property
    def failure_file(self) -> Path:
        return mount.FOLDER / f"{self.name}.failure"


def _vault(folder: Path) -> Vault:
    return Vault(folder, mount.KEY, mount.FOLDER / f"{folder.name}.json")


def _accounts_file(layout: Layout) -> Path:
    return layout.state / "accounts.json"


def system_part(found: mount.Mount, layout: Layout) -> Part:
    """It belongs to one machine, so that no service or key of it comes to life on another."""
    passing = (layout.cache, layout.inbox, layout.services / "supervisord.pid")

    def is_left_out(path: Path) -> bool:
        # The engines' home is their folder for temporary files too, and only its caches matter.
        is_temporary = path.parent == layout.engine_home and not path.name.startswith(".")
        return is_temporary or path in passing

    return Part("system", layout.root, _vault(found.machine_folder / "system"), is_left_out)


def home_parts(found: mount.Mount) -> list[Part]:
    """There is none where the mount is private, since the home folder then lies there as it is."""
    home = Path(pwd.getpwuid(0).pw_dir)
    vault = _vault(found.node_folder / "sealed-home")
    return [] if found.is_private else [Part("home", home, vault, lambda path: path == SAVED_KEY)]


def _walk(path: Path, part: Part) -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it has just gone
        status = path.lstat()
        if not stat.S_ISSOCK(status.st_mode):
            yield path, status
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ():
            if not part.is_left_out(path / name):
                yield from _walk(path / name, part)


def groups(part: Part) -> list[list[str]]:
    """Groups the files that tend to change together: those of each folder two levels down."""
    found: dict[tuple[str, ...], list[str]] = {}
    for path, status in _walk(part.top, part):
        is_alone = stat.S_ISDIR(status.st_mode) or status.st_size >= _LARGE_BYTES
        names = path.parts[len(part.top.parts) :]
        found.setdefault((names if is_alone else names[:-1])[:2], []).append(str(path))
    return list(found.values())


def save_part(part: Part) -> None:
    with locks.holding(mount.FOLDER / f"{part.name}.lock", lambda: None):
        try:
            part.vault.save(groups(part))
        except (OSError, StepError) as error:
            text = f"a stop would lose the latest changes in {part.top} ({error})"
            with contextlib.suppress(OSError):
                part.failure_file.write_text(text)
            raise StepError(f"{text}; free some space on the node's volume") from None
        part.failure_file.unlink(missing_ok=True)


def note_accounts(layout: Layout) -> None:
    """Records the numbers of our users, which own files that outlast them."""
    if layout.state.is_dir():
        known = {name: ids for name in accounts.ALL if (ids := accounts.owner(layout, name))}
        with contextlib.suppress(OSError):
            files.write_json(_accounts_file(layout), known)


def save(layout: Layout) -> None:
    """Saves all that has changed. On a machine whose disk lasts it does nothing."""
    # Before `keep_code`, the disk does not have all that the mount has.
    if (found := mount.find()) and mount.CODE.exists():
        note_accounts(layout)
        for part in (system_part(found, layout), *home_parts(found)):
            save_part(part)


def failures() -> list[str]:
    """Says why the last try to save failed, if it did."""
    paths = sorted(mount.FOLDER.glob("*.failure")) if mount.find() else []
    return [path.read_text() for path in paths]


def keep_code(archive: bytes) -> None:
    """Leaves our code on the mount for the next start. The start script runs it from now on."""
    if not (found := mount.find()):
        return
    with locks.holding(mount.FOLDER / "code.lock", lambda: None):
        if mount.CODE.exists() and mount.CODE.read_bytes() == archive:
            return
        if not mount.CODE.exists():  # the node's former machine may have left its home folder
            for part in home_parts(found):
                part.vault.restore()
        (new := mount.FOLDER / "new-code.zip").write_bytes(archive)
        status, lines = output_of("sh", mount.SIGNED, "put", new, found.machine_folder / "code")
        if status and not mount.CODE.exists():  # older code will do until there is room again
            raise StepError(f"{found.path} cannot be written; free some space there", lines)
        new.replace(mount.CODE)


def restore(found: mount.Mount, layout: Layout) -> list[str]:
    """Brings the files and the users back on a wiped disk, and returns what it could not."""
    system = system_part(found, layout)
    damaged = [part for part in (system, *home_parts(found)) if not part.vault.restore()]
    if system in damaged:  # half a node could serve without its watchdog
        files.remove(layout.root)
    job: Job = Job(layout, "start", {}, {}, {}, {})
    for name, (user, group) in files.read_json(_accounts_file(layout)).items():
        accounts.ensure(job, name, (user, group))
    return [f"the copy of {part.top} on {found.path} is damaged" for part in damaged]
