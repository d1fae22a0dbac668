"""The most that a stack may hold of each thing. docs/steps.md states these limits."""

from collections.abc import Sized

from pydantic import AfterValidator

MOST_FILES = 100_000  # in one upload
MOST_SCRIPT_BYTES = 100_000  # the state holds it for each node
MOST_TEMPLATE_CHARACTERS = 1_000_000  # of an agent's file, which the state holds too
MOST_STEPS = 500  # of the user's own, in one group
MOST_STEPS_IN_ALL = 5_000  # on all nodes together, since each is a resource
MOST_CLIENTS = 1_000


def at_most(most: int, things: str, way_round: str) -> AfterValidator:
    def check(value: Sized) -> Sized:
        if len(value) > most:
            raise ValueError(f"has {len(value):,} {things}, and the limit is {most:,}; {way_round}")
        return value

    return AfterValidator(check)


def short_enough(script: str) -> str:
    if (size := len(script.encode(errors="replace"))) > MOST_SCRIPT_BYTES:
        raise ValueError(
            f"has {size:,} bytes, and the limit is {MOST_SCRIPT_BYTES:,}; save it as a file, give "
            "the step an upload of that, and start it from a short script"
        )
    return script
