"""RunPod's REST API v2, after its OpenAPI description, and what we use of its GraphQL API."""

import base64
import contextlib
import datetime
import http
import itertools
import json
import re
import shutil
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpunode.remote.errors import Refused, Unreachable
from tests.simulators.server import Answer, Dropped, Simulator, route
from tests.support import gpus
from tests.support.machines.hosts import FOLDER
from tests.support.machines.pods import Pod

POD, VOLUME = r"/v2/pods/(\w+)", r"/v2/network-volumes/(\w+)"
RTX_4090, L40S = "NVIDIA GeForce RTX 4090", "NVIDIA L40S"
BOOT_SECONDS = 3
_GPUS = {  # the name, the memory, and the price in the Secure Cloud if it is sold there
    RTX_4090: ("RTX 4090", 24, 0.69),
    L40S: ("L40S", 48, 0.86),
    "NVIDIA GeForce RTX 3070": ("RTX 3070", 8, 0),
    "NVIDIA RTX A5000": ("RTX A5000", 24, 0.27),
    "NVIDIA L40": ("L40", 48, 0.99),
    "NVIDIA A100-SXM4-80GB": ("A100 SXM", 80, 1.49),
    "NVIDIA H100 PCIe": ("H100 PCIe", 80, 2.39),
    "NVIDIA H100 80GB HBM3": ("H100 SXM", 80, 2.99),
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": ("RTX PRO 6000", 96, 1.89),
    "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb": ("PRO 6000 MIG 24GB", 24, 0.20),
    "AMD Instinct MI300X OAM": ("MI300X", 192, 0.25),
}
_DATA_CENTERS = {  # the continent, the types of volumes, and the usual stock
    "EU-RO-1": ("EUROPE", ["STANDARD"], "HIGH"),
    "EU-NL-1": ("EUROPE", ["HIGH_PERFORMANCE", "STANDARD"], "LOW"),
    "US-KS-2": ("NORTH_AMERICA", ["STANDARD"], "MEDIUM"),
    "US-TX-4": ("NORTH_AMERICA", [], "HIGH"),
}
_ACTIONS = {
    "PROVISIONING": ["stop", "terminate"],
    "STARTING": ["stop", "terminate"],
    "RUNNING": ["stop", "restart", "terminate"],
    "EXITED": ["start", "terminate"],
    "ERROR": ["start", "terminate"],
    "TERMINATED": [],
}
_WINDOWS = {"minute": (60, 60), "hour": (3000, 3600), "day": (50_000, 86_400)}  # calls, seconds
_POD_FIELDS = {"name", "image", "gpu", "cloud", "dataCenterIds", "disk", "mounts", "ports", "env"}
_POD_FIELDS |= {"args", "entrypoint", "cmd", "startSsh", "startJupyter", "registry"}
_GPU_FIELDS = {"id", "count", "minCudaVersion", "allowedCudaVersions"}
_NO_STOCK = (
    "There are no longer any instances available with the requested specifications. "
    "Please refresh and try again."
)
_NO_MONEY = "Your account balance is too low to rent a pod. Please add funds to your account."
_REFUSED_CREATES = {
    "no_stock": (400, _NO_STOCK),  # although the catalog shows some
    "machine_lacks_resources": (
        400,
        "This machine does not have the resources to deploy your pod. "
        "Please try a different machine",
    ),
    "no_stock_in_new_words": (400, "Nothing can be scheduled at the moment."),
    "pool_closed": (403, "access denied"),
    "no_money": (402, _NO_MONEY),
    "spend_limit": (400, "This pod would exceed your spend limit."),  # its words are not known
    "no_such_image": (422, "The image was not found in its registry."),
}
# These stay with the pod that was created while they were on.
_QUIRKS = ("key_refused", "ssh_silent", "no_port", "old_driver", "ends_in_error", "no_own_key")
_QUIRKS += ("mount_keeps_owners",)
# These last for one start, the first included.
_OF_A_START = (
    "late_port",
    "stale_port",
    "running_while_pulling",
    "start_without_gpu",
    "start_omits_gpu",
    "start_hides_lost_gpu",
    "gpu_memory_full",  # with `hosts`
)
_WITHOUT_GPU = {"start_without_gpu", "start_omits_gpu", "start_hides_lost_gpu"}


def problem(status, detail, *errors, **headers):
    body = {"title": http.HTTPStatus(status).phrase, "status": status, "detail": detail}
    body |= {"errors": list(errors)} if errors else {}
    return Answer(status, body, Content_Type="application/problem+json", **headers)


def _expect_fields(body, required, known, path="$"):
    errors = [f"{path}: missing property '{key}'" for key in sorted(required - body.keys())]
    errors += [f"{path}: additional properties '{key}' not allowed" for key in body.keys() - known]
    if errors:
        raise problem(422, "Request validation failed.", *errors)


def _now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _version(text):
    return [*map(int, text.split("."))]


def _public(record):
    return {key: value for key, value in record.items() if not key.startswith("_")}


class _Door:
    """The SSH port of a pod that has no host. It greets while `is_open()`, and no more."""

    def __init__(self, is_open):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address, self.is_open = self._listener.getsockname(), is_open
        threading.Thread(target=self._greet, daemon=True).start()

    def _greet(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as caller, contextlib.suppress(OSError):
                    caller.sendall(b"SSH-2.0-OpenSSH_9.6\r\n" * self.is_open())

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class RunPod(Simulator):
    name = "runpod"
    FAULTS = (
        *_REFUSED_CREATES,
        *_QUIRKS,
        *_OF_A_START,
        "no_stock_for_large_disks",
        "ssh_needs_its_flag",
        "create_reply_lost",
        "slashes_dropped",
        "new_pod_not_found",
        "deleted_pod_lingers",
        "delete_fails",
        "start_refused",
        "short_pages",
        "no_paging",
        "empty_runtime",
        "no_data_centers",
        "no_cuda_versions",
        "cost_includes_disks",
        "pull_bills",
        "zero_balance_only_stops",
        "no_room_for_volumes",
        "volume_reply_lost",
        "volume_in_use_is_deleted",
        "volume_stays_busy",
        "bad_key_as_403",
        "key_sees_no_pods",
        "own_key_refused",
        "own_key_cannot_stop",
        "cloudflare",
        "graphql_gone",
        "graphql_errors",
        "graphql_knows_nobody",
    )

    def __init__(self, *arguments, **options):
        self._doors, self._folders = [], []
        self.guests = {}  # with `hosts`, each pod's container, by the pod's id
        self._docker = ThreadPoolExecutor(1)  # starts and stops containers, in order
        self._docker_jobs = []
        super().__init__(*arguments, **options)

    def reset(self):
        super().reset()
        self._close_doors()
        self._ids = itertools.count(4711)
        self.pods, self.volumes, self._terminated = {}, {}, {}
        self.prices = {gpu: price for gpu, (_, _, price) in _GPUS.items()}
        self.sold_out = set()  # of GPUs and of data centers
        self.bad_hosts = set()  # the data centers whose next host has no working port
        self.cuda_versions = {"12.4": True, "12.8": True, "13.0": True}  # whether each is free
        self.balance = 25.0
        self._used = {window: [0, self.clock()] for window in _WINDOWS}  # calls, and since when

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._close_doors()
        self._docker.shutdown()
        for container in self.guests.values():
            container.stop()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        for job in self._docker_jobs:
            job.result()

    def _close_doors(self):
        while self._doors:
            self._doors.pop().close()

    @property
    def environment(self):
        return {"RUNPOD_API_URL": f"{self.url}/v2", "RUNPOD_API_KEY": "key"}

    def machines(self):
        with self.lock:
            self.advance()
            return list(self.pods.values())

    def leftovers(self):
        return [thing["name"] for thing in (*self.machines(), *self.volumes.values())]

    def changes(self):
        return [change for change in super().changes() if not change.endswith("/graphql")]

    # Who may call, and how often.

    def spend_quota(self, window="minute"):
        """Another client of the account makes all the calls that are left."""
        self._used[window][0] = _WINDOWS[window][0]

    def _quotas(self):
        """Returns the calls and the seconds that are left of each window."""
        left = {}
        for window, (calls, seconds) in _WINDOWS.items():
            if self.clock() >= self._used[window][1] + seconds:
                self._used[window] = [0, self.clock()]
            used, since = self._used[window]
            left[window] = (calls - used, int(since + seconds - self.clock()) + 1)
        return left

    def serve(self, request):
        try:
            answer = Answer(200, super().serve(request))
        except Answer as other:
            answer = other
        if request.path.startswith("/v2/") and answer.status != 401:
            with self.lock:
                told = (f'"{name}";r={r};t={t}' for name, (r, t) in self._quotas().items())
                answer.headers["RateLimit"] = ", ".join(told)
        raise answer

    def admit(self, request):
        agent = request.headers["User-Agent"] or ""
        if agent.startswith("Python-urllib") or self.strikes("cloudflare"):
            raise Answer(403, "error code: 1010")
        if not (key := (request.headers["Authorization"] or "").removeprefix("Bearer ")):
            raise problem(401, "missing bearer token")
        request.own = next((p for p in self.pods.values() if p["_api_key"] == key), None)
        if self.strikes("own_key_refused") if request.own else key not in self.accounts:
            is_403 = request.path != "/graphql" and self.strikes("bad_key_as_403")
            raise problem(403, "access denied") if is_403 else problem(401, "invalid api key")
        if request.path != "/graphql":
            self._count_call()
            if request.own and not re.fullmatch(f"{POD}(/action)?", request.path):
                raise problem(403, "access denied")
        return self.accounts.get(key, 1)

    def _count_call(self):
        for window, (calls, seconds) in self._quotas().items():
            if calls <= 0:
                self.throttled += 1
                detail = f"rate limit exceeded for the {window} window"
                raise problem(429, detail, Retry_After=seconds)
        for used in self._used.values():
            used[0] += 1

    def _dispatch(self, request):
        try:
            return super()._dispatch(request)
        except Answer as answer:
            if answer.body == "Not Found":
                raise problem(404, "resource not found") from None
            raise

    # What happens with time.

    def _disks_price(self, pod):
        persistent = pod["mounts"].get("persistent", {}).get("size", 0)
        is_stopped = pod["status"] == "EXITED"
        return (0.2 * persistent if is_stopped else 0.1 * (pod["disk"] + persistent)) / 730

    def _gpus_price(self, pod):
        is_pulling = pod["status"] in ("PROVISIONING", "STARTING")
        is_free = pod["status"] == "EXITED" or (is_pulling and not self.strikes("pull_bills"))
        return 0 if is_free or pod["_start"] & _WITHOUT_GPU else pod["_price"]

    def advance(self):
        self.meter({n: self._gpus_price(p) + self._disks_price(p) for n, p in self.pods.items()})
        for pod in self.pods.values():
            if pod["status"] in ("PROVISIONING", "STARTING") and not pod["_is_booting"]:
                waited = self.clock() - pod["_since"]
                pod["status"] = "STARTING" if waited >= 1 else pod["status"]
                if waited >= BOOT_SECONDS:
                    pod["status"] = "ERROR" if "ends_in_error" in pod["_faults"] else "RUNNING"
                    pod["_faults"].discard("ends_in_error")

    def _is_listening(self, pod):
        delay = 90 if pod["_start"] & {"stale_port", "running_while_pulling"} else 0
        return (
            pod["status"] == "RUNNING"
            and self.clock() >= pod["_since"] + delay
            and not pod["_faults"] & {"ssh_silent", "no_port"}
            and not pod["_start"] & _WITHOUT_GPU
        )

    def _start(self, pod, status):
        """The container gets an empty disk and a new port."""
        faults = {fault for fault in _OF_A_START if self.strikes(fault)}
        pod.update(status=status, startedAt=_now(), _since=self.clock(), _start=faults)
        pod["_old_address"] = pod["_address"]
        if self.hosts:
            pod["_is_booting"] = True
            self._in_docker(lambda: self._boot(pod))
            return
        door = _Door(lambda: pod["_address"] == door.address and self._is_listening(pod))
        self._doors.append(door)  # it stays, so that nothing else gets a port that we have shown
        pod["_address"] = door.address

    def _in_docker(self, work):
        self._docker_jobs.append(self._docker.submit(work))

    def _new_folder(self):
        if not self.hosts:
            return None
        (FOLDER / "disks").mkdir(parents=True, exist_ok=True)
        self._folders.append(Path(tempfile.mkdtemp(dir=FOLDER / "disks")))
        self._folders[-1].chmod(0o755)
        return self._folders[-1]

    def _boot(self, pod):
        if pod["id"] not in self.guests:
            ports, keeps_owners = [self._server.server_port], "mount_keeps_owners" in pod["_faults"]
            self.guests[pod["id"]] = Pod(pod["_folder"], ports=ports, keeps_owners=keeps_owners)
        mounts, container = pod["mounts"], self.guests[pod["id"]]
        env = pod["env"] | {"RUNPOD_POD_ID": pod["id"]}
        env |= {} if "no_own_key" in pod["_faults"] else {"RUNPOD_API_KEY": pod["_api_key"]}
        container.start(
            command=[*pod["entrypoint"], *pod["cmd"]],
            env=env,
            path=(mounts.get("persistent") or mounts["network"][0])["path"],
            gpus=0 if pod["_start"] & _WITHOUT_GPU else pod["gpu"]["count"],
        )
        if "gpu_memory_full" in pod["_start"]:
            smi = gpus.nvidia_smi(pod["gpu"]["count"], free=600)
            gpus.put(container, "/usr/bin/nvidia-smi", smi)
        port = 1 if "ssh_silent" in pod["_faults"] else container.port
        pod.update(_address=(container.ip, port), _is_booting=False)

    def stop(self, pod, status="EXITED"):
        with self.lock:
            pod["status"] = status
            if self.hosts:
                self._in_docker(lambda: self.guests[pod["id"]].stop())

    def remove(self, pod):
        with self.lock:
            self.stop(self.pods.pop(pod["id"]), "TERMINATED")
            self._terminated[pod["id"]] = pod | {"_since": self.clock()}

    def take_gpu(self, pod):
        """Another customer rents the GPU on a stopped pod's host."""
        pod["_is_taken"] = True

    def free_gpu(self, pod):
        pod["_is_taken"] = False

    def end_balance(self):
        """Pods with a network volume are stopped, and the others are deleted."""
        self.balance = 0
        for pod in self.machines():
            is_kept = "network" in pod["mounts"] or self.strikes("zero_balance_only_stops")
            self.stop(pod) if is_kept else self.remove(pod)

    def log_in(self, address, order):
        port = int(address.rpartition(":")[2])
        pod = next((pod for pod in self.machines() if pod["_address"][1] == port), None)
        if not (pod and self._is_listening(pod)):
            raise Unreachable(f"{address} does not answer")
        if "key_refused" in pod["_faults"] or "ssh-ed25519" not in pod["env"].get("PUBLIC_KEY", ""):
            raise Refused(f"{address} refuses our keys")
        return False

    # The catalog.

    def _stock(self, gpu, count=1, oldest_cuda="0"):
        """Returns the level of stock in each data center."""
        has_cuda = any(
            is_free and _version(version) >= _version(oldest_cuda)
            for version, is_free in self.cuda_versions.items()
        )
        is_there = self.prices[gpu] and count <= 8 and has_cuda and gpu not in self.sold_out
        return {
            name: level if is_there and name not in self.sold_out else "NONE"
            for name, (_, _, level) in _DATA_CENTERS.items()
        }

    def _gpu_type(self, gpu, query):
        (name, memory, _), price = _GPUS[gpu], self.prices[gpu]
        row = {"id": gpu, "name": name, "pool": None, "memory": memory}
        row |= {"manufacturer": gpu.split()[0], "secure": bool(price), "community": True}
        row["price"] = {"secure": price, "community": 0.1}
        row["maxCount"] = {"secure": 8 * bool(price), "community": 4}
        if "include" not in query:
            return row
        oldest = query.get("minCudaVersion", "0")
        stock = self._stock(gpu, int(query.get("count", 1)), oldest)
        levels = ("HIGH", "MEDIUM", "LOW", "NONE")
        row["availability"] = min(stock.values(), key=levels.index)
        if row["availability"] != "NONE" and not self.strikes("no_data_centers"):
            row["dataCenters"] = [{"id": n, "name": n, "availability": stock[n]} for n in stock]
        if not self.strikes("no_cuda_versions"):
            row["cudaVersions"] = [
                {"version": version, "available": is_free}
                for version, is_free in self.cuda_versions.items()
                if _version(version) >= _version(oldest)
            ]
        return row

    @route("GET", "/v2/catalog/gpus")
    def list_gpus(self, request):
        query = request.query
        filters = query.keys() & {"product", "count", "cloud", "minCudaVersion", "countryCodes"}
        if "product" not in query if "include" in query else filters:
            raise problem(400, "include=AVAILABILITY and product need each other")
        return {"gpus": [self._gpu_type(gpu, query) for gpu in _GPUS]}

    @route("GET", "/v2/catalog/datacenters")
    def list_data_centers(self, request):
        rows = [
            {"id": name, "name": name, "region": continent, "networkVolumeTypes": types}
            | {"compliance": [], "globalNetwork": False}
            for name, (continent, types, _) in _DATA_CENTERS.items()
        ]
        return {"dataCenters": rows}

    # Pods.

    def _page(self, request, key, rows):
        """Lists the newest first."""
        rows = [r for r in rows if request.account == 1 and self.clock() >= r["_listed_from"]]
        rows.sort(key=lambda row: row["id"], reverse=True)
        if self.strikes("no_paging"):  # as in the description of August
            return {key: rows}
        if cursor := request.query.get("cursor"):
            if not (last := base64.b16decode(cursor).decode()).startswith(key):
                raise problem(422, "Request validation failed.", "cursor: it is malformed")
            rows = [row for row in rows if row["id"] < last.removeprefix(key)]
        page = rows[: 1 if self.strikes("short_pages") else int(request.query.get("limit", 1000))]
        has_more = len(page) < len(rows)
        cursor = base64.b16encode((key + page[-1]["id"]).encode()).decode() if has_more else None
        return {key: page, "pagination": {"nextCursor": cursor, "hasNextPage": has_more}}

    def _shown(self, pod):
        row, waited = _public(pod), self.clock() - pod["_since"]
        is_off = pod["status"] in ("EXITED", "TERMINATED")
        cost = pod["_price"] + self._disks_price(pod) * self.strikes("cost_includes_disks")
        row |= {"actions": _ACTIONS[pod["status"]], "cost": 0 if is_off else round(cost, 3)}
        row["ssh"] = {"proxy": None, "direct": None}
        row["runtime"] = {} if self.strikes("empty_runtime") else None
        if pod["status"] != "RUNNING":
            return row
        row["runtime"] = {"uptime": int(waited), "ports": []}
        if "start_without_gpu" in pod["_start"]:
            row["gpu"] = pod["gpu"] | {"count": 0}
        if "start_omits_gpu" in pod["_start"]:
            del row["gpu"]
        is_late = "late_port" in pod["_start"] and waited < 40
        if not (is_late or "no_port" in pod["_faults"]) and "22/tcp" in pod["ports"]:
            is_stale = "stale_port" in pod["_start"] and waited < 90 and pod["_old_address"]
            host, port = pod["_old_address"] if is_stale else pod["_address"]
            direct = {"host": host, "port": port, "username": "root"}
            row["ssh"]["direct"] = direct | {"command": f"ssh root@{host} -p {port}"}
            row["runtime"]["ports"] = [{"private": 22, "public": port, "type": "tcp", "ip": host}]
        return row

    def _lingering(self):
        found = [pod for pod in self._terminated.values() if self.clock() < pod["_since"] + 600]
        return {pod["id"]: pod for pod in found if self.strikes("deleted_pod_lingers")}

    def _existing(self, request, pod_id, pods=None):
        pod = (pods or self.pods).get(pod_id)
        is_hidden = request.own not in (None, pod) or self.strikes("key_sees_no_pods")
        if not pod or request.account != 1 or is_hidden:
            raise problem(404, "resource not found")
        return pod

    @route("GET", "/v2/pods")
    def list_pods(self, request):
        if self.strikes("key_sees_no_pods"):
            raise problem(403, "access denied")
        page = self._page(request, "pods", (self.pods | self._lingering()).values())
        return page | {"pods": [*map(self._shown, page["pods"])]}

    @route("GET", POD)
    def get_pod(self, request, pod_id):
        pod = self._existing(request, pod_id, self.pods | self._lingering())
        if self.clock() < pod["_listed_from"] and self.strikes("new_pod_not_found"):
            raise problem(404, "pod not found")
        return self._shown(pod)

    def _check_pod(self, request):
        body = request.body
        if int(request.headers["Content-Length"]) > 102_400:
            raise problem(413, "request body too large")
        _expect_fields(body, {"name", "image", "gpu"}, _POD_FIELDS)
        _expect_fields(body["gpu"], {"id"}, _GPU_FIELDS, "$.gpu")
        _expect_fields(mounts := body.get("mounts", {}), set(), {"persistent", "network"})
        if not re.fullmatch(r"\d+\.\d+", body["gpu"].get("minCudaVersion", "0.0")):
            raise problem(422, "Request validation failed.", "$.gpu.minCudaVersion: bad pattern")
        if mounts.get("persistent", {}).get("size", 10) < 10:
            raise problem(422, "Request validation failed.", "$.mounts.persistent.size: too small")
        rules = {
            "disk must be given": "disk" in body,
            "the GPU type is unknown": body["gpu"]["id"] in _GPUS,
            "a pod has one kind of mount": len(mounts) < 2,
            "a pod has up to 50 variables": len(body.get("env", {})) <= 50,
            "a name has up to 191 characters": len(body["name"]) <= 191,
            "a port is tcp or http": all(
                p.endswith(("/tcp", "/http")) for p in body.get("ports", ())
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise problem(400, broken[0])

    def _place(self, body, volume):
        gpu, asked = body["gpu"], body.get("dataCenterIds") or _DATA_CENTERS
        stock = self._stock(gpu["id"], gpu.get("count", 1), gpu.get("minCudaVersion", "0"))
        free = [name for name in asked if stock.get(name, "NONE") != "NONE"]
        free = [name for name in free if not volume or name == volume["dataCenter"]]
        if not free or (body["disk"] >= 100 and self.strikes("no_stock_for_large_disks")):
            raise problem(400, _NO_STOCK)
        return free[0]

    @route("POST", "/v2/pods")
    def create_pod(self, request):
        self._check_pod(request)
        body, mounts = request.body, request.body.get("mounts", {})
        for fault, refusal in _REFUSED_CREATES.items():
            if self.strikes(fault):
                raise problem(*refusal)
        if self.balance <= 0:
            raise problem(402, _NO_MONEY)
        volume = "network" in mounts and self._volume(request, mounts["network"][0]["volumeId"])
        place, gpu, count = self._place(body, volume), body["gpu"], body["gpu"].get("count", 1)
        faults = {fault for fault in _QUIRKS if self.strikes(fault)}
        lacks_flag = not body.get("startSsh") and self.strikes("ssh_needs_its_flag")
        faults |= {"ssh_silent"} if place in self.bad_hosts or lacks_flag else set()
        oldest = _version(gpu.get("minCudaVersion", "0"))
        cuda = next(v for v, free in self.cuda_versions.items() if free and _version(v) >= oldest)
        command = {key: body.get(key, []) for key in ("entrypoint", "cmd")}
        pod_id = f"p{next(self._ids)}"
        self.pods[pod_id] = pod = {
            "id": pod_id,
            "name": body["name"].replace("/", "" if self.strikes("slashes_dropped") else "/"),
            **{key: body[key] for key in ("image", "disk")},
            **command,
            "args": json.dumps(command) if any(command.values()) else body.get("args", ""),
            "mounts": mounts,
            "ports": body.get("ports", []),
            "env": body.get("env", {}),
            "gpu": {"id": gpu["id"], "count": count, "vcpuCount": 16 * count, "memory": 94 * count},
            "cloud": body.get("cloud", "SECURE"),
            "dataCenterId": place,
            "cudaVersion": "11.8" if "old_driver" in faults else cuda,
            "registry": None,
            "template": None,
            "locked": False,
            "globalNetworking": {"enabled": False},
            "createdAt": _now(),
            "_faults": faults,
            "_price": count * self.prices[gpu["id"]],
            "_api_key": f"of-the-pod-{pod_id}",
            "_listed_from": self.clock() + self.listing_delay,
            "_folder": volume["_folder"] if volume else self._new_folder(),
            "_address": None,
            "_is_booting": False,
            "_is_taken": False,
        }
        self.created += 1
        self._start(pod, "PROVISIONING")
        if self.strikes("create_reply_lost"):
            raise Dropped
        raise Answer(201, self._shown(pod))

    @route("POST", f"{POD}/action")
    def act(self, request, pod_id):
        pod = self._existing(request, pod_id)
        _expect_fields(request.body, {"action"}, {"action"})
        action = request.body["action"]
        if request.own and (action == "start" or self.strikes("own_key_cannot_stop")):
            raise problem(403, "access denied")
        if action not in _ACTIONS[pod["status"]] or (pod["locked"] and action != "start"):
            raise problem(409, f"a pod that is {pod['status']} cannot {action} now")
        if action == "terminate":
            return self.delete_pod(request, pod_id)
        if action == "start":
            self.starts[pod_id] += 1
            if self.balance <= 0:
                raise problem(402, _NO_MONEY)
            if pod["_is_taken"] or self.strikes("start_refused"):
                detail = "There are not enough free GPUs on the host machine to start this pod."
                raise problem(400, detail)
        self.stop(pod)
        if action != "stop":
            self._start(pod, "STARTING")
        return self._shown(pod)

    @route("DELETE", POD)
    def delete_pod(self, request, pod_id):
        pod = self._existing(request, pod_id)
        if self.strikes("delete_fails"):
            raise problem(500, "internal error")
        self.remove(pod)
        raise Answer(204, "")

    # Network volumes.

    def add_volume(self, name, size=100, data_center="EU-RO-1", kind="STANDARD"):
        volume = {"id": f"v{next(self._ids)}", "name": name, "size": size, "type": kind}
        volume |= {"dataCenter": data_center, "_listed_from": 0, "_folder": self._new_folder()}
        self.volumes[volume["id"]] = volume
        return volume

    def _volume(self, request, volume_id):
        if request.account != 1 or volume_id not in self.volumes:
            raise problem(404, "network volume not found")
        return self.volumes[volume_id]

    @route("GET", "/v2/network-volumes")
    def list_volumes(self, request):
        page = self._page(request, "networkVolumes", self.volumes.values())
        return page | {"networkVolumes": [*map(_public, page["networkVolumes"])]}

    @route("POST", "/v2/network-volumes")
    def create_volume(self, request):
        body, required = request.body, {"name", "size", "dataCenter"}
        _expect_fields(body, required, required | {"type"})
        if not 10 <= body["size"] <= 4096:
            raise problem(422, "Request validation failed.", "$.size: out of range")
        types = _DATA_CENTERS.get(body["dataCenter"], ("", []))[1]
        kind = body.get("type") or next(iter(types), None)
        if kind not in types or self.strikes("no_room_for_volumes"):
            raise problem(400, "This data center cannot hold such a network volume.")
        if self.balance <= 0:
            raise problem(402, _NO_MONEY)
        volume = self.add_volume(body["name"], body["size"], body["dataCenter"], kind)
        volume["_listed_from"] = self.clock() + self.listing_delay
        if self.strikes("volume_reply_lost"):
            raise Dropped
        raise Answer(201, _public(volume))

    @route("GET", VOLUME)
    def get_volume(self, request, volume_id):
        return _public(self._volume(request, volume_id))

    @route("PATCH", VOLUME)
    def change_volume(self, request, volume_id):
        volume = self._volume(request, volume_id)
        _expect_fields(request.body, set(), {"name", "size"})
        if request.body.get("size", volume["size"]) < volume["size"]:
            raise problem(400, "A network volume cannot shrink.")
        volume.update(request.body)
        return _public(volume)

    @route("DELETE", VOLUME)
    def delete_volume(self, request, volume_id):
        self._volume(request, volume_id)
        mounts = [m for pod in self.pods.values() for m in pod["mounts"].get("network", ())]
        is_used = any(mount["volumeId"] == volume_id for mount in mounts)
        is_held = is_used and not self.strikes("volume_in_use_is_deleted")
        if is_held or self.strikes("volume_stays_busy"):
            raise problem(400, "The network volume is attached to a pod.")
        del self.volumes[volume_id]
        raise Answer(204, "")

    # Billing, and GraphQL.

    @route("GET", "/v2/billing/pods")
    def list_charges(self, request):
        def amounts(usd):
            return {"totalAmount": usd, "gpuAmount": usd, "cpuAmount": 0, "diskAmount": 0}

        period = {key: request.query.get(key, _now()) for key in ("startTime", "endTime")}
        charges = self.charges() if request.account == 1 else {}
        # Two buckets for each pod, as when it has run past midnight.
        rows = [{"podId": str(n), **period, **amounts(usd / 2)} for n, usd in charges.items()] * 2
        query = period | {"bucketSize": request.query.get("bucketSize", "day")}
        counts = {"recordCount": len(rows), "uniquePodCount": len(charges)}
        totals = amounts(sum(charges.values()))
        return {"records": rows, "metadata": {"query": query, **counts, "totals": totals}}

    @route("POST", "/graphql")
    def graphql(self, request):
        if self.strikes("graphql_gone"):
            raise Answer(410, "<html><body>Gone</body></html>")
        query = request.body["query"]
        if self.strikes("graphql_errors"):
            return {"errors": [{"message": "Something went wrong."}], "data": None}
        if re.search(r"\bmyself\b", query):
            if request.own or self.strikes("graphql_knows_nobody"):
                return {"data": {"myself": None}}
            user = {"id": str(request.account), "clientBalance": self.balance, "spendLimit": 80}
            return {"data": {"myself": user}}
        call = re.search(
            r'\b(pod|podStop|podTerminate)\s*\(\s*input:\s*{\s*podId:\s*"(\w+)"', query
        )
        pod = self.pods.get(call[2]) if call and request.account == 1 else None
        if not pod or request.own not in (None, pod):
            return {"errors": [{"message": "Unauthorized"}], "data": None}
        if call[1] == "podTerminate":
            self.remove(pod)
            return {"data": {"podTerminate": None}}
        if call[1] == "podStop":
            self.stop(pod)
        return {"data": {call[1]: {"id": pod["id"], "desiredStatus": pod["status"]}}}
