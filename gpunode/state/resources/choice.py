"""The properties of the two resources that come before the machine of a node with alternatives.

Each `up` that chooses for a node is one round. The ChoiceClaim stores the round's number before any
cloud is asked, and the Choice stores it once all clouds but the chosen one are known to be clear.
"""

from typing import NotRequired, TypedDict

from gpunode.state.rental import Rental
from gpunode.state.resources.base import Context, Dump, Inputs
from gpunode.state.resources.machine import ClaimProperties, MachineInputs, MachineProperties
from gpunode.state.resources.step import InCloud


class CloudClaim(InCloud):
    """One cloud that may have a machine of the node's."""

    account: str
    rental: Dump[Rental]
    owns_volume: bool  # the node's volume was not there before, so one of that name is new
    was_asked: bool  # by an earlier run, whose machine may show late


class ChoiceClaimContext(Context, total=False):
    entries: dict[str, Dump[Rental]]  # those that may be tried, by their index in the list
    carried: list[CloudClaim]  # of earlier runs
    volume_ids: dict[str, str]  # by provider, as far as the state knows them


class ChoiceClaimInputs(Inputs):
    token: str
    round: int
    volume: list[str | bool]  # its name and `keep`, if the node has one
    context: ChoiceClaimContext


class Survey(TypedDict):
    """What the clouds said when they were claimed."""

    claims: list[CloudClaim]
    refusals: dict[str, str]  # by entry: why its cloud is not claimed
    tied: list[str]  # the entries that can have the node's volume, if that exists


class ChoiceClaimProperties(ChoiceClaimInputs, Survey):
    pass


class ChoiceMember(Survey):
    """One node that a Choice rents for. Only a cluster's has several."""

    token: str
    round: int  # its ChoiceClaim's
    wanted_round: int  # another if `--target` has skipped that
    machines: dict[str, MachineInputs]  # by entry, without the token, the account and the key
    staying: str  # the cloud's id of a machine that is to be left alone
    kept_on: str  # the provider on which its disks are to be left alone
    leaving: NotRequired[MachineProperties | None]  # a machine that no entry describes


class ChoiceContext(Context, total=False):
    members: list[ChoiceMember]
    private_key: str
    decided: "Decision"  # by the Choice of its cluster's first node


class ChoiceInputs(Inputs):
    token: str
    round: int
    context: ChoiceContext


class Decision(TypedDict):
    entry: str  # its index; empty if none was chosen
    provider: str
    failure: str  # why no entry could be rented


class ChoiceProperties(ChoiceInputs):
    decision: Decision


def loose_claims(
    claim: ChoiceClaimProperties | None, choice: ChoiceProperties | None, own_round: int
) -> list[CloudClaim]:
    """Returns the clouds that may have a machine which the node's own Claim does not cover.

    `own_round` is that Claim's. Only an `up` that was cut short leaves any.
    """
    if not claim:
        return []
    if not choice or choice["round"] != claim["round"]:
        return claim["claims"]
    if own_round == claim["round"]:
        return []
    return [one for one in claim["claims"] if one["provider"] == choice["decision"]["provider"]]


def as_claim(cloud: CloudClaim, claim: ChoiceClaimProperties) -> ClaimProperties:
    """Returns the properties that a node's own Claim would have on that cloud."""
    return {
        "title": claim["title"],
        "provider": cloud["provider"],
        "place": cloud["place"],
        "account": cloud["account"],
        "token": claim["token"],
        "context": {"rental": cloud["rental"]},
    }
