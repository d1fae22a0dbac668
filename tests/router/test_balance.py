import math

from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.models.ollama_names import plain_name, same_name
from gpunode.router.nodes.balance import choose

LOADS = st.dictionaries(st.sampled_from("abcdefg"), st.integers(0, 50), min_size=1)


@given(st.lists(st.binary(max_size=1), max_size=200), st.integers(1, 7))
def test_no_replica_gets_over_a_quarter_more_than_the_mean(conversations, count):
    loads = dict.fromkeys("abcdefg"[:count], 0)
    for started, conversation in enumerate(conversations, 1):
        loads[choose(loads, conversation)] += 1
        assert max(loads.values()) <= math.ceil(1.25 * started / count)


@given(st.binary(), st.sampled_from("abcd"), st.integers(0, 9))
def test_a_replica_that_leaves_moves_only_its_own_conversations(conversation, leaving, load):
    before = choose(dict.fromkeys("abcd", load), conversation)
    after = choose(dict.fromkeys("abcd".replace(leaving, ""), load), conversation)
    assert before in (after, leaving)


@given(LOADS)
def test_any_other_request_goes_to_the_least_load(loads):
    assert loads[choose(loads, None)] == min(loads.values())


def test_names_are_the_same_exactly_when_ollama_says_so():
    starts = [
        "",
        "library/",
        "registry.ollama.ai/library/",
        "me/",
        "http://host:1/me/",
        "host:1/me/",
    ]
    names = [start + end for start in starts for end in ("smol", "Smol:latest", "smol:1b")]
    for one in names:
        assert [plain_name(one) == plain_name(n) for n in names] == [
            same_name(one, n) for n in names
        ]
