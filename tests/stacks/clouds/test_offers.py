"""From `gpunode offers --model` to a preview, with the real commands. No machine is rented."""

import contextlib
import json

import yaml

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support import shapes


def test_the_printed_list_passes_the_preview(stack, downloads):
    model = next(iter(shapes.MODELS))
    shapes.publish(downloads)
    with contextlib.ExitStack() as running:
        clouds = [running.enter_context(kind()) for kind in (Hyperstack, Lambda, RunPod, Vast)]
        for cloud in clouds:
            stack.environment |= cloud.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        stack.set_secret("runpod_api_key", stack.environment.pop("RUNPOD_API_KEY"))

        elsewhere = stack.gpunode("offers", "--model", model, cwd=stack.folder.parent)
        assert "runpod: not asked, since RUNPOD_API_KEY is not set" in elsewhere
        text = stack.gpunode("offers", "--model", model, "--context", "32768")
        group = yaml.safe_load(text[text.index("# Paste") :])
        providers = [entry["provider"] for entry in group["machine"]]
        assert providers == ["runpod", "vast", "hyperstack", "lambda"]

        preview = stack.configure({"chat": group | {"limits": False}}).preview().text
        assert "machine[0] on RunPod: 1x RTX A5000" in preview and "passed over" not in preview
        listed = json.loads(stack.gpunode("offers", "--json"))["chat"]
        assert {o["entry"]: o["provider"] for o in listed} == dict(enumerate(providers))
        assert not any(cloud.leftovers() for cloud in clouds)
