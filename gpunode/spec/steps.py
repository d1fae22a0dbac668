"""The user's own steps."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpunode.spec.base import Section
from gpunode.spec.sizes import MOST_STEPS, at_most, short_enough
from gpunode.spec.values import (
    Environment,
    Line,
    Mode,
    Name,
    Names,
    Script,
    VariableName,
    also_written_as,
    by_commas,
)

StepScript = Annotated[Script, AfterValidator(short_enough)]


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
