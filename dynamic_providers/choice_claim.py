"""Lists every cloud that a node's Choice may ask, before any of them is asked.

Deleting it deletes the node's machines on all of them, even one that a killed `up` left.
"""

import pulumi

from dynamic_providers._shared import cloud
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds.alternatives import claims
from gpunode.clouds.errors import CloudError
from gpunode.clouds.lifecycle import removal
from gpunode.plan.nodes import NodePlan
from gpunode.state.rental import Rental
from gpunode.state.resources.base import dump, load
from gpunode.state.resources.choice import (
    ChoiceClaimInputs,
    ChoiceClaimProperties,
    CloudClaim,
    Survey,
)


def _stored(news: ChoiceClaimInputs, survey: Survey) -> ChoiceClaimProperties:
    return {**news, **survey, "context": {"urn": news["context"].get("urn", "")}}


def _is_known_to_be_clear(olds: ChoiceClaimProperties, claim: CloudClaim) -> bool:
    """Says whether the resources that were deleted before this one have seen to that cloud."""
    run, token, provider = this_run(), olds["token"], claim["provider"]
    if (chosen := run.decided.get((token, olds["round"]))) is None:
        return False
    return provider != chosen or (provider, token) in run.swept


def _sweep(claim: CloudClaim, token: str, is_clear: bool, report: ResourceLog) -> None:
    found, rental = claims.cloud_of(claim, cloud.connect), load(Rental, claim["rental"])
    if is_clear:  # only a machine that was listed minutes late could still be there
        claims.clear(found, token, 0, report)
    else:
        removal.sweep(found, token, report)
    if not (is_clear or (claim["provider"], token) in this_run().swept):
        claims.drop_volume(found, claim, report)
        found.cleanup(rental, token)


class ChoiceClaimLifecycle(Lifecycle[ChoiceClaimInputs, ChoiceClaimProperties]):
    OUTPUTS = ("claims", "refusals", "tied")
    COMPARED = ("round", "volume")
    NOT_REPLACEABLE = "the node's machine"

    def create(self, news: ChoiceClaimInputs) -> ChoiceClaimProperties:
        context = news["context"]
        entries = {entry: load(Rental, its) for entry, its in context.get("entries", {}).items()}
        carried, volume_ids = context.get("carried", []), context.get("volume_ids", {})
        return _stored(news, claims.survey(entries, carried, volume_ids, cloud.connect))

    def update(self, olds: ChoiceClaimProperties, news: ChoiceClaimInputs) -> ChoiceClaimProperties:
        if olds["round"] != news["round"]:
            return self.create(news)
        # The node's volume has been edited, so what the claims say of it is out of date.
        kept = [claim | {"owns_volume": False} for claim in olds["claims"]]
        return _stored(news, {"claims": kept, "refusals": {}, "tied": []})

    def delete(self, olds: ChoiceClaimProperties) -> None:
        report, failures = ResourceLog(olds), []
        for claim in olds["claims"]:
            is_clear = _is_known_to_be_clear(olds, claim)
            try:
                _sweep(claim, olds["token"], is_clear, report)
            except CloudError as error:
                if is_clear:
                    report.warn(f"passing over a cloud on which the node has no machine: {error}")
                else:
                    failures.append(error.message)
        if failures:
            raise CloudError(
                f"{'; '.join(failures)}. A machine may be left billing there. If the cloud's "
                f"console shows none, run pulumi state delete '{olds['context'].get('urn')}'"
            )


LIFECYCLE = ChoiceClaimLifecycle()


def _carried(plan: NodePlan) -> list[CloudClaim]:
    """Returns the clouds that earlier runs may have asked for a machine which nothing records."""
    assert plan.round and plan.rental
    if not (old := plan.past):
        return []
    volume = plan.rental.volume and dump(plan.rental.volume)
    found = [
        claim
        | {"was_asked": True}
        | {"owns_volume": claim["owns_volume"] and claim["rental"].get("volume") == volume}
        for claim in old.loose_claims
    ]
    if plan.round.candidates and old.rental:
        others = [claim for claim in found if claim is not claims.claim_for(found, old.rental)]
        return [*others, claims.new_claim(old.rental, old.account, False, was_asked=True)]
    return found


def inputs_of(plan: NodePlan, token: pulumi.Input[str]) -> ChoiceClaimInputs:
    assert plan.round and plan.rental
    volume = plan.rental.volume
    inputs: ChoiceClaimInputs = {
        "title": f"{plan.name}: claim on its alternatives",
        "token": later(token),
        "round": plan.round.number,
        "volume": [volume.name, volume.keep] if volume else [],
        "context": {},
    }
    if plan.round.is_due:
        rentals = {str(entry): plan.entries[entry].rental for entry in plan.round.candidates}
        inputs["context"] = {
            "entries": {e: dump(its, exclude={"load"}) for e, its in rentals.items() if its},
            "carried": _carried(plan),
            "volume_ids": plan.past.volume_ids if plan.past else {},
        }
    return inputs


class ChoiceClaim(StoredResource, module="gpunode", name="ChoiceClaim"):
    token: pulumi.Output[str]
    round: pulumi.Output[int]

    def __init__(
        self, plan: NodePlan, token: pulumi.Input[str], opts: pulumi.ResourceOptions
    ) -> None:
        name = f"{plan.name}/choice-claim"
        super().__init__(LIFECYCLE, name, inputs_of(plan, token), opts, plan.name)

    @property
    def outputs(self) -> dict[str, pulumi.Output[object]]:
        """Returns what a Choice needs to know of it."""
        return {key: getattr(self, key) for key in ("token", "round", *LIFECYCLE.OUTPUTS)}
