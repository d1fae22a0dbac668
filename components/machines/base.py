"""What Provisioning needs to know of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pulumi


@dataclass(frozen=True)
class Machine:
    id: pulumi.Input[str]  # when it changes, the host key is pinned anew and all steps run again
    login: Mapping[str, pulumi.Input[Any]] = field(repr=False)  # keys of gpunode.plan.login.Login
