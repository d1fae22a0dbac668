"""One local node with both engines, from their makers' releases. Each test leaves it as it was."""

import contextlib
import datetime
import http.client
import json
import os
import re
import signal
import subprocess
import urllib.parse
from pathlib import Path

import httpx
import openai
import pytest

from tests.support import assets
from tests.support.downloads import Downloads
from tests.support.stacks import AWKWARD, ONE_THREAD, Stack, answer, answers_again, eventually

ENGINES = ["ollama", "llamacpp"]
VALUE = f"{AWKWARD}\nsecond line\n"

pytestmark = pytest.mark.xdist_group("local")  # they share one stack


def groups(**llamacpp):
    model = {"hf": "test/smol", "name": "smol"}
    common = {"model": model, "context": 512, "env": {"VALUE": VALUE}}
    engines = {"ollama": common, "llamacpp": {**common, "args": ONE_THREAD, **llamacpp}}
    return {"dev": {"machine": {"provider": "local"}, "engines": engines}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local") / "it's a $(project) 100% {x}"
    with Downloads().add_makers() as server, Stack(folder, server.environment) as stack:
        stack.configure(groups(), clients=["default", "ada"])
        stack.first_preview = stack.preview()
        stack.first_up = stack.up()
        yield stack


@pytest.fixture(scope="module")
def outputs(stack):
    return stack.outputs()


def service_processes(stack, service=""):
    """Ids and environments, oldest first."""
    mark, found = f"GPUNODE_SERVICE={stack.local('dev-0')}/node/{service}", {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            entries = path.read_text(errors="replace").split("\0")
            if any(entry.startswith(mark) for entry in entries):
                age = int((path.parent / "stat").read_text().rpartition(")")[2].split()[19])
                found[age, int(path.parent.name)] = entries
    return {pid: found[age, pid] for age, pid in sorted(found)}


def main_pid(stack, service):
    return next(iter(service_processes(stack, service)))


def engine_pids(stack):
    return [main_pid(stack, f"engine.{engine}") for engine in ENGINES]


def status_of(url, method, path, key=None):
    """The path goes out exactly as written."""
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    with contextlib.closing(connection):
        headers = {} if key is None else {"Authorization": f"Bearer {key}"}
        connection.request(method, path, '{"model": "smol"}', headers)
        return connection.getresponse().status


@pytest.mark.parametrize("engine", ENGINES)
def test_the_official_client_streams_an_answer_from_the_outputs(outputs, engine):
    endpoint = outputs.endpoint("dev", engine)
    assert "Paris" in answer(endpoint.url, outputs.api_key(), endpoint.models[0])


def test_up_does_what_the_preview_said_and_reports_the_test(stack):
    assert stack.first_preview.changes == stack.first_up.changes
    assert "dev-0: smol answers: first token in" in stack.first_up.text
    assert "tokens/s" in stack.first_up.text


def test_up_says_where_its_time_went_and_a_preview_does_not(stack):
    told = r"dev-0 took .*: .*(engine install|model download) [^,]+, load and test \d"
    assert re.search(told, stack.first_up.text) and " took " not in stack.first_preview.text


def test_progress_is_on_the_resources_row(stack):
    rows = [line for line in stack.first_up.text.splitlines() if "starting engine.ollama" in line]
    assert rows and all("dev-0/serve.ollama" in row for row in rows)


def test_the_outputs_have_their_documented_shape(stack):
    raw = json.loads(stack.pulumi("stack", "output", "--json", "--show-secrets"))
    assert raw == stack.raw_outputs()  # the other tests read the backend's file
    url = raw["endpoints"]["dev"]["ollama"]["url"]
    assert raw["endpoints"]["dev"]["ollama"] == {
        "url": url,
        "urls": {"dev-0": url},
        "access": "tunnel",
        "models": ["smol"],
    }
    node = raw["nodes"]["dev-0"]
    assert (node["status"], node["provider"], node["address"]) == ("ready", "local", "127.0.0.1")
    assert sorted(node["ssh"]) == ["host_key", "port", "user"]
    assert sorted(raw["api_keys"]) == ["ada", "default"]
    concealed = json.loads(stack.pulumi("stack", "output", "--json"))
    assert sorted(key for key, value in concealed.items() if value == "[secret]") == [
        "api_keys",
        "client_certificates",
        "prometheus",
        "ssh_private_key",
        "wireguard_peers",
    ]


@pytest.mark.parametrize("engine", ENGINES)
def test_no_route_answers_without_a_key(outputs, engine):
    url, key = outputs.endpoint("dev", engine).url, outputs.api_key()
    paths = ["/", "/health", "/v1/health", "/models", "/v1/models", "/api/tags", "/api/version"]
    paths += ["/v1/chat/completions", "/api/pull", "/metrics", "/props", "/config/", "//v1/models"]
    for path in paths:
        for method in ("GET", "HEAD", "POST", "DELETE", "OPTIONS"):
            for wrong in (None, "", "*", key[:-1], f"{key}x"):
                expected = 200 if (method, path) == ("HEAD", "/") else 401  # it tells nothing
                assert status_of(url, method, path, wrong) == expected, (method, path, wrong)


@pytest.mark.parametrize(
    "route",
    [
        "POST /api/pull",
        "DELETE /api/delete",
        "POST /api/create",
        "POST /api/copy",
        "POST /api/push",
        "DELETE /v1/models/smol",
        "POST /API/PULL",
        "POST /api/chat/../pull",
        "POST /api/pull/../chat",
        "POST /api/%70ull",
        "GET /v1/models/../../api/ps",
    ],
)
def test_ollama_is_not_managed_even_with_a_key(outputs, route):
    url = outputs.endpoint("dev", "ollama").url
    assert status_of(url, *route.split(), outputs.api_key()) == 403


def test_a_refusal_is_readable_and_any_host_name_is_served(outputs):
    url, key = outputs.endpoint("dev", "ollama").url, outputs.api_key()
    with pytest.raises(openai.AuthenticationError, match="a valid API key is needed"):
        answer(url, "wrong", "smol")
    assert httpx.get(f"{url}/models").json()["error"]["type"] == "invalid_api_key"
    headers = {"Authorization": f"Bearer {key}", "Host": "gpu.example.com"}
    assert httpx.get(f"{url}/models", headers=headers).status_code == 200


def test_nothing_listens_beyond_loopback(stack):
    sshd = json.loads((stack.local("dev-0") / "ssh/running.json").read_text())["pid"]
    held = set()
    for pid in (sshd, *service_processes(stack)):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(os.readlink(descriptor))
    tables = [
        path for path in Path("/proc/net").iterdir() if re.fullmatch("(tcp|udp)6?", path.name)
    ]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = [row for row in rows if row[3] in ("0A", "07") and f"socket:[{row[9]}]" in held]
    assert len(listening) >= 5
    assert {row[1].split(":")[0] for row in listening} == {"0100007F"}  # 127.0.0.1


def test_an_engines_environment_stays_text(stack):
    for engine in ENGINES:
        assert f"VALUE={VALUE}" in next(iter(service_processes(stack, f"engine.{engine}").values()))
    assert not list(stack.folder.rglob("pwned"))


def test_a_second_up_changes_nothing(stack):
    before = engine_pids(stack)
    assert stack.preview("--expect-no-changes").changes == {}
    again = stack.up("--expect-no-changes")
    assert again.changes == {} and " took " not in again.text
    assert engine_pids(stack) == before


def test_removing_a_client_revokes_its_key_and_restarts_nothing(stack, outputs):
    def pids():
        return [*engine_pids(stack), *(main_pid(stack, f"proxy.{engine}") for engine in ENGINES)]

    before = pids()
    stack.configure(clients=["default"]).up()
    for engine in ENGINES:
        url = outputs.endpoint("dev", engine).url
        assert status_of(url, "GET", "/v1/models", outputs.api_key("ada")) == 401
        assert status_of(url, "GET", "/v1/models", outputs.api_key()) == 200
    assert pids() == before
    stack.configure(clients=["default", "ada"]).up()
    assert stack.outputs().api_key("ada") != outputs.api_key("ada")


def test_a_key_is_rotated_by_replacing_it(stack):
    old = stack.outputs()
    stack.up("--replace", "**ApiKey::fleet/ada")
    url, keys = (
        old.endpoint("dev", "ollama").url,
        [old.api_key("ada"), stack.outputs().api_key("ada")],
    )
    assert [status_of(url, "GET", "/v1/models", key) for key in keys] == [401, 200]


def test_services_come_back_after_kill_9(stack, outputs):
    for engine in ENGINES:
        for service in (f"engine.{engine}", f"proxy.{engine}"):
            os.kill(main_pid(stack, service), signal.SIGKILL)
    for engine in ENGINES:
        answers_again(outputs.endpoint("dev", engine).url, outputs.api_key(), "smol")


def test_status_watches_a_restart_that_leaves_no_drift(stack, outputs):
    before = engine_pids(stack)
    with stack.running("gpunode", "status", "--watch") as (process, log):
        eventually(lambda: "dev-0: ready" in log.read_text())
        assert log.read_text().count("restarts: 1") == 2  # after the kills
        assert stack.gpunode("restart", "dev").count(" is restarted") == 2
        eventually(lambda: log.read_text().count("restarts: 0") >= 2)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0 and "Traceback" not in log.read_text()
    assert not set(before) & set(engine_pids(stack)) and stack.preview().changes == {}


def test_up_restores_a_node_whose_processes_are_all_gone(stack, outputs):
    sshd = json.loads((stack.local("dev-0") / "ssh/running.json").read_text())["pid"]
    for pid in (sshd, *service_processes(stack)):
        os.kill(pid, signal.SIGKILL)
    assert stack.status()["dev-0"]["status"] == "failed"
    assert set(stack.up().changes) == {"dev-0/serve.ollama", "dev-0/serve.llamacpp"}
    for engine in ENGINES:
        assert "Paris" in answer(outputs.endpoint("dev", engine).url, outputs.api_key(), "smol")


def test_a_deleted_model_is_named_and_alone_repaired(stack):
    other = main_pid(stack, "engine.ollama")
    next((stack.local("dev-0") / "models/llamacpp").rglob("*.gguf")).unlink()
    preview = stack.preview()
    assert "the model smol is missing" in preview.text
    assert stack.up().changes == preview.changes == {"dev-0/models.llamacpp": "update"}
    assert stack.preview().changes == {}
    assert main_pid(stack, "engine.ollama") == other


def test_a_model_removed_with_ollama_rm_is_brought_back(stack, outputs):
    before = engine_pids(stack)
    entries = next(iter(service_processes(stack, "engine.ollama").values()))
    env = dict(
        entry.split("=", 1) for entry in entries if entry.startswith(("OLLAMA_HOST", "HOME"))
    )
    assets.run(assets.conda("ollama") / "bin/ollama", "rm", "smol", env=env)
    assert "the model smol is not served" in stack.preview().text
    assert set(stack.up().changes) == {"dev-0/models.ollama", "dev-0/serve.ollama"}
    assert "Paris" in answer(outputs.endpoint("dev", "ollama").url, outputs.api_key(), "smol")
    assert engine_pids(stack) == before


def test_an_edited_proxy_file_is_named_and_repaired_without_a_restart(stack):
    before, path = (
        engine_pids(stack),
        stack.local("dev-0") / "node/services/proxy.ollama/caddy.json",
    )

    def settings():
        """The node's own key is made anew, and the revision follows it."""
        return re.sub(r'test-[0-9a-f]{48}|(?<=Proxy": \[)[^]]*', "", path.read_text())

    original = settings()
    path.write_text("{}")
    assert "caddy.json is missing or was changed" in stack.preview().text
    assert stack.up().changes == {"dev-0/serve.ollama": "update"}
    assert (settings(), engine_pids(stack)) == (original, before)


def test_a_change_that_kills_the_engine_is_explained_and_rolled_back(stack, outputs):
    failed = stack.configure(groups(args=["--no-such-flag"])).up(ok=False)
    assert "dev-0: serve.llamacpp: the engine ended while starting" in failed.text
    assert "the engine does not accept --no-such-flag" in failed.text
    assert "The previous settings are serving again" in failed.text
    assert "Paris" in answer(outputs.endpoint("dev", "llamacpp").url, outputs.api_key(), "smol")
    status = stack.status()["dev-0"]
    assert (status["status"], status["stage"]) == ("serving", "serve.llamacpp")
    assert "--no-such-flag" in status["failure"]
    stack.gpunode("restart", "dev-0", "llamacpp")  # which mends no failed change
    assert "it serves as before, but a change failed" in stack.gpunode("status", ok=False)
    stack.configure(groups()).up()
    assert stack.status()["dev-0"]["status"] == "ready"


def test_env_sets_a_shells_variables(stack, outputs):
    script = (
        stack.gpunode("env", "dev/llamacpp")
        + 'echo "$OPENAI_BASE_URL $OPENAI_API_KEY $OPENAI_MODEL"'
    )
    url = outputs.endpoint("dev", "llamacpp").url
    assert assets.run("sh", "-c", script).split() == [url, outputs.api_key(), "smol"]
    assert f"$env:OPENAI_BASE_URL = '{url}'" in stack.gpunode(
        "env", "llamacpp", "--format", "powershell"
    )


def test_chat_takes_its_prompt_from_words_or_from_the_input(stack):
    options = ["--temperature", "0", "--max-tokens", "10"]
    question = "What is the capital of France?"
    assert "Paris" in stack.gpunode("chat", "-e", "ollama", *options, *question.split())
    assert "Paris" in stack.gpunode("chat", "-e", "dev-0/llamacpp", *options, stdin=question)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("env", "name one of: dev/llamacpp, dev/ollama"),
        ("env olama", "did you mean ollama?"),
        ("env ollama --client eve", "there is no client eve"),
        ("chat -e ollama -m other hello", "HTTP 404"),
        ("ssh dev-1", "did you mean dev-0?"),
        ("cp a b", "write one as NODE:PATH"),
        ("cp dev-0:absent b", "~/absent is no file"),
        ("logs dev-0 nothing", "nothing is logged for nothing"),
        ("restart dev olama", "did you mean ollama?"),
        ("forget dev-0 --yes", "dev-0 answers"),
        ("status --stack other", "no stack named 'other'"),
    ],
)
def test_a_wrong_command_says_what_to_do(stack, command, said):
    assert said in stack.gpunode(*command.split(), ok=False)


def test_ssh_passes_words_input_and_the_exit_status(stack):
    assert stack.gpunode("ssh", "dev-0", "--", "printf", "%s", AWKWARD) == AWKWARD
    assert stack.gpunode("ssh", "dev", "cat | wc -c", stdin="four").strip() == "4"
    with stack.start("gpunode", "ssh", "dev-0", "exit 7", stdout=subprocess.DEVNULL) as process:
        assert process.wait() == 7


def test_cp_goes_both_ways_from_any_folder_and_makes_parents(stack):
    inner = stack.folder / "inner"
    (inner / "tree/deep").mkdir(parents=True)
    (inner / "tree/deep" / AWKWARD).write_bytes(content := os.urandom(3 << 20))
    assert "copied" in stack.gpunode("cp", "tree", "dev-0:new/parents/", cwd=inner)
    assert "unchanged" in stack.gpunode("cp", "tree", "dev-0:new/parents/", cwd=inner)
    stack.gpunode("cp", f"dev-0:new/parents/tree/deep/{AWKWARD}", "back/here", cwd=inner)
    assert (inner / "back/here").read_bytes() == content


def test_logs_show_steps_and_follow_an_engine(stack, outputs):
    shown = stack.gpunode("logs", "dev-0", "ollama")
    assert "dev-0 engine.ollama | " in shown and "llamacpp" not in shown
    times = [line[:19] for line in shown.splitlines()]
    assert times == sorted(times) and all(map(datetime.datetime.fromisoformat, times))
    url = outputs.endpoint("dev", "ollama").url
    with stack.running("gpunode", "logs", "-f", "dev-0", "service") as (_, log):
        eventually(lambda: "service.engine.ollama" in log.read_text())
        status_of(url, "GET", "/v1/models/asked-for-now", outputs.api_key())
        eventually(lambda: "asked-for-now" in log.read_text())


def test_destroy_leaves_no_process_and_keeps_the_models(stack):
    ours = [*service_processes(stack)]
    stack.destroy()
    assert ours and not service_processes(stack)
    assert not (stack.local("dev-0") / "node").exists()
    assert list((stack.local("dev-0") / "models/llamacpp").rglob("*.gguf"))
    stack.up()
