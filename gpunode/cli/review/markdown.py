"""Writes a review as GitHub's Markdown. All that a user or a cloud has written stays text."""

import re
from collections.abc import Iterator, Sequence

from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.summary import Review
from gpunode.state.rental import dollars

LONGEST = 60_000  # GitHub takes comments of 65,536 characters
_MOST_NAMES = 12
_LONGEST_BLOCK = 10_000
_CUT = "*The rest is too long for a comment. See `pulumi preview`.*"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}"


def _prose(text: str) -> str:
    """Quotes each word that has more than letters, since it may be markup, a mention or a link."""
    words = re.findall(r"(\S+?)([,;]?)(?:\s+|$)", text)
    is_plain = re.compile(r"[A-Za-z0-9'-]+").fullmatch
    return " ".join((word if is_plain(word) else _code(word)) + end for word, end in words)


def _block(texts: Sequence[str]) -> str:
    text = "\n".join(texts)
    if len(text) > _LONGEST_BLOCK:
        text = f"{text[:_LONGEST_BLOCK]}\n..."
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _names(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    more = len(names) - most
    return ", ".join(map(_code, names[:most])) + f" and {more} more" * (more > 0)


def _change(before: float, after: float) -> str:
    change = round(after - before, 4)
    return f"{'up' if change > 0 else 'down'} {dollars(abs(change))}" if change else "no change"


def _list(effects: Sequence[Effect]) -> str:
    return "\n".join(
        f"- **{effect.verb}:** {_prose(effect.subject)}"
        + f": {', '.join(map(_code, effect.details))}" * bool(effect.details)
        for effect in effects
    )


def _headlines(review: Review) -> Iterator[str]:
    if names := review.nodes_with(Verb.LOSES):
        yield f"**Data is lost** on {_names(names)}."
    if names := review.nodes_with(Verb.MAY_LOSE):
        yield f"**Data may be lost** on {_names(names)}."
    if names := review.nodes_with(Verb.UNDONE):
        yield f"**A step's `remove` runs** on {_names(names)}."
    if review.nodes_with(Verb.MOVED) or any(e.verb is Verb.MOVED for e in review.stack):
        yield "**Clients must change.**"
    if names := review.nodes_with(Verb.RESUMED):
        yield f"**Billing resumes** for {_names(names)}."
    if not review.nodes and not review.stack:
        yield "No changes."
    if review.prices:
        before, after = map(sum, zip(*review.prices.values(), strict=True))
        yield f"The stack costs **{dollars(after)} an hour** ({_change(before, after)})."
        if review.surcharge:
            most = dollars(after + review.surcharge)
            yield f"If each new node gets its dearest entry, it costs **{most} an hour**."
    if review.at_min:
        afterwards = {group: after for group, (_, after) in review.prices.items()}
        least = dollars(sum((afterwards | review.at_min).values()))
        pools = _names(sorted(review.at_min))
        yield f"That is with {pools} at `count`; at `scale.min` it costs **{least} an hour**."
    if review.unpriced:
        yield f"No price is known for {_names(review.unpriced)}."


def _prices(review: Review) -> str:
    rows = [
        f"| {_code(group)} | {dollars(before)} | {dollars(after)} | {_change(before, after)} |"
        for group, (before, after) in review.prices.items()
    ]
    return "\n".join(["| Group | An hour, now | Afterwards | |", "|---|--:|--:|---|", *rows])


def _parts(stack: str, review: Review) -> Iterator[str]:
    yield f"## gpunode: {_code(stack)}"
    if review.errors:
        yield f"**The preview fails.**\n\n{_block(review.errors)}"
    elif headlines := " ".join(_headlines(review)):
        yield headlines
    if len(review.prices) > 1 and any(len(set(pair)) > 1 for pair in review.prices.values()):
        yield _prices(review)
    if review.warnings:
        yield f"### Warnings\n\n{_block(review.warnings)}"
    if review.choices:
        lines = [f"{group}: {line}" for group, its in review.choices.items() for line in its]
        yield f"### Alternatives\n\n{_block(lines)}"
    alike: dict[tuple[Effect, ...], list[str]] = {}
    for name, effects in review.nodes.items():
        alike.setdefault(tuple(effects), []).append(name)
    for shared in sorted(alike, key=lambda effects: effects[0].verb.rank):
        yield f"### {_names(alike[shared], len(alike[shared]))}\n\n{_list(shared)}"
    if review.stack:
        yield f"### The stack\n\n{_list(review.stack)}"
    if review.unseen:
        yield f"*No login to {_names(review.unseen)}, so changes made there by hand do not show.*"


def render(stack: str, review: Review) -> str:
    text = ""
    for part in _parts(stack, review):
        if len(text) + len(part) > LONGEST:
            return f"{text}{_CUT}\n"
        text += f"{part}\n\n"
    return text[:-1]
