"""A schedule is read as people write it, or refused with what to write instead."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gpunode.plan.router import wording
from gpunode.spec.scaling.scale import Window

WEEK = list(range(7))


def window(**keys):
    return Window.model_validate({"zone": "UTC"} | keys)


@pytest.mark.parametrize(
    ("written", "days"),
    [
        ("mon-fri", [0, 1, 2, 3, 4]),
        ("Monday to Friday", [0, 1, 2, 3, 4]),
        ("Mo \u2013 Fr", [0, 1, 2, 3, 4]),
        ("weekdays", [0, 1, 2, 3, 4]),
        ("fri-mon", [0, 4, 5, 6]),
        ("sat,sun", [5, 6]),
        ("Saturdays and Sundays", [5, 6]),
        (["tues", "thurs-fri", "weekend"], [1, 3, 4, 5, 6]),
        ("wed", [2]),
        ("daily", WEEK),
        ("every day", WEEK),
    ],
)
def test_days(written, days):
    assert window(days=written).days == days


@pytest.mark.parametrize(
    ("written", "hours"),
    [
        ("08:00-18:00", (8, 18)),
        ("8:00 \u2013 18:30", (8, 18.5)),
        ("8-18", (8, 18)),
        ("8.30-12", (8.5, 12)),
        ("0800-1800", (8, 18)),
        ("8h-18h30", (8, 18.5)),
        ("9am to 5 PM", (9, 17)),
        ("9-5pm", (9, 17)),
        ("1-5pm", (13, 17)),
        ("12am-12pm", (0, 12)),
        ("22:00-06:00", (22, 6)),
        ("22-6", (22, 6)),
        ("09:00-05:00", (9, 5)),
        ("18:00-24:00", (18, 24)),
        ("18:00-00:00", (18, 24)),
        ("0-24", (0, 24)),
    ],
)
def test_hours(written, hours):
    assert window(hours=written).hours == tuple(60 * hour for hour in hours)


@pytest.mark.parametrize(
    ("written", "zone"),
    [
        ("europe/berlin", "Europe/Berlin"),
        ("America / New York", "America/New_York"),
        ("utc", "UTC"),
    ],
)
def test_zones(written, zone):
    assert window(zone=written).zone == zone


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"days": "mon-fry"}, "did you mean fri?"),
        ({"days": "1-5"}, "write mon to sun"),
        ({"days": "s"}, "is no day"),
        ({"days": "mon-"}, "is no day"),
        ({"days": []}, "is empty"),
        ({"days": None}, "is blank"),
        ({"hours": "9-5"}, "write 09:00-17:00, or 09:00-05:00"),
        ({"hours": "12-1"}, "write 12:00-13:00, or 12:00-01:00"),
        ({"hours": 480}, "as in 08:00-18:00"),
        ({"hours": "8-12, 13-18"}, "another entry"),
        ({"hours": "8:00-25:00"}, "from 00:00 to 24:00"),
        ({"hours": "24:00-06:00"}, "write 00:00"),
        ({"zone": None}, "is missing"),
        ({"zone": "Berlin"}, "did you mean Europe/Berlin?"),
        ({"zone": "Europe/Berln"}, "did you mean Europe/Berlin?"),
        ({"zone": "GMT+2"}, "write one such as Europe/Berlin"),
        ({"zone": "est"}, "no summer time; write a place, such as America/New_York"),
        ({"zone": "localtime"}, "is no time zone"),
        ({"zone": "../../etc/passwd"}, "is no time zone"),
    ],
)
def test_what_is_unclear_is_refused(keys, said):
    with pytest.raises(ValidationError) as refused:
        window(**keys)
    [error] = refused.value.errors()
    assert error["loc"] == tuple(keys) and said in error["msg"]


@given(st.sets(st.integers(0, 6), min_size=1), st.integers(0, 1439), st.integers(1, 1440))
def test_a_preview_tells_a_window_in_words_that_read_back_the_same(days, start, end):
    told = wording.when({"days": sorted(days), "start": start, "end": end, "zone": "UTC"})
    again = window(**dict(zip(("days", "hours", "zone"), told.split(), strict=True)))
    assert (again.days, again.hours) == (sorted(days), (start, end))
