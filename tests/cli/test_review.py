"""What the real previews of tests/stacks/usage/test_review.py do not reach."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gpunode.cli.review import markdown, nodes, others
from gpunode.cli.review.differences import Addresses, differences
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.preview import Message, Preview
from gpunode.cli.review.resources import NODE, UNKNOWN, Resource
from gpunode.cli.review.summary import Review, summarize
from gpunode.state import notices
from tests.support.plans import node, params

WRITTEN = Addresses({"gpunode:allow_from": '["self", "203.0.113.70"]'})
RULE = "openstack:networking/secGroupRule:SecGroupRule"
MARKUP = st.lists(
    st.sampled_from([*"`*_[]()<>|#@!\\\n &~$", "```", "<img src=x>", "www.x.com", "\n\n", "a"])
).map("".join)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (["203.0.113.7/32"], ["198.51.100.1/32"], ([], [])),
        (["10.0.0.1"], ["10.0.0.2", "10.0.0.0/8"], (["10.0.0.0/8"], [])),
        (["1.1.1.1/32"], ["2.2.2.2/32", "203.0.113.70/32"], (["203.0.113.70/32"], [])),
        (["1.1.1.1/32", "2.2.2.2/32"], ["3.3.3.3/32"], ([], ["1.1.1.1/32", "2.2.2.2/32"])),
        (["1.1.1.1/32", "2.2.2.2/32"], ["2.2.2.2/32"], ([], ["1.1.1.1/32"])),
    ],
)
def test_only_the_runners_address_is_noise(old, new, told):
    assert WRITTEN.changes(old, new) == told


def test_so_it_is_in_openstacks_rules():
    ops = {"1.1.1.1/32": "delete", "2.2.2.2/32": "create", "0.0.0.0/0": "create"}
    rules = [Resource(RULE, f"rig/group-chat/tcp/22 from {a}", op) for a, op in ops.items()]
    [effect] = others.effects(rules, WRITTEN)
    assert effect.details == ("+chat/tcp/22 from 0.0.0.0/0",)


def test_a_port_that_opens_is_shown():
    old = {"opened": [["tcp", "1.1.1.1/32", 8443, 8443]]}
    new = {"opened": [["tcp", "2.2.2.2/32", 8443, 8443], ["tcp", "0.0.0.0/0", 80, 80]]}
    [effect] = others.effects([Resource("Firewall", "n/firewall", "update", old, new)], WRITTEN)
    assert effect.details == ("opened: +tcp 0.0.0.0/0 80 80",)


def test_free_text_and_urls_are_named_and_not_shown():
    old = {"env": {"KEY": "old"}, "args": ["a"], "install": {"url": "x"}, "context": 1, "port": 1}
    new = {"env": {"KEY": "new"}, "args": ["b"], "install": {"url": "https://u:p@h"}}
    found = differences(old, new | {"context": 2, "port": UNKNOWN}, WRITTEN)
    assert list(found) == ["args", "context: 1 → 2", "env", "install.url"]
    warning = Message("warning", "https://ada:pw@hub.test/m?token=t fails", None)
    assert summarize(Preview([], [warning], {}, False), None).warnings == [
        "https://hub.test/m fails"
    ]


def serve_step(engine, keys):
    name = f"serve.{engine}"
    inputs = {"title": "gpu", "kind": "serve", "name": name, "revision": 1, "condition": "in place"}
    return inputs | {"params": params(node(engines={engine: keys}), name)}


def by_url(file, digit, **keys):
    url = f"https://models.test/private/{file}?signature={digit}"
    return {"model": {"url": url, "sha256": digit * 64, **keys}}


def versions(old, new, **keys):
    return ({"model": "x/a", "version": version, **keys} for version in (old, new))


@pytest.mark.parametrize(
    ("engine", "before", "after", "restarts", "details"),
    [
        ("ollama", {"model": "a"}, {"model": "b"}, False, "models: a → b"),
        ("ollama", {"model": "a"}, {"model": "a", "context": 512}, True, "context: 8192 → 512"),
        (
            "ollama",
            *versions("0.20.7", "0.24.0", install="conda"),
            True,
            "version: 0.20.7 → 0.24.0",
        ),
        ("llamacpp", *versions("b1", "2"), True, "version: b1 → b2"),
        ("vllm", *versions("0.1.0", "0.2.0", device="gpu"), True, "version: 0.1.0 → 0.2.0"),
        (
            "sglang",
            {"model": "x/a", "device": "gpu", "image": "ours:1"},
            {"model": "x/a", "device": "gpu", "image": "ours:2", "revision": "v2"},
            True,
            "revision of x/a: unset → v2, image: ours:1 → ours:2",
        ),
        (
            "llamacpp",
            {"model": "x/a:Q4_0", "version": "1"},
            {"model": "x/a:Q8_0", "install": {"path": "/bin/server"}},
            True,
            "file of x/a: Q4_0 → Q8_0, install: release → /bin/server, version: b1 → unset",
        ),
        (
            "llamacpp",
            by_url("a.gguf", "a", name="m"),
            by_url("b.gguf", "b", name="m"),
            True,
            f"file of m: a.gguf → b.gguf, sha256 of m: {'a' * 12} → {'b' * 12}, url of m",
        ),
        (
            "llamacpp",
            by_url("a.gguf", "a"),
            {"model": {"hf": "x/b", "file": "b.gguf"}},
            True,
            "models: a (a.gguf) → b (x/b b.gguf)",
        ),
    ],
)
def test_an_engines_change_is_told_in_the_stack_files_words(
    engine, before, after, restarts, details
):
    verb = Verb.RESTARTED if restarts else Verb.CHANGED
    name = f"serve.{engine}"
    old, new = (serve_step(engine, keys) for keys in (before, after))
    [effect] = nodes.effects([Resource("Step", name, "update", old, new)], WRITTEN)
    assert (effect.verb, ", ".join(effect.details)) == (verb, details)


def test_a_host_that_has_parked_itself_has_not_drifted():
    host = {"machine": "gpu", "login": {}, "owner": {"node": "gpu"}, "context": {"wakes": True}}
    step = serve_step("ollama", {"model": "a"})
    stopped = Resource("Step", "", "update", step | {"condition": "it is down"}, step, node="gpu")
    for is_parked, verb in {True: Verb.STARTED, False: Verb.REPAIRED}.items():
        found = Resource("Host", "", "update", host, host, {"parked": is_parked}, "gpu")
        review = summarize(Preview([found, stopped], [], {}, False), lambda *_: [])
        assert [effect.verb for effect in review.nodes["gpu"]] == [verb]
        assert review.has_drifted != is_parked


def test_a_pools_parked_node_is_started_only_for_a_change():
    context = {"wakes": False, "is_scaled": True, "on_demand": True}
    host = {"machine": "gpu", "login": {}, "owner": {"node": "gpu"}, "context": context}
    parked = Resource("Host", "", "same", host, host, {"parked": True})
    old, new = (serve_step("ollama", {"model": model}) for model in "ab")
    assert nodes.effects([parked, Resource("Step", "", "same", old, old)], WRITTEN) == []
    found = nodes.effects([parked, Resource("Step", "", "update", old, new)], WRITTEN)
    assert [effect.verb for effect in found] == [Verb.STARTED, Verb.CHANGED]


def told_of_router(old, new):
    def side(keys):
        usual = {"local_port": 20001, "hold": 600, "cors": [], "clients": {"ann@x.org": {}}}
        return None if keys is None else usual | keys

    op = "create" if old is None else "delete" if new is None else "update"
    ann, own, chat = {"client": "ann@x.org"}, {"client": "_router"}, {"group": "chat"}
    resources = [
        Resource("Router", "fleet/router", op, side(old), side(new)),
        Resource("ApiKey", "fleet/ann@x.org", "same", ann, ann),
        Resource("ApiKey", "fleet/_router", op.replace("update", "same"), own, own),
        Resource(NODE.name, "chat-0", "same", None, None, chat, "chat-0", chat, is_component=True),
    ]
    text = markdown.render("dev", summarize(Preview(resources, [], {}, False), None))
    return [line.removeprefix("- ") for line in text.splitlines() if line.startswith("- ")]


def test_the_router_comes_moves_and_goes():
    assert told_of_router(None, {}) == ["**Created:** the router, on your machine"]
    assert told_of_router({}, {"node": "edge"})[0] == (
        "**Clients must change:** the router moves, so export the profiles again: "
        "`your machine → edge`"
    )
    assert told_of_router({}, None) == [
        "**Clients must change:** the router goes, so its URL ends: `url`"
    ]


def test_a_clients_first_limits_take_it_off_the_nodes():
    limits = {"concurrent": 4, "expires": 1803859200}
    assert told_of_router({}, {"clients": {"ann@x.org": limits}}) == [
        "**Clients must change:** `ann@x.org` gets limits, so only the router takes its key",
        "**Changed:** the limits of `ann@x.org`: `concurrent: unset → 4`, "
        "`expires: unset → 2027-03-01 UTC`",
    ]


def test_a_pool_comes_changes_and_goes():
    scale = {"min": 0, "target": 2, "up_after": 60, "down_after": 900, "schedule": []}
    nights = {"days": [0, 4, 5, 6], "start": 1320, "end": 360, "zone": "UTC", "min": 1}
    before, after = ({"scales": {"chat": s}} for s in (scale, scale | {"schedule": [nights]}))
    assert told_of_router({}, before) == [
        "**Changed:** the router parks and wakes chat: `min: 0`, `target: 2`, `up_after: 1m`, "
        "`down_after: 15m`, `schedule: none`",
        "**Clients must change:** only the router reaches chat: `endpoints.chat`",
    ]
    assert told_of_router(before, after) == [
        "**Changed:** the scale of chat: `schedule: none → fri-mon 22:00-06:00 UTC min 1`"
    ]
    assert told_of_router(after, {}) == ["**Changed:** the router no longer parks and wakes chat"]


def test_a_budget_is_told_in_the_stack_files_words():
    inputs = {"title": "gpu", "kind": "limits", "name": "limits", "revision": 1}
    old, new = (
        inputs | {"params": params(node(limits={"hours_per_day": hours}), "limits")}
        for hours in (8, 10)
    )
    [effect] = nodes.effects([Resource("Step", "limits", "update", old, new)], WRITTEN)
    assert effect.details == ("hours_per_day: 8 → 10",)


def test_a_pool_is_priced_at_count_and_at_min_whatever_runs():
    price = {"usd_per_hour": {"chat": 3}, "context": {"unknown": [], "at_min": {"chat": 1.04}}}
    review = summarize(Preview([Resource("Price", "", "same", price, price)], [], {}, False), None)
    assert (
        "No changes. The stack costs **$3.00 an hour** (no change). That is with `chat` at "
        "`count`; at `scale.min` it costs **$1.04 an hour**."
    ) in markdown.render("dev", review)


def test_a_resume_that_may_lose_a_disk_is_a_headline():
    text = notices.disk_at_risk("spot-0")
    review = summarize(Preview([], [Message("warning", text, None)], {}, False), None)
    assert "**Data may be lost** on `spot-0`." in markdown.render("dev", review)


def test_a_silent_host_is_no_warning_but_a_wrong_host_key_is():
    texts = [f"a: host: gpu {notices.NO_ANSWER}", "b: host: the host key is not the pinned one"]
    messages = [Message("warning", text, None) for text in texts]
    assert summarize(Preview([], messages, {}, False), None).warnings == texts[1:]


@given(MARKUP, MARKUP, MARKUP)
def test_text_stays_text(subject, detail, warning):
    review = Review({"n": [Effect(Verb.CHANGED, subject, (f"x{detail}",))]}, warnings=[warning])
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown.render("dev", review))
    assert [b.type for b in blocks if b.nesting >= 0 and b.type != "inline"] == [
        *("heading_open", "heading_open", "fence", "heading_open"),
        *("bullet_list_open", "list_item_open", "paragraph_open"),
    ]
    parts = [part for block in blocks for part in block.children or []]
    assert {part.type for part in parts} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not set("@#.<$") & set("".join(p.content for p in parts if p.type == "text"))


def test_a_long_review_fits_a_comment_and_keeps_the_losses():
    nodes = {f"n{i}": [Effect(Verb.CHANGED, "it", (str(i) * 300,))] for i in range(250)}
    nodes["n249"] = [Effect(Verb.LOSES, "its disk")]
    text = markdown.render("dev", Review(nodes))
    assert len(text) < 65_000 and "**Loses data:** its disk" in text and "too long" in text
