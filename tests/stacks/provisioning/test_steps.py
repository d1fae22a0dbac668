"""The user's own steps, on a local node."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.support import assets
from tests.support.stacks import AWKWARD, ONE_THREAD, eventually


@pytest.fixture
def home(stack):
    return stack.local("dev-0") / "home"


def with_steps(stack, steps, **group):
    return stack.configure({"dev": {"machine": "local", "steps": steps, **group}})


def test_steps_run_in_order_once_and_are_undone(stack, home):
    value = f"{AWKWARD}\n\n${{x}} <{{%red%}}>\n"
    steps = {
        "first": {"run": "echo first >>order\r\necho crlf >>order\r\n", "remove": "rm order"},
        "second": {
            "python": "import os\nopen('order', 'a').write('second')\n"
            "open('value', 'w').write(os.environ['__VALUE'] + os.environ['SHARED'])",
            "env": {"__VALUE": value},
            "after": "first",
        },
        "motd": {"run": "echo hi >motd", "check": "test -f motd", "remove": "rm motd"},
    }
    stack.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with_steps(stack, steps, vars={"SHARED": 7}).up()
    assert (home / "order").read_text() == "first\ncrlf\nsecond"
    assert (home / "value").read_text() == f"{value}7"
    assert stack.up().changes == {}

    (home / "motd").unlink()
    assert "dev-0: step.motd: drift: its check fails" in stack.preview().text
    assert not (home / "motd").exists()
    assert stack.up().changes == {"dev-0/step.motd": "update"}
    assert (home / "motd").exists()

    del steps["motd"]
    assert with_steps(stack, steps, vars={"SHARED": 7}).up().changes == {
        "dev-0/step.motd": "delete"
    }
    assert not (home / "motd").exists()
    stack.destroy()
    assert [path.name for path in home.glob("[!.]*")] == ["value"]


def test_renamed_steps_and_agents_keep_their_data(stack, home):
    def named(suffix, state="running", **keys):
        steps = {
            "db": {"run": "mkdir ~/db", "check": "test -d ~/db", "remove": "rm -r ~/db"},
            "once": {"run": "echo ran >>log", "remove": "echo removed >>log"},
        }
        agent = {"binary": {"path": "sh"}, "command": ["-c", "echo $$ >>starts; exec sleep 999"]}
        agent |= {"certificate": False, "files": {str(own): "the agent's"}, **keys}
        steps = {name + suffix: step for name, step in steps.items()}
        return with_steps(stack, steps, agents={f"swarm{suffix}": agent}, state=state)

    def starts(name):
        return (agents / name / "data/starts").read_text().split()

    own, agents = stack.folder / "own.conf", stack.local("dev-0") / "node/agents"
    own.write_text("the user's")
    own.chmod(0o640)
    named("").up()
    (home / "db/rows").touch()
    first = starts("swarm")

    assert "its check 1" in named("2", verify="false").up(ok=False).text
    eventually(lambda: len(starts("swarm")) == 2)
    named("3").up("--target", "**/step.db", "--target", "**/step.db2", "--target-dependents")
    named("3", state="parked").up()
    named("4").up()
    assert (home / "db/rows").exists() and (home / "log").read_text() == "ran\n"
    assert starts("swarm4")[:1] == first and [p.name for p in agents.iterdir()] == ["swarm4"]
    assert own.read_text() == "the agent's"

    stack.destroy()
    assert not (home / "db").exists() and (home / "log").read_text() == "ran\nremoved\n"
    assert own.read_text() == "the user's" and own.stat().st_mode & 0o777 == 0o640


def a_script_too_long_for_pulumi_is_named(stack, steps):
    """Returns the step that the error advises."""
    script = "# a comment\n" * 12_000 + "echo ran >>log\n"
    text = with_steps(stack, steps | {"long": script}).gpunode("review", ok=False)
    assert "gpunode:groups.dev.steps.long: is the largest part" in text and "upload" in text
    (stack.folder / "long.sh").write_text(script)
    return {"upload": {"from": "long.sh", "to": "long.sh"}, "run": "bash long.sh"}


def test_an_upload_follows_its_folder_and_spares_what_was_edited(stack, home):
    source = stack.folder / "app"
    source.mkdir()
    for name in ("__init__.py", AWKWARD, "gone", "run"):
        (source / name).write_text(name)
    (source / "run").chmod(0o755)
    steps = {"app": {"upload": {"from": "app", "to": "srv/app"}}}
    steps["long"] = a_script_too_long_for_pulumi_is_named(stack, steps)
    with_steps(stack, steps).up()
    assert (home / "log").read_text() == "ran\n"
    assert "__init__" not in stack.pulumi("stack", "export")
    target = home / "srv/app"
    assert {p.name: p.read_text() for p in target.iterdir()} == {
        p.name: p.name for p in source.iterdir()
    }
    assert (target / "run").stat().st_mode & 0o777 == 0o755

    untouched = (target / "run").stat().st_ino
    (source / "gone").unlink()
    (source / "__init__.py").write_text("new")
    assert stack.up().changes == {"dev-0/step.app": "update"}
    assert (target / "__init__.py").read_text() == "new" and not (target / "gone").exists()
    assert (target / "run").stat().st_ino == untouched

    (target / "run").write_text("edited")
    assert "srv/app/run is missing or was changed" in stack.preview().text
    assert "was changed on the node, so it stays" in stack.destroy().text
    assert [path.name for path in target.iterdir()] == ["run"]


def test_a_failure_shows_the_last_lines_and_a_hang_has_a_deadline(stack):
    steps = {"bad": "echo the cause >&2; (exit 3); echo never", "hang": "sleep 600"}
    text = (
        with_steps(stack, steps, timeouts={"step": "3s"}).up("--continue-on-error", ok=False).text
    )
    assert "dev-0: step.bad: its script ended with status 3" in text
    assert "| the cause" in text and "never" not in text
    assert "dev-0: step.hang: it did not finish in 3 s; raise timeouts.step" in text
    assert stack.outputs().nodes["dev-0"].status == "failed"


def test_32_steps_are_in_flight_at_once(stack):
    meeting = stack.folder / "meeting"
    meeting.mkdir()
    barrier = 'mktemp "$PLACE/XXXXXX"; until [ "$(ls "$PLACE" | wc -l)" = 32 ]; do sleep 0.5; done'
    steps = {f"s{number}": barrier for number in range(8)}
    with_steps(stack, steps, count=4, vars={"PLACE": str(meeting)}, timeouts={"step": "2m"})
    assert "32 steps could run at once" in stack.preview("--parallel", "8").text
    stack.up("--parallel", "64")
    assert len(list(meeting.iterdir())) == 32


def test_a_scaled_group_keeps_its_other_nodes(stack):
    with_steps(stack, {}, count=2).up()
    changes = with_steps(stack, {}, count=1).up().changes
    assert changes == dict.fromkeys(["dev-1", "dev-1/sshd", "dev-1/base"], "delete")
    assert list(stack.outputs().nodes) == ["dev-0"]


def test_secrets_reach_their_steps_and_nothing_else(stack, home, downloads):
    secret, token = f"first-line-of-it\n{AWKWARD}", "hf_the-token-of-the-test"
    downloads.add_makers().add_repository("test/gated", {"a.gguf": assets.chat_model()}, token)
    stack.set_secret("secrets.deploy", secret)
    stack.set_secret("hf_token", token)
    script = 'set -x; printf %s "$DEPLOY" | tee got; until [ -e go ]; do sleep 0.1; done'
    failing = {"run": 'echo "$KEY"; exit 1', "secrets": {"KEY": "deploy"}}
    steps = {"leaky": {"run": script, "secrets": ["deploy"]}}
    steps["failing"] = failing | {"after": ["leaky", "llamacpp"]}
    engines = {"llamacpp": {"model": "test/gated", "context": 512, "args": ONE_THREAD}}
    with_steps(stack, steps, engines=engines).preview()

    commands = an_up_whose_processes_are_watched(stack, home)
    assert (home / "got").read_text() == secret
    assert [headers["Authorization"] for headers in downloads.fetched("/cdn/test/gated/a.gguf")]
    places = places_without_secrets(stack) | {"ps": commands}
    marked = ["first-line-of-it", "touch pwned", token, *generated_secrets(stack)]
    assert [(place, v) for place, text in places.items() for v in marked if v in text] == []
    proxy = stack.local("dev-0") / "node/services/proxy.llamacpp/caddy.json"
    assert proxy.stat().st_mode & 0o077 == 0


def an_up_whose_processes_are_watched(stack, home):
    """Returns every command line that was seen. The step `leaky` lasts until it is among them."""
    commands = set()
    with stack.running("pulumi", "up", "--yes", "--diff") as (process, log):

        def watch():
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                with contextlib.suppress(OSError):
                    commands.add(path.read_text(errors="replace"))
            if any("step.leaky.run" in command for command in commands):
                (home / "go").touch()
            return process.poll() is not None

        eventually(watch, 300)
    stack.printed += log.read_text()
    assert "| [secret]" in log.read_text()
    assert any("llama-server" in command for command in commands)
    return "".join(commands)


def places_without_secrets(stack):
    def texts(*folders):
        paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        return "".join(p.read_text(errors="replace") for p in paths if p.name != "caddy.json")

    node = stack.local("dev-0") / "node"
    return {
        "output": stack.printed,
        "state": stack.pulumi("stack", "export"),
        "backend": texts(stack.folder / "backend"),
        "logs": stack.gpunode("logs", "-n", "1000") + stack.gpunode("status", ok=False),
        "node": texts(node / "state", node / "services"),
    }


def generated_secrets(stack):
    """The API key, and a line of the stack's SSH key."""
    key = json.loads(stack.gpunode("env", "--json"))["OPENAI_API_KEY"]
    state = stack.pulumi("stack", "export", "--show-secrets")
    return key, state.split("OPENSSH PRIVATE KEY-----")[1].split("\\n")[3].strip("\\")
