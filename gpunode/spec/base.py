"""The base of all sections of a stack file. It alone forgives how their keys are spelled."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from gpunode.common.errors import suggestion
from gpunode.spec import blanks


def plain(word: str) -> str:
    """Reduces a word to what its spellings share, as `max_uptime` and `Max-Uptime` do."""
    return re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", word)).lower()


def match(word: object, known: Iterable[str]) -> str | None:
    return next((choice for choice in known if plain(choice) == plain(str(word))), None)


def is_blank(value: object) -> bool:
    """Pulumi hands over a key without a value as null or as an empty string."""
    return value is None or value == ""


@dataclass
class BadKey:
    """Stands in for the value of a key that will be refused, and says why."""

    reason: str


class Section(BaseModel):
    """A mapping with a fixed set of keys.

    The docstring under a field is its entry in the reference. tools/reference.py reads those, since
    pydantic would parse the source for them at every start.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    SHORT_FOR: ClassVar[str | None] = None  # the key that a bare value stands for
    NEVER_BLANK: ClassVar[dict[str, str]] = {}  # more keys like those in `blanks`
    ELSEWHERE: ClassVar[dict[str, str]] = {}  # keys that people expect here, and where they are

    @model_validator(mode="before")
    @classmethod
    def _forgive(cls, data: Any) -> Any:
        if is_blank(data):
            return {}
        if not isinstance(data, dict):
            return {cls.SHORT_FOR: data} if cls.SHORT_FOR and isinstance(data, str) else data
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        values: dict[str, Any] = {}
        for written in sorted(data, key=lambda written: written not in keys):
            key = match(written, keys)
            if key is None and (expected := match(written, cls.ELSEWHERE)):
                values[str(written)] = BadKey(cls.ELSEWHERE[expected])
            elif key is None:
                values[str(written)] = BadKey(f"unknown key; {suggestion(str(written), keys)}")
            elif key in values:
                values[written] = BadKey(f"{key} is written twice; remove one")
            elif not is_blank(data[written]):
                values[key] = data[written]
            elif reason := blanks.refusal(key, cls.NEVER_BLANK):
                values[key] = BadKey(reason)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bad_keys(cls, value: Any) -> Any:
        if isinstance(value, BadKey):
            raise ValueError(value.reason)
        return value
