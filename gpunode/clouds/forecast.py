"""What a stack's nodes will cost, before anything is rented."""

from dataclasses import dataclass, field

from gpunode.clouds import Connect, budget
from gpunode.clouds.base import Cloud
from gpunode.clouds.errors import CloudError, Unfit
from gpunode.plan.rental import Rental, node_token


@dataclass
class Forecast:
    prices: dict[str, float] = field(default_factory=dict)  # of the nodes whose price is known
    obstacles: dict[str, str] = field(default_factory=dict)  # why a group could not rent now
    warnings: list[str] = field(default_factory=list)


def _current_price(cloud: Cloud, rental: Rental, stack_token: str | None) -> float | None:
    if not stack_token:
        return None
    wanted = (node_token(stack_token, rental.node), rental.shape_id)
    return next((cloud.price(i) for i in cloud.instances(60) if i.mark == wanted), None)


def forecast(rentals: list[Rental], stack_token: str | None, connect: Connect) -> Forecast:
    """Raises Unfit. A cloud that cannot say is only a warning: renting checks the caps again."""
    result, taken, rents = Forecast(), set[tuple[str, str]](), False
    for rental in (rental for rental in rentals if rental.group not in result.obstacles):
        try:
            cloud = connect(rental.provider)
            if (price := _current_price(cloud, rental, stack_token)) is None:
                offers = [o for o in cloud.offers(rental) if (rental.provider, o.id) not in taken]
                offer, rents = budget.within_cap(offers, rental)[0], True
                taken |= {(rental.provider, offer.id)} if offer.host else set()
                price = offer.usd_per_hour
            result.prices[rental.node] = round(price, 6)
        except Unfit as error:
            raise Unfit(f"gpunode:groups.{rental.group}.machine: {error}") from None
        except CloudError as error:
            result.obstacles[rental.group] = error.message
            result.warnings.append(f"{rental.group}: no price is known: {error}")
    try:
        budget.expect_within_stack_cap(sum(result.prices.values()), rentals[0].stack_cap)
    except Unfit as error:
        if rents:
            raise
        result.warnings.append(str(error))
    return result
