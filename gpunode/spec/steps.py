"""The user's own steps."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpunode.spec.base import Section
from gpunode.spec.values import (
    Environment,
    Line,
    Mode,
    Name,
    Names,
    Script,
    VariableName,
    also_written_as,
    at_most,
    by_commas,
)

MOST_FILES = 100_000  # in one upload
MOST_SCRIPT_BYTES = 100_000  # the state holds a script once for each node
MOST_STEPS = 500  # in one group
MOST_STEPS_IN_ALL = 5_000  # on all nodes together, since each is a resource


def _short_enough(script: str) -> str:
    if (size := len(script.encode(errors="replace"))) > MOST_SCRIPT_BYTES:
        raise ValueError(
            f"has {size:,} bytes, and the limit is {MOST_SCRIPT_BYTES:,}; save it as a file, give "
            "the step an upload of that, and start it from a short script"
        )
    return script


StepScript = Annotated[Script, AfterValidator(_short_enough)]


class Upload(Section):
    """A file or a folder to put on the node."""

    source: Line = Field(alias="from")
    """A path on your machine, relative to the project."""
    to: Line
    """A path on the node, relative to the user's home. A final `/` keeps the file's name."""
    mode: Mode | None = None
    """By default that of the file that it replaces, else 644, or 755 for a program. A file that
    only you can read stays so."""


def _by_variable(value: Any) -> Any:
    if isinstance(value, str):
        value = by_commas(value)
    if not isinstance(value, list):
        return value
    return {str(name).upper().replace("-", "_").replace(".", "_"): name for name in value}


NamedSecrets = Annotated[
    dict[VariableName, Name],
    BeforeValidator(
        _by_variable, json_schema_input_type=dict[VariableName, Name] | list[str] | str
    ),
]


class Step(Section):
    """A step of your own: a shell script alone, or a mapping with `run`, `python` or `upload`."""

    SHORT_FOR = "run"

    run: StepScript | None = None
    """A script for bash, which stops at the first command that fails."""
    python: StepScript | None = None
    """A script for the node's Python."""
    upload: Upload | None = None
    """Files to copy. A script in the same step runs after that, and again when they change."""
    check: StepScript | None = None
    """A script that succeeds when the step's work is there. It also runs in every preview."""
    remove: StepScript | None = None
    """A script that undoes the step when it leaves the stack."""
    sudo: bool = False
    """Run as root."""
    env: Environment = {}
    """Environment variables."""
    secrets: NamedSecrets = {}
    """Names from `gpunode:secrets`, each passed as an environment variable in capitals. Or a
    mapping from a variable's name to a secret's name."""
    after: Names = []
    """Steps and engines that come first."""

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not (self.run or self.python or self.upload):
            raise ValueError("does nothing; add run, python or upload")
        if self.run and self.python:
            raise ValueError("has both run and python; make two steps of it")
        return self


StepEntry = Annotated[Step, also_written_as(Step | str)]
Steps = Annotated[
    dict[Name, StepEntry],
    at_most(
        MOST_STEPS, "steps", "join them in fewer scripts, and upload folders, not single files"
    ),
]
