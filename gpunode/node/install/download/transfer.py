"""Fills the gaps of a partial file, over as many connections as the node's budget allows."""

from __future__ import annotations

import shutil
import sys
import threading
import time

from gpunode.common import files
from gpunode.common.step_errors import SourceUnavailable, StepError
from gpunode.common.urls import shown
from gpunode.node.install.download import lanes
from gpunode.node.install.download.budget import Claim, Share
from gpunode.node.install.download.connection import NETWORK_ERRORS, Connection
from gpunode.node.install.download.lanes import Lane
from gpunode.node.install.download.partial import Closed, Partial
from gpunode.node.install.download.ranges import Range, gaps
from gpunode.node.install.download.retries import HttpRefusal, Retries
from gpunode.node.install.download.source import Answer, RangesUnusable, Source, StartOver
from gpunode.node.job.context import Job

_TICK_SECONDS = 0.1
_SAVE_SECONDS = 1
_LONGEST_PAUSE = 8  # before a connection that failed is replaced
_REFUSED_SECONDS = 10  # unless the server names a time
_SMALLEST_BLOCK = 1 << 14


class Transfer:
    """Brings one version of one file.

    It works in rounds. A round starts with one connection, and ends when the last is gone. A
    connection that fails beside others only leaves the round, since it may have been one too many.
    """

    def __init__(
        self, job: Job, source: Source, partial: Partial, has_checksum: bool, in_ranges: bool
    ) -> None:
        self._job, self._source, self._partial = job, source, partial
        self._has_checksum, self._in_ranges = has_checksum, in_ranges
        self.may_be_mixed = bool(partial.held)  # from several runs, or from several versions
        self._lock = threading.Condition()
        self._lanes: list[Lane] = []
        self._splits = False  # whether the server's last answer was a range
        self._failure: SourceUnavailable | None = None
        self._fatal: Exception | None = None
        self._paused_until = self._pause = self._refused_for = 0.0
        self._began = time.monotonic(), partial.received

    def run(self) -> None:
        retries = Retries(self._job.note)
        while not self._partial.is_whole:
            before = self._partial.received
            try:
                self._round()
            except SourceUnavailable as error:
                if not (progressed := self._partial.received > before):
                    self._source.forget_address()
                retries.wait_or_raise(error, progressed)

    def abort(self, error: Exception) -> None:
        """Makes `run` raise `error` as soon as it can."""
        with self._lock:
            self._fatal = self._fatal or error
            self._lock.notify()

    def _round(self) -> None:
        if self._fatal:
            raise self._fatal
        first = Lane(Connection(self._source.url))
        try:
            answer = self._begin(first)
        except BaseException:
            first.connection.close()
            raise
        if answer is None:
            return
        share, ended = Share(self._job.layout.state / "downloads.json"), threading.Event()
        threading.Thread(target=self._keep_saving, args=(ended,), daemon=True).start()
        try:
            with self._lock:
                self._failure, self._paused_until = None, 0
                self._start(first, answer)
                self._steer(share)
        finally:
            ended.set()
            with self._lock:
                for lane in self._lanes[:]:
                    self._drop(lane)
            share.leave()

    def _begin(self, lane: Lane) -> Answer | None:
        """Makes a round's first request. Returns None if it shows that nothing is missing."""
        partial = self._partial
        gap = gaps(partial.held, Range(0, partial.size or sys.maxsize))[0]
        lane.assign(Range(gap.start, min(gap.end, gap.start + lanes.FIRST_RANGE)))
        try:
            answer = self._open(lane)
        except HttpRefusal as error:
            if error.status != 416 or not self._in_ranges:
                raise
            if not partial.held:
                raise RangesUnusable(str(error)) from None  # an empty file has no ranges
            partial.size = partial.unbroken  # the checksum will tell
            return None
        if partial.size is None:
            return answer
        folder, missing = partial.path.parent, partial.size - partial.received
        if missing > (free := shutil.disk_usage(folder).free):
            raise StepError(
                f"{partial.target.name} needs {missing / 1e9:.1f} GB and {folder} has "
                f"{free / 1e9:.1f} GB free; free some space or set models_dir"
            )
        if answer.end != partial.size or partial.size > lanes.FIRST_RANGE:
            partial.save()  # before another connection leaves a gap
        return answer

    def _open(self, lane: Lane) -> Answer:
        try:
            answer = self._source.open(lane.connection, lane.asked if self._in_ranges else None)
        except HttpRefusal as error:
            if error.status == 416 and self._partial.size is not None:
                raise self._changed() from None
            raise
        with self._lock:
            if lane.is_dropped:
                raise Closed
            self._expect_same_file(answer)
            self._splits = answer.is_range
            lane.position = answer.start
            if not answer.is_range:
                lane.end = sys.maxsize
                for other in [other for other in self._lanes if other is not lane]:
                    self._drop(other)
        return answer

    def _changed(self) -> StartOver:
        return StartOver(f"{shown(self._source.url)} has changed on the server")

    def _expect_same_file(self, answer: Answer) -> None:
        partial, url = self._partial, shown(self._source.url)
        is_all = not answer.is_range or answer.end == answer.size
        if not (self._has_checksum or answer.version) and (partial.held or not is_all):
            raise RangesUnusable(f"{url} has no checksum, ETag or date to join its parts by")
        if partial.size is None and not partial.held:
            partial.version = answer.version
        if answer.size is not None:
            if partial.size not in (None, answer.size) or partial.unbroken > answer.size:
                raise self._changed()
            partial.size = answer.size
        if answer.version != partial.version:
            # Mirrors tag one file differently, so a checksum has the last word.
            if not self._has_checksum:
                raise self._changed()
            self.may_be_mixed = True

    def _steer(self, share: Share) -> None:
        """Keeps the number of connections at the download's share, until the round ends."""
        partial, reported = self._partial, self._partial.received
        is_large = partial.size is None or partial.size > lanes.FIRST_RANGE
        while not (self._fatal or partial.is_whole) and self._lanes:
            received = partial.received
            claim = Claim(self._source.host, self._wanted(), len(self._lanes))
            claim.received, reported = received - reported, received
            allowed = share.renew(claim, self._refused_for) if is_large else 1
            self._refused_for = 0
            # Those furthest ahead go first, since the others hold up the checksum.
            for lane in sorted(self._lanes, key=lambda lane: lane.position)[allowed:]:
                self._drop(lane)
            while len(self._lanes) < allowed:
                if not self._assign(lane := Lane(Connection(self._source.url))):
                    break
                self._start(lane, None)
            self._show(received)
            self._lock.wait(_TICK_SECONDS)
        if self._fatal:
            raise self._fatal
        if not partial.is_whole:
            if isinstance(self._failure, HttpRefusal) and self._failure.status == 403:
                # It may have been one connection too many. The next round's first one will tell.
                raise SourceUnavailable(str(self._failure))
            raise self._failure or self._ended_early()

    def _wanted(self) -> int:
        if not self._splits or time.monotonic() < self._paused_until:
            return len(self._lanes)
        missing = (self._partial.size or 0) - self._partial.received
        return max(missing // lanes.SHORTEST_RANGE, len(self._lanes) + 1)

    def _show(self, received: int) -> None:
        size, (started, before) = self._partial.size, self._began
        total = f" of {size / 1e6:,.0f}" if size else ""
        speed = (received - before) / 1e6 / max(time.monotonic() - started, 0.001)
        name = self._partial.target.name
        self._job.progress(f"{name}: {received / 1e6:,.0f}{total} MB, {speed:.0f} MB/s")

    def _keep_saving(self, ended: threading.Event) -> None:
        try:
            while not ended.wait(_SAVE_SECONDS):
                self._partial.save()
        except OSError as error:
            self.abort(error)

    def _assign(self, lane: Lane) -> bool:
        with self._lock:
            if lane.is_dropped or not self._splits or self._partial.size is None:
                return False
            others = [other for other in self._lanes if other is not lane]
            if wanted := lanes.next_range(self._partial, others, lane.speed):
                lane.assign(wanted)
            return wanted is not None

    def _start(self, lane: Lane, answer: Answer | None) -> None:
        self._lanes.append(lane)
        threading.Thread(target=self._work, args=(lane, answer), daemon=True).start()

    def _drop(self, lane: Lane) -> None:
        lane.drop()
        self._lanes.remove(lane)

    def _work(self, lane: Lane, answer: Answer | None) -> None:
        failure: Exception | None = None
        try:
            buffer = memoryview(bytearray(files.BLOCK))
            while True:
                started, start = time.monotonic(), lane.position
                self._receive(lane, answer or self._open(lane), buffer)
                lane.speed = max(lane.position - start, 0) / max(time.monotonic() - started, 0.001)
                answer = None
                with self._lock:
                    # It leaves in the same breath, so that no lane counts on it for a range.
                    if not self._assign(lane):
                        self._leave(lane, None)
                        return
        except Exception as error:
            failure = error
        finally:
            lane.connection.close()
        with self._lock:
            self._leave(lane, failure)

    def _leave(self, lane: Lane, failure: Exception | None) -> None:
        if lane.is_dropped:  # whatever it met then was of our making
            return
        self._drop(lane)
        if isinstance(failure, SourceUnavailable):
            now = time.monotonic()
            if now >= self._paused_until:  # failures that come together count once
                is_repeated = now < self._paused_until + _LONGEST_PAUSE
                self._pause = min(self._pause * 2, _LONGEST_PAUSE) if is_repeated else 0
            self._pause = pause = self._pause or 1
            if isinstance(failure, HttpRefusal) and failure.status in (403, 429, 503):
                self._refused_for = pause = failure.wait or _REFUSED_SECONDS
            self._failure, self._paused_until = failure, max(self._paused_until, now + pause)
        elif failure:
            self.abort(failure)
        self._lock.notify()

    def _ended_early(self) -> SourceUnavailable:
        return SourceUnavailable(f"the download of {self._partial.target.name} ended early")

    def _receive(self, lane: Lane, answer: Answer, buffer: memoryview) -> None:
        partial, block = self._partial, 4 * _SMALLEST_BLOCK
        end = next(known for known in (answer.end, partial.size, sys.maxsize) if known is not None)
        while (count := min(block, lane.end - lane.position, end - lane.position)) > 0:
            if lane.is_dropped:
                raise Closed
            asked = time.monotonic()
            try:
                count = answer.body.readinto(buffer[:count])
            except NETWORK_ERRORS as error:
                name = partial.target.name
                raise SourceUnavailable(f"the download of {name} broke off: {error}") from None
            if not count:
                if lane.is_dropped or partial.size is not None:
                    raise self._ended_early()
                if partial.received > lane.position:
                    raise self._changed()
                partial.size = lane.position
                return
            partial.write(lane.position, buffer[:count])
            lane.position += count
            lane.heard = time.monotonic()
            # A read waits for its whole block. Large ones are cheaper, and small ones show life.
            is_quick = lane.heard - asked < _TICK_SECONDS / 4
            block = min(block * 2, len(buffer)) if is_quick else max(block // 2, _SMALLEST_BLOCK)
