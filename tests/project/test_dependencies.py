"""pyproject.toml allows the releases that the tests run with, and none that may break them."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from gpunode.common.params.router import REQUIREMENTS
from tests.support.stacks import REPOSITORY

WITH_PRIVATE_USES = ("paramiko", "pulumi")
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
ALLOWED = {found.name: found.specifier for found in map(Requirement, PROJECT["dependencies"])}


def locked(file):
    pins = map(Requirement, (REPOSITORY / file).read_text().splitlines())
    return {pin.name: Version(next(iter(pin.specifier)).version) for pin in pins}


@pytest.mark.parametrize("name", ALLOWED)
def test_the_range_holds_the_locked_release_and_no_older_minor_one(name):
    tested = locked("requirements.txt")[name]
    assert tested in ALLOWED[name]
    [oldest] = (Version(bound.version) for bound in ALLOWED[name] if bound.operator == ">=")
    assert (oldest.major, oldest.minor) == (tested.major, tested.minor)


@pytest.mark.parametrize("name", ALLOWED)
def test_the_range_ends_before_a_release_that_may_break_us(name):
    tested = locked("requirements.txt")[name]
    if name in WITH_PRIVATE_USES or tested.major == 0:
        assert f"{tested.major}.{tested.minor + 1}" not in ALLOWED[name]
    assert f"{tested.major + 1}" not in ALLOWED[name]


def test_the_development_tools_keep_the_locked_releases():
    ours, tools = locked("requirements.txt"), locked("requirements-dev.txt")
    assert {name: tools[name] for name in ours if name in tools}.items() <= ours.items()


def test_a_nodes_router_gets_the_locked_releases_by_their_hashes():
    entries = (REPOSITORY / REQUIREMENTS).read_text().replace("\\\n", "").splitlines()
    assert all(" --hash=sha256:" in entry for entry in entries)
    pins = (Requirement(entry.partition(" --hash")[0]) for entry in entries)
    theirs = {pin.name: Version(next(iter(pin.specifier)).version) for pin in pins}
    assert "aiohttp" in theirs and theirs.items() <= locked("requirements.txt").items()
