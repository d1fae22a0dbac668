"""The kinds of value in a stack file, each with the forms that people write it in."""

import contextlib
import re
import shlex
import urllib.parse
from collections.abc import Callable, Collection, Sized
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from gpunode.common.errors import suggestion
from gpunode.spec.base import is_blank, match

T = TypeVar("T")

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)[\s,]*")
_LONGEST_DURATION = 366 * 86400


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character, which no program can be given; remove it")
    return "" if value is None else value


def _word(value: Any) -> Any:
    text = _text(value)
    return text.strip() if isinstance(text, str) else text


def _quoted(example: str) -> BeforeValidator:
    def refuse_numbers(value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError(f'YAML changes the digits of a number; quote it, as in "{example}"')
        return value

    return BeforeValidator(refuse_numbers)


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{value!r} does not fit; {advice}")
        return value

    return AfterValidator(check)


def at_most(most: int, things: str, way_round: str) -> AfterValidator:
    def check(value: Sized) -> Sized:
        if len(value) > most:
            raise ValueError(f"has {len(value):,} {things}, and the limit is {most:,}; {way_round}")
        return value

    return AfterValidator(check)


def choose(value: Any, choices: Collection[str]) -> str:
    if found := match(value, choices):
        return found
    raise ValueError(f"{value!r} is not known; {suggestion(str(value), choices)}")


def one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, choices))


def also_written_as(forms: Any) -> BeforeValidator:
    """Tells the JSON Schema of the short forms that a section accepts."""
    return BeforeValidator(lambda value: value, json_schema_input_type=forms)


def listed(item: Any, split: Callable[[str], list[str]] = lambda text: [text]) -> BeforeValidator:
    """One value stands for a list of one."""

    def as_list(value: Any) -> Any:
        if isinstance(value, str):
            return split(value)
        return value if isinstance(value, list | tuple) else [value]

    return BeforeValidator(as_list, json_schema_input_type=list[item] | item)


def by_commas(text: str) -> list[str]:
    return [part for part in re.split(r"[,\s]+", text) if part]


def by_shell_rules(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError("has a quote that is not closed; write the words as a list") from None


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


def _seconds(value: Any) -> float:
    text = str(value).strip().lower()
    amounts = _AMOUNT.findall(text)
    if not amounts or _AMOUNT.sub("", text) or any(unit not in _UNITS for _, unit in amounts):
        raise ValueError(f"{value!r} is no duration; give it a unit, as in 90s, 20m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in amounts)
    if not 0 < seconds <= _LONGEST_DURATION:
        raise ValueError("must be more than 0s and at most 366d")
    return seconds


def without_login(url: str) -> str:
    if re.match(r"\w+://[^/?#]*@", url):
        raise ValueError("holds a login, which the state would store in the clear; remove it")
    return url


def without_query(url: str) -> str:
    if "?" in url:
        raise ValueError("can have no query, since paths are added to it; remove that")
    return url


def _url(value: str) -> str:
    without_login(value)
    with contextlib.suppress(ValueError):  # its text would show the start of a password as a port
        parts = urllib.parse.urlsplit(value)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return value
    raise ValueError("must be an address that starts with https:// or http://, and has no login")


def _drop_blanks(value: Any) -> Any:
    return [item for item in value if not is_blank(item)] if isinstance(value, list) else value


def _unix_lines(value: str) -> str:
    return value.removeprefix("\ufeff").replace("\r\n", "\n")


def distinct(values: list[T]) -> list[T]:
    return list(dict.fromkeys(values))


Text = Annotated[str, BeforeValidator(_text, json_schema_input_type=str | float | bool)]
Word = Annotated[str, BeforeValidator(_word)]
Line = Annotated[Word, matching(r"[^\x00-\x1f\x7f]+", "write it on one line")]
Script = Annotated[str, BeforeValidator(_text), AfterValidator(_unix_lines)]
Whole = Annotated[int, BeforeValidator(_whole)]
Port = Annotated[int, Field(ge=1024, le=65535), BeforeValidator(_whole)]
Url = Annotated[Line, AfterValidator(_url)]
Name = Annotated[
    Word,
    matching(
        r"[A-Za-z0-9][\w.-]{0,62}",
        "a name has up to 63 letters, digits, dots, hyphens and underscores, and starts with a "
        "letter or digit",
    ),
]
Names = Annotated[
    list[Name], BeforeValidator(_drop_blanks), listed(Name, by_commas), AfterValidator(distinct)
]
VariableName = Annotated[
    Word, matching(r"[A-Za-z_]\w*", "a variable's name has letters, digits and underscores")
]
Environment = dict[VariableName, Text]
NodePath = Annotated[
    Line, matching(r"(/|~/).*", "a path on the node starts with / or ~/, as in /data/models")
]
Duration = Annotated[
    float, BeforeValidator(_seconds), WithJsonSchema({"type": "string", "format": "time span"})
]
Version = Annotated[
    Word, matching(r"[A-Za-z0-9][\w.+-]*", "write a release's number or tag"), _quoted("0.20.0")
]
Revision = Annotated[Line, _quoted("1.10")]
Mode = Annotated[Word, matching(r"[0-7]{3,4}", 'write octal digits, as in "644"'), _quoted("644")]
Sha256 = Annotated[
    Word,
    AfterValidator(lambda value: value.lower().removeprefix("sha256:")),
    matching(r"[0-9a-f]{64}", "a SHA-256 has 64 hexadecimal digits"),
]
