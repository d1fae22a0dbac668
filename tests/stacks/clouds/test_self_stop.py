"""On each cloud, one limit parks a node, an `up` brings it back, and the other limit destroys it.

A machine is costly, so one goes through all the stages. What differs by cloud is in `Story`'s
subclasses.
"""

import contextlib
import os
import re
import threading

import httpx
import pytest

from tests.support.consoles import IDLE, HyperstackConsole, OpenStackConsole, VastConsole
from tests.support.machines.visitors import QUESTION
from tests.support.stacks import LLAMACPP, answers_again, eventually

MODEL = "/cdn/test/smol/smol-Q8_0.gguf"


class Story:
    CONSOLE = None
    FIRST_LIMIT = "idle"
    NODE_HOLDS_THE_ACCOUNTS_SECRET = False

    def __init__(self, stack, cloud, downloads):
        self.stack, self.cloud, self.downloads = stack, cloud, downloads
        self.console = self.CONSOLE(stack, cloud)
        self.steps = {
            "kept": "echo first >>~/kept",
            "dropped": {"run": "touch ~/dropped", "remove": "rm ~/dropped"},
        }

    def configure(self, **limits):
        limits = {"idle": "1h", "max_uptime": "2h", **limits}
        return self.console.configure(limits, engines={"llamacpp": LLAMACPP}, steps=self.steps)

    def write_the_first_limit(self):
        self.configure(idle=f"{IDLE}s")

    def reach_the_first_limit(self):
        assert self.console.stays_up()  # a download is work
        self.downloads.holds[MODEL].set()

    def resume(self):
        """Returns all that was printed."""
        return self.configure().up().text

    def park(self):
        assert "it is parked; it bills $0.0" in self.stack.gpunode("park")

    def reach_the_second_limit(self):
        raise NotImplementedError

    def await_its_deletion(self):
        eventually(lambda: not self.cloud.machines())

    def check_what_is_left(self):
        assert self.cloud.leftovers() == []


class OnHyperstack(Story):
    CONSOLE = HyperstackConsole
    NODE_HOLDS_THE_ACCOUNTS_SECRET = True  # Hyperstack has no narrower key

    def reach_the_second_limit(self):
        self.cloud.accounts = {"rotated": 1}
        self.stack.environment["HYPERSTACK_API_KEY"] = "rotated"
        changed = self.configure(max_uptime="12s", then="destroy").up().text
        assert "the node's key no longer works" in changed


class OnVast(Story):
    CONSOLE = VastConsole
    FIRST_LIMIT = "max_uptime"

    def write_the_first_limit(self):
        self.configure()

    def reach_the_first_limit(self):
        """The cloud refuses to stop the machine at first."""
        self.cloud.switch_on("stop_fails")
        self.console.pass_a_day()
        eventually(lambda: self.console.clock()["failure"])
        told = self.stack.gpunode("status", ok=False)
        assert "max_uptime reached" in told and "keeps trying: Vast.ai answers HTTP 200" in told
        self.cloud.switch_off("stop_fails")

    def reach_the_second_limit(self):
        only_use_keeps_it_up(self)


class OnOpenStack(Story):
    CONSOLE = OpenStackConsole

    def resume(self):
        """With an application credential, which may not make another for the node."""
        made = self.cloud.own.identity.create_application_credential(self.cloud.user, "own")
        auth = {"application_credential_id": made.id, "application_credential_secret": made.secret}
        auth["auth_url"] = self.cloud.entry["auth"]["auth_url"]
        self.cloud.write_clouds(rig={"auth_type": "v3applicationcredential", "auth": auth})
        refused = self.configure().up(ok=False).text
        assert "billing resumes" in refused and "or write enforced_by: watch" in refused
        eventually(self.console.is_parked, 400)  # the watchdog keeps its former limit
        return refused + self.configure(enforced_by="watch").up().text

    def park(self):
        self.console.pass_a_day()
        eventually(lambda: self.console.clock()["left"]["max_uptime"] == 0)
        assert "max_uptime is reached, so it is parked" in self.stack.gpunode("watch", "--once")
        self.cloud.write_clouds(rig=self.cloud.entry)

    def reach_the_second_limit(self):
        changed = self.configure(max_uptime="12s", then="destroy").up().text
        assert "the node's key no longer works" not in changed

    def await_its_deletion(self):
        super().await_its_deletion()
        self.cloud.follow_now()  # or the host that stands in for the server may still answer

    def check_what_is_left(self):
        super().check_what_is_left()
        left = self.cloud.own.identity.application_credentials(self.cloud.user)
        assert [credential.name for credential in left] == ["own"]


STORIES = {"vast": OnVast, "hyperstack": OnHyperstack, "openstack": OnOpenStack}


@pytest.fixture
def story(request, cloud, stack, hosts, downloads):
    return STORIES[cloud](stack, request.getfixturevalue(cloud), downloads)


@pytest.mark.parametrize("cloud", STORIES)
def test_a_node_ends_its_billing_and_comes_back(story):
    the_first_up_is_killed_during_the_download(story)
    the_node_parks_itself(story)
    an_up_resumes_it(story)
    its_uptime_outlasts_a_reboot(story)
    gpunode_resume_applies_no_edit(story)
    changes_made_while_it_is_parked_are_applied(story)
    the_node_destroys_itself(story)
    destroy_leaves_nothing(story)


def the_first_up_is_killed_during_the_download(story):
    stack, downloads = story.stack, story.downloads.add_makers()
    downloads.holds[MODEL] = threading.Event()
    story.write_the_first_limit()
    with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
        eventually(lambda: downloads.fetched(MODEL) or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        process.kill()
    stack.cancel()
    assert story.console.host_holds_the_secret() == story.NODE_HOLDS_THE_ACCOUNTS_SECRET


def the_node_parks_itself(story):
    story.reach_the_first_limit()
    eventually(story.console.is_parked)
    story.downloads.holds[MODEL].set()
    assert story.stack.status()["chat-0"]["status"] == "parked"


def an_up_resumes_it(story):
    resumed = story.resume()
    assert "billing resumes" in resumed and "smol answers" in resumed
    logs = story.stack.gpunode("logs", "chat-0", "limits")
    assert f"chat-0 service.limits | {story.FIRST_LIMIT} is reached" in logs
    assert story.console.clock()["uptime"] < 3600
    story.downloads.requests.clear()


def its_uptime_outlasts_a_reboot(story):
    before = story.console.clock()
    story.console.host.reboot()
    eventually(lambda: story.console.clock()["boot"] != before["boot"])
    after = story.console.clock()
    assert after["uptime"] - after["age"] >= before["uptime"]


def gpunode_resume_applies_no_edit(story):
    """The state does not change, and a running tunnel and each command still find the node."""
    stack, outputs = story.stack, story.stack.outputs()
    stored = stack.pulumi("stack", "export")
    with stack.tunnel() as log:
        assert "it is parked" in stack.gpunode("park") and story.console.is_parked()
        eventually(lambda: "chat-0 is parked; run gpunode resume" in log.read_text())
        for command in (["env"], ["chat", "Hello"], ["ssh", "chat-0", "true"]):
            assert "chat-0 is parked; run gpunode resume" in stack.gpunode(*command, ok=False)
        stack.configure({"chat": {"machine": "broken"}})
        resumed = stack.gpunode("resume")
        assert "chat-0: smol answers" in resumed and len(resumed.splitlines()) <= 4, resumed
        answers_again(outputs.endpoint().url, outputs.api_key(), "smol")
    assert "Paris" in stack.gpunode("chat", "--temperature", "0", "--max-tokens", "10", QUESTION)
    assert stack.gpunode("ssh", "chat-0", "echo here").endswith("here\n")
    assert stack.pulumi("stack", "export") == stored
    story.configure()


def changes_made_while_it_is_parked_are_applied(story):
    """A tunnel that runs all the while finds the node again, on Vast.ai at another port."""
    with story.stack.tunnel():
        story.park()
        assert story.console.is_parked()
        story.steps = {"kept": "echo second >>~/kept"}
        resumed = story.configure().up().text
        outputs, host = story.stack.outputs(), story.console.host
        answers_again(outputs.endpoint().url, outputs.api_key(), "smol")
    assert "smol answers" in resumed
    assert not re.search("stays (in the state|on the machine)", resumed)
    assert {path for _, path, _ in story.downloads.requests} <= {"/"}
    assert host.run("cat ~/kept /home/*/kept 2>/dev/null || true").split()[-1] == "second"
    assert not host.run("find /root /home -name dropped")


def the_node_destroys_itself(story):
    story.reach_the_second_limit()
    story.await_its_deletion()
    assert story.stack.status()["chat-0"]["status"] == "gone"


def destroy_leaves_nothing(story):
    stack = story.stack
    shown = stack.printed + stack.pulumi("stack", "export", "--show-secrets")
    assert story.console.secret not in shown
    stack.destroy()
    story.check_what_is_left()


@contextlib.contextmanager
def logged_in(stack, host):
    ours, terminal = os.openpty()
    with stack.start("gpunode", "ssh", "-t", "chat-0", "sleep 987", stdin=terminal) as login:
        eventually(lambda: host.succeeds("pgrep -xf 'sleep 987'"))
        try:
            yield
        finally:
            host.succeeds("pkill -xf 'sleep 987'")
            login.communicate()
            os.close(ours)
            os.close(terminal)


def only_use_keeps_it_up(story):
    """A login and a running request do. Requests that no model works on do not."""
    stack, console = story.stack, story.console
    host, outputs = console.host, stack.outputs()
    key = {"Authorization": f"Bearer {outputs.api_key()}"}
    question = {"model": "smol", "prompt": "1 2 3", "max_tokens": 400, "ignore_eos": True}
    with (
        httpx.Client(base_url=outputs.endpoint().url, timeout=120, trust_env=False) as client,
        stack.tunnel(),
        contextlib.ExitStack() as login,
    ):
        login.enter_context(logged_in(stack, host))
        eventually(lambda: console.clock()["busy"] == "a login", 30)
        story.configure(idle=f"{IDLE}s", then="destroy").up()
        assert console.stays_up()
        with client.stream(
            "POST", "/completions", json=question | {"stream": True}, headers=key
        ) as stream:
            lines = stream.iter_lines()
            next(lines)
            host.run("pkill -STOP -x llama-server")  # the stream lasts, and costs no CPU
            login.close()
            assert console.stays_up() and console.clock()["busy"] == "a request"
            host.run("pkill -CONT -x llama-server")
            assert "data: [DONE]" in list(lines)

        def is_gone_despite_traffic():
            with contextlib.suppress(httpx.TransportError):
                client.get("/models", headers=key)
                client.post("/completions", json=question)
                client.post("/../slots", json={}, headers=key)
            return not story.cloud.machines()

        eventually(is_gone_despite_traffic)
