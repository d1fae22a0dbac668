"""Stand-ins for a GPU, for vLLM and SGLang, and for NVIDIA's packages."""

import io
import json
import shlex
import shutil
import zipfile

from tests.support import assets
from tests.support.downloads import digest
from tests.support.stacks import REPOSITORY, answer

STAND_IN = REPOSITORY / "tests/simulators/engine.py"
COMMAND_LINES = assets.CACHE / "command-lines"  # what the stand-ins were started with
UVM = "/run/nvidia-uvm"  # for CUDA's device: only root can make it, and a reboot takes it away
CONFIG = {"num_attention_heads": 12, "num_key_value_heads": 4, "max_position_embeddings": 4096}
CONFIG |= {"num_hidden_layers": 2, "hidden_size": 768, "torch_dtype": "bfloat16"}


def nvidia_smi(count, driver="580.95.05", card="NVIDIA L40S, 46068", capability="8.9", free=45500):
    """It answers the queries that are asked of it, and as a driver of that age does."""

    def rows(*cells):
        return "; ".join(f"echo '{n}, GPU-{n}abc, {', '.join(cells)}'" for n in range(count))

    refusal = """echo 'Field "compute_cap" is not a valid field to query.'; exit 2"""
    return f"""\
#!/bin/sh
case "$*" in
*memory.total,memory.free*) echo '{card.partition(", ")[2]}, {free}';;
*compute_cap*) {refusal if driver < "510" else rows(card, capability, driver)};;
*) {rows(card, driver)};;
esac
"""


def failing_nvidia_smi(said, status):
    return f"#!/bin/sh\necho {shlex.quote(said)}\nexit {status}\n"


def nvcc(release):
    return f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.88'\n"


def put(host, path, text):
    (target := host.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)
    target.chmod(0o755)


def configure(host, gpus):
    """Gives it GPUs, and both engines in /usr/local/bin."""
    put(host, "/usr/bin/nvidia-smi", nvidia_smi(gpus))
    put(host, "/usr/bin/nvidia-modprobe", f'#!/bin/sh\necho "$@" >{UVM}\n')
    for name in ("vllm", "sglang"):
        put(host, f"/usr/local/bin/{name}", STAND_IN.read_text())
    return host


def add_model(downloads, name, commit="c" * 40, **config):
    files = {"config.json": json.dumps(CONFIG | config).encode(), "model.safetensors": b"weights"}
    downloads.add_repository(name, files | {"original/consolidated.pth": b"twice"}, commit=commit)
    return name


def cluster(hosts, downloads):
    """Starts the hosts a and b, and returns them with a group that makes them one vLLM."""
    head, worker = (configure(hosts.start(), gpus=1) for _ in "ab")
    downloads.add_makers()
    engine = {"model": add_model(downloads, "test/big")}
    engine["install"] = {"path": "/usr/local/bin/vllm"}
    group = {"machine": hosts.machine(a=head, b=worker), "engines": {"vllm": engine}}
    return head, worker, group | {"cluster": True}


def report(stack, engine=None, node=None):
    """What the stand-in says of itself. It needs a tunnel."""
    outputs = stack.outputs()
    endpoint = outputs.endpoint(engine=engine)
    url = endpoint.urls[node] if node else endpoint.url
    return json.loads(answer(url, outputs.api_key(), endpoint.models[0]))


def flag(said, name):
    return said["arguments"][said["arguments"].index(name) + 1]


def keep_command_lines(test, *hosts):
    """For scripts/parsers."""
    paths = [
        p for host in hosts for p in (host.root / "var/lib").glob("gpunode/**/command-lines.*")
    ]
    COMMAND_LINES.mkdir(exist_ok=True)
    (COMMAND_LINES / f"{test}.jsonl").write_text("".join(path.read_text() for path in paths))


def _add_wheel(downloads, name, version, files):
    data, stem = io.BytesIO(), f"{name.replace('-', '_')}-{version}"
    files |= {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data, "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o100755 if text.startswith("#!") else 0o100644) << 16
            wheel.writestr(entry, text)
    file = f"{stem}-py3-none-any.whl"
    downloads.add_file(file, data.getvalue())
    downloads.files[f"/simple/{name}/"] = f'<a href="/files/{file}">{file}</a>'.encode()


def add_package(downloads, name, version):
    """The stand-in as a wheel, in the index of `Downloads.add_index`, beside NVIDIA's toolkit."""
    script = STAND_IN.read_text().replace("#!/usr/bin/python3", "#!python")
    _add_wheel(downloads, name, version, {f"{name}-{version}.data/scripts/{name}": script})
    toolkit = {"nvidia/cu13/bin/nvcc": nvcc("13.0"), "nvidia/cu13/lib/libcudart.so.13": "library"}
    _add_wheel(downloads, "cuda-toolkit", "13.0.3", toolkit)


def bus(devices, bridge=False):
    """The files of the PCI bus. An HGX B200 has no NVSwitch there, but a bridge to them."""
    cards = [{"vendor": 0x10DE, "class": 0x030200, "device": device} for device in devices]
    cards += [{"vendor": 0x15B3, "class": 0x020700, "device": 0x1021}]
    files = {f"{n}/{key}": f"{v:#x}" for n, card in enumerate(cards) for key, v in card.items()}
    return files | {f"{len(devices)}/vpd": f"MLX:MN=MLNX:{'SMDL=SW_MNG' * bridge}:MODL=CX7"}


def add_card(host, device=0x26B9, bridge=False):
    """On the bus until the next boot."""
    files = bus([device], bridge).items()
    writes = "; ".join(f"mkdir -p {path[0]}; echo {text} >{path}" for path, text in files)
    host.run(f"mount -t tmpfs none /sys/bus/pci/devices; cd /sys/bus/pci/devices; {writes}")


class NvidiaRepositories:
    """Real, signed apt repositories with the layout of NVIDIA's, and packages that pretend."""

    def __init__(self, downloads, folder):
        self._downloads, self._folder = downloads, folder
        self._gpg = ["gpg", "--homedir", folder, "--batch", "--passphrase", ""]
        folder.mkdir(mode=0o700)
        assets.run(*self._gpg, "--quick-generate-key", "stand-in", "ed25519")
        key = assets.run(*self._gpg, "--armor", "--export")
        # Its module loads only at a boot.
        loaded = f"[ -e /run/just-installed ] && echo {self.NO_MODULE} && exit 9\n"
        smi = nvidia_smi(1).replace("\n", f"\n{loaded}", 1)
        driver = {"usr/bin/nvidia-smi": smi, "DEBIAN/postinst": "#!/bin/sh\n>/run/just-installed"}
        headers = f"linux-headers-{assets.run('uname', '-r').strip()}"
        names = ("nvidia-driver-pinning-580", "build-essential", headers, "gcc-13", "cuda-drivers")
        plain = {name: {} for name in (*names, "nvlsm", "infiniband-diags")}
        unit = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
        plain["nvidia-fabricmanager"] = {"lib/systemd/system/nvidia-fabricmanager.service": unit}
        self._publish("/cuda/debian12/x86_64", plain | {"nvidia-open": driver})
        source = (
            f"deb [signed-by=/usr/share/keyrings/cuda.asc] {downloads.url}/cuda/debian12/x86_64 /"
        )
        files = {"usr/share/keyrings/cuda.asc": key, "etc/apt/sources.list.d/cuda.list": source}
        path = "/cuda/debian12/x86_64/cuda-keyring_1.1-1_all.deb"
        downloads.files[path] = self._package("cuda-keyring", files)
        programs = ("nvidia-ctk", "nvidia-container-runtime-hook")
        toolkit = {
            f"usr/bin/{name}": '#!/bin/sh\necho "$@" >>/var/log/toolkit' for name in programs
        }
        others = (
            "nvidia-container-toolkit-base",
            "libnvidia-container-tools",
            "libnvidia-container1",
        )
        packages = {name: {} for name in others} | {"nvidia-container-toolkit": toolkit}
        self._publish("/toolkit/stable/deb/amd64", packages)
        downloads.files["/toolkit/gpgkey"] = key.encode()
        assets.run("gpgconf", "--homedir", folder, "--kill", "all")
        self.tools = {
            "nvidia_driver": {"url": f"{downloads.url}/cuda"},
            "nvidia_toolkit": {"url": f"{downloads.url}/toolkit"},
        }

    NO_MODULE = '"NVIDIA-SMI has failed because it couldn\'t communicate with the NVIDIA driver"'

    @staticmethod
    def _control(name):
        return (
            f"Package: {name}\nVersion: 999\nArchitecture: all\nMaintainer: none\nDescription: x\n"
        )

    def _package(self, name, files):
        root = self._folder / "root"
        shutil.rmtree(root, ignore_errors=True)
        for path, text in {"DEBIAN/control": self._control(name), **files}.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
            (root / path).chmod(0o755 if text.startswith("#!") else 0o644)
        assets.run("dpkg-deb", "--build", root, self._folder / "built.deb")
        return (self._folder / "built.deb").read_bytes()

    def _publish(self, place, packages):
        served = {f"{name}.deb": self._package(name, files) for name, files in packages.items()}
        served["Packages"] = "\n".join(
            f"{self._control(file[:-4])}Filename: {file}\nSize: {len(deb)}\nSHA256: {digest(deb)}\n"
            for file, deb in served.items()
        ).encode()
        listing = f" {digest(served['Packages'])} {len(served['Packages'])} Packages"
        release = f"Date: Mon, 01 Jan 2024 00:00:00 UTC\nSHA256:\n{listing}\n"
        served["InRelease"] = assets.run(*self._gpg, "--clearsign", input=release).encode()
        self._downloads.files |= {f"{place}/{name}": content for name, content in served.items()}
