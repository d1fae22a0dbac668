"""Lambda's API, after its OpenAPI description (1.10.0) and its documentation.

`python -m tests.simulators.lambda_openapi FILE` holds it against that description.
"""

import collections
import ipaddress
import itertools
import math
import re
from pathlib import Path

import yaml

from gpunode.remote.errors import Refused, Unreachable
from tests.simulators.server import Answer, Dropped, Simulator, route
from tests.support import assets
from tests.support.machines.guests import like_cloud_init
from tests.support.machines.hosts import NET

API = "/api/v1"
ID = "([0-9a-z]+)"
LAUNCH = f"{API}/instance-operations/launch"
JUPYTER_TOKEN = "5ec2e75ec2e75ec2e75ec2e75ec2e7aa"
TUNNEL_UNITS = ("lambda-jupyter", "cloudflared")
REGIONS = {"us-east-1": "Virginia, USA", "us-south-1": "Texas, USA", "us-west-1": "California, USA"}
FAMILIES = [
    f"{kind}-{release}"
    for kind in ("lambda-stack", "gpu-base", "ubuntu")
    for release in ("24-04", "22-04")
]
# Each has its GPU, how many of those, and its price in cents.
_TYPES = {
    "gpu_1x_a10": ("A10 (24 GB PCIe)", 1, 129),
    "gpu_1x_a6000": ("A6000 (48 GB)", 1, 139),
    "gpu_1x_a100_sxm4": ("A100 (40 GB SXM4)", 1, 199),
    "gpu_1x_gh200": ("GH200 (96 GB)", 1, 229),
    "gpu_1x_h100_pcie": ("H100 (80 GB PCIe)", 1, 329),
    "gpu_1x_h100_sxm5": ("H100 (80 GB SXM5)", 1, 429),
    "gpu_2x_h100_sxm5": ("H100 (80 GB SXM5)", 2, 838),
    "gpu_1x_b200_sxm6": ("B200 (180 GB SXM6)", 1, 699),
    "gpu_8x_v100": ("Tesla V100 (16 GB)", 8, 632),
    "gpu_8x_a100_80gb_sxm4": ("A100 (80 GB SXM4)", 8, 2232),
    "cpu_4x_general": ("N/A", 0, 20),
}
_CREATED = "2026-05-06T15:18:42Z"
_LAUNCH_FIELDS = {"region_name", "instance_type_name", "ssh_key_names", "name", "tags", "image"}
_LAUNCH_FIELDS |= {"user_data", "firewall_rulesets", "file_system_names", "hostname"}
_addresses = itertools.count(1)


def refusal(status, code, message, **headers):
    error = {"code": code, "message": message, "suggestion": "See the documentation."}
    return Answer(status, {"error": error}, **headers)


def invalid(message="Invalid request data."):
    return refusal(400, "global/invalid-parameters", message)


def unknown(thing, status=404):
    return refusal(status, "global/object-does-not-exist", f"Specified {thing} does not exist.")


def not_found():
    return refusal(404, "global/not-found", "The requested resource was not found.")


def _public(thing):
    return {key: value for key, value in thing.items() if not key.startswith("_")}


def _region(name):
    if name not in REGIONS:
        raise invalid(f"There is no region {name}.")
    return {"name": name, "description": REGIONS[name]}


def _require(body, *fields, longest_name=64):
    if not all(field in body for field in fields) or len(body.get("name", "")) > longest_name:
        raise invalid()


def _checked_rules(rules):
    for rule in rules:
        _require(rule, "protocol", "source_network", "description")
        is_ipv4 = re.fullmatch(r"(\d+\.){3}\d+(/\d+)?", rule["source_network"])
        if not is_ipv4 or ("port_range" in rule) == (rule["protocol"] == "icmp"):
            raise invalid()
    return rules


def _checked_tags(tags):
    for key, value in ((tag["key"], tag["value"]) for tag in tags):
        is_key = re.fullmatch(r"(?!lambda-ai-)[a-z][a-z0-9:-]{1,54}", key)
        if not is_key or len(value) > 128:
            raise invalid()
    return tags


def open_to(network, port=22):
    """Returns a rule, as for `global_rules`."""
    rule = {"protocol": "tcp", "port_range": [port, port], "description": ""}
    return rule | {"source_network": network}


class Lambda(Simulator):
    """`sold_out` holds instance types, regions, or pairs of both. `prices` are in cents."""

    name = "lambda"
    FAULTS = (
        # Renting.
        "stock_shown_but_refused",
        "quota_exceeded",
        "account_inactive",
        "invalid_address",
        "create_reply_lost",
        "family_missing_at_launch",
        "unknown_thing_as_400",
        "many_rules_break_the_launch",
        # Booting and running.
        "slow_boot",
        "stalled_boot",
        "unhealthy_during_boot",
        "key_refused",
        "user_data_ignored",
        "no_jupyter_in_gpu_base",
        # Reading.
        "throttled_after_launch",
        "no_burst",
        "cloudflare_403",
        "moved",
        "list_forbidden",
        "other_404",
        "small_pages",
        "optional_fields_missing",
        "no_architecture",
        "no_audit_events",
        "audit_without_owner",
        "audit_events_nested",
        "other_workspace_listed",
        "bytes_used_zero",
        "old_file_systems_path_gone",
        "tags_cannot_change",
        # Deleting.
        "delete_fails",
        "terminate_refused_while_booting",
        "terminate_twice_fails",
        "slow_terminate",
        "terminated_lingers",
        "parts_stay_in_use",
        "ruleset_conflict",
        # SSH keys.
        "duplicate_name_refused",
        "key_in_use_refused",
        "unknown_key_as_400",
    )

    def reset(self):
        super().reset()
        self._ids = itertools.count(501)
        self.vms, self.volumes, self.keys, self.rulesets = {}, {}, {}, {}
        self.sold_out, self.missing_images = set(), set()  # the latter: families and regions
        self.prices = {name: cents for name, (_, _, cents) in _TYPES.items()}
        self.operator = "203.0.113.7"  # the address that logins come from
        icmp = {"protocol": "icmp", "source_network": "0.0.0.0/0", "description": "Ping"}
        self.global_rules = [open_to("0.0.0.0/0"), icmp]
        self.is_rate_limited = True
        self._recent = collections.deque(maxlen=5)  # when the last calls were admitted
        self._launched = self._throttled_until = -math.inf

    @property
    def environment(self):
        return {
            "LAMBDA_API_URL": self.url + API,
            "LAMBDA_API_KEY": "key",
            "GPUNODE_IP_LOOKUP_URL": f"{self.url}/ip",
        }

    def machines(self):
        """Returns all that are not terminated."""
        with self.lock:
            self.advance()
            return [vm for vm in self.vms.values() if vm["status"] != "terminated"]

    def leftovers(self):
        parts = (self.volumes, self.keys, self.rulesets)
        things = (*self.machines(), *(thing for part in parts for thing in part.values()))
        return [thing["name"] for thing in things]

    def _add(self, things, **fields):
        number = f"a{next(self._ids):031x}"
        things[number] = {"id": number, **fields}
        return things[number]

    # Who may call, and how often.

    def _limit(self, request):
        now, due = self.clock(), self._throttled_until
        burst = 1 if self.strikes("no_burst") else self._recent.maxlen
        if self.is_rate_limited and len(self._recent) >= burst:
            due = max(due, self._recent[-burst] + burst)
        if self.is_rate_limited and request.path == LAUNCH:
            due, self._launched = max(due, self._launched + 12), now  # a refused one counts too
        if now < due:
            self.throttled += 1
            seconds = math.ceil(due - now)
            raise refusal(429, "global/rate-limited", "Too many requests.", Retry_After=seconds)
        self._recent.append(now)

    def admit(self, request):
        if request.path == "/ip":
            raise Answer(200, f"{self.operator}\n")
        agent = request.headers["User-Agent"] or ""
        if agent.startswith("Python-urllib") or self.strikes("cloudflare_403"):
            raise Answer(403, "error code: 1010")
        if self.strikes("moved"):
            raise Answer(301, "Moved Permanently", Location=f"{self.url}/elsewhere")
        key = (request.headers["Authorization"] or "").removeprefix("Bearer ")
        if key not in self.accounts:
            text = "API key was invalid, expired, or deleted."
            raise refusal(401, "global/invalid-api-key", text)
        self._limit(request)
        if self.strikes("account_inactive"):
            raise refusal(403, "global/account-inactive", "Your account is inactive.")
        return self.accounts[key]

    def _listed(self, request, rows):
        rows = rows if request.account == 1 else []
        if not self.strikes("small_pages"):
            return {"data": rows}
        start = int(request.query.get("page_token", "p0")[1:])
        following = f"p{start + 2}" if start + 2 < len(rows) else None
        return {"data": rows[start : start + 2], "page_token": following}

    # What happens with time.

    def advance(self):
        for vm in list(self.vms.values()):
            if vm["_next"] and self.clock() >= vm["_due"] and not vm["_booting"]:
                self._enter(vm, vm["_next"])
            if vm["_host"] and vm["_open"] != self._is_open(vm):
                vm["_open"] = self._is_open(vm)
                vm["_host"].block_ssh(not vm["_open"])

    def _pass(self, vm, status, then, seconds):
        vm.update(status=status, _next=then, _due=self.clock() + seconds)

    def _enter(self, vm, status):
        vm.update(status=status, _next=None)
        if status == "terminated":
            self.remove(vm)
        elif host := vm["_host"]:
            vm.update(ip=host.ip, private_ip=host.inner_ip)
        else:
            number = next(_addresses)
            vm["ip"] = f"127.{NET}.{20 + number // 250 % 8}.{1 + number % 250}"
            vm["private_ip"] = f"10.19.0.{1 + number % 250}"

    def remove(self, vm):
        """Also what the console does."""
        with self.lock:
            vm.update(status="terminated", _next=None, _host=None)
            if guest := vm.pop("_guest", None):
                guest.delete()
            if not self.strikes("terminated_lingers"):
                del self.vms[vm["id"]]
            held_until = self.clock() + 90 * self.strikes("parts_stay_in_use")
            for part in vm["_parts"]:
                part["_held_until"] = held_until

    def set_status(self, vm, status):
        """Makes a running machine `unhealthy` or `preempted`, or `active` again."""
        vm["status"] = status

    def _users(self, part):
        live = (vm for vm in self.vms.values() if vm["status"] != "terminated")
        return [vm["id"] for vm in live if any(one is part for one in vm["_parts"])]

    def _is_in_use(self, part):
        return bool(self._users(part)) or self.clock() < part.get("_held_until", -math.inf)

    def rules_of(self, vm):
        return [rule for part in vm["_parts"] for rule in part.get("rules", [])]

    def _is_open(self, vm):
        return vm["region"]["name"] == "us-south-1" or any(
            rule["protocol"] in ("tcp", "all")
            and rule["port_range"][0] <= 22 <= rule["port_range"][1]
            and ipaddress.ip_address(self.operator) in ipaddress.ip_network(rule["source_network"])
            for rule in (*self.global_rules, *self.rules_of(vm))
        )

    def move_operator(self, address):
        with self.lock:
            self.operator = address
            self.advance()

    def log_in(self, address, order):
        host = address.partition("@")[2].removesuffix(":22")
        vm = next((vm for vm in self.machines() if vm.get("ip") == host), None)
        if not vm or vm["status"] != "active" or not self._is_open(vm):
            raise Unreachable(f"{address} does not answer")
        if not vm["_key"] or not address.startswith("ubuntu@"):
            raise Refused(f"{address} refuses our keys")
        return bool(vm["_planted"])

    def _mount(self, host, volume):
        """A disk stands in for the network's file system. Returns the lines that mount it."""
        path = Path(self.hosts.key_file).with_name(f"file-system-{volume['id']}")
        if not path.exists():
            with path.open("wb") as file:
                file.truncate(20 << 30)
            assets.run("mkfs.ext4", "-q", "-O", "^has_journal", path)
        host.attach_disk(path, "nfs")
        folder = volume["mount_point"]
        return [
            f"mkdir -p {folder}; echo '/dev/disk/by-id/nfs {folder} ext4 nofail' >>/etc/fstab",
            f"mount {folder}; rmdir {folder}/lost+found || true; chown ubuntu: {folder}",
        ]

    def _boot(self, vm):
        """Does what the image and cloud-init would do."""
        vm["_guest"] = self.new_guest("systemd")
        host = vm["_guest"].power_on()
        script = like_cloud_init(host, vm["_key"], vm["_planted"])
        for unit in TUNNEL_UNITS if "jupyter_token" in vm else ():
            (host.root / f"etc/systemd/system/{unit}.service").write_text(
                "[Service]\nExecStart=sleep infinity\nRestart=always\n"
                "[Install]\nWantedBy=multi-user.target\n"
            )
            script.append(f"systemctl enable -q --now {unit}")
        for volume in (part for part in vm["_parts"] if "mount_point" in part):
            script += self._mount(host, volume)
        host.run("\n".join(script))
        vm.update(_host=host, _booting=False)

    # The catalogue.

    def _type(self, name):
        gpu, count, _ = _TYPES[name]
        found = {
            "name": name,
            "description": f"{count}x {gpu}",
            "gpu_description": gpu,
            "price_cents_per_hour": self.prices[name],
            "specs": {"vcpus": 30, "memory_gib": 200, "storage_gib": 1400, "gpus": count},
        }
        if self.strikes("no_architecture"):
            return found
        return found | {"architecture": "arm64" if "gh200" in name else "x86_64"}

    def _has_stock(self, name, region):
        return not self.sold_out & {name, region, (name, region)}

    @route("GET", f"{API}/instance-types")
    def instance_types(self, request):
        def stock(name):
            regions = [_region(region) for region in REGIONS if self._has_stock(name, region)]
            return {"instance_type": self._type(name), "regions_with_capacity_available": regions}

        return {"data": {name: stock(name) for name in _TYPES}}

    @route("GET", f"{API}/regions")
    def regions(self, request):
        return {"data": [*map(_region, REGIONS)]}

    @route("GET", f"{API}/images")
    def images(self, request):
        dates = {"created_time": _CREATED, "updated_time": _CREATED, "version": "1.0"}
        rows = [
            {"id": f"{family}-{kind}", "name": family, "description": family, "family": family}
            | {"architecture": kind, "region": _region(region), **dates}
            for family, region, kind in itertools.product(FAMILIES, REGIONS, ("x86_64", "arm64"))
            if (family, region) not in self.missing_images
        ]
        return {"data": rows}

    @route("GET", f"{API}/audit-events")
    def audit_events(self, request):
        owner = f"lrn:cloud:account:{request.account:032x}"
        event = {
            "service_name": "cloud",
            "resource_name": "api_key",
            "action": "created",
            "catalog_version": "2025-09-06",
            "event_id": "e" * 32,
            "event_time": _CREATED,
            "actor_lrn": None,
            "resource_lrns": [],
            "resource_owner_lrn": None if self.strikes("audit_without_owner") else owner,
            "request_api_key_lrn": None,
            "additional_details": {},
        }
        events = [] if self.strikes("no_audit_events") else [event]
        if self.strikes("audit_events_nested"):  # as the generated client of 2025 expects
            return {"data": {"events": events, "page_token": None}}
        return {"data": events, "page_token": None}

    # Instances.

    def _shown(self, vm):
        reason = {"booting": "vm-has-not-launched", "terminating": "vm-is-terminating"}
        usual = {"available": True}
        if code := reason.get(vm["status"]):
            usual = {"available": False, "reason_code": code}
        actions = dict.fromkeys(("migrate", "rebuild", "restart", "cold_reboot"), usual)
        actions["terminate"] = {"available": vm["status"] != "terminating"}
        shown = _public(vm) | {"actions": actions}
        if self.strikes("optional_fields_missing"):
            for key in ("private_ip", "tags", "firewall_rulesets", "file_system_mounts"):
                shown.pop(key, None)
        return shown

    def _vm(self, request, number):
        if number not in self.vms or request.account != 1:
            raise unknown("instance")
        return self.vms[number]

    def _part(self, things, key, value, kind):
        if found := next((thing for thing in things.values() if thing[key] == value), None):
            return found
        raise unknown(kind, 400 if self.strikes("unknown_thing_as_400") else 404)

    def _parts(self, body):
        """Returns the key, the rulesets and the file systems that a launch names."""
        region, [key_name] = body["region_name"], body["ssh_key_names"]
        ids = (entry["id"] for entry in body.get("firewall_rulesets", []))
        rulesets = [self._part(self.rulesets, "id", number, "ruleset") for number in ids]
        names = body.get("file_system_names", [])
        volumes = [self._part(self.volumes, "name", name, "file system") for name in names]
        if any(volume["region"]["name"] != region for volume in volumes):
            code = "instance-operations/launch/file-system-in-wrong-region"
            raise refusal(400, code, "The file system is in another region.")
        if any(ruleset["region"]["name"] != region for ruleset in rulesets):
            raise invalid("The ruleset is in another region.")
        is_many = sum(len(ruleset["rules"]) for ruleset in rulesets) > 20
        if is_many and self.strikes("many_rules_break_the_launch"):
            raise invalid()
        return self._part(self.keys, "name", key_name, "SSH key"), rulesets, volumes

    def _refuse_launch(self, body, family):
        _require(body, "region_name", "instance_type_name", "ssh_key_names")
        if body.keys() - _LAUNCH_FIELDS or len(body["ssh_key_names"]) != 1:
            raise invalid()
        name, region = body["instance_type_name"], _region(body["region_name"])["name"]
        is_missing = family not in FAMILIES or (family, region) in self.missing_images
        if name not in _TYPES or is_missing or self.strikes("family_missing_at_launch"):
            raise unknown("image or type", 400 if self.strikes("unknown_thing_as_400") else 404)
        if self.strikes("invalid_address"):
            raise refusal(403, "global/invalid-address", "Your billing address is invalid.")
        if self.strikes("quota_exceeded"):
            raise refusal(400, "global/quota-exceeded", "Quota exceeded.")
        if not self._has_stock(name, region) or self.strikes("stock_shown_but_refused"):
            code = "instance-operations/launch/insufficient-capacity"
            raise refusal(400, code, "Not enough capacity to fulfill launch request.")

    @route("POST", LAUNCH)
    def launch(self, request):
        family = (body := request.body).get("image", {}).get("family", FAMILIES[0])
        self._refuse_launch(body, family)
        key, rulesets, volumes = self._parts(body)
        planted = yaml.safe_load(body.get("user_data", "{}")).get("ssh_keys")
        vm = self._add(
            self.vms,
            name=body.get("name", ""),
            ssh_key_names=body["ssh_key_names"],
            file_system_names=[volume["name"] for volume in volumes],
            file_system_mounts=[
                {"file_system_id": v["id"], "mount_point": v["mount_point"]} for v in volumes
            ],
            region=_region(body["region_name"]),
            instance_type=self._type(body["instance_type_name"]),
            tags=_checked_tags(body.get("tags", [])),
            firewall_rulesets=[{"id": ruleset["id"]} for ruleset in rulesets],
            _family=family,
            _parts=[key, *rulesets, *volumes],
            _key="" if self.strikes("key_refused") else key["public_key"],
            _planted=None if self.strikes("user_data_ignored") else planted,
            _listed_from=self.clock() + self.listing_delay,
            _host=None,
            _open=True,
            _booting=bool(self.hosts),
        )
        if not (family.startswith("gpu-base") and self.strikes("no_jupyter_in_gpu_base")):
            url = f"https://jupyter.invalid/?token={JUPYTER_TOKEN}"
            vm.update(jupyter_token=JUPYTER_TOKEN, jupyter_url=url)
        self.created += 1
        seconds = 1e9 if self.strikes("stalled_boot") else 960 if self.strikes("slow_boot") else 3
        then = "unhealthy" if self.strikes("unhealthy_during_boot") else "active"
        self._pass(vm, "booting", then, seconds)
        if self.hosts:
            self.in_background(lambda: self._boot(vm))
        if self.strikes("throttled_after_launch"):
            self._throttled_until = self.clock() + 60
        if self.strikes("create_reply_lost"):
            raise Dropped
        return {"data": {"instance_ids": [vm["id"]]}}

    @route("GET", f"{API}/instances")
    def list_instances(self, request):
        if self.strikes("list_forbidden"):
            raise refusal(403, "global/forbidden", "You may not do this.")
        rows = [self._shown(vm) for vm in self.vms.values() if self.clock() >= vm["_listed_from"]]
        if self.strikes("other_workspace_listed"):
            theirs = {"id": "b" * 32, "status": "active", "region": _region("us-west-1")}
            theirs |= {"instance_type": self._type("gpu_1x_a10")}
            rows.insert(0, self._shown(theirs | {"ssh_key_names": ["a"], "file_system_names": []}))
        return self._listed(request, rows)

    @route("GET", f"{API}/instances/{ID}")
    def get_instance(self, request, number):
        if self.strikes("other_404"):
            raise not_found()
        return {"data": self._shown(self._vm(request, number))}

    @route("POST", f"{API}/instances/{ID}")
    def update_instance(self, request, number):
        vm = self._vm(request, number)
        _require(request.body)
        if "tags" in request.body and self.strikes("tags_cannot_change"):
            raise invalid()
        vm["name"] = request.body.get("name", vm["name"])
        vm["tags"] = _checked_tags(request.body.get("tags", vm["tags"]))
        return {"data": self._shown(vm)}

    @route("POST", f"{API}/instance-operations/terminate")
    def terminate(self, request):
        _require(request.body, "instance_ids")
        vms = [self._vm(request, number) for number in request.body["instance_ids"]]
        if self.strikes("delete_fails"):
            raise refusal(500, "global/internal-error", "Something went wrong.")
        for vm in vms:
            if vm["status"] == "booting" and self.strikes("terminate_refused_while_booting"):
                raise invalid("The instance has not launched yet.")
            if vm["status"] == "terminating" and self.strikes("terminate_twice_fails"):
                raise refusal(400, "global/unknown", "An unknown error occurred.")
            if vm["status"] not in ("terminating", "terminated"):
                seconds = 300 if self.strikes("slow_terminate") else 1
                self._pass(vm, "terminating", "terminated", seconds)
        return {"data": {"terminated_instances": [*map(self._shown, vms)]}}

    # SSH keys.

    @route("GET", f"{API}/ssh-keys")
    def list_keys(self, request):
        return self._listed(request, [*map(_public, self.keys.values())])

    @route("POST", f"{API}/ssh-keys")
    def add_key(self, request):
        _require(body := request.body, "name", "public_key")
        is_taken = any(key["name"] == body["name"] for key in self.keys.values())
        if is_taken and self.strikes("duplicate_name_refused"):
            raise invalid("An SSH key of this name exists already.")
        return {"data": self._add(self.keys, name=body["name"], public_key=body["public_key"])}

    @route("DELETE", f"{API}/ssh-keys/{ID}")
    def delete_key(self, request, number):
        if number not in self.keys:
            raise invalid() if self.strikes("unknown_key_as_400") else not_found()
        if self._is_in_use(self.keys[number]) and self.strikes("key_in_use_refused"):
            raise invalid("The SSH key is in use.")
        del self.keys[number]
        return {"data": {}}

    # The firewall.

    def _shown_ruleset(self, ruleset):
        return _public(ruleset) | {"instance_ids": self._users(ruleset)}

    def _ruleset(self, number):
        if self.strikes("ruleset_conflict"):
            raise refusal(409, "global/internal-error", "Something went wrong.")
        if number not in self.rulesets:
            raise unknown("ruleset")
        return self.rulesets[number]

    @route("GET", f"{API}/firewall-rulesets/global")
    def get_global_rules(self, request):
        return {
            "data": {"id": "global", "name": "Global Firewall Rules", "rules": self.global_rules}
        }

    @route("GET", f"{API}/firewall-rulesets")
    def list_rulesets(self, request):
        return self._listed(request, [*map(self._shown_ruleset, self.rulesets.values())])

    @route("POST", f"{API}/firewall-rulesets")
    def create_ruleset(self, request):
        _require(body := request.body, "name", "region", "rules")
        if self.strikes("ruleset_conflict"):
            raise refusal(409, "global/internal-error", "Something went wrong.")
        fields = {"region": _region(body["region"]), "rules": _checked_rules(body["rules"])}
        ruleset = self._add(self.rulesets, name=body["name"], created=_CREATED, **fields)
        return {"data": self._shown_ruleset(ruleset)}

    @route("PATCH", f"{API}/firewall-rulesets/{ID}")
    def update_ruleset(self, request, number):
        ruleset = self._ruleset(number)
        ruleset["rules"] = _checked_rules(request.body.get("rules", ruleset["rules"]))
        return {"data": self._shown_ruleset(ruleset)}

    @route("DELETE", f"{API}/firewall-rulesets/{ID}")
    def delete_ruleset(self, request, number):
        if self._is_in_use(self._ruleset(number)):
            code = "firewall-rulesets/firewall-ruleset-in-use"
            raise refusal(400, code, "The ruleset is in use.")
        del self.rulesets[number]
        return {"data": {}}

    # File systems.

    def add_volume(self, name, region, gigabytes=0):
        return self._add(
            self.volumes,
            name=name,
            mount_point=f"/lambda/nfs/{name}",
            created=_CREATED,
            created_by={"id": "c" * 32, "email": "lab@example.com", "status": "active"},
            region=_region(region),
            bytes_used=gigabytes * 10**9,
        )

    def _shown_volume(self, volume):
        used = {"bytes_used": 0} if self.strikes("bytes_used_zero") else {}
        return _public(volume) | {"is_in_use": self._is_in_use(volume), **used}

    @route("GET", f"{API}/(file-systems|filesystems)")
    def list_volumes(self, request, path):
        if (path == "file-systems") == self.strikes("old_file_systems_path_gone"):
            raise not_found()
        return self._listed(request, [*map(self._shown_volume, self.volumes.values())])

    @route("POST", f"{API}/filesystems")
    def create_volume(self, request):
        _require(body := request.body, "name", "region", longest_name=60)
        if not re.fullmatch(r"[a-zA-Z]+[0-9a-zA-Z-]*", body["name"]):
            raise invalid()
        if any(volume["name"] == body["name"] for volume in self.volumes.values()):
            raise refusal(400, "global/duplicate", "A file system of this name exists already.")
        if len(self.volumes) == 24:
            raise refusal(400, "global/quota-exceeded", "Quota exceeded.")
        return {"data": self._shown_volume(self.add_volume(body["name"], body["region"]))}

    @route("DELETE", f"{API}/filesystems/{ID}")
    def delete_volume(self, request, number):
        if number not in self.volumes:
            raise unknown("file system")
        if self._is_in_use(self.volumes[number]):
            raise refusal(400, "filesystems/filesystem-in-use", "The file system is mounted.")
        del self.volumes[number]
        return {"data": {"deleted_ids": [number]}}
