"""Each client implements exactly the capabilities that its model declares to the plan."""

import importlib.util
import inspect

import pytest

from gpunode import clouds
from gpunode.clouds import capabilities
from gpunode.spec.providers import registry
from tests.toy_cloud.client import Toy

CLIENTS = {name: clouds.kind_of(name) for name in registry.CLOUDS} | {"toy": Toy}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_can_do_what_its_model_declares_and_no_more(name):
    client, spec = CLIENTS[name], CLIENTS[name].SPEC
    has_own_components = importlib.util.find_spec(f"components.machines.{name}")
    declared = {
        capabilities.SupportsParking: spec.CAN_PARK,
        capabilities.SupportsFirewall: spec.HAS_FIREWALL and not has_own_components,
        capabilities.SupportsVolumes: spec.HAS_VOLUMES,
        capabilities.SupportsPrices: bool(spec.PRICES),
        capabilities.SupportsSelfStop: bool(spec.NODE_KEY),
        capabilities.SupportsRouterKeys: bool(spec.NODE_KEY) and spec.CAN_PARK,
    }
    assert {capability: issubclass(client, capability) for capability in declared} == declared
    assert not inspect.isabstract(client)


@pytest.mark.parametrize("name", registry.CLOUDS)
def test_a_model_is_its_clients_and_names_only_keys_that_it_has(name):
    spec = registry.spec_of(name)
    assert CLIENTS[name].SPEC is spec
    assert spec.NAMING_KEYS | spec.NARROWING_KEYS <= spec.SHAPE
    assert {*spec.PLACE, *spec.SHAPE, *spec.NEVER_BLANK} <= spec.model_fields.keys()
    assert spec.BOOT_VOLUME_KEYS - {"volume"} <= spec.model_fields.keys()
    assert (spec.PRICES == "from_user") == ("usd_per_hour" in spec.model_fields)
