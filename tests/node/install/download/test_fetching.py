"""A file comes in ranges, from servers that behave well and from those that do not."""

import errno
import hashlib
import itertools
import os
import random
import shutil
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpunode.common.step_errors import SourceUnavailable, StepError, Stopped
from gpunode.node.install import download, model_download
from gpunode.node.install.download import budget, lanes, transfer
from tests.support.downloads import digest
from tests.support.ranged_files import (
    CONTENT,
    OTHER,
    PATH,
    PATIENCE,
    RANGE,
    SHA256,
    Gate,
    at_request,
    start_of,
)
from tests.support.signing_hub import SigningHub
from tests.support.stacks import eventually


@pytest.fixture(autouse=True)
def no_tuning(monkeypatch):
    """Otherwise the number of connections would depend on how long a test takes."""
    monkeypatch.setattr(budget, "_MEASURING_SECONDS", PATIENCE)


@pytest.fixture
def url(downloads):
    return downloads.add_file("a", CONTENT)["url"]


def test_ranges_are_bounded_and_come_side_by_side(job, downloads, url, target):
    gate = downloads.hooks[PATH] = Gate(lambda request: start_of(request) > 0)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(download.fetch, job, url, target, None)
        eventually(lambda: len(gate.waiting) >= 4, PATIENCE)
        gate.open()
    assert fetched.result() == SHA256
    assert target.read_bytes() == CONTENT and list(target.parent.iterdir()) == [target]
    asked = downloads.ranges(PATH)
    assert len(asked) == len(downloads.requests) > downloads.connections
    assert all(last - first < RANGE for first, last in asked)


@pytest.mark.parametrize("size", [0, 1, RANGE - 1, RANGE, RANGE + 1, 2 * RANGE])
def test_sizes_around_a_range(job, downloads, target, size):
    content = CONTENT[:size]
    sha512 = hashlib.sha512(content).hexdigest()
    url = downloads.add_file("a", content)["url"]
    assert download.fetch(job, url, target, sha512.upper()) == sha512
    assert target.read_bytes() == content


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_a_server_that_ignores_ranges_sends_the_file_once(job, downloads, url, target, sha256):
    downloads.rangeless.add(PATH)
    assert download.fetch(job, url, target, sha256) == SHA256
    assert target.read_bytes() == CONTENT and len(downloads.requests) == 1


def test_a_server_may_begin_to_ignore_ranges(job, downloads, url, target, notes):
    downloads.hooks[PATH] = at_request(6, lambda: downloads.rangeless.add(PATH))
    download.fetch(job, url, target, SHA256)
    assert target.read_bytes() == CONTENT and "starting over" not in str(notes)


def test_ranges_that_nothing_ties_together_are_not_joined(job, downloads, url, target):
    downloads.tagless.add(PATH)
    downloads.hooks[PATH] = at_request(2, lambda: downloads.files.update({PATH: OTHER}))
    assert download.fetch(job, url, target, None) == digest(OTHER)
    assert target.read_bytes() == OTHER and len(downloads.requests) == 2


@pytest.mark.parametrize("new", [OTHER, OTHER[: 3 * RANGE], OTHER + b"more"], ids=len)
@pytest.mark.parametrize("is_expected", [False, True])
def test_a_file_that_changes_meanwhile_is_fetched_anew(
    job, downloads, url, target, new, is_expected
):
    downloads.hooks[PATH] = at_request(8, lambda: downloads.files.update({PATH: new}))
    assert download.fetch(job, url, target, digest(new) if is_expected else None) == digest(new)
    assert target.read_bytes() == new


def test_a_file_that_changes_to_a_wrong_one_is_refused(job, downloads, url, target):
    downloads.hooks[PATH] = at_request(8, lambda: downloads.files.update({PATH: OTHER}))
    with pytest.raises(StepError, match=f"has the checksum {digest(OTHER)}, not {SHA256}; check"):
        download.fetch(job, url, target, SHA256)
    assert list(target.parent.iterdir()) == []


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_servers_may_tag_one_file_differently(job, downloads, url, target, tmp_path, sha256):
    (copy := tmp_path / "copy").write_bytes(CONTENT)
    downloads.hooks[PATH] = lambda request: downloads.files.update(
        {PATH: copy if start_of(request) else CONTENT}
    )
    assert download.fetch(job, url, target, sha256) == SHA256
    assert target.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "head",
    [
        b"200 OK\r\n",
        b"200 OK\r\nTransfer-Encoding: chunked\r\n",
        b"206 Partial Content\r\nContent-Range: bytes 5-9/10\r\n",
    ],
    ids=["no length", "chunked", "another range"],
)
def test_answers_that_name_no_size_or_a_wrong_range(job, target, head):
    def answer(client, address, server):
        is_ranged = b"Range:" in client.recv(1 << 16)
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(CONTENT), CONTENT) if b"chunk" in head else CONTENT
        if b"206" in head and is_ranged:
            client.sendall(b"HTTP/1.1 %s\r\n12345" % head)
        else:
            client.sendall(b"HTTP/1.1 %s\r\n%s" % (b"200 OK\r\n" if b"206" in head else head, body))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        found = download.fetch(job, f"http://127.0.0.1:{server.server_address[1]}/a", target, None)
        server.shutdown()
    assert found == SHA256 and target.read_bytes() == CONTENT


@pytest.mark.slow("many downloads")
@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_faults_gives_a_wrong_byte(job, downloads, url, target, waits, seed):
    chance, healthy = random.Random(seed), threading.Event()
    faults = [(500, {}), (503, {}), (429, {"Retry_After": 1}), None, None, None]

    def misbehave(request):
        downloads.cuts[PATH] = start_of(request) + chance.randrange(3 * RANGE)
        if healthy.is_set():
            return downloads.cuts.clear()
        return chance.choice(faults)

    downloads.hooks[PATH] = misbehave
    for attempt in itertools.count():
        if attempt == 5:
            healthy.set()
        try:
            assert download.fetch(job, url, target, SHA256 if seed % 2 else None) == SHA256
            break
        except SourceUnavailable:
            assert not target.exists() and attempt < 6
    assert target.read_bytes() == CONTENT


@pytest.mark.parametrize("status", [403, 429, 503])
def test_connections_that_a_server_refuses_are_not_replaced(
    job, downloads, url, target, waits, status
):
    seen, refused = [], []

    def admit_one(request):
        """The first connection may end before the others are refused, and is then made again."""
        if request not in seen:
            seen.append(request)
        if request in seen[1:4]:
            refused.append(request)
            return status, {"Retry_After": 600}
        return eventually(lambda: len(refused) >= 3 or not start_of(request), PATIENCE) and None

    downloads.hooks[PATH] = admit_one
    download.fetch(job, url, target, SHA256)
    assert target.read_bytes() == CONTENT and len(refused) == 3 and len(seen) <= 5


def test_a_403_is_not_final_if_the_working_connection_has_ended_first(
    job, downloads, url, target, waits, monkeypatch
):
    """That one brings no byte, so the round shows no progress and ends with the refusal."""
    counts, body = [], threading.Event()

    def share(self, claim, refused_for):
        counts.append(claim.open)
        return 2 if len(counts) == 1 else claim.open

    def refuse_the_second(request):
        if len(downloads.requests) != 2:
            return None
        eventually(lambda: 2 in counts, PATIENCE)
        body.set()
        eventually(lambda: counts[-1] == 1, PATIENCE)
        downloads.cuts.clear()
        return 403, {}

    monkeypatch.setattr(transfer.Share, "renew", share)
    downloads.holds[PATH], downloads.cuts[PATH] = body, 0
    downloads.hooks[PATH] = refuse_the_second
    download.fetch(job, url, target, SHA256)
    assert target.read_bytes() == CONTENT
    assert [first for first, _ in downloads.ranges(PATH)[:3]] == [0, RANGE, 0]


def test_the_range_of_a_silent_connection_goes_to_another(job, downloads, url, target, monkeypatch):
    monkeypatch.setattr(lanes, "_SILENT_SECONDS", 0.05)
    gate = Gate(lambda request: start_of(request) == 5 * RANGE and not gate.waiting)
    downloads.hooks[PATH] = gate
    download.fetch(job, url, target, SHA256)
    gate.open()
    assert target.read_bytes() == CONTENT
    assert [first for first, _ in downloads.ranges(PATH)].count(5 * RANGE) >= 2


def test_connections_beyond_the_share_are_dropped(job, downloads, url, target, monkeypatch):
    gate, counts = Gate(lambda request: start_of(request) > 0), []

    def share(self, claim, refused_for):
        counts.append(claim.open)
        return 2 if len(gate.waiting) >= 6 else 6

    monkeypatch.setattr(transfer.Share, "renew", share)
    downloads.hooks[PATH] = gate
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(download.fetch, job, url, target, SHA256)
        eventually(lambda: 6 in counts and counts[-1] == 2, PATIENCE)
        gate.open()
    assert fetched.result() == SHA256 and max(counts) == 6


def test_a_server_that_stays_broken_is_given_up(job, downloads, url, target, waits):
    downloads.cuts[PATH] = 0
    with pytest.raises(SourceUnavailable, match="the download of a ended early"):
        download.fetch(job, url, target, SHA256)
    assert waits == [1, 2, 3]


def test_a_file_that_does_not_fit_is_refused_at_once(job, downloads, url, target, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=len(CONTENT) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StepError, match=r"a needs .* free some space or set models_dir"):
        download.fetch(job, url, target, SHA256)
    assert len(downloads.requests) == 1 and list(target.parent.iterdir()) == []


def test_a_disk_that_fills_up_is_named(job, url, target, monkeypatch):
    def write(descriptor, data, position, real=os.pwrite):
        if position > 10 * RANGE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data[:1000], position)

    with monkeypatch.context() as patch, pytest.raises(StepError, match=r"No space.*; free some"):
        patch.setattr(os, "pwrite", write)
        download.fetch(job, url, target, SHA256)
    assert download.fetch(job, url, target, SHA256) == SHA256


class TestTheHub:
    @pytest.fixture
    def hub(self, job):
        with SigningHub() as server:
            server.needs_bounded_ranges = True
            server.add_repository("a/b", {"m.gguf": CONTENT})
            job.context["hub"], job.secrets["hf_token"] = server.hub.url, "hunter2"
            yield server

    def fetch(self, job, target):
        found = model_download.fetch_model(job, {"hf": "a/b"}, "c" * 40, target, "gguf")
        assert found == {"m.gguf": SHA256} and (target / "m.gguf").read_bytes() == CONTENT

    def test_it_is_asked_once_and_keeps_the_token(self, job, hub, target):
        self.fetch(job, target)
        assert [h["Authorization"] for h in hub.hub.fetched("m.gguf")] == ["Bearer hunter2"]
        assert {h["Authorization"] for h in hub.cdn.fetched("m.gguf")} == {None}

    def test_it_is_asked_once_more_when_the_address_expires(self, job, hub, target):
        check, expire = hub.cdn.hooks["/m.gguf"], at_request(9, lambda: setattr(hub, "key", 1))
        hub.cdn.hooks["/m.gguf"] = lambda request: expire(request) or check(request)
        self.fetch(job, target)
        assert len(hub.hub.fetched("m.gguf")) == 2

    def test_a_refusal_that_lasts_shows_no_signature(self, job, hub, target, notes, waits):
        hub.cdn.hooks["/m.gguf"] = lambda request: (403, {}) if start_of(request) else None
        with pytest.raises(StepError, match="the Hub answered HTTP 403 for a/b") as raised:
            self.fetch(job, target)
        kept = b"".join(path.read_bytes() for path in target.parents[1].rglob("*.[rj][as]*"))
        assert kept and "key=" not in f"{raised.value}{notes}{kept}"

    def test_a_mirror_may_have_the_file_itself(self, job, hub, target):
        path = f"/a/b/resolve/{'c' * 40}/m.gguf"
        hub.hub.files[path] = CONTENT
        del hub.hub.hooks[path]
        self.fetch(job, target)
        assert len(hub.hub.ranges("m.gguf")) == len(hub.hub.fetched("m.gguf")) - 1 > 10


class TestAConsumer:
    def test_it_reads_while_the_rest_is_on_its_way(self, job, downloads, url, target):
        gate = downloads.hooks[PATH] = Gate(lambda request: start_of(request) >= 2 * RANGE)
        read = []

        def consume(stream):
            read.append(stream.read(2 * RANGE))
            assert not target.exists()
            gate.open()
            read.append(stream.read())

        download.fetch(job, url, target, SHA256, consume=consume)
        assert b"".join(read) == CONTENT

    def test_it_starts_again_with_the_download_and_with_a_file_that_is_there(
        self, job, url, target
    ):
        target.parent.mkdir()
        target.with_name("a.part").write_bytes(b"of another file")
        read = []

        def consume(stream):
            read.append(stream.read() == CONTENT)
            if not read[-1]:
                raise ValueError("this is no archive")

        for _ in range(2):
            download.fetch(job, url, target, SHA256, consume=consume)
        assert read == [False, True, True]

    @pytest.mark.parametrize(("sha256", "told"), [(SHA256, "no archive"), ("0" * 64, "checksum")])
    def test_its_error_counts_only_if_the_file_is_right(self, job, url, target, sha256, told):
        def consume(stream):
            raise StepError("this is no archive")

        with pytest.raises(StepError, match=told):
            download.fetch(job, url, target, sha256, consume=consume)

    def test_it_is_given_no_more_once_the_download_has_failed(self, job, downloads, target):
        target.parent.mkdir()
        target.with_name("a.part").write_bytes(CONTENT)
        read = []

        def consume(stream):
            eventually(lambda: stream.raw._partial._is_stopped, PATIENCE)
            read.append(stream.read())

        with pytest.raises(StepError, match="HTTP 404"):
            download.fetch(job, f"{downloads.url}/gone", target, SHA256, consume=consume)
        assert read == [b""] and target.with_name("a.part").read_bytes() == CONTENT

    def test_a_stop_does_not_wait_for_the_rest(self, job, downloads, url, target):
        gate = downloads.hooks[PATH] = Gate(lambda request: start_of(request) > 0)

        def consume(stream):
            stream.read(RANGE)
            raise Stopped("it was stopped")

        with pytest.raises(Stopped):
            download.fetch(job, url, target, SHA256, consume=consume)
        gate.open()
        assert target.with_name("a.part").read_bytes() == CONTENT[:RANGE]
