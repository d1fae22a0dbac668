"""What is too large is refused with its key and the way round, and what just fits is not."""

import json

import pytest

from gpunode.spec.agents import MOST_TEMPLATE_CHARACTERS
from gpunode.spec.loading import config_size
from gpunode.spec.loading.problems import SpecError
from gpunode.spec.router import MOST_CLIENTS
from gpunode.spec.steps import MOST_SCRIPT_BYTES, MOST_STEPS
from tests.support.plans import plan


def group(**keys):
    return {"groups": {"g": {"machine": "local", **keys}}}


def steps(count):
    return {f"s{number}": "true" for number in range(count)}


def script(size):
    return group(steps={"s": {"run": "#" * size}})


def clients(count):
    return group() | {"clients": [f"c{number}" for number in range(count)]}


@pytest.mark.parametrize(
    ("stack_of", "most", "key", "way_round"),
    [
        (script, MOST_SCRIPT_BYTES, "groups.g.steps.s.run", "an upload"),
        (lambda count: group(steps=steps(count)), MOST_STEPS, "groups.g.steps", "fewer"),
        (clients, MOST_CLIENTS, "clients", "share one"),
    ],
    ids=["script", "steps", "clients"],
)
def test_each_limit_is_where_the_manual_says(stack_of, most, key, way_round):
    assert plan(**stack_of(most)).nodes
    with pytest.raises(SpecError) as raised:
        plan(**stack_of(most + 1))
    [problem] = raised.value.problems
    assert problem.startswith(f"gpunode:{key}: has {most + 1:,} ") and way_round in problem


def test_all_nodes_steps_count_together():
    with pytest.raises(SpecError, match=r"gpunode:groups: has 5,100 steps .* split the stack"):
        plan(**group(count=51, steps=steps(100)))


def test_an_agents_file_is_no_way_to_fill_the_state(tmp_path):
    (tmp_path / "big").write_text("x" * (MOST_TEMPLATE_CHARACTERS + 1))
    agent = {"binary": {"path": "sleep"}, "files": {"a": {"from": "big"}}}
    with pytest.raises(SpecError, match=r"agents.a.files.a.*: big has more than .* upload"):
        plan(**group(agents={"a": agent}), folder=tmp_path)


def test_the_configurations_size_is_that_of_pulumis_json():
    assert config_size.size({"a:b": json.dumps("é>\n", ensure_ascii=False)}) == len(
        r'{"a:b":"\"é\u003e\\n\""}'.encode()
    )


def test_a_configuration_that_pulumi_cannot_pass_on_names_its_bulk():
    def stack(size):
        return group(steps={"big": "#" * 90_000, "other": "#" * size})

    assert not plan(**stack(10_000)).warnings
    [warning] = plan(**stack(30_000)).warnings
    with pytest.raises(SpecError) as raised:
        plan(**stack(50_000))
    for text in (warning, *raised.value.problems):
        assert text.startswith("gpunode:groups.g.steps.big: ") and "upload" in text
