"""The records in which a cloud's model describes it to code that imports no client."""

from collections.abc import Hashable
from typing import Literal, NamedTuple


class ApiKey(NamedTuple):
    """Says where a cloud's API key is read from."""

    name: str  # of the secret at the top of a stack file, without `gpunode:`
    variable: str  # of the environment, which wins over the stack file
    note: str = ""  # for the reference


class CredentialsFile(NamedTuple):
    """Describes a file of credentials, which a CI workflow writes from one of its secrets."""

    name: str
    secret: str
    variable: str  # tells the client where the file is


class Plugin(NamedTuple):
    """Describes a Pulumi package whose resources make some parts of a cloud's machines."""

    namespace: str  # of its keys in a stack file, which the client reads too
    secrets: tuple[str, ...]  # those of its keys that should be encrypted
    # The type tokens of the resources that `gpunode review` puts in its own words.
    firewall_rule: str
    volume: str


class NodeKey(NamedTuple):
    """Describes the credential with which a node parks or destroys itself."""

    scope: Literal["own", "account"]  # whether it opens one machine, or the whole account
    description: str  # for a preview
    can_start: bool = True  # false where only the account's key starts a parked machine


class BootVolume(NamedTuple):
    """The volume that a machine boots from, where that outlives the machine."""

    size_gb: int
    keep: bool
    made_for: tuple[str | None, ...]  # a change in these takes another volume


class Holding(NamedTuple):
    """Something of a cloud's that a node uses. All nodes that use it must give the same value."""

    key: str  # of the machine, at which a clash is reported
    thing: Hashable
    value: object
    refusal: str  # `{node}` and `{group}` stand for the first node that uses it
