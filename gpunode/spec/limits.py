"""When a node stops billing by itself."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from gpunode.spec.base import Section, plain
from gpunode.spec.providers.rented import Price
from gpunode.spec.values import Duration, one_of


def _hours(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    has_unit = isinstance(value, str) and re.search(r"\d\s*[a-z]+\s*$", value, re.IGNORECASE)
    return TypeAdapter(Duration).validate_python(value) / 3600 if has_unit else value


Hours = Annotated[
    float,
    Field(gt=0, le=24, allow_inf_nan=False),
    BeforeValidator(_hours, json_schema_input_type=float | Duration),
]


class Limits(Section):
    """When a node parks or destroys itself; see [limits](limits.md)."""

    idle: Duration | None = None
    """How long it may go without an inference request, a running step or a login. With `scale`
    it is twice `down_after` by default."""
    max_uptime: Duration | None = None
    """How long it may run after its start or its resume, whether it is in use or not."""
    hours_per_day: Hours | None = None
    """How many hours each node may run in a day, which ends at midnight UTC."""
    usd_per_month: Price | None = None
    """How much each node may cost in a month of UTC, with what it bills while parked."""
    then: Annotated[Literal["park", "destroy"], one_of("park", "destroy")] = "park"
    """`destroy` deletes a rented machine, with its own disk."""
    enforced_by: Annotated[Literal["node", "watch"], one_of("node", "watch")] | None = None
    """Who acts at a limit: the node itself by default, or `gpunode watch`. It must be set on
    Hyperstack, where `node` puts the account's key on the node."""
    resume: Annotated[Literal["on_up", "manual"], one_of("on_up", "manual")] = "on_up"
    """With `manual`, `pulumi up` leaves a parked node alone, and `gpunode resume` wakes it."""

    @property
    def are_set(self) -> bool:
        return bool(self.idle or self.max_uptime or self.budget_keys)

    @property
    def budget_keys(self) -> list[str]:
        """Names the budgets that are written."""
        return [key for key in ("hours_per_day", "usd_per_month") if getattr(self, key)]


def _none_on_purpose(value: Any) -> Any:
    return {} if plain(str(value)) in ("false", "none", "off") else value


WrittenLimits = Annotated[
    Limits, BeforeValidator(_none_on_purpose, json_schema_input_type=Limits | Literal[False])
]
