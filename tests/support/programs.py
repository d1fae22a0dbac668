"""Programs that check what gpunode writes for them, each in an environment of its own."""

import contextlib
import os
import subprocess

import httpx

from tests.support import assets
from tests.support.ports import free_port
from tests.support.stacks import NOWHERE, eventually

LITELLM = "litellm[proxy]==1.108.22"
OFFLINE = {"https_proxy": NOWHERE, "http_proxy": NOWHERE, "no_proxy": "127.0.0.1"}


@assets.cached("github-tools")
def github_tools(path):
    command = ["micromamba", "create", "-qy", "-p", path, "--override-channels", "-c"]
    env = {**os.environ, "MAMBA_ROOT_PREFIX": str(assets.CACHE / "conda")}
    with assets.alone("micromamba"):
        assets.run(*command, "conda-forge", "actionlint=1.7.12", "gh=2.102", env=env)


@contextlib.contextmanager
def litellm(config, **variables):
    """Yields the base URL of its proxy."""
    program, port = assets.makers_client(LITELLM) / "bin/litellm", free_port()
    local = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    env = {f"LITELLM_LOCAL_{name}": "True" for name in local} | OFFLINE | variables
    env |= {"HOME": str(config.parent), "PATH": os.defpath, "LITELLM_TELEMETRY": "False"}
    command = [program, "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    url, log = f"http://127.0.0.1:{port}", config.with_suffix(".log")

    def has_started():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/liveliness").is_success
        return False

    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, cwd=config.parent, stdout=file, stderr=file)
    try:
        eventually(has_started, 300)
        yield f"{url}/v1"
    finally:
        process.kill()
        process.wait()
