"""An unfinished download on the disk.

`NAME.part` holds each byte at its final place, and `NAME.part.ranges` lists the ranges that are
there. A range is listed only once it has been flushed, so the list is true after a power cut too. A
part without a list was written from front to back.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from pathlib import Path
from typing import IO, Any

from gpunode.common import files
from gpunode.node.install.download.ranges import Range, gaps, merged, total

FORMAT = 1


class Closed(Exception):
    """The download has ended, and takes no more data."""


def _paths(target: Path) -> tuple[Path, Path]:
    return target.with_name(f"{target.name}.part"), target.with_name(f"{target.name}.part.ranges")


def discard(target: Path) -> None:
    """Removes what an unfinished download of `target` has left."""
    for path in _paths(target):
        path.unlink(missing_ok=True)


def _flush_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Partial:
    """Takes ranges from any thread. Each byte is written once, so what was read stays true."""

    def __init__(self, target: Path, identity: str, has_checksum: bool) -> None:
        """`identity` tells this download from that of another file to the same place."""
        self.target, self._identity = target, identity
        self.path, self._list = _paths(target)
        self.size: int | None = None
        self.version: str | None = None
        self.held: list[Range] = []
        if not self._take_over(has_checksum):
            discard(target)
        self._file = open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
        self._saved: list[Range] | None = None
        self._writing, self._saving = threading.Lock(), threading.Lock()
        self._grown = threading.Condition()
        self._is_stopped = False

    def _take_over(self, has_checksum: bool) -> bool:
        """Reads what an earlier run left, and says whether it can be used."""
        if not self.path.exists():
            return False
        length = self.path.stat().st_size
        if not self._list.exists():
            # Without a checksum, nothing would tell if it came from another file.
            self.held = merged([Range(0, length)] if has_checksum else [])
            return has_checksum
        record = files.read_json(self._list)
        try:
            held = merged(Range(int(start), int(end)) for start, end in record["ranges"])
            size, version = int(record["size"]), record["version"]
        except (KeyError, TypeError, ValueError):
            return False
        is_ours = (record.get("format"), record.get("of")) == (FORMAT, self._identity)
        is_there = all(one.start >= 0 and one.end <= min(size, length) for one in held)
        if not (held and is_ours and is_there and (has_checksum or version)):
            return False
        self.held, self.size, self.version = held, size, version
        return True

    @property
    def received(self) -> int:
        return total(self.held)

    @property
    def unbroken(self) -> int:
        """The number of bytes before the first gap."""
        held = self.held
        return held[0].end if held and held[0].start == 0 else 0

    @property
    def is_whole(self) -> bool:
        return self.unbroken == self.size

    def write(self, position: int, data: memoryview) -> None:
        with self._writing:
            if self._is_stopped:
                raise Closed
            for gap in gaps(self.held, Range(position, position + len(data))):
                start = gap.start
                while start < gap.end:
                    piece = data[start - position : gap.end - position]
                    start += os.pwrite(self._file.fileno(), piece, start)
            before = self.unbroken
            self.held = merged([*self.held, Range(position, position + len(data))])
        if self.unbroken > before:
            with self._grown:
                self._grown.notify_all()

    def save(self) -> None:
        """Makes what has arrived outlast a crash. It must be called before any gap is left."""
        with self._saving:
            held = self.held
            if held == self._saved or self.size is None or self._file.closed:
                return
            os.fsync(self._file.fileno())
            record = {"format": FORMAT, "of": self._identity, "version": self.version}
            files.write_json(self._list, {**record, "size": self.size, "ranges": held})
            if self._saved is None:
                _flush_names(self.path.parent)
            self._saved = held

    def stop(self) -> None:
        """Refuses further data. Readers go on only if the file is whole."""
        with self._writing, self._grown:
            self._is_stopped = True
            self._grown.notify_all()

    def wait_beyond(self, position: int) -> int:
        """Returns how many bytes can be read from `position` on, which is 0 only at the end."""
        with self._grown:
            self._grown.wait_for(lambda: self.unbroken > position or self._is_stopped)
        # A reader that is far behind would delay the failure, and keep the file's space taken.
        return 0 if self._is_stopped and not self.is_whole else self.unbroken - position

    def stream(self) -> IO[bytes]:
        """Returns the file's bytes in order, as they arrive."""
        return io.BufferedReader(_Stream(self))

    def flush(self) -> None:
        """Puts the whole file on the disk."""
        self._file.truncate(self.size)
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        """Gives the flushed file its name."""
        with self._saving:
            self._file.close()
        os.replace(self.path, self.target)
        discard(self.target)

    def close(self) -> None:
        """Leaves all that has arrived to the next run."""
        self.stop()
        if self._file.closed:
            return
        with contextlib.suppress(OSError):  # on a full disk, the last list has to do
            self.save()
        with self._saving:
            self._file.close()
        if not self.held:
            discard(self.target)


class _Stream(io.RawIOBase):
    def __init__(self, partial: Partial) -> None:
        self._partial, self._position = partial, 0
        self._file = partial.path.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self._partial.wait_beyond(self._position)
        count = self._file.readinto(memoryview(buffer)[:ready]) or 0
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
