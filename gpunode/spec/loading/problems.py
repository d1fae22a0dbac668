"""Collects what is wrong with a stack file, so that one run reports all of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpunode.common.errors import GpunodeError
from gpunode.spec.base import BadKey

KeyPath = Sequence[str | int]

_MAPPING = "must be a mapping of keys to values; check the indentation"
_WHOLE = "must be a whole number"
_BOOLEAN = "must be true or false"
_WORDING = {
    "missing": "is missing; add it",
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "list_type": "must be a list",
    "string_type": "must be text; put it in quotes if it holds a colon or starts with { or [",
    "string_unicode": "is not valid Unicode",
    "int_type": _WHOLE,
    "int_parsing": _WHOLE,
    "int_from_float": _WHOLE,
    "float_type": "must be a number",
    "float_parsing": "must be a number, with a point for decimals",
    "finite_number": "must be a number",
    "greater_than": "must be more than {gt}",
    "bool_type": _BOOLEAN,
    "bool_parsing": _BOOLEAN,
    "too_short": "is empty; name at least one",
    "greater_than_equal": "must be {ge} or more",
    "less_than_equal": "must be {le:.15g} or less",
    "value_error": "{error}",
}


class SpecError(GpunodeError):
    def __init__(self, problems: Sequence[str]) -> None:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        super().__init__("\n  ".join([f"the stack file has {count}:", *problems]))
        self.problems = list(problems)


def _describe(error: ErrorDetails) -> str:
    if isinstance(error["input"], BadKey):
        return error["input"].reason
    if wording := _WORDING.get(error["type"]):
        return wording.format(**error.get("ctx", {})) if "ctx" in error else wording
    return error["msg"]


def _without_credentials(text: str) -> str:
    """Hides a URL's login and query, since a problem quotes whatever was written."""
    text = re.sub(r"://\S*@", "://...@", text)
    return re.sub(r"""(://[^\s?]*\?)[^\s'"]+""", r"\1...", text)


def _line(path: KeyPath, text: str) -> str:
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in path if part != "[key]"
    ]
    prefix = "" if path and ":" in str(path[0]) else "gpunode:"
    return _without_credentials(f"{prefix}{''.join(parts).removeprefix('.')}: {text}")


class Finding(NamedTuple):
    path: tuple[str | int, ...]
    text: str
    is_error: bool


class Problems:
    def __init__(self, has_errors: bool = False) -> None:
        """`has_errors` says that some have been found before, and are reported elsewhere."""
        # An ordered set: a group's problem is met once for each of its nodes.
        self.findings: dict[Finding, None] = {}
        self.has_errors = has_errors

    def _lines(self, are_errors: bool) -> list[str]:
        lines = (_line(f.path, f.text) for f in self.findings if f.is_error == are_errors)
        return list(dict.fromkeys(lines))

    @property
    def warnings(self) -> list[str]:
        return self._lines(are_errors=False)

    def take(self, finding: Finding) -> None:
        self.findings[finding] = None
        self.has_errors |= finding.is_error

    def add(self, path: KeyPath, text: str) -> None:
        self.take(Finding(tuple(path), text, is_error=True))

    def warn(self, path: KeyPath, text: str) -> None:
        self.take(Finding(tuple(path), text, is_error=False))

    def add_all(self, error: ValidationError) -> None:
        for details in error.errors():
            self.add(details["loc"], _describe(details))

    def raise_if_any(self) -> None:
        if lines := self._lines(are_errors=True):
            raise SpecError(lines)
