"""The README's first command, in a fresh clone on a host without Pulumi, micromamba or sshd."""

import shlex
import shutil

import pytest

from tests.support import assets
from tests.support.stacks import NOWHERE, REPOSITORY


@pytest.mark.parametrize(("user", "option"), [("root", ""), ("admin", "--keep")])
def test_the_demo_prints_a_real_answer(hosts, downloads, user, option):
    host = hosts.start("user")
    host.install("git", "python3-venv")
    host.run("apt-get -qq purge openssh-server; ! id sshd || userdel sshd")
    downloads.add_micromamba()
    downloads.add_pulumi()
    listed = assets.run("git", "ls-files", "-zco", "--exclude-standard", cwd=REPOSITORY)
    for name in filter(None, listed.split("\0")):
        (target := host.root / "srv/origin" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, target)
    host.run(
        "cd /srv/origin; git init -q; git add -A;"
        f"git -c user.name=test -c user.email=test@localhost commit -qm test; chown -R {user} ."
    )

    def run(script):
        github = f"export GPUNODE_GITHUB_URL={downloads.url} GPUNODE_GITHUB_API_URL={NOWHERE}"
        return host.run(f"su - {user} -c {shlex.quote(f'set -e; {github}; {script}')}")

    text = run(f"git clone -q /srv/origin 'my clone'; cd my*; scripts/demo {option}")
    assert "Answer:   The capital of France is Paris" in text
    assert "URL:      http://127.0.0.1:" in text
    assert run("cd my*; git status --short") == ""
    assert host.succeeds("pgrep -x ollama") == bool(option)
    if option:
        run("cd my*; source .gpunode/demo-backend/env; gpunode status; pulumi destroy --yes")
    assert not host.succeeds("pgrep -f '[.]gpunode|[s]upervisor'")
