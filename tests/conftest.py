import gc
import os
import signal

import pytest
from hypothesis import settings

from tests.support import scheduling
from tests.support.downloads import Downloads
from tests.support.machines import openstack
from tests.support.machines.hosts import BRIDGE, Hosts, network
from tests.support.stacks import CLOUD_PREFIXES, CLOUD_URLS, NOWHERE, Stack

_IP_LOOKUP = "GPUNODE_IP_LOOKUP_URL"


def _set_environment(wanted):
    """It is never empty meanwhile, since threads may read it."""
    os.environ.update(wanted)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]


settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
for name in ("SSH_AUTH_SOCK", "HF_TOKEN"):
    os.environ.pop(name, None)
# Only scripts/contract may reach a real cloud. A key file in the home folder then leads nowhere.
if "GPUNODE_CONTRACT_MACHINE" not in os.environ:
    _others = {k: v for k, v in os.environ.items() if not k.startswith(CLOUD_PREFIXES)}
    _set_environment(_others | dict.fromkeys([*CLOUD_URLS, _IP_LOOKUP], NOWHERE))
# The tests start Python thousands of times, and Pulumi hundreds.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("GOGC", "400")
# A background job hands down an ignored Ctrl-C, and Pulumi then waits 5 s for its provider to end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    text = "no slow test, none with hosts, one with a real stack, and one cloud for a test"
    parser.addoption("--quick", action="store_true", help=text)
    parser.addoption("--vm", action="store_true", help="only the story on a virtual machine")
    parser.addoption("--soak", action="store_true", help="also the cases that CI leaves out")


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: a further case that only scripts/soak runs")
    config.addinivalue_line("markers", "slow(needs): --quick leaves it out, for what it needs")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that is imported stays to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.freeze()  # pytest collects five times as it ends


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("soak") and not config.getoption("soak"):
            return False
        return scheduling.needs_a_virtual_machine(item) == config.getoption("vm")

    wanted = list(filter(is_wanted, items))
    if config.getoption("quick"):
        wanted = scheduling.quick(wanted)
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted
    scheduling.arrange(items)


@pytest.fixture(autouse=True)
def _same_environment():
    """`monkeypatch` may end after a fixture that has set a variable, and put that value back."""
    before = dict(os.environ)
    yield
    _set_environment(before)


@pytest.fixture(scope="session")
def rig_image():
    if os.geteuid() != 0:
        if os.environ.get("CI"):
            pytest.fail("in CI the tests must run as root, for their hosts")
        pytest.skip("needs root, to start hosts with systemd-nspawn")
    with network():
        yield


@pytest.fixture(scope="session")
def control_plane(rig_image):
    with openstack.control_plane() as clouds_file:
        yield clouds_file


@pytest.fixture
def hosts(rig_image, tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("keys")) as hosts:
        yield hosts


@pytest.fixture
def downloads(request):
    with Downloads(
        BRIDGE if "hosts" in request.fixturenames and os.geteuid() == 0 else "127.0.0.1"
    ) as server:
        yield server


@pytest.fixture
def stack(tmp_path, downloads):
    with Stack(tmp_path / "project", downloads.environment) as stack:
        yield stack
