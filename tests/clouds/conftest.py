"""The lifecycles against the simulators, without Pulumi or hosts, on a clock that only pretends."""

import os
import runpy
from unittest import mock

import pytest

from dynamic_providers._shared import draining
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode import clouds
from gpunode.clouds import pace
from gpunode.clouds.lifecycle import first_login
from gpunode.clouds.pricing import budget
from gpunode.spec.providers import registry
from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.toy import REGISTRATION, Toy
from tests.simulators.vast import Vast


class Clock:
    def __init__(self):
        self.seconds = 1000.0

    def now(self):
        self.seconds += 1e-6
        return self.seconds

    def sleep(self, seconds):
        self.seconds += max(seconds, 0)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pace, "now", clock.now)
    monkeypatch.setattr(pace, "sleep", clock.sleep)
    monkeypatch.setattr(clouds, "_clouds", {})
    monkeypatch.setattr(budget, "_promised", {})
    return clock


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """All that Pulumi would have shown."""
    lines = []
    monkeypatch.setattr(
        ResourceLog, "_show", lambda row, severity, text, ephemeral: lines.append(text)
    )
    return lines


@pytest.fixture(autouse=True)
def drained(monkeypatch):
    """The address of each machine that was to be drained. Nothing of ours is there to log in to."""
    addresses = []
    monkeypatch.setattr(
        draining, "rented_machine", lambda login, _: addresses.append(login.address)
    )
    return addresses


def _simulated(kind, clock, monkeypatch):
    with kind(clock=clock.now) as simulator, mock.patch.dict(os.environ, simulator.environment):

        def log_in(address, order):
            is_planted = simulator.log_in(address, order)
            return first_login._lasting_key(order).public if is_planted else "ssh-ed25519 own"

        monkeypatch.setattr(first_login, "_try", log_in)
        yield simulator


@pytest.fixture
def hyperstack(clock, monkeypatch):
    yield from _simulated(Hyperstack, clock, monkeypatch)


@pytest.fixture
def vast(clock, monkeypatch):
    yield from _simulated(Vast, clock, monkeypatch)


@pytest.fixture
def lambda_cloud(clock, monkeypatch):
    yield from _simulated(Lambda, clock, monkeypatch)


@pytest.fixture
def runpod(clock, monkeypatch):
    yield from _simulated(RunPod, clock, monkeypatch)


@pytest.fixture
def toy(clock, monkeypatch):
    monkeypatch.setattr(registry, "CLOUDS", dict(registry.CLOUDS))
    runpy.run_path(REGISTRATION / "sitecustomize.py")
    yield from _simulated(Toy, clock, monkeypatch)


@pytest.fixture(params=["hyperstack", "vast"])
def cloud(request):
    simulator = request.getfixturevalue(request.param)
    simulator.name = request.param
    return simulator
