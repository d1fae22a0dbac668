"""A pyinfra deploy that holds a host to what gpunode's refresh checks."""

import json
import os
from pathlib import Path

from pyinfra import host
from pyinfra.facts.files import File
from pyinfra.facts.server import Command
from pyinfra.operations import files, server, systemd

wanted = json.loads(Path(os.environ["WANTED"]).read_text())[host.name]

server.user(user="gpunode", groups=["video", "render"], append=True, ensure_home=False)
files.directory(path=wanted["home"], user="gpunode")
for path in wanted["present"]:
    assert host.get_fact(File, path=path), f"{path} is missing"
for path, source in wanted["files"].items():
    files.put(src=source, dest=path)
for unit in wanted["units"]:
    systemd.service(service=unit, running=True, enabled=True)
assert host.get_fact(Command, command=wanted["probe"]) == "401200"
