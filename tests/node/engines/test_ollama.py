"""How Ollama gets its models, and that one that is too old is refused."""

import json
import sys

import pytest

from gpunode.common.software import ollama
from gpunode.common.step_errors import StepError
from gpunode.node.engines.ollama_store import Store
from gpunode.node.serving import loopback
from gpunode.spec.loading.problems import SpecError
from tests.support import assets, shapes
from tests.support.downloads import digest
from tests.support.job_node import JobNode
from tests.support.model_nodes import engine_on_a_node, fetched_weights
from tests.support.plans import judged, node

PARTS = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
HEADER = shapes.gguf_header("llama", {})


def blobs_of(engine):
    """The blobs of its model, which are all that its store may hold."""
    store = Store(engine.folder / "ollama")
    layers = store.layers(engine.ledger.entry(engine.models[0])["manifest"])
    assert set(layers) == set(store.blobs.iterdir())
    assert not list(engine.folder.glob("ollama-files/*"))
    return sorted(path.name for path in layers)


def with_ollama(folder, downloads, model):
    install = {"path": str(assets.conda("ollama") / "bin/ollama")}
    return engine_on_a_node(folder, downloads, "ollama", model=model, install=install)


@pytest.mark.slow("Ollama")
def test_a_gguf_becomes_the_model_that_ollama_would_make_without_passing_its_import(
    tmp_path, downloads, monkeypatch
):
    """Newer versions than the tests' copy each file that they are given to import."""
    file, asked, request = downloads.add_file("a.gguf", assets.chat_model()), [], loopback.request

    def noting(port, path, body=None, **options):
        asked.append(body)
        return request(port, path, body, **options)

    monkeypatch.setattr(loopback, "request", noting)
    engine = with_ollama(tmp_path, downloads, file)
    usual = Store(assets.ollama_store())
    assert blobs_of(engine) == sorted(path.name for path in usual.layers(usual.manifest("smol")))
    assert "files" in json.dumps(asked) and file["sha256"] not in json.dumps(asked)


@pytest.mark.slow("Ollama")
@pytest.mark.parametrize("refused", [None, "manifests/latest", "blobs"])
def test_ollama_pulls_only_what_its_registry_gives_nobody_else(tmp_path, downloads, refused):
    name = downloads.add_registry()
    weights = f"/v2/library/smol/blobs/sha256:{digest(assets.chat_model())}"
    if refused:
        path = weights if refused == "blobs" else f"/v2/library/smol/{refused}"
        downloads.refusals[path] = [(401, {}, b"")]
    engine = with_ollama(tmp_path, downloads, {"ollama": name, "name": "smol"})
    assert weights.rpartition("/")[2].replace(":", "-") in blobs_of(engine)
    agents = {headers["User-Agent"].partition("/")[0] for headers in downloads.fetched(weights)}
    assert ("ollama" in agents) == bool(refused)


@pytest.mark.slow("Ollama")
def test_weights_that_two_models_share_are_downloaded_once(tmp_path, downloads):
    name, manifests = downloads.add_registry(), "/v2/library/smol/manifests"
    downloads.files[f"{manifests}/same"] = downloads.files[f"{manifests}/latest"]
    models = [{"ollama": f"{name}:{tag}", "name": tag} for tag in ("latest", "same")]
    install = {"path": str(assets.conda("ollama") / "bin/ollama")}
    engine = engine_on_a_node(tmp_path, downloads, "ollama", models=models, install=install)
    assert all(map(engine.has, engine.models))
    assert downloads.times_fetched(digest(assets.chat_model())) == 1


def test_parts_are_refused_in_preview_for_an_ollama_that_cannot_join_them(downloads):
    downloads.add_repository("test/m", dict.fromkeys(PARTS, HEADER))
    ollama = {"model": {"hf": "test/m"}, "device": "cpu"}
    with pytest.raises(SpecError, match=r"in parts, which Ollama 0\.24\.0 cannot join; use"):
        judged(downloads, ollama=ollama | {"install": "conda"})
    judged(downloads, ollama=ollama | {"version": "0.30.0"})


@pytest.mark.slow("Ollama")
def test_an_installed_ollama_is_asked_before_the_parts_are_fetched(tmp_path, downloads):
    downloads.add_repository("test/m", dict.fromkeys(PARTS, HEADER))
    install = {"path": str(assets.conda("ollama") / "bin/ollama")}
    with pytest.raises(StepError, match=r"in parts, which Ollama 0\.24\.0 cannot join"):
        engine_on_a_node(tmp_path, downloads, "ollama", model={"hf": "test/m"}, install=install)
    assert fetched_weights(downloads) == []


@pytest.mark.parametrize("keys", [{"version": "v0.13.5"}, {"version": "0.9.6", "install": "conda"}])
def test_a_written_version_before_the_minimum_is_refused(keys):
    said = r"ollama\.version.* is too old, since gpunode needs 0\.14 or later; write a later one"
    with pytest.raises(SpecError, match=said):
        node(engines={"ollama": keys})
    node(engines={"ollama": keys | {"version": "0.14.0"}})


STAND_IN = """#!{python}
import http.server, os, sys

if sys.argv[1] == "--version":
    print("Warning: could not connect to a running Ollama instance")
    print("Warning: client version is {version}")
    sys.exit()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{{"version": "{version}"}}')


port = int(os.environ["OLLAMA_HOST"].partition(":")[2])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def installed(folder, version):
    """The settings of an Ollama on the node that only tells its version."""
    (program := folder / "ollama").write_text(
        STAND_IN.format(python=sys.executable, version=version)
    )
    program.chmod(0o755)
    return {"type": "ollama", "install": {"path": str(program)}, "model": "smol"}


@pytest.mark.slow("Ollama")
@pytest.mark.parametrize("step", ["engine", "models"])
def test_an_installed_version_before_the_minimum_fails_the_step(tmp_path, downloads, step):
    said = r"Ollama 0\.13\.5 is too old, since gpunode needs 0\.14 or later; upgrade it"
    with JobNode(tmp_path, downloads) as host, pytest.raises(StepError, match=said):
        host.configure(installed(tmp_path, "0.13.5")).up(step)


@pytest.mark.parametrize("version", ["0.14.0-rc1", "1.0.0", "0.0.0"])
def test_the_minimum_and_a_build_from_source_are_accepted(version):
    assert ollama.why_too_old(version) is None
