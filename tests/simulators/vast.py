"""Vast.ai's API, after its OpenAPI description and its Python client."""

import itertools
import json
import math
import operator
import shlex
import time

from gpunode.remote.errors import Refused, Unreachable
from tests.simulators.server import Answer, Dropped, Simulator, route
from tests.support.machines.guests import Relay

INSTANCE = r"/api/v0/instances/(\d+)/"
_GAPS = {"PUT /api/v0/asks": 4.5, "DELETE /api/v0/instances": 3, "GET /api/v0/instances": 2}
_GAPS |= {"GET /api/v1/instances": 1}
_OPERATORS = {"eq": operator.eq, "neq": operator.ne, "gt": operator.gt, "gte": operator.ge}
_OPERATORS |= {"lt": operator.lt, "lte": operator.le}
_OPERATORS |= {"in": lambda a, b: a in b, "notin": lambda a, b: a not in b}
_OFFER = {
    "gpu_name": "RTX 4090",
    "num_gpus": 1,
    "gpu_ram": 24564,
    "compute_cap": 890,
    "gpu_arch": "nvidia",
    "disk_space": 500.0,
    "inet_down": 900.0,
    "inet_up": 800.0,
    "inet_down_cost": 0.002,
    "reliability": 0.995,
    "verification": "verified",
    "driver_version": "580.95.05",
    "geolocation": "Texas, US",
    "direct_port_count": 12,
    "duration": 5e6,
    "storage_cost": 0.15,
    "rentable": True,
}
_GPU_NAMES = (
    *("A100 PCIE", "A100 SXM4", "A10", "B200", "H100 NVL", "H100 PCIE", "H100 SXM", "H200"),
    *("H200 NVL", "L4", "L40", "L40S", "Q RTX 6000", "RTX 3060", "RTX 3090", "RTX 3090 Ti"),
    *("RTX 4080", "RTX 4080S", "RTX 4090", "RTX 4090D", "RTX 5090", "RTX 6000Ada", "RTX A6000"),
    *("RTX PRO 6000 S", "RTX PRO 6000 WS", "Tesla T4", "Tesla V100"),
)
# What a new instance shows in place of `running`.
_STUCK = {
    "port_clash": ("created", "Error response from daemon: port is already allocated"),
    "oci_error": ("created", "OCI runtime create failed: runc create failed"),
    "truncated_pull": ("loading", "failed to register layer: unexpected EOF"),
    "endless_pull": ("loading", "a1b2c3: Downloading"),
    "build_error": ("loading", "docker_build() error writing dockerfile"),
    "meant_to_stop": ("loading", None),
    "goes_offline": ("offline", None),
    "outbid_during_boot": ("exited", None),
}
_QUIRKS = (
    "key_refused",
    "ssh_silent",
    "no_ports",
    "direct_unreachable",
    "proxy_refuses",
    "jupyter_runtype",
    "attach_has_no_effect",
    "onstart_has_no_effect",
    "less_disk",
    "other_gpu",
    "no_instance_key",
    "keys_of_the_hosts_user",
    "no_way_out",
)


def refusal(status, error, message, **more):
    return Answer(status, {"success": False, "error": error, "msg": message, **more})


def _filtered(offer, field):
    derived = {
        "verified": offer["verification"] == "verified",
        "rented": False,
        "external": False,
        "geolocation": (offer["geolocation"] or "")[-2:],
        "driver_version": int("".join(p.zfill(3) for p in offer["driver_version"].split("."))),
    }
    return derived[field] if field in derived else offer[field]


def _holds(value, conditions):
    def coerced(wanted):
        is_number = isinstance(value, int | float) and isinstance(wanted, str)
        return float(wanted) if is_number else wanted

    return all(_OPERATORS[name](value, coerced(wanted)) for name, wanted in conditions.items())


class Vast(Simulator):
    FAULTS = (
        *_STUCK,
        *_QUIRKS,
        "list_gone",
        "bad_key_as_401",
        "session_expired",
        "search_omits_offers",
        "search_ignores_filters",
        "search_quota_spent",
        "offer_gone",
        "offer_taken",
        "failed_create_rents",
        "create_reply_lost",
        "no_money",
        "new_account",
        "hosts_account",
        "gpu_names_gone",
        "start_queued",
        "start_never_scheduled",
        "late_ports",
        "ports_by_id",
        "own_key_cannot_start",
        "stop_fails",
        "delete_fails",
        "one_item_list",
    )

    def reset(self):
        super().reset()
        self._ids, self._ports = itertools.count(4711), itertools.count(40000, 2)
        self.offers, self.instances, self._last_call = {}, {}, {}
        for number in range(10):
            self.add_offer(0.40 + number / 100)
        self.add_offer(0.10, gpu_name="RTX 3060", gpu_ram=12288)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        for instance in self.instances.values():
            self._unpublish(instance)

    @property
    def environment(self):
        return {"VAST_URL": self.url, "VAST_API_KEY": "key"}

    def add_offer(self, price, **fields):
        number = len(self.offers) + 1
        ids = {"id": number, "ask_contract_id": number, "machine_id": 80 + number}
        self.offers[number] = _OFFER | ids | {"dph_base": price, "min_bid": price / 2} | fields
        offer = self.offers[number]
        offer["end_date"] = time.time() + offer["duration"]
        offer["gpu_total_ram"] = offer["num_gpus"] * offer["gpu_ram"]
        return offer

    def machines(self):
        with self.lock:
            self.advance()
            return list(self.instances.values())

    def leftovers(self):
        return [instance["label"] for instance in self.machines()]

    def admit(self, request):
        if request.path == "/api/v0/gpu_names/unique/":
            if self.strikes("gpu_names_gone"):
                raise Answer(404, "Not Found")
            raise Answer(200, {"gpu_names": _GPU_NAMES})
        key = (request.headers["Authorization"] or "").removeprefix("Bearer ")
        own = next((i for i in self.instances.values() if i["_api_key"] == key), None)
        if own and request.path != f"/api/v0/instances/{own['id']}/":
            raise refusal(401, "auth_error", "This key is for one instance.")
        is_start = request.method == "PUT" and request.body.get("state") == "running"
        if own and is_start and self.strikes("own_key_cannot_start"):
            raise refusal(401, "auth_error", "This key may not do that.")
        if key not in self.accounts and not own:
            raise refusal(
                401 if self.strikes("bad_key_as_401") else 404, "auth_error", "Invalid user key"
            )
        if self.strikes("session_expired"):
            raise Answer(404, {"success": False, "msg": "Session expired. Please log in again."})
        name = f"{request.method} {'/'.join(request.path.split('/')[:4])}"
        if self.clock() - self._last_call.get((key, name), -100) < _GAPS.get(name, 0) - 1e-6:
            self.throttled += 1
            raise Answer(429, f"API requests too frequent endpoint threshold={_GAPS[name]}")
        self._last_call[key, name] = self.clock()
        return self.accounts.get(key, 1)

    # What happens with time.

    def advance(self):
        self.meter(
            {
                number: i["dph_total" if i["actual_status"] == "running" else "storage_total_cost"]
                for number, i in self.instances.items()
            }
        )
        for instance in self.instances.values():
            is_due = instance["_due"] is not None and self.clock() >= instance["_due"]
            if not is_due or instance["_booting"]:
                continue
            stuck = next((_STUCK[fault] for fault in instance["_faults"] if fault in _STUCK), None)
            status, message = stuck or ("running", "success, running ubuntu_24.04/ssh")
            instance.update(actual_status=status, status_msg=message, _due=None)
            if "meant_to_stop" in instance["_faults"]:
                instance["intended_status"] = "stopped"
            if not stuck:
                self.publish(instance)
                instance["_ports_from"] = self.clock() + 10 * self.strikes("late_ports")

    def publish(self, instance):
        """New ports, as after a restart."""
        self._unpublish(instance)
        faults, numbers = instance["_faults"], {}
        for way, fault in (("direct", "direct_unreachable"), ("proxy", "proxy_refuses")):
            works = not faults & {fault, "ssh_silent"}
            port = Relay((instance["_host"].ip, 22)) if instance["_host"] and works else None
            numbers[way] = port.number if port else 1 if self.hosts else next(self._ports)
            if works:
                instance["_ports"][numbers[way]] = port
        if "no_ports" not in faults:
            bound = [{"HostIp": ip, "HostPort": str(numbers["direct"])} for ip in ("0.0.0.0", "::")]
            instance["ports"] = {"22/tcp": bound}
        instance["ssh_port"] = numbers["proxy"] - ("jupyter_runtype" in faults)

    def _unpublish(self, instance):
        for port in filter(None, instance["_ports"].values()):
            port.close()
        instance.update(_ports={}, ports=None)

    def stop(self, instance):
        """Also what being outbid does."""
        with self.lock:
            self._unpublish(instance)
            instance.update(actual_status="exited", intended_status="stopped", cur_state="stopped")
            instance["_due"] = None
            if instance["_host"]:
                instance["_host"] = None
                instance["_guest"].power_off()

    def take_gpu(self, instance):
        """Another customer rents the GPU of a stopped instance."""
        instance["_is_taken"] = True

    def free_gpu(self, instance):
        """A start that is still queued then goes ahead, and bills."""
        with self.lock:
            instance["_is_taken"] = False
            if instance["intended_status"] == "running":
                self._start(instance)

    def _start(self, instance):
        is_under_way = instance["cur_state"] == "running" and instance["_due"] is not None
        if is_under_way or instance["actual_status"] == "running":
            return
        instance.update(cur_state="running", _due=self.clock() + 3)
        if "_guest" in instance and not (instance["_host"] or instance["_booting"]):
            instance["_booting"] = True
            self.in_background(
                lambda: instance.update(_host=instance["_guest"].power_on(), _booting=False)
            )

    def expire(self, instance):
        instance["end_date"] = time.time() - 60
        self.stop(instance)

    def remove(self, instance):
        with self.lock:
            del self.instances[instance["id"]]
            self._unpublish(instance)
            if instance["_host"]:
                instance["_guest"].delete()

    def rewrite_keys(self, instance):
        """As Vast.ai does after some hours: only attached keys stay."""
        text = shlex.quote("\n".join(instance["_keys"]))
        instance["_host"].run(f"echo {text} >/root/.ssh/authorized_keys")

    def _disown_keys(self, instance, host):
        """Some hosts write the file as a user of their own."""
        if "keys_of_the_hosts_user" in instance["_faults"]:
            host.run("mkdir -p /root/.ssh; cd /root/.ssh; touch authorized_keys; chown -R 1001 .")

    def _boot(self, instance):
        instance["_guest"] = self.new_guest("container")
        host = instance["_guest"].power_on()
        (host.root / "root/onstart.sh").write_text(instance["onstart"])
        (host.root / "root/.bashrc").write_text(
            "[ -e ~/.no_auto_tmux ] || { echo 'open terminal failed: not a terminal'; exit 1; }\n"
        )
        key = "" if "no_instance_key" in instance["_faults"] else instance["_api_key"]
        host.run("rm -r /root/.ssh")
        self._disown_keys(instance, host)
        if "no_way_out" in instance["_faults"]:
            host.block_downloads()
        host.run(f"CONTAINER_API_KEY={key} bash /root/onstart.sh || true")
        if instance["_faults"] & {"key_refused", "onstart_has_no_effect"}:
            host.run(": >/root/.ssh/authorized_keys")
        instance.update(_host=host, _booting=False)

    def log_in(self, address, order):
        port = int(address.rpartition(":")[2])
        instance = next((found for found in self.machines() if port in found["_ports"]), None)
        if not instance:
            raise Unreachable(f"{address} does not answer")
        faults = instance["_faults"]
        is_attached = instance["_keys"] and "attach_has_no_effect" not in faults
        is_written = "ssh-ed25519" in instance["onstart"] and "onstart_has_no_effect" not in faults
        if "key_refused" in faults or not (is_attached or is_written):
            raise Refused(f"{address} refuses our keys")
        return False

    # The API.

    @route("GET", "/api/v0/users/current/?")
    def user(self, request):
        return {"id": request.account, "email": "test@localhost", "credit": 25.0, "api_key": "key"}

    @route("GET", "/api/v0/charges/")
    def list_charges(self, request):
        days = json.loads(request.query.get("select_filters", "{}")).get("day", {})
        if not {"gte", "lte"} <= days.keys():
            raise Answer(400, {"success": False, "msg": "The filter day needs gte and lte."})
        rows = [
            {"type": "instance", "source": f"instance-{number}", "amount": round(usd, 3)}
            | {"start": days["gte"], "end": days["lte"], "metadata": {}, "items": []}
            for number, usd in sorted(self.charges().items())
            if request.account == 1
        ]
        first = int(request.query.get("after_token", 0))
        end = first + min(int(request.query.get("limit", 100)), 500)
        page, token = rows[first:end], str(end) if end < len(rows) else None
        counts = {"count": len(page), "total": len(rows)}
        return {"success": True, **counts, "next_token": token, "results": page}

    @route("POST", "/api/v0/bundles/")
    def search(self, request):
        if self.strikes("search_quota_spent"):
            raise refusal(429, "search_quota_exceeded", "Daily search row quota exhausted")
        filters = {field: value for field, value in request.body.items() if isinstance(value, dict)}
        if "reliability" in filters and self.strikes("search_omits_offers"):
            return {"offers": []}
        if self.strikes("search_ignores_filters"):
            filters = {}
        disk = float(request.body.get("allocated_storage", 8))
        rows = [
            offer | {"dph_total": offer["dph_base"] + offer["storage_cost"] * disk / 720}
            for offer in self.offers.values()  # a rented one is still shown for a while
            if all(_holds(_filtered(offer, field), wanted) for field, wanted in filters.items())
        ]
        rows.sort(key=lambda row: row["dph_total"])
        return {"offers": rows[: min(int(request.body.get("limit", 64)), 64)]}

    @route("PUT", r"/api/v0/asks/(\d+)/")
    def create(self, request, number):
        body, offer = request.body, self.offers.get(number)
        if len(body.get("label") or "") > 256 or not isinstance(body.get("env", {}), dict):
            raise refusal(400, "invalid_args", "error 400/3471: Invalid args")
        if self.strikes("no_money"):
            raise refusal(
                400, "insufficient_credit", "Your account lacks credit; see the billing page."
            )
        if self.strikes("new_account"):  # only the code is documented
            raise refusal(400, "spend_rate_limit", "spend_rate_limit")
        if self.strikes("hosts_account"):
            message = f"Offer {number} is not your own. Hosts can only rent their own machines."
            raise refusal(403, "invalid_args", f"error 403/3586: {message}", ask_id=number)
        if self.strikes("offer_gone"):
            raise refusal(410, "no_such_ask", f"error 410/3907: no_such_ask Instance type {number}")
        is_rented = any(i["machine_id"] == 80 + number for i in self.instances.values())
        if not offer or is_rented or self.strikes("offer_taken"):
            raise refusal(
                404, "invalid_args", f"error 404/3603: no_such_ask Instance type by id {number}"
            )
        faults = {fault for fault in (*_STUCK, *_QUIRKS) if self.strikes(fault)}
        instance = self._instance(offer, body, faults)
        self.instances[instance["id"]] = instance
        self.created += 1
        if self.strikes("failed_create_rents"):
            self.stop(instance)
            return {"success": False, "new_contract": instance["id"]}
        if self.hosts:
            instance["_booting"] = True
            self.in_background(lambda: self._boot(instance))
        if self.strikes("create_reply_lost"):
            raise Dropped
        return {
            "success": True,
            "new_contract": instance["id"],
            "instance_api_key": instance["_api_key"],
        }

    def _instance(self, offer, body, faults):
        storage = offer["storage_cost"] * body["disk"] / 720
        hourly = body.get("price") or offer["dph_base"]
        return {
            **{key: offer[key] for key in ("machine_id", "num_gpus", "gpu_ram", "geolocation")},
            "id": next(self._ids),
            "label": body.get("label"),
            "gpu_name": "RTX 3060" if "other_gpu" in faults else offer["gpu_name"],
            "disk_space": body["disk"] / (4 if "less_disk" in faults else 1),
            "actual_status": None,
            "intended_status": "running",
            "cur_state": "running",
            "status_msg": None,
            "image_uuid": body["image"],
            "image_runtype": "jupyter_direc ssh_direc"
            if "jupyter_runtype" in faults
            else body["runtype"],
            "extra_env": [*map(list, body.get("env", {}).items())],
            "onstart": body.get("onstart") or "",
            "public_ipaddr": "127.0.0.1\n",
            "ssh_host": "127.0.0.1",
            "ssh_port": None,
            "is_bid": bool(body.get("price")),
            "dph_base": hourly,
            "dph_total": hourly + storage,
            "storage_total_cost": storage,
            "start_date": time.time(),
            "end_date": offer["end_date"],
            "_faults": faults,
            "_api_key": f"of-the-instance-{self.created}",
            "_due": self.clock() + 3,
            "_listed_from": self.clock() + self.listing_delay,
            "_host": None,
            "_booting": False,
            "_ports": {},
            "_keys": [],
        }

    def _shown(self, instance):
        row = {key: value for key, value in instance.items() if not key.startswith("_")}
        return row | {"ports": None} if self.clock() < instance.get("_ports_from", 0) else row

    @route("GET", "/api/v0/instances/")
    def old_list(self, request):
        raise refusal(410, "deprecated_endpoint", "/api/v0/instances/ is deprecated.")

    @route("GET", "/api/v1/instances")
    def list_without_slash(self, request):
        raise Answer(301, "moved", Location="/api/v1/instances/")

    @route("GET", "/api/v1/instances/")
    def list_instances(self, request):
        if self.strikes("list_gone"):
            return self.old_list(request)
        filters = json.loads(request.query.get("select_filters", "{}"))
        rows = [
            self._shown(instance)
            for instance in self.instances.values()
            if request.account == 1
            and self.clock() >= instance["_listed_from"]
            and instance["id"] > int(request.query.get("after_token", 0))
            and all(_holds(instance[field], wanted) for field, wanted in filters.items())
        ]
        page = rows[: min(int(request.query.get("limit", 25)), 25)]
        token = str(page[-1]["id"]) if len(rows) > len(page) else None
        return {
            "success": True,
            "instances": page,
            "instances_found": len(page),
            "next_token": token,
        }

    @route("GET", INSTANCE)
    def get(self, request, number):
        if request.account != 1 or number not in self.instances:
            return {"instances": None}
        row = self._shown(self.instances[number])
        if not self.strikes("ports_by_id"):  # the description has a list here, and users a map
            row["ports"] = [22]
        return {"instances": [row] if self.strikes("one_item_list") else row}

    def _existing(self, request, number):
        if request.account != 1 or number not in self.instances:
            raise refusal(404, "no_such_instance", f"Instance {number} not found.")
        return self.instances[number]

    @route("PUT", INSTANCE)
    def change(self, request, number):
        instance = self._existing(request, number)
        instance["label"] = request.body.get("label", instance["label"])
        if request.body.get("state") == "stopped":
            if self.strikes("stop_fails"):
                raise refusal(200, "invalid_args", "The host does not respond.")
            self.stop(instance)
        elif request.body.get("state") == "running":
            self.starts[number] += 1
            if instance.get("end_date", math.inf) < time.time():  # its words are not documented
                raise refusal(400, "invalid_args", "The instance cannot be started.")
            instance["intended_status"] = "running"
            if instance.get("_is_taken") or self.strikes("start_queued"):
                message = "Required resources are currently unavailable, state change queued."
                raise refusal(200, "resources_unavailable", message)
            if self.strikes("start_never_scheduled"):
                return {"success": True}
            self._start(instance)
        return {"success": True}

    @route("POST", f"{INSTANCE}ssh/")
    def attach_key(self, request, number):
        instance, key = self._existing(request, number), request.body["ssh_key"]
        if key in instance["_keys"]:
            return {"success": False, "msg": "SSH key already associated with instance."}
        instance["_keys"].append(key)
        if instance["_host"] and not instance["_faults"] & {"key_refused", "attach_has_no_effect"}:
            instance["_host"].run(f"echo {shlex.quote(key)} >>/root/.ssh/authorized_keys")
            self._disown_keys(instance, instance["_host"])
        return {"success": True, "msg": "SSH key added to instance."}

    @route("POST", "/api/v0/ssh/")
    def add_account_key(self, request):
        raise refusal(400, "team_ssh_keys_not_supported", "Team keys are not supported.")

    @route("DELETE", INSTANCE)
    def destroy(self, request, number):
        instance = self._existing(request, number)
        if self.strikes("delete_fails"):
            raise Answer(500, "Internal Server Error")
        self.remove(instance)
        return {"success": True}
