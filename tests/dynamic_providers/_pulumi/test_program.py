"""The private parts of Pulumi's SDK that a program uses. Each runs in a process of its own,
since the SDK keeps its settings and its event loop for good."""

import json
import os
import subprocess
import sys

from pulumi import dynamic

from dynamic_providers._pulumi import config

_START = """
import asyncio, pulumi
from dynamic_providers._pulumi import config, config_copy, values, waiting
asyncio.set_event_loop(asyncio.new_event_loop())
declared = []

class Mocks(pulumi.runtime.Mocks):
    def new_resource(self, args):
        declared.append(args)
        return args.name, {}

    def call(self, args):
        return {}

pulumi.runtime.set_mocks(Mocks(), preview=True)
"""


def run(script, **variables):
    environment = os.environ | {name: json.dumps(value) for name, value in variables.items()}
    subprocess.run([sys.executable, "-c", _START + script], env=environment, check=True)


def test_a_provider_lists_its_configuration():
    assert config.of_provider(dynamic.Config({"a:b": "c"}, "lab")) == {"a:b": "c"}


def test_a_program_lists_its_configuration_and_its_limit():
    script = """
pulumi.runtime.set_all_config({"lab:hidden": "2"}, ["lab:hidden"])  # as the language host does
assert config.of_program() == {"lab:open": "1", "lab:hidden": "2"}
assert config.is_secret("lab:hidden") and not config.is_secret("lab:open")
assert config_copy.provider() is None
for given, limit in ((7, 7), (-1, None)):
    pulumi.runtime.configure(pulumi.runtime.Settings("lab", "dev", parallel=given))
    assert config.parallel_limit() == limit
"""
    run(script, PULUMI_CONFIG={"lab:open": "1"})


def test_a_url_with_a_query_gets_the_default_provider_declared():
    script = """
values.wait_for(values.value_of(config_copy.provider().urn))
[provider] = declared
assert (provider.typ, provider.name) == ("pulumi:providers:pulumi-python", "default")
assert pulumi.runtime.rpc.is_rpc_secret(provider.inputs["gpunode:groups"])
"""
    run(script, PULUMI_CONFIG={"gpunode:groups": '{"url": "https://a.invalid/?signature=1"}'})


def test_values_can_be_looked_into():
    run("""
known = pulumi.Output.from_input(3)
unknown = pulumi.CustomResource("a:b:C", "c", {"out": None}).out
assert [values.wait_for(values.is_known(o)) for o in (known, unknown)] == [True, False]
assert [values.wait_for(values.value_of(o)) for o in (known, unknown)] == [3, None]
rpc = pulumi.runtime.rpc
assert values.is_unknown(rpc.deserialize_property(rpc.UNKNOWN, True))
assert not values.is_unknown(rpc.deserialize_property("text", True))

class Thing(pulumi.dynamic.Resource, module="gpunode", name="Thing"):
    pass

assert values.type_token(Thing) == "pulumi-python:dynamic/gpunode:Thing"
""")


def test_the_sdk_awaits_the_added_call():
    run("""
async def program():
    before = asyncio.all_tasks()
    waiting.wait_in_linear_time()
    [call] = asyncio.all_tasks() - before
    manager = pulumi.runtime.settings._get_rpc_manager()
    assert call in manager.rpcs
    await pulumi.runtime.stack.wait_for_rpcs()
    assert call.done() and not manager.rpcs

values.wait_for(program())
""")


def test_only_the_resources_in_the_block_lose_their_stack_traces():
    script = """
from pulumi.runtime import resource
from dynamic_providers._pulumi import stack_traces
lengths, position = [], resource._get_source_position
resource._get_source_position = lambda trace: lengths.append(len(trace.frames)) or position(trace)

class Part(pulumi.ComponentResource):
    def __init__(self, name):
        super().__init__("lab:index:Part", name)

with stack_traces.left_out():
    Part("ours")
Part("theirs")
assert [bool(length) for length in lengths] == [False, True], lengths
"""
    run(script)
