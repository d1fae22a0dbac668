"""Reads GPUs' names, so that one name means the same card on every cloud.

A name is a model, and may add a form and a size: `A100`, `A100 SXM`, `A100 SXM 80GB`. Each word
narrows it. Every word must be known, so a MIG slice or a laptop's chip is no card of this list.
"""

import functools
import re
import unicodedata
from typing import NamedTuple

from gpunode.models.cards import MODELS, Model

_BRANDS = re.compile(r"^(nvidia|geforce|tesla|quadro|q(?=rtx)|rtx|gtx|gpu)+")
# What a name may say after the model. The order is that in which `short_name` writes them.
_TRAITS = {
    "SXM": r"sxm[2-6]?",
    "PCIe": r"pcie",
    "NVLink": r"nvlink",
    "NVL": r"nvl",
    "Server": r"server|se|s",
    "Max-Q": r"maxq(?:workstation)?",
    "Workstation": r"workstation|ws",
}
_FORMS = {"SXM", "PCIe", "NVL"}
_EDITIONS = {"Server", "Max-Q", "Workstation"}  # only of the RTX PRO cards
_FILLERS = r"generation|blackwell|edition|hbm[23]e?|spot|ac"
_SAME_SIZE = 0.1  # cards report up to 7% less than they are sold with


class Card(NamedTuple):
    """Holds what a name says of a card."""

    model: Model
    traits: frozenset[str]
    size_gb: int  # 0 if the name does not tell


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def _core(name: str) -> str:
    text = _BRANDS.sub("", _squeezed(name)).replace("super", "s")
    return re.sub(r"(?<=\d)sti", "tis", text)  # Vast.ai's `4070S Ti`


def _words(model: Model) -> dict[str | int, str]:
    """Returns the pattern of each word that may follow a model, by its trait or size."""
    has_editions = "PRO" in model.name
    words: dict[str | int, str] = {
        trait: pattern
        for trait, pattern in _TRAITS.items()
        if has_editions or trait not in _EDITIONS
    }
    return words | {size: rf"{size}(?:gi?b?)?" for size in model.sizes} | {"": _FILLERS}


def _split(text: str, words: dict[str | int, str]) -> list[str | int] | None:
    """Splits text without spaces into words, where `sxm40gb` is not `sxm4` and `0gb`."""
    if not text:
        return []
    for end in range(min(len(text), 16), 0, -1):
        for meaning, pattern in words.items():
            is_word = re.fullmatch(pattern, text[:end])
            if is_word and (rest := _split(text[end:], words)) is not None:
                return [meaning, *rest]
    return None


@functools.cache
def _by_core() -> list[tuple[str, Model]]:
    return sorted(((_core(m.name), m) for m in MODELS), key=lambda pair: -len(pair[0]))


@functools.lru_cache(maxsize=1024)
def read(name: str) -> Card | None:
    """Returns the card of a name in any cloud's spelling, or None for an unknown one."""
    text = _core(name)
    if len(text) > 64:
        return None
    for core, model in _by_core():
        if text.startswith(core) and (said := _split(text[len(core) :], _words(model))) is not None:
            traits = {word for word in said if word and isinstance(word, str)}
            if model.name == "H100" and "hbm3" in text and not traits:  # as nvidia-smi has it
                traits.add("SXM")
            size = next((word for word in said if isinstance(word, int)), 0)
            return Card(model, frozenset(traits), size)
    return None


def _is_near(size_gb: float, other_gb: float) -> bool:
    return abs(size_gb / other_gb - 1) <= _SAME_SIZE


def _completed(card: Card, memory_gb: float = 0) -> Card:
    """Adds to a cloud's name for a card what goes without saying, and the memory that it tells."""
    model, traits, size = card
    if model.form and not traits & _FORMS:
        traits |= {model.form}
    if model.name == "H100" and traits & _FORMS:
        size = size or (94 if "NVL" in traits else 80)
    if memory_gb and not size:
        size = next((s for s in model.sizes if _is_near(memory_gb, s)), round(memory_gb))
    return Card(model, traits, size)


def matches(written: str, sold: str, memory_gb: float = 0) -> bool:
    """Says whether a stack file's name means the card that a cloud sells under its own name.

    `memory_gb` is one card's, where the cloud tells it. If neither that nor the cloud's name
    gives a size, the card may have any.
    """
    wanted, found = read(written), read(sold)
    if not wanted or not found:  # a card that is newer than the list goes by its exact name
        return _core(written) == _core(sold) != ""
    found = _completed(found, memory_gb)
    has_size = not (wanted.size_gb and found.size_gb) or _is_near(found.size_gb, wanted.size_gb)
    return wanted.model is found.model and wanted.traits <= found.traits and has_size


def short_name(sold: str, memory_gb: float = 0) -> str:
    """Returns what to write for a cloud's card, as `H100 SXM` for `NVIDIA H100 80GB HBM3`."""
    if not (card := read(sold)):
        return sold
    model, traits, size = _completed(card, memory_gb)
    words = [model.name, *(trait for trait in _TRAITS if trait in traits and trait != model.form)]
    # A size is left out where no card of this name has less.
    usual, smallest = next(iter(model.sizes)), min(model.sizes)
    is_implied = size == usual == smallest or _completed(Card(model, traits, 0)).size_gb
    if size in model.sizes and len(set(model.sizes.values())) > 1 and not is_implied:
        words.append(f"{size}GB")
    return " ".join(words)


def memory_mib(card: Card) -> int:
    model, _, size = _completed(card)
    return model.sizes.get(size) or next(iter(model.sizes.values()))


def most_mib(card: Card) -> int:
    model, _, size = _completed(card)
    return model.sizes.get(size) or max(model.sizes.values())
