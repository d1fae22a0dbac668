"""Finds the names by which Vast.ai knows a GPU. Its search takes only those, letter for letter."""

import itertools
import re
from collections.abc import Iterable

from gpunode.clouds import gpu_choice
from gpunode.models import gpu_names
from gpunode.spec.providers.vast import VastMachine

_BRANDS = re.compile(r"^((nvidia|geforce|tesla|quadro|q(?= )|rtx|gtx) ?)+")
_ENDINGS = ("", " PCIE", " SXM", " SXM4", " NVL", " S", " WS", " Max-Q")


def _words(name: str) -> list[str]:
    """Splits a name, and drops what people write in several ways: `H100 SXM5` is `H100 SXM`."""
    text = _BRANDS.sub("", re.sub(r"[\s_-]+", " ", name.lower()))
    return re.sub(r"(?<=sxm)\d|(?<=s)uper", "", text).split()


def _starting_with(written: str, known: list[str]) -> list[str]:
    """Reads a name that is no card's as the first words of some, such as `RTX PRO`."""
    core = "".join(_words(written))
    return [name for name in known if core in itertools.accumulate(_words(name))]


def resolve(written: Iterable[str], known: list[str]) -> list[str]:
    return gpu_choice.select(
        written, known, VastMachine.TITLE, lambda name: _starting_with(name, known)
    )


def guess(written: str) -> list[str]:
    """Guesses Vast.ai's spellings of a GPU, for when it does not list its names."""
    if card := gpu_names.read(written):
        name = re.sub(r" (?=Ada|D$)", "", card.model.name).replace("Quadro", "Q")
        name = re.sub(r"( Ti)? Super", r"S\1", name)
        name = f"Tesla {name}" if name[0] in "TVP" else name
        guesses = (name + ending for ending in _ENDINGS)
        return [guessed for guessed in guesses if gpu_names.matches(written, guessed)]
    words = written.replace("_", " ").removeprefix("NVIDIA ")
    return [words if any(map(str.islower, words)) and not words.islower() else words.upper()]
