"""What a pod runs at each start, and the calls by which it ends its own billing."""

import json
import shlex

from gpunode.clouds import containers, wiped_disk
from gpunode.clouds.capabilities import Then
from gpunode.common import Json
from gpunode.common.node_key import Call, Key
from gpunode.keys import ssh_keys
from gpunode.state.rental import Order

ID_VARIABLE, KEY_VARIABLE = "RUNPOD_POD_ID", "RUNPOD_API_KEY"

_OWN_ID = "THIS_POD"  # stands for an id that the create call cannot know yet
# It makes both calls, since the second may refuse under HTTP 200, and stopping twice does no harm.
_STOP = f"""\
import json, os, sys, urllib.request as web
for call in json.loads(sys.argv[1].replace("{_OWN_ID}", os.environ["{ID_VARIABLE}"])):
    headers = {{"Content-Type": "application/json", "User-Agent": "gpunode"}}
    request = web.Request(call["url"], json.dumps(call["body"]).encode(), headers)
    request.add_unredirected_header("Authorization", "Bearer " + os.getenv("{KEY_VARIABLE}", ""))
    try:
        web.urlopen(request, timeout=20).close()
    except Exception as error:
        print("gpunode:", call["url"], error, flush=True)
"""


def _graphql(url: str, kind: str, name: str, pod_id: str) -> Call:
    query = f"{kind} {{ {name}(input: {{podId: {json.dumps(pod_id)}}})"
    query += " }" if name == "podTerminate" else " { id } }"
    return {"method": "POST", "url": url, "body": {"query": query}}


def own_key(pod_id: str, then: Then, rest_url: str, graphql_url: str) -> Key:
    """Returns the calls for the pod's own key. Which of the two APIs takes that key varies."""
    url = f"{rest_url}/pods/{pod_id}"
    probe: Call = {"method": "GET", "url": url}
    act: Call = {"method": "DELETE", "url": url}
    if then == "park":
        act = {"method": "POST", "url": f"{url}/action", "body": {"action": "stop"}}
    probe["otherwise"] = _graphql(graphql_url, "query", "pod", pod_id)
    mutation = "podStop" if then == "park" else "podTerminate"
    act["otherwise"] = _graphql(graphql_url, "mutation", mutation, pod_id)
    return {"title": "RunPod", "variable": KEY_VARIABLE, "probe": probe, "act": act}


def fields(order: Order, gpus: int, rest_url: str, graphql_url: str) -> Json:
    """Returns the create call's `entrypoint`, `cmd` and `env`. The last holds a secret."""
    first = own_key(_OWN_ID, "park", rest_url, graphql_url)["act"]
    second = first.pop("otherwise")
    stop = shlex.join(["python3", "-I", "-c", _STOP, json.dumps([first, second])])
    start = wiped_disk.start(order, gpus, wiped_disk.Platform(ID_VARIABLE, KEY_VARIABLE, stop))
    # RunPod's own way to give a pod its SSH key. The script does not depend on it.
    public_key = {"PUBLIC_KEY": ssh_keys.load(order.private_key).public}
    return {
        "entrypoint": ["/bin/sh", "-c"],
        "cmd": [start.script],
        "env": {**containers.GPU_ENVIRONMENT, **public_key, **start.environment},
    }
