"""Times a piece of work, and says whose processor time it was."""

import os
import re
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

ENGINE, PROGRAM, PROVIDER = "pulumi", "program", "provider"
_MARKS = {PROGRAM: b"pulumi-language-python-exec", PROVIDER: b"pulumi.dynamic"}
_TICKS = os.sysconf("SC_CLK_TCK")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / _TICKS


def _role(command: list[bytes]) -> str | None:
    if command[0] == b"pulumi":
        return ENGINE
    return next((role for role, mark in _MARKS.items() if mark in b" ".join(command[:4])), None)


def _family() -> Callable[[int], list[int]]:
    """Returns a function that lists a process's children. Not every kernel does that itself."""
    if Path("/proc/thread-self/children").exists():
        return lambda parent: [
            int(pid)
            for listing in Path(f"/proc/{parent}/task").glob("*/children")
            for pid in listing.read_text().split()
        ]
    children: defaultdict[int, list[int]] = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            children[int(stat.read().rpartition(b")")[2].split()[1])].append(int(pid))
    return children.__getitem__


def _roles(parent: int, children_of: Callable[[int], list[int]]) -> Iterator[tuple[int, str]]:
    with suppress(OSError):
        for pid in children_of(parent):
            if role := _role(Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")):
                yield pid, role
            if role not in _MARKS:  # those have many threads, and start none of the others
                yield from _roles(pid, children_of)


def peak_mb(pid: int) -> float:
    """The kernel's own high-water mark, which no sampling can miss."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def children(pid: int) -> list[int]:
    return _family()(pid)


def _with_descendants(pid: int) -> list[int]:
    found, children_of = [pid], _family()
    for member in found:
        found.extend(children_of(member))
    return found


def family_seconds(pid: int) -> float:
    """The processor time of a process and its descendants, also of those that have ended."""
    stats = [Path(f"/proc/{member}/stat").read_text() for member in _with_descendants(pid)]
    return sum(int(n) for stat in stats for n in stat.rpartition(")")[2].split()[11:15]) / _TICKS


def family_peak_mb(pid: int) -> float:
    return sum(map(peak_mb, _with_descendants(pid)))


@dataclass
class Reading:
    seconds: float = 0
    busy: float = 0  # processor seconds of the whole machine, hosts included
    cpu: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)  # the peak of each role, in MB

    def __str__(self) -> str:
        shares = [f"{role} {seconds:.1f}" for role, seconds in sorted(self.cpu.items())]
        rest = [f"hosts and the rest {self.busy - sum(self.cpu.values()):.1f}"] if shares else []
        detail = f" ({', '.join(shares + rest)})" if shares else ""
        return f"{self.seconds:.2f} s; CPU {self.busy:.1f} s{detail}"


@contextmanager
def sampling(look: Callable[[], None], seconds: float) -> Iterator[None]:
    done = threading.Event()

    def loop() -> None:
        while not done.wait(seconds):
            with suppress(OSError):  # a process ended meanwhile
                look()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def measure(title: str, work: Callable[[], object]) -> Reading:
    reading = Reading()

    def look() -> None:
        for pid, role in _roles(os.getpid(), _family()):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            used = (int(fields[11]) + int(fields[12])) / _TICKS
            reading.cpu[role] = max(reading.cpu.get(role, 0), used)
            reading.memory[role] = max(reading.memory.get(role, 0), peak_mb(pid))

    with sampling(look, 0.25):
        busy, started = _busy_seconds(), time.monotonic()
        work()
        reading.seconds, reading.busy = time.monotonic() - started, _busy_seconds() - busy
    say(f"  {title}: {reading}")
    return reading


def medians(rounds: int, works: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, so that a slow minute of the machine hits all alike."""
    taken = [{name: measure(name, work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name].seconds for turn in taken) for name in works}
