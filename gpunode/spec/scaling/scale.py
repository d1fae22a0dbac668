"""How many of a group's nodes the router keeps running."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field

from gpunode.spec.base import Section
from gpunode.spec.scaling.schedule import Days, Hours, Zone
from gpunode.spec.values import Duration, Whole, listed

Nodes = Annotated[Whole, Field(ge=0)]


class Window(Section):
    """A time of the week in which the group has another `min`."""

    # Its own check refuses a missing zone, so that it can say what to write.
    model_config = ConfigDict(json_schema_extra={"required": ["zone"]})

    NEVER_BLANK: ClassVar = {"days": "mon-fri", "hours": "08:00-18:00", "min": "1"}
    ELSEWHERE: ClassVar = {"max": "is set by the group's count, at all times; remove it"}

    days: Days = Field("daily", validate_default=True)
    """The days on which it begins, such as `mon-fri`, `fri-mon` or `sat,sun`."""
    hours: Hours = Field("00:00-24:00", validate_default=True)
    """Its start and its end, such as `08:00-18:00`. `22:00-06:00` ends on the next day."""
    zone: Zone = Field(None, validate_default=True)
    """The time zone, such as `Europe/Berlin` or `UTC`. Summer time is followed."""
    min: Nodes = 1
    """How many nodes run at least during this time."""


class Scale(Section):
    """The router wakes and parks the group's nodes; see [scaling](scaling.md). `{}` is enough."""

    NEVER_BLANK: ClassVar = {"min": "0", "down_after": "15m"}
    # The nearest known key to the first would be `min`, which means the opposite.
    ELSEWHERE: ClassVar = {
        "max": "is set by the group's count; write it there",
        "zone": "belongs in each entry of schedule; move it there",
    }

    min: Nodes = 0
    """How many nodes run even without requests. `count` is the most that run. A cluster counts as
    one node."""
    target: Annotated[Whole, Field(ge=1, le=100_000)] | None = None
    """How many running and waiting requests each node should have. By default 2 for Ollama, 4 for
    llama.cpp, and 32 for vLLM and SGLang; with several engines, the lowest of these."""
    up_after: Duration = Field("1m", validate_default=True)
    """How long the load must be above the target before another node wakes. The first one wakes at
    once."""
    down_after: Duration = Field("15m", validate_default=True)
    """How long a node must have been spare before it parks."""
    schedule: Annotated[list[Window], listed(Window)] = []
    """Times of the week that have another `min`, such as office hours."""


def _switch(value: Any) -> Any:
    word = str(value).strip().lower()
    if word.isdecimal():
        raise ValueError(f"is a number; write scale: {{}} and count: {word} for up to that many")
    return (
        {} if word in ("true", "yes", "on") else None if word in ("false", "no", "off") else value
    )


ScaleEntry = Annotated[Scale | None, BeforeValidator(_switch, json_schema_input_type=Scale | bool)]
