"""Records the intent to rent before anything is rented, so that no machine can bill unseen.

Deleting a claim deletes every machine that carries its token, even one that a killed `up` left.
"""

import json

import pulumi

from dynamic_providers._shared import cloud
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds.errors import CloudError
from gpunode.clouds.lifecycle import removal
from gpunode.state.rental import Rental
from gpunode.state.resources.base import dump
from gpunode.state.resources.machine import ClaimInputs, ClaimProperties, rental_of


class ClaimLifecycle(cloud.RentingLifecycle[ClaimInputs, ClaimProperties]):
    OUTPUTS = ("account",)
    COMPARED = REPLACED_BY = ("provider", "place", "token")
    NOT_REPLACEABLE = "the node's machine"

    def identity(self, props: ClaimInputs) -> str:
        return json.dumps([props["provider"], props["place"], str(props["token"])], sort_keys=True)

    def check(self, olds: ClaimInputs | None, news: ClaimInputs) -> None:
        super().check(olds, news)
        rental = rental_of(news)
        this_run().staying_volumes.add(f"{rental.first_name}/data")
        if rental.is_disposable:
            this_run().disposable_volumes.add(f"{rental.first_name}/boot")
        if not olds or (olds["provider"], olds["place"]) != (news["provider"], news["place"]):
            return
        before, now = (props["context"].get("account") for props in (olds, news))
        if before and before != now:
            raise CloudError(
                f"the credentials lead to {now}, and the node is in {before}; use that account's, "
                "or write the machine's cloud and region to move it"
            )

    def create(self, news: ClaimInputs) -> ClaimProperties:
        return {**news, "account": cloud.of(news).account()}

    def delete(self, olds: ClaimProperties) -> None:
        chosen = this_run().chosen.get(olds["token"])
        if chosen and cloud.of(chosen) is cloud.of(olds):
            return  # another region of one account, whose list has the node's new machine too
        found = cloud.of(olds)
        found.expect_account(olds["account"])
        try:
            removal.sweep(found, olds["token"], ResourceLog(olds))
        except CloudError as error:
            raise CloudError(f"{error}. {removal.still_billing(found, olds['token'])}") from None
        found.cleanup(rental_of(olds), olds["token"])
        this_run().swept.add((olds["provider"], olds["token"]))


LIFECYCLE = ClaimLifecycle()


class Claim(StoredResource, module="gpunode", name="Claim"):
    token: pulumi.Output[str]
    account: pulumi.Output[str]

    def __init__(
        self,
        rental: Rental,
        token: pulumi.Input[str],
        obstacle: pulumi.Input[str],
        opts: pulumi.ResourceOptions | None = None,
        expected_account: str | None = None,
    ) -> None:
        inputs: ClaimInputs = {
            "title": f"{rental.node}: claim",
            "provider": rental.provider,
            "place": rental.place,
            "token": later(token),
            "context": {
                "rental": dump(rental, exclude={"load"}),
                "obstacle": later(obstacle),
                "account": expected_account,
            },
        }
        super().__init__(LIFECYCLE, f"{rental.node}/claim", inputs, opts, rental.node)
