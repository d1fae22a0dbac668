"""What the real previews of tests/stacks/test_review.py do not reach."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gpunode.cli.review import markdown, nodes, others
from gpunode.cli.review.differences import Addresses, differences
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.preview import UNKNOWN, Message, Preview, Resource
from gpunode.cli.review.summary import Review, summarize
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


@pytest.mark.parametrize(
    ("engine", "before", "after", "verb"),
    [
        ("ollama", {"model": "a"}, {"model": "b"}, Verb.CHANGED),
        ("ollama", {"model": "a"}, {"model": "a", "context": 512}, Verb.RESTARTED),
        (
            "llamacpp",
            {"model": {"hf": "x/a"}},
            {"model": {"hf": "x/a", "file": "b"}},
            Verb.RESTARTED,
        ),
    ],
)
def test_only_what_restarts_an_engine_is_called_a_restart(engine, before, after, verb):
    name = f"serve.{engine}"
    old, new = (
        {"kind": "serve", "name": name, "params": params(node(engines={engine: keys}), name)}
        for keys in (before, after)
    )
    [effect] = nodes.effects([Resource("Step", name, "update", old, new)], WRITTEN)
    assert effect.verb is verb


def test_a_host_that_has_parked_itself_has_not_drifted():
    host = {"machine": "gpu", "login": {}, "context": {"wakes": True}}
    step = {"kind": "serve", "name": "serve.ollama", "params": {}, "condition": "in place"}
    stopped = Resource("Step", "", "update", step | {"condition": "it is down"}, step, node="gpu")
    for is_parked, verb in {True: Verb.STARTED, False: Verb.REPAIRED}.items():
        found = Resource("Host", "", "update", host, host, {"parked": is_parked}, "gpu")
        review = summarize(Preview([found, stopped], [], {}, False), lambda *_: [])
        assert [effect.verb for effect in review.nodes["gpu"]] == [verb]
        assert review.has_drifted != is_parked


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
