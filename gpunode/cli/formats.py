"""Writes the variables of `gpunode env` for a shell, for an editor or as JSON."""

import enum
import json
import re
import shlex
from collections.abc import Mapping

_POWERSHELL_QUOTE = re.compile("['\u2018-\u201b]")  # it takes the curly ones for quotes too


class Format(enum.StrEnum):
    SH = "sh"
    POWERSHELL = "powershell"
    TEXT = "text"
    JSON = "json"


def _for_powershell(value: str) -> str:
    return "'" + _POWERSHELL_QUOTE.sub(r"\g<0>\g<0>", value) + "'"


def render(variables: Mapping[str, str], form: Format) -> str:
    if form is Format.JSON:
        return json.dumps(variables, indent=2)
    if form is Format.SH:
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    elif form is Format.POWERSHELL:
        lines = [f"$env:{name} = {_for_powershell(value)}" for name, value in variables.items()]
    else:
        width = max(map(len, variables), default=0)
        lines = [f"{name:<{width}}  {value}" for name, value in variables.items()]
    return "\n".join(lines)
