"""What a stack's nodes will cost, before anything is rented."""

from dataclasses import dataclass, field

from gpunode.clouds import Connect
from gpunode.clouds.base import Cloud, Instance
from gpunode.clouds.capabilities import (
    SupportsAvailability,
    SupportsPrices,
    SupportsValidation,
    price_of,
    why_it_cannot_park,
)
from gpunode.clouds.errors import CloudError, InvalidRequest, blaming
from gpunode.clouds.pricing import budget, expiry
from gpunode.clouds.pricing.suitable import remarks, suitable
from gpunode.state import notices
from gpunode.state.parking import Event, Phase
from gpunode.state.rental import Rental, dollars

UNKNOWN_TOKEN = "0" * 16  # stands for a stack's in its first preview, when nothing carries it


@dataclass
class Forecast:
    # Of the nodes whose price is known. A pool's nodes count as running.
    prices: dict[str, float] = field(default_factory=dict)
    present: dict[str, float] = field(default_factory=dict)  # of those that have a machine now
    obstacles: dict[str, str] = field(default_factory=dict)  # why a group could not rent now
    choices: dict[str, str] = field(default_factory=dict)  # where the models chose the machine
    warnings: list[str] = field(default_factory=list)
    parked_prices: dict[str, float] = field(default_factory=dict)  # where the cloud tells
    parked: list[str] = field(default_factory=list)  # the nodes that will be
    resumed: dict[str, str] = field(default_factory=dict)  # those that wake, and what that means
    clouds: dict[Cloud, list[Rental]] = field(default_factory=dict)  # those that answered


def _is_in_a_pool(rental: Rental) -> bool:
    """Says whether the router may wake the node at any time, so that it is priced as running."""
    return rental.parking.is_scaled and not rental.parking.is_wanted


def _current(cloud: Cloud, rental: Rental, stack_token: str) -> Instance | None:
    wanted = (rental.token_in(stack_token), rental.shape_id)
    return next((instance for instance in cloud.instances(60) if instance.mark == wanted), None)


def _next_price(cloud: Cloud, instance: Instance, rental: Rental, result: Forecast) -> float:
    """Returns what an existing machine will bill after the `up`, and notes what happens to it."""
    parking = rental.parking
    if parking.is_planned and (reason := why_it_cannot_park(cloud, instance)):
        others = "scale and budgets" if parking.is_scaled or parking.budget else "parking"
        raise InvalidRequest(f"{reason}; do without {others}, and write then: destroy in limits")
    is_parked = Phase.RUNNING.after(Event.found(instance.is_parked)).after(parking.event).is_parked
    if in_a_pool := _is_in_a_pool(rental):
        is_parked = False
    price = 0.0
    if isinstance(cloud, SupportsPrices):
        price = cloud.price_if(instance, rental, is_parked)
        if cloud.tells_prices:
            result.parked_prices[rental.node] = cloud.price_if(instance, rental, is_parked=True)
    if is_parked:
        result.parked.append(rental.node)
    elif instance.is_parked and not in_a_pool:
        rate = f" at {dollars(price)} an hour" if rental.has_price else ""
        result.resumed[rental.node] = f"billing resumes{rate}, and it is tested again"
    if expiry.is_near(instance.ends) or (instance.ends and is_parked and not instance.is_parked):
        result.warnings.append(f"{rental.node}: {expiry.notice(cloud, instance.ends)}")
    is_down = instance.state in ("stopped", "broken") and not is_parked
    if is_down and in_a_pool and instance.is_parked:
        return price  # the router wakes it, and never replaces it
    if is_down and rental.replaces_if_taken and not rental.machine.disks_outlive_machines():
        result.warnings.append(notices.disk_at_risk(rental.node))
    return price


def _obstacle(rental: Rental, stack_token: str, connect: Connect) -> str | None:
    """Says why a machine that bills nothing could not be replaced, if so."""
    try:
        cloud = connect(rental.provider, rental.place)
        present = cloud.carrying(rental.token_in(stack_token), 60)
        is_replaced = any(i.mark and i.mark.shape != rental.shape_id for i in present)
        if is_replaced and isinstance(cloud, SupportsAvailability):
            cloud.expect_available(rental)
    except CloudError as error:
        return error.message
    return None


def _validate(rentals: dict[Cloud, list[Rental]], stack_token: str) -> None:
    """Checks each account's rentals together: two places may lead to one account's quota."""
    accounts: dict[tuple[str, str], tuple[SupportsValidation, list[Rental]]] = {}
    for cloud, its in rentals.items():
        if isinstance(cloud, SupportsValidation):
            accounts.setdefault((cloud.TITLE, cloud.account()), (cloud, []))[1].extend(its)
    for validator, its in accounts.values():
        validator.validate(its, stack_token)


def forecast(rentals: list[Rental], stack_token: str | None, connect: Connect) -> Forecast:
    """Prices each node, and raises InvalidRequest for what cannot be rented as it is written.

    A cloud that does not answer is only a warning, since renting checks the caps again.
    """
    result, taken, rents = Forecast(), set[tuple[str, str]](), False
    token, reached = stack_token or UNKNOWN_TOKEN, result.clouds
    for rental in (rental for rental in rentals if rental.group not in result.obstacles):
        if not rental.bills:
            if obstacle := _obstacle(rental, token, connect):
                result.obstacles[rental.group] = obstacle
            continue
        try:
            with blaming(rental.group):
                cloud = connect(rental.provider, rental.place)
                if stack_token and (found := cloud.carrying(rental.token_in(token), 60)):
                    result.present[rental.node] = sum(price_of(cloud, one) for one in found)
                if stack_token and (instance := _current(cloud, rental, token)):
                    price = _next_price(cloud, instance, rental, result)
                else:
                    offers = suitable(cloud.offers(rental), rental)
                    offers = [o for o in offers if (rental.provider, o.id) not in taken]
                    offer = budget.within_cap(offers, rental)[0]
                    rents = rents or rental.parking.intent.may_rent
                    taken |= {(rental.provider, offer.id)} if offer.host else set()
                    price = offer.usd_per_hour if rental.parking.intent.may_rent else 0
                    if cloud.tells_prices:
                        result.parked_prices[rental.node] = offer.parked_usd_per_hour
                    said = [f"{rental.group}: {found}" for found in remarks(offer, rental)]
                    result.warnings += [text for text in said if text not in result.warnings]
                    if expiry.is_near(offer.ends):
                        notice = expiry.notice(cloud, offer.ends)
                        ending = f"{offer.text} is the best offer, but {notice}"
                        result.warnings.append(f"{rental.node}: {ending}")
                    if rental.is_sized_by_models:
                        result.choices[rental.group] = offer.text
        except InvalidRequest:
            raise
        except CloudError as error:
            result.obstacles[rental.group] = error.message
            result.warnings.append(f"{rental.group}: no price is known: {error}")
            continue
        result.prices[rental.node] = round(price, 6)
        reached.setdefault(cloud, []).append(rental)
    _validate(reached, token)
    cap = rentals[0].stack_cap if rentals else None
    try:
        budget.expect_within_stack_cap(sum(result.prices.values()), cap)
    except InvalidRequest as error:
        if rents or result.resumed or any(r.bills and _is_in_a_pool(r) for r in rentals):
            raise
        result.warnings.append(str(error))
    return result
