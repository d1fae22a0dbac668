# ruff: noqa: E501  (the tables have one case a line)
import functools
import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpunode.plan.environment import Environment
from gpunode.plan.fleet import plan_fleet
from gpunode.spec.addresses import parse_destination
from gpunode.spec.loading.problems import SpecError
from tests.support.plans import node, plan
from tests.support.stacks import REPOSITORY
from tools import reference

EXAMPLES = [REPOSITORY / "Pulumi.dev.yaml", *sorted(REPOSITORY.glob("examples/*.yaml"))]


def problems(text, **keys):
    with pytest.raises(SpecError) as raised:
        plan({"g": {"machine": "local", **yaml.safe_load(text)}}, **keys)
    return raised.value.problems


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("modelsDir: /m\nengines: ollama", "models_dir: /m\nengines: {ollama: {}}"),
        ("Models-Dir: ' /m '\nengines: [ollama]", "models_dir: /m\nengines: {ollama: }"),
        ("machine: {Provider: LOCAL}\ncount: '1'\nrole:", "count: 1"),
        ("machine: \uff4cocal", "machine: local"),
        ("timeouts: {step: 1h30m}", "timeouts: {step: 90 minutes}"),
        ("engines: {e: {type: Llama.cpp, models: a/b}}", "engines: {e: {type: llamacpp, model: {hf: a/b, name: a/b}}}"),
        ("engines: {ollama: {model: {hf: 'https://huggingface.co/a/b/'}}}", "engines: {ollama: {model: {hf: a/b}}}"),
        ("engines: {llamacpp: {model: a/b, args: -t 1}}", "engines: {llamacpp: {model: a/b, args: [-t, 1]}}"),
        ("engines: {ollama: {device: GPU, gpu_ids: '0, 1'}}", "engines: {ollama: {device: gpu, gpu_ids: [0, 1]}}"),
        ('steps: {s: "a\\r\\nb"}', 'steps: {s: {run: "a\\nb"}}'),
        ("vars: {A: 1, B: true, C: }\nsteps: {s: x}", "steps: {s: {run: x, env: {A: '1', B: 'true', C: ''}}}"),
    ],
)  # fmt: skip
def test_other_spellings_mean_the_same(written, meant):
    assert node(**yaml.safe_load(written)) == node(**yaml.safe_load(meant))


@pytest.mark.parametrize(
    ("written", "path", "said"),
    [
        ("cuont: 2", "cuont", "did you mean count?"),
        ("count: true", "count", "whole number"),
        ("count: 251", "count", "250 or less"),
        ("models_dir: /a\nmodelsDir: /b", "modelsDir", "written twice"),
        ("models_dir: models", "models_dir", "starts with / or ~/"),
        ("machine: {provider: shh}", "machine", "did you mean ssh?"),
        ("machine: {provider: ssh}", "machine.hosts", "is missing"),
        ("machine: {provider: ssh, hosts: {a: -oProxyCommand=x}}", "machine.hosts.a.address", "no SSH"),
        ("machine: {provider: ssh, hosts: {a: x, b: 'u@X:22'}}", "machine.hosts.b", "same host as a"),
        ("machine: {provider: ssh, hosts: a}\ncount: 2", "count", "remove count"),
        ("timeouts: {step: 30}", "timeouts.step", "give it a unit"),
        ("preflight: {ignore: gpus}", "preflight.ignore[0]", "did you mean gpu?"),
        ("access: {routes: '/a b'}", "access.routes[0]", "no route"),
        ("engines: {coder: {}}", "engines.coder.type", "ollama, llamacpp"),
        ("engines: {ollama: {version: 0.2}}", "engines.ollama.version", "quote it"),
        ("engines: {ollama: {install: source}}", "engines.ollama.install", "use release or conda"),
        ("engines: {ollama: {env: {OLLAMA_HOST: x}}}", "engines.ollama.env.OLLAMA_HOST", "loopback"),
        ("engines: {ollama: {model: {url: 'http://a/b'}}}", "engines.ollama.model", "no sha256"),
        ("engines: {ollama: {url: 'http://u:p@a/'}}", "engines.ollama.url", "holds a login"),
        ("engines: {ollama: {models: [{hf: a/m}, {hf: b/m}]}}", "engines.ollama.models[1]", "two models"),
        ("engines: {llamacpp: {}}", "engines.llamacpp.model", "needs a model"),
        ("engines: {llamacpp: {model: a/b, args: --host=0.0.0.0}}", "engines.llamacpp.args[0]", "loopback"),
        ("engines: {ollama: {engine_port: 8000}}\naccess: {port: 8000}", "engines.ollama.engine_port", "both"),
        ("steps: {s: {check: x}}", "steps.s", "does nothing"),
        ("steps: {s: {run: x, python: y}}", "steps.s", "two steps"),
        ("steps: {s: {run: x, sudo: true}}", "steps.s.sudo", "has no sudo"),
        ("steps: {s: {run: x, after: bse}}", "steps.s.after", "did you mean base?"),
        ("steps: {a: {run: x, after: b}, b: {run: x, after: a}}", "steps", "wait for each other"),
        ("steps: {s: {run: x, secrets: key}}", "steps.s.secrets.KEY", "pulumi config set --secret"),
        ("steps: {s: {upload: {from: absent, to: x}}}", "steps.s.upload.from", "No such file"),
        ("steps: {s: {upload: {from: ., to: x, mode: 644}}}", "steps.s.upload.mode", "quote it"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_key_and_the_fix(written, path, said):
    [problem] = problems(written)
    assert problem.startswith(f"gpunode:groups.g.{path}: ") and said in problem


def test_a_broken_group_does_not_hide_the_problems_of_another():
    groups = {"a": {"machine": 1}, "b": {"machine": "local", "engines": "llamacpp"}}
    with pytest.raises(SpecError, match="3 problems"):
        plan(groups, client="x")


def test_a_secret_inside_groups_is_refused_and_not_shown():
    config = {"gpunode:groups": json.dumps({"g": {"machine": "local", "role": ["hunter2"]}})}
    with pytest.raises(SpecError, match="move it to gpunode:secrets") as raised:
        plan_fleet(config, ["gpunode:groups"], Environment("p", "s", REPOSITORY, {}))
    assert "hunter2" not in str(raised.value)


WORDS = """machine provider hosts address engines ollama llamacpp model models hf url install path
    steps run after env vars secrets access port routes timeouts step count args gpu_ids ssh x"""
KEYS = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=3), VALUES)
def test_any_input_is_planned_or_refused_in_words(group, clients):
    try:
        planned = plan({"g": {"machine": "local", **group}}, clients=clients)
    except SpecError as error:
        assert all(problem.startswith("gpunode:") for problem in error.problems)
    else:
        assert planned.clients


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpu", (None, "gpu", None)),
        ("ssh://ada@10.0.0.1:2222", ("ada", "10.0.0.1", 2222)),
        ("ada@corp@gpu", ("ada@corp", "gpu", None)),
        ("ada@2001:db8::1", ("ada", "2001:db8::1", None)),
        ("[2001:db8::1]:22", (None, "2001:db8::1", 22)),
    ],
)
def test_destinations(text, parts):
    assert parse_destination(text) == parts


@functools.cache
def editor():
    """Makes and checks the schema once, which takes far longer than to use it."""
    kind = jsonschema.validators.validator_for(schema := reference.editor_schema())
    kind.check_schema(schema)
    return kind(schema)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_fit_the_schema_and_can_be_planned(path):
    content = yaml.safe_load(path.read_text())
    editor().validate(content)
    keys = {key.removeprefix("gpunode:"): value for key, value in content["config"].items()}
    assert plan(**keys, folder=REPOSITORY, secrets={"sudo": "x", "registry_token": "y"}).nodes


def test_the_schema_flags_a_misspelt_key():
    content = {"config": {"gpunode:groups": {"g": {"machine": "local", "cuont": 1}}}}
    with pytest.raises(jsonschema.ValidationError, match="cuont"):
        editor().validate(content)


def test_a_stale_reference_fails_the_check(tmp_path):
    reference.main([], tmp_path)
    reference.main(["--check"], tmp_path)
    (tmp_path / "configuration.md").write_text("old")
    with pytest.raises(SystemExit, match="out of date"):
        reference.main(["--check"], tmp_path)
