"""Narrows offers to those whose GPUs and disk can serve a node's models."""

from gpunode.clouds.base import Offer
from gpunode.clouds.errors import Unfit
from gpunode.plan import fit
from gpunode.plan.gpus import is_older
from gpunode.plan.rental import Rental


def remarks(offer: Offer, rental: Rental) -> list[fit.Verdict]:
    """All that is not plainly fine."""
    found = list(fit.judge(rental.load.demands, offer.gpus.as_facts() if offer.gpus else []))
    if (
        offer.gpus
        and rental.needs_gpu
        and is_older(offer.gpus.capability, rental.oldest_capability)
    ):
        text = f"the {offer.gpus.name} has compute capability {offer.gpus.capability}"
        found.insert(0, fit.Verdict("fail", text, f"the engine needs {rental.oldest_capability}"))
    if offer.disk_gb and not (rental.volume or rental.has_models_dir):
        found += fit.judge_disk(
            rental.load.model_bytes, offer.disk_gb * fit.GIB, "its disk", "add a volume"
        )
    return [verdict for verdict in found if verdict.level != "ok"]


def suitable(offers: list[Offer], rental: Rental) -> list[Offer]:
    """Raises Unfit if there are offers, and none will do."""
    judged = [(offer, remarks(offer, rental)) for offer in offers]
    possible = [offer for offer, found in judged if all(v.level != "fail" for v in found)]
    if offers and not possible:
        offer, found = max(
            judged, key=lambda one: ((g := one[0].gpus) and g.number * g.memory_mib) or 0
        )
        raise Unfit(f"{offer.text} will not do: {next(v for v in found if v.level == 'fail')}")
    roomy = [offer for offer, found in judged if not found]
    return roomy if roomy and rental.is_sized_by_models else possible
