"""The intent to rent, in the state beforehand. Deleting it deletes all that has its token."""

import pulumi

from dynamic_providers import cloud, runtime
from dynamic_providers.resource import StoredResource
from gpunode.clouds import removal
from gpunode.clouds.errors import CloudError
from gpunode.node import Json
from gpunode.plan.rental import Rental


class ClaimLifecycle(cloud.RentingLifecycle):
    OUTPUTS = ("account",)
    COMPARED = REPLACED_BY = ("provider", "place", "token")

    def create(self, news: Json) -> Json:
        return {"account": cloud.connect(news["provider"]).account()}

    def delete(self, olds: Json) -> None:
        found = cloud.connect(olds["provider"])
        found.expect_account(olds["account"])
        try:
            removal.sweep(found, olds["token"], runtime.Row(olds))
        except CloudError as error:
            raise CloudError(f"{error}. {removal.still_billing(found, olds['token'])}") from None
        found.tidy(cloud.rental_of(olds), olds["token"])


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
    ) -> None:
        inputs = {
            "provider": rental.provider,
            "place": rental.place,
            "token": token,
            "context": {"rental": rental.model_dump(exclude={"models"}), "obstacle": obstacle},
        }
        super().__init__(LIFECYCLE, f"{rental.node}/claim", f"{rental.node}: claim", inputs, opts)
