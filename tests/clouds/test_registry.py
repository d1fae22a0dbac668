"""Shared code learns of the clouds from the registry alone."""

import ast
import re
import sys

import pytest

from gpunode.spec.providers import registry
from tests.support import assets
from tests.support.stacks import REPOSITORY

SOURCES = [
    path.relative_to(REPOSITORY)
    for package in ("components", "dynamic_providers", "gpunode")
    for path in (REPOSITORY / package).rglob("*")
    if path.suffix in (".py", ".yaml", ".yml") and path.name != "registry.py"
]
# Docker is also a program that a node may have, whichever cloud it is on.
ON_NODES = ("gpunode/node/", "gpunode/common/", "gpunode/preflight/", "gpunode/plan/engines/")
NO_KEYWORD = r"(?!(?-i:lambda)( [^:'\"]*)?: )lambda"


def code_of(text, suffix):
    """The file without its comments and docstrings, which may tell of any cloud."""
    if suffix != ".py":
        return re.sub(r"#.*", "", text)
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_only_pythons_keyword_does_not_name_lambda():
    for code in ("f(lambda: 1)", "f(lambda one, *two: 1)"):
        assert not re.search(NO_KEYWORD, code, re.IGNORECASE)
    for code in ("{'lambda': 1}", "'Lambda: no'", "f'lambda:{id}'", "if lambda_cloud: pass"):
        assert re.search(NO_KEYWORD, code, re.IGNORECASE)


@pytest.mark.parametrize("name", registry.CLOUDS)
def test_only_a_clouds_own_files_name_it(name):
    pattern, others = NO_KEYWORD if name == "lambda" else name, ()
    if name == "docker":
        pattern, others = r"(?-i:'docker')|providers\.docker|DockerMachine", ON_NODES
    naming = {
        path.as_posix()
        for path in SOURCES
        if name in (text := (REPOSITORY / path).read_text()).lower()  # to parse few files
        and re.search(pattern, code_of(text, path.suffix), re.IGNORECASE)
    }
    assert f"{registry.CLOUDS[name].spec.replace('.', '/')}.py" in naming
    assert {path for path in naming if name not in path and not path.startswith(others)} == set()


def imported_by(script, *arguments):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {script}"
    return assets.run(sys.executable, "-c", script, *arguments, cwd=REPOSITORY).split()


def test_help_names_the_clouds_and_imports_none():
    words = imported_by("from gpunode.cli import main; main()", "init", "--help")
    assert set(registry.CLOUDS) <= {word.strip(",.") for word in words}
    assert not {"gpunode.spec.providers.rented", "gpunode.clouds"} & set(words)


def test_a_plan_and_its_forecast_import_only_the_client_in_use():
    script = (
        "import gpunode.plan.fleet, gpunode.clouds.pricing.cost_summary;"
        "gpunode.clouds.kind_of('vast')"
    )
    packages = {entry.package for entry in registry.CLOUDS.values()}
    assert packages & set(imported_by(script)) == {"gpunode.clouds.providers.vast"}
