"""Profiles for servers that a test has started, and a router for the saved stack."""

import copy

from gpunode.common import files
from gpunode.control.endpoints import Endpoint
from gpunode.control.profile import FILE, Profile
from gpunode.plan.nodes import endpoint_url

ANN, LIMITS = "ann+ci@example.com", {"concurrent": 2, "models": ["Smol:latest"]}
LOCAL_PORT, PORT_ON_THE_NODE = 23456, 8479


def endpoint(node, port, local_port=None, **more):
    local_port = local_port or port
    usual = {"group": "g", "engine": "e", "access": "tunnel", "url": endpoint_url(local_port)}
    return Endpoint(
        **usual | {"models": ["smol"]} | more, node=node, port=port, local_port=local_port
    )


def write(folder, *endpoints, **more):
    folder.mkdir(exist_ok=True)
    usual = {"stack": "s", "client": "ann", "api_key": "gn-ann", "endpoints": endpoints}
    files.write(folder / FILE, Profile(**usual | more).model_dump_json(exclude_none=True))
    return folder


def admit_router(project, kinds=("base", "serve")):
    """Gives the router's key to the steps of these kinds, and the usual keys to both."""
    for resource in project.stored:
        if (step := resource.get("outputs", {})).get("kind") in ("base", "serve"):
            names = ["default", "ci", *["_router"] * (step["kind"] in kinds)]
            step["secrets"] = {"api_keys": {name: f"gn-{name}" for name in names}}


def add_router(project, node=None, is_admitted=True):
    """Gives a `SavedProject` what an `up` with `gpunode:router` and a limited client adds."""

    def add(like, kind, name, outputs):
        made = copy.deepcopy(like) | {"outputs": outputs}
        made["type"] = f"{like['type'].rpartition(':')[0]}:{kind}"
        made["urn"] = f"{like['urn'].rpartition('::')[0].rpartition(':')[0]}:{kind}::{name}"
        project.stored.append(made)

    key = next(resource for resource in project.stored if resource["type"].endswith(":ApiKey"))
    for client in (ANN, "_router"):
        add(key, "ApiKey", client, {"client": client, "key": f"gn-{client}"})
    settings = {"node": node, "local_port": LOCAL_PORT, "hold": 60, "cors": ["https://a.example"]}
    add(key, "Router", "router", settings | {"clients": {"default": {}, "ci": {}, ANN: LIMITS}})
    if is_admitted:
        admit_router(project)
    if node:
        step = {"node": node, "name": "router", "kind": "router", "result": {}, "secrets": {}}
        add(key, "Step", f"{node}/router", step | {"params": {"port": PORT_ON_THE_NODE}})
        for resource in project.stored:
            if resource["urn"].endswith(f":Step::{node}/gateway"):
                resource["outputs"]["params"]["router"] = PORT_ON_THE_NODE
