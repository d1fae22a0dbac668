"""What a stack's nodes will cost, before anything is rented."""

from dataclasses import dataclass, field

from gpunode.clouds import Connect, budget
from gpunode.clouds.base import Cloud
from gpunode.clouds.errors import CloudError, Unfit, blaming
from gpunode.clouds.suitable import remarks, suitable
from gpunode.plan.rental import Rental, node_token

UNKNOWN_TOKEN = "0" * 16  # stands for a stack's in its first preview, when nothing carries it


@dataclass
class Forecast:
    prices: dict[str, float] = field(default_factory=dict)  # of the nodes whose price is known
    obstacles: dict[str, str] = field(default_factory=dict)  # why a group could not rent now
    choices: dict[str, str] = field(default_factory=dict)  # where the models chose the machine
    warnings: list[str] = field(default_factory=list)


def _current_price(cloud: Cloud, rental: Rental, stack_token: str) -> float | None:
    wanted = (node_token(stack_token, rental.node), rental.shape_id)
    prices = (cloud.price(i) for i in cloud.instances(60) if i.mark == wanted)
    return next((rental.machine.get("usd_per_hour", price) for price in prices), None)


def _obstacle(rental: Rental, stack_token: str, connect: Connect) -> str | None:
    """Why a machine that bills nothing could not be replaced."""
    try:
        cloud = connect(rental.provider, rental.place)
        present = cloud.carrying(node_token(stack_token, rental.node), 60)
        if any(i.mark and i.mark.shape != rental.shape_id for i in present):
            cloud.expect_available(rental)
    except CloudError as error:
        return error.message
    return None


def _vet(rentals: dict[Cloud, list[Rental]], stack_token: str) -> None:
    """Two spellings may lead to one account, whose quota they share."""
    accounts: dict[tuple[str, str], tuple[Cloud, list[Rental]]] = {}
    for cloud, its in rentals.items():
        if type(cloud).vet is not Cloud.vet:
            accounts.setdefault((cloud.TITLE, cloud.account()), (cloud, []))[1].extend(its)
    for cloud, its in accounts.values():
        cloud.vet(its, stack_token)


def forecast(rentals: list[Rental], stack_token: str | None, connect: Connect) -> Forecast:
    """Raises Unfit. A cloud that cannot say is only a warning: renting checks the caps again."""
    result, taken, rents = Forecast(), set[tuple[str, str]](), False
    token, reached = stack_token or UNKNOWN_TOKEN, dict[Cloud, list[Rental]]()
    for rental in (rental for rental in rentals if rental.group not in result.obstacles):
        if not rental.bills:
            if obstacle := _obstacle(rental, token, connect):
                result.obstacles[rental.group] = obstacle
            continue
        try:
            with blaming(rental.group):
                cloud = connect(rental.provider, rental.place)
                price = _current_price(cloud, rental, token) if stack_token else None
                if price is None:
                    offers = suitable(cloud.offers(rental), rental)
                    offers = [o for o in offers if (rental.provider, o.id) not in taken]
                    offer, rents = budget.within_cap(offers, rental)[0], True
                    taken |= {(rental.provider, offer.id)} if offer.host else set()
                    price = offer.usd_per_hour
                    said = [f"{rental.group}: {found}" for found in remarks(offer, rental)]
                    result.warnings += [text for text in said if text not in result.warnings]
                    if rental.is_sized_by_models:
                        result.choices[rental.group] = offer.text
        except Unfit:
            raise
        except CloudError as error:
            result.obstacles[rental.group] = error.message
            result.warnings.append(f"{rental.group}: no price is known: {error}")
            continue
        result.prices[rental.node] = round(price, 6)
        reached.setdefault(cloud, []).append(rental)
    _vet(reached, token)
    try:
        budget.expect_within_stack_cap(sum(result.prices.values()), rentals[0].stack_cap)
    except Unfit as error:
        if rents:
            raise
        result.warnings.append(str(error))
    return result
