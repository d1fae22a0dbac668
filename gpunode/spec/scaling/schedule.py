"""Days of the week, hours of the day and time zones, in the forms that people write them in."""

import difflib
import functools
import re
import unicodedata
import zoneinfo
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from gpunode.common.errors import suggestion

DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MINUTES_A_DAY = 24 * 60
_NOON = 12 * 60
_SETS = {
    **dict.fromkeys(("daily", "everyday", "all", "*"), "mon-sun"),
    **dict.fromkeys(("weekday", "weekdays", "workdays"), "mon-fri"),
    **dict.fromkeys(("weekend", "weekends"), "sat-sun"),
}
_RANGE = re.compile(r"\s*(?:[-\u2010-\u2015\u2212]+|\.\.|\b(?:to|through|until)\b)\s*")
_TIME = re.compile(r"(\d\d?)(?:[:.h]?(\d\d)(?::00)?)?\s*(?:h|([ap])\.?m\.?)?", re.ASCII)
_HOURS = "write a start and an end, as in 08:00-18:00"
_ZONE = "write one such as Europe/Berlin, America/New_York or UTC"
# These look like the names of regions, but their clocks never change for the summer.
_WITHOUT_SUMMER = {"EST": "America/New_York", "MST": "America/Denver"}


def _text(value: object) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def _day(word: str) -> int:
    for number, name in enumerate(DAY_NAMES):
        if len(word) > 1 and f"{name}s".startswith(word.rstrip(".") or "?"):
            return number
    if word.isdecimal():
        raise ValueError(f"has {word}, but weeks are numbered in several ways; write mon to sun")
    raise ValueError(f"{word!r} is no day; {suggestion(word, [n[:3] for n in DAY_NAMES])}")


def _days(value: Any) -> list[int]:
    text = _text(",".join(map(str, value)) if isinstance(value, list | tuple) else value)
    text = _RANGE.sub("-", re.sub(r"every\s+day", "daily", text))
    found: set[int] = set()
    for part in filter(None, re.split(r"(?:[,;&+\s]|\band\b)+", text)):
        first, is_range, last = _SETS.get(part, part).partition("-")
        start, end = _day(first), _day(last if is_range else first)
        found |= {(start + step) % 7 for step in range((end - start) % 7 + 1)}
    if not found:
        raise ValueError("is empty; name at least one, as in mon-fri")
    return sorted(found)


class Span(NamedTuple):
    """Holds minutes after midnight. An end that is not after the start is on the next day."""

    start: int
    end: int


class _Time(NamedTuple):
    minutes: int
    has_suffix: bool  # am or pm
    is_clear: bool  # it cannot be meant as an hour of the afternoon on a 12-hour clock


def _time(text: str) -> _Time:
    if not (found := _TIME.fullmatch(text)):
        raise ValueError(f"{text!r} is no time of day; {_HOURS}")
    hour, minute, suffix = int(found[1]), int(found[2] or 0), found[3]
    if minute > 59 or hour * 60 + minute > MINUTES_A_DAY or (suffix and not 1 <= hour <= 12):
        raise ValueError(f"{text!r} is no time of day; write one from 00:00 to 24:00")
    is_in_full = len(found[1]) == 2 and found[2]  # as in 10:00
    is_clear = bool(suffix or is_in_full) or found[1].startswith("0") or hour > 12
    if suffix:
        hour = hour % 12 + 12 * (suffix == "p")
    return _Time(hour * 60 + minute, bool(suffix), is_clear)


def clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"


def _span(value: Any) -> Span:
    if isinstance(value, Span):
        return value
    ends = _RANGE.split(_text(value)) if isinstance(value, str) else []
    if len(ends) != 2:
        more = ", and another entry for each further span" if isinstance(value, str | list) else ""
        raise ValueError(f"is not one span of hours; {_HOURS}{more}")
    start, end = map(_time, ends)
    first, last = start.minutes, end.minutes or MINUTES_A_DAY
    if first == MINUTES_A_DAY:
        raise ValueError("starts at 24:00; write 00:00, and name the day that begins then")
    if end.has_suffix and not start.is_clear and first + _NOON < last:
        first += _NOON  # as in 1-5pm
    if last <= first < _NOON + 60 and not end.is_clear:  # as in 9-5
        short, long = (
            f"{clock(first)}-{clock(min(m, MINUTES_A_DAY))}" for m in (last + _NOON, last)
        )
        raise ValueError(f"can be read in two ways; write {short}, or {long} to pass midnight")
    return Span(first, last)


@functools.cache
def _zones() -> dict[str, str]:
    names = zoneinfo.available_timezones() - {"localtime", "Factory"}
    return {name.lower(): name for name in sorted(names)}


def _zone(value: Any) -> str:
    word, zones = re.sub(r"\s+", "_", re.sub(r"\s*/\s*", "/", _text(value))), _zones()
    if name := zones.get(word):
        if place := _WITHOUT_SUMMER.get(name):
            raise ValueError(f"{name} has no summer time; write a place, such as {place}")
        return name
    places = {key.rpartition("/")[2]: name for key, name in zones.items() if "/" in key}
    # The nearest name to an offset would be one under Etc/, whose sign is the other way round.
    is_an_offset = any(letter.isdigit() for letter in word)
    nearest = difflib.get_close_matches(word.rpartition("/")[2], places, n=1, cutoff=0.75)
    fix = f"did you mean {places[nearest[0]]}?" if nearest and not is_an_offset else _ZONE
    raise ValueError(f"{value!r} is no time zone; {fix}")


def _required_zone(value: Any) -> str:
    if value is None:
        raise ValueError(f"is missing, and a router may run anywhere; {_ZONE}")
    return _zone(value)


Days = Annotated[
    list[int],
    BeforeValidator(_days),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}, "format": "days"}),
]
Hours = Annotated[
    Span, PlainValidator(_span), WithJsonSchema({"type": "string", "format": "hours"})
]
Zone = Annotated[str, BeforeValidator(_required_zone)]
