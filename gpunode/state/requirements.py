"""What a node's engines require of a machine. Offers, images, hosts and drivers are held to it."""

import re

from pydantic import BaseModel

from gpunode.common.software import cuda
from gpunode.common.software.versions import is_older, numbers
from gpunode.models.fit import Verdict

_GLIBC = {
    r"ubuntu\D{0,10}20\.?04|focal": "2.31",
    r"ubuntu\D{0,10}22\.?04|jammy": "2.35",
    r"ubuntu\D{0,10}24\.?04|noble": "2.39",
    r"debian\D{0,3}11|bullseye": "2.31",
    r"debian\D{0,3}12|bookworm": "2.36",
    r"debian\D{0,3}13|trixie": "2.41",
    r"(rocky|alma)\D{0,8}8(?!\d)": "2.28",
    r"(rocky|alma)\D{0,8}9(?!\d)": "2.34",
}


def glibc_of(image: str) -> str:
    """Guesses an image's glibc version from its name. It is empty for an unknown system."""
    return next((glibc for name, glibc in _GLIBC.items() if re.search(name, image.lower())), "")


class Requirement(BaseModel):
    """Holds what one build of an engine needs of a machine. It is stored in the state."""

    title: str = "the engine"
    drivers: dict[str, int] = {}  # the oldest for each compute capability
    oldest_capability: str = ""
    oldest_glibc: str = ""
    without_glibc: str = ""  # the install that does with an older one
    on_arm64: "Requirement | None" = None  # where that is another build


class OwnProgram(BaseModel):
    """Stands for a program that the user brings, and that may not run on arm64."""

    key: str  # of the group
    is_for_x86: bool = False  # as its name or its header shows


class Requirements(BaseModel):
    """Holds what all of a node's engines need of a machine.

    An empty argument to a method stands for an unknown value, which is never a reason to refuse.
    """

    builds: list[Requirement] = []
    own_programs: list[OwnProgram] = []  # only where a cloud may choose the architecture

    def on(self, architecture: str) -> "Requirements":
        """Returns the requirements of the builds for that processor architecture."""
        if architecture not in ("aarch64", "arm64"):
            return self
        return Requirements(builds=[build.on_arm64 or build for build in self.builds])

    def against_arm64(self, is_asked_for: bool) -> Verdict | None:
        """Says which program rules arm64 out. A doubt is enough unless the user has chosen it."""
        for program in self.own_programs:
            if program.is_for_x86 or not is_asked_for:
                how = "is" if program.is_for_x86 else "may be"
                fix = "write one for arm64, or choose another GPU"
                return Verdict("fail", f"{program.key} {how} for x86-64 only", fix)
        return None

    @property
    def oldest_capability(self) -> str:
        return max((b.oldest_capability for b in self.builds), key=numbers, default="")

    @property
    def oldest_glibc(self) -> str:
        return max((b.oldest_glibc for b in self.builds), key=numbers, default="")

    @property
    def drivers(self) -> dict[str, int]:
        """The oldest driver that suits all builds, for each compute capability."""
        tables = [build.drivers for build in self.builds if build.drivers]
        tables += [cuda.FIRST_BRANCHES] if tables else []
        return {
            name: max(table.get(name, table.get(cuda.OTHERS, 0)) for table in tables)
            for name in sorted({name for table in tables for name in table})
        }

    def oldest_driver(self, capability: str = "") -> int:
        """Returns the oldest driver for a capability, or without one the lowest for any GPU."""
        return cuda.oldest_driver(self.drivers, capability)

    def refusal(
        self, gpu: str = "", capability: str = "", driver: str = "", glibc: str = ""
    ) -> Verdict | None:
        """Returns the first reason why such a machine cannot run the engines, if any."""
        for build in self.builds:
            if is_older(capability, build.oldest_capability):
                text = f"the {gpu or 'GPU'} has compute capability {capability}"
                fix = f"{build.title} needs {build.oldest_capability}, so use another GPU"
                return Verdict("fail", text, fix)
        for build in self.builds:
            if is_older(glibc, build.oldest_glibc):
                text = f"the system has glibc {glibc}, and {build.title} needs {build.oldest_glibc}"
                return Verdict("fail", text, f"use Ubuntu 24.04, or write {build.without_glibc}")
        if is_older(driver, str(oldest := self.oldest_driver(capability))):
            text = f"the driver is {driver}, and {oldest} is needed for the {gpu or 'GPU'}"
            return Verdict("fail", text, f"use a driver from {oldest} on")
        return None
