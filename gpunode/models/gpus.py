"""Describes a machine's GPUs, also where a cloud gives only their name."""

import re
from typing import NamedTuple

from gpunode.common.facts import Gpu
from gpunode.models import gpu_names

_OF_ITS_NAME = 0.93  # the least that a card reports: 46,068 MiB for the L40's 48 GB


class Gpus(NamedTuple):
    """Describes the GPUs of one machine on offer."""

    name: str
    number: int
    memory_mib: float
    capability: str = ""

    def as_facts(self) -> list[Gpu]:
        """Returns them as a host would report them. An offer tells no UUID and no driver."""
        return [
            Gpu(
                index=index,
                uuid="",
                name=self.name,
                memory_mib=round(self.memory_mib),
                compute_capability=self.capability,
                driver="",
            )
            for index in range(self.number)
        ]


def by_name(name: str, number: int, memory_gb: float = 0) -> Gpus | None:
    """Looks a cloud's name up. With the memory that the cloud tells, any card is known."""
    if card := gpu_names.read(name):
        if memory_gb:
            card = gpu_names.read(gpu_names.short_name(name, memory_gb)) or card
        return Gpus(name, number, gpu_names.memory_mib(card), card.model.capability)
    return Gpus(name, number, memory_gb * 1024 * _OF_ITS_NAME) if memory_gb else None


def largest_meant_by(written: str, number: int) -> Gpus | None:
    """Returns the roomiest card that a stack file's name may get, as the NVL is for `H100`."""
    if not (card := gpu_names.read(written)):
        return None
    return Gpus(written, number, gpu_names.most_mib(card), card.model.capability)


def _named_size(label: str, usual: int) -> int:
    size = re.search(r"(?<![\da-z.])(\d{1,3}) ?g(?:i?b)?(?![a-z\d])", label.lower())
    named = int(size[1]) * 1024 if size else usual
    return named if abs(named / usual - 1) > 0.1 else usual


def in_label(label: str, number: int) -> Gpus | None:
    """Finds a card's name among other words, as in an operator's `passthrough-a100-40g`."""
    words = re.findall(r"[a-z]+|\d+", label.lower())[:32]
    spans = [(a, b) for a in range(len(words)) for b in range(a + 1, len(words) + 1)]
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        name = "".join(words[start:end])
        # Labels are full of short pairs such as a2, which count only alone or after a brand.
        if (name != "a2" or len(words) == 2) and (found := by_name(name, number)):
            memory = _named_size(label, round(found.memory_mib))  # a share of a card has less
            return found._replace(name=label, memory_mib=memory)
    return None
