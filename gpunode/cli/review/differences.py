"""Says how two sets of inputs differ, without the runner's own address or any free text."""

import re
from collections.abc import Collection, Iterator, Mapping

from gpunode.cli.review.resources import UNKNOWN, Values

_IPV4 = re.compile(r"\d+\.\d+\.\d+\.\d+")
_ONE_ADDRESS = re.compile(rf"(?<![\d.])({_IPV4.pattern})(?:/32|$)")
_PLAIN = re.compile(r"(?!.*://)[\w .:/+-]{1,60}|[\w.+-]{1,62}@[\w.-]{1,62}")
# Someone may have written a password into one of these.
_FREE_TEXT = {
    "env",
    "vars",
    "args",
    "run",
    "python",
    "check",
    "remove",
    "verify",
    "arguments",
    "files",
}


class Addresses:
    """Tells what `self` stands for from the addresses that the stack file names."""

    def __init__(self, config: Mapping[str, str]) -> None:
        self._written = set(_IPV4.findall(" ".join(config.values())))

    def _is_looked_up(self, entry: str) -> bool:
        found = _ONE_ADDRESS.search(entry)
        return bool(found and found[1] not in self._written)

    def changes(self, old: Collection[str], new: Collection[str]) -> tuple[list[str], list[str]]:
        """Returns the entries that come and go, but for the runner's and the one it displaces."""
        come, go = [e for e in new if e not in old], [e for e in old if e not in new]
        if not any(map(self._is_looked_up, come)):
            return come, go
        # Of several addresses that go, none can be told to be the last operator's.
        if len({found[1] for entry in go if (found := _ONE_ADDRESS.search(entry))}) == 1:
            go = [entry for entry in go if not self._is_looked_up(entry)]
        return [entry for entry in come if not self._is_looked_up(entry)], go


def without(values: Values, keys: Collection[str]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in keys}


def _shown(value: object) -> str | None:
    """Returns a value as text if it is too plain to hold a secret, and else None."""
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    return text if isinstance(value, int | float | str) and _PLAIN.fullmatch(text) else None


def _words(value: object) -> list[str] | None:
    """Returns a list's entries if all may be shown. A firewall's rule, itself a list, is joined."""
    if not isinstance(entries := value or [], list):
        return None
    if all(isinstance(entry, list) for entry in entries):
        entries = [" ".join(map(str, rule)) for rule in entries]
    return entries if all(isinstance(e, str) and _shown(e) for e in entries) else None


def _is_same(old: object, new: object) -> bool:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(map(_is_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_is_same(old.get(key), new.get(key)) for key in {*old, *new})
    return new in (UNKNOWN, old)


def differences(
    old: Values | None, new: Values, addresses: Addresses, prefix: str = ""
) -> Iterator[str]:
    """Yields a short text for each key that differs, with its values where those may be shown.

    What is not known yet counts as unchanged, since it follows from another resource's change.
    Without `old`, the texts give the new values alone.
    """
    is_new, old = old is None, old or {}
    for key in sorted({*old, *new}):
        path, before, after = prefix + key, old.get(key), new.get(key)
        if _is_same(before, after):
            continue
        inner_old, inner_new, is_set = before or {}, after or {}, bool(before or after)
        old_words, new_words = _words(before), _words(after)
        if key in _FREE_TEXT:
            yield path
        elif is_set and isinstance(inner_old, dict) and isinstance(inner_new, dict):
            yield from differences(None if is_new else inner_old, inner_new, addresses, f"{path}.")
        elif is_set and old_words is not None and new_words is not None:
            come, go = addresses.changes(old_words, new_words)
            if entries := [*(f"+{entry}" for entry in come), *(f"-{entry}" for entry in go)]:
                yield f"{path}: {', '.join(entries)}"
        elif _shown(before) and _shown(after):
            was = "" if is_new else f"{_shown(before)} → "
            yield f"{path}: {was}{_shown(after)}"
        else:
            yield path
