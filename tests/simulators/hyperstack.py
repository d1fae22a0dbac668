"""Hyperstack's API, after its OpenAPI description and its Python client."""

import ipaddress
import itertools
import re
import shlex
import time
from pathlib import Path

import yaml

from gpunode.remote.errors import Refused, Unreachable
from tests.simulators.server import Answer, Dropped, Simulator, route
from tests.support.machines.guests import like_cloud_init
from tests.support.machines.hosts import NET, rig

VM = r"/v1/core/virtual-machines/(\d+)"
_CREATED = "2026-05-06T15:18:42"
_IMAGES = [
    "Ubuntu Server 22.04 LTS R535 CUDA 12.2 with Docker",
    "Ubuntu Server 24.04 LTS R570 CUDA 12.8 with Docker",
    "Ubuntu Server 24.04 LTS R595 CUDA 13.2 with Docker",
    "Ubuntu Server 24.04 LTS (Noble Numbat)",
]
_FLAVORS = {
    "n3-H100x1": ("H100-80G-PCIe", 1),
    "n3-H100-SXM5x1": ("H100-80G-SXM5", 1),
    "n3-H100x2": ("H100-80G-PCIe", 2),
    "n3-H100x1-spot": ("H100-80G-PCIe-spot", 1),
    "n3-L40x1": ("L40", 1),
    "n3-RTX-A6000x1": ("RTX-A6000", 1),
    "n3-B300-SXM6x8": ("B300-SXM6", 8),
}
_EGRESS = {"direction": "egress", "protocol": "any", "port_range_min": 1, "port_range_max": 65535}
_floating = itertools.count(1)


def refusal(status, reason, message):
    return Answer(status, {"status": False, "message": message, "error_reason": reason})


def bad(message):
    return refusal(400, "bad_request", message)


def ok(**payload):
    return {"status": True, "message": "Success", **payload}


def _public(thing):
    return {key: value for key, value in thing.items() if not key.startswith("_")}


def _without(thing, *keys):
    return {key: value for key, value in thing.items() if key not in keys}


def _shown_volume(volume):
    return _public(volume) | {
        "environment": _without(volume["environment"], "id", "created_at"),
        "attachments": [_without(entry, "volume_id") for entry in volume["attachments"]],
    }


def _restrictions(to, every, kind=None, names=()):
    links = [
        {f"{to}_id": [*every].index(name), f"{to}_name": name, "link_type": kind} for name in names
    ]
    found = {f"has_{to}_restrictions": bool(kind), "restriction_type": kind}
    return {f"{to}_restrictions": found | {f"compatible_{to}s": links}}


def _require(body, *fields):
    if missing := {f: f"'{f}' is a required property" for f in fields if f not in body}:
        raise Answer(400, {"errors": missing, "message": "Input payload validation failed"})
    if len(body.get("name", "")) > 50:
        raise bad("name is longer than 50 characters")


class Hyperstack(Simulator):
    virtual_machine = None  # or the class that boots one from user data and a public key
    FAULTS = (
        "late_address",
        "labels_missing",
        "slow_build",
        "endless_build",
        "build_error",
        "key_refused",
        "host_key_not_planted",
        "apt_locked",
        "image_pull_ends_early",
        "organization_hidden",
        "stock_shown_but_refused",
        "restore_without_stock",
        "restore_falls_back",
        "address_not_restored",
        "no_money",
        "no_money_as_402",
        "false_under_200",
        "create_reply_lost",
        "duplicate_name_refused",
        "read_times_out",
        "throttled_for_a_minute",
        "delete_fails",
        "bootable_volume_unknown",
        "attach_refused",
        "volume_delete_refused",
        "endless_volume_delete",
        "missing_volume_as_400",
        "deleted_volume_lingers",
        "small_pages",
    )

    def reset(self):
        super().reset()
        self._ids = itertools.count(501)
        self.vms, self.volumes, self.keypairs, self.environments = {}, {}, {}, {}
        self.add_environment("default-CANADA-1", "CANADA-1")
        self.sold_out, self.without_hibernation = set(), set()
        # Each has its kind of restriction, and the only flavors or images that go with it.
        self.restricted_images = {_IMAGES[2]: ("hard", ["n3-B300-SXM6x8"])}
        self.restricted_flavors = {"n3-B300-SXM6x8": ("hard", [_IMAGES[2]])}
        self.operator = "203.0.113.7"  # the address that logins come from
        self.prices = {"H100-80G-PCIe": 2.5, "H100-80G-SXM5": 3.2, "H100-80G-PCIe-spot": 2}
        self.prices |= {
            "L40": 1,
            "RTX-A6000": 0.5,
            "B300-SXM6": 7,
            "PublicIP": 0.00672043,
            "Cloud-SSD": 0.000096774,
        }
        self._throttled_until = 0

    @property
    def environment(self):
        return {
            "HYPERSTACK_API_URL": f"{self.url}/v1",
            "HYPERSTACK_API_KEY": "key",
            "GPUNODE_IP_LOOKUP_URL": f"{self.url}/ip",
        }

    def machines(self):
        with self.lock:
            self.advance()
            return list(self.vms.values())

    def leftovers(self):
        made = [e for e in self.environments.values() if not e["name"].startswith("default-")]
        things = (*self.machines(), *self.volumes.values(), *self.keypairs.values(), *made)
        return [thing["name"] for thing in things]

    def admit(self, request):
        if request.path == "/ip":
            raise Answer(200, f"{self.operator}\n")
        if self.strikes("throttled_for_a_minute"):
            self._throttled_until = self.clock() + 60
        if self.clock() < self._throttled_until:
            self.throttled += 1
            raise Answer(429, {"message": "Too Many Requests"})
        if request.headers["api_key"] not in self.accounts:
            raise refusal(401, "unauthorized", "The API key is not valid.")
        if request.method == "GET" and self.strikes("read_times_out"):
            raise Dropped
        return self.accounts[request.headers["api_key"]]

    # What happens with time.

    def _price(self, vm):
        if vm["status"] not in ("ACTIVE", "SHUTOFF"):
            return vm["flavor"]["disk"] * self.prices["Cloud-SSD"] * (vm["status"] == "HIBERNATED")
        gpus = self.prices.get(vm["flavor"]["gpu"], 0) * vm["flavor"]["gpu_count"]
        return gpus + self.prices["PublicIP"] * bool(vm["floating_ip"])

    def advance(self):
        self.meter({number: self._price(vm) for number, vm in self.vms.items()})
        for vm in list(self.vms.values()):
            if vm["_next"] and self.clock() >= vm["_due"] and not vm["_booting"]:
                self._enter(vm, vm["_next"])
            if vm["status"] == "ACTIVE" and self.clock() >= vm["_address_due"]:
                self._give_address(vm)
            for rule in vm["security_rules"]:
                rule["status"] = "SUCCESS"
            if vm["id"] in self.vms:  # it may just have gone, and its host with it
                self._enforce(vm)
        for volume in list(self.volumes.values()):
            if volume["status"] == "creating":
                volume["status"] = "available"
            elif volume["status"] == "deleting" and self.strikes("deleted_volume_lingers"):
                volume["status"] = "deleteed"  # as the maker's Terraform provider spells it
            elif volume["status"] == "deleting":
                del self.volumes[volume["id"]]
            for attachment in volume["attachments"]:
                if attachment["status"] == "ATTACHING":
                    attachment["status"] = "ATTACHED"

    def _pass(self, vm, status, then, seconds=3):
        vm.update(status=status, _next=then, _due=self.clock() + seconds)

    def _enter(self, vm, status):
        vm.update(status=status, _next=None)
        if status == "GONE":
            self.remove(vm)
        elif status == "ACTIVE":
            vm["fixed_ip"] = vm["_host"].inner_ip if vm["_host"] else f"10.0.5.{vm['id'] % 250}"
            vm["_address_due"] = self.clock() + 40 * self.strikes("late_address")

    def _give_address(self, vm):
        if vm["requires_public_ip"] and not vm["floating_ip"]:
            number = next(_floating)
            address = f"127.{NET}.{1 + number // 250 % 8}.{1 + number % 250}"
            if vm["_host"]:
                rig("float", vm["_host"].name, address)
            vm.update(floating_ip=address, floating_ip_status="ATTACHED")

    def _is_open(self, vm):
        return vm["status"] == "ACTIVE" and any(
            rule["direction"] == "ingress"
            and (rule.get("port_range_min") or 1) <= 22 <= (rule.get("port_range_max") or 65535)
            and ipaddress.ip_address(self.operator)
            in ipaddress.ip_network(rule["remote_ip_prefix"])
            for rule in vm["security_rules"]
        )

    def _enforce(self, vm):
        if vm["_host"] and vm["_open"] != self._is_open(vm):
            vm["_open"] = self._is_open(vm)
            vm["_host"].block_ssh(not vm["_open"])

    def move_operator(self, address):
        with self.lock:
            self.operator = address
            self.advance()

    def take_gpu(self, vm):
        """Other customers rent all GPUs that a hibernated VM could get."""
        vm["_is_taken"] = True

    def free_gpu(self, vm):
        vm["_is_taken"] = False

    def remove(self, vm):
        """Also what the console and a spot reclaim do."""
        with self.lock:
            del self.vms[vm["id"]]
            if "_guest" in vm:
                vm["_guest"].delete()
            for volume in self.volumes.values():
                for attachment in volume["attachments"]:
                    if attachment["instance_id"] == vm["id"] and attachment["status"] != "DETACHED":
                        attachment["status"], volume["status"] = "DETACHED", "available"

    def _boot(self, vm):
        """Without a virtual machine, this does what the image and cloud-init would do."""
        if self.virtual_machine:
            self._guests.append(guest := self.virtual_machine(vm["_user_data"], vm["_key"]))
            vm.update(_guest=guest, _host=guest, _booting=False)
            return
        vm["_guest"] = self.new_guest("systemd")
        host = vm["_guest"].power_on()
        script = like_cloud_init(host, vm["_key"], vm["_planted"])
        if self.strikes("apt_locked"):
            lock = "import fcntl, time; f = open('/var/lib/dpkg/lock', 'w')"
            lock += "; fcntl.lockf(f, fcntl.LOCK_EX); time.sleep(9)"
            script.append(f"systemd-run python3 -c {shlex.quote(lock)}")
        if self.strikes("image_pull_ends_early"):
            (host.root / "usr/bin/docker").write_text(
                "#!/bin/sh\necho unexpected EOF >&2; exit 1\n"
            )
            script.append("chmod +x /usr/bin/docker")
        host.run("\n".join([*script, "mkdir /ephemeral"]))
        vm.update(_host=host, _booting=False)

    def _restore(self, vm):
        host = vm["_guest"].power_on()
        attached = self._shown(vm)["volume_attachments"]
        for attachment in attached:
            disk = self.disk_file(attachment["volume"])
            rig("disk", host.name, disk, Path(attachment["device"]).name)
        if attached:
            host.reboot()  # now with its disks
        if vm["floating_ip"]:
            rig("float", host.name, vm["floating_ip"])
        vm.update(_host=host, _open=True, _booting=False)

    def log_in(self, address, order):
        host = address.partition("@")[2].removesuffix(":22")
        vm = next((v for v in self.machines() if host in (v["floating_ip"], v["fixed_ip"])), None)
        if not vm or not self._is_open(vm):
            raise Unreachable(f"{address} does not answer")
        if not vm["_key"] or not address.startswith("ubuntu@"):
            raise Refused(f"{address} refuses our keys")
        return bool(vm["_planted"])

    # The catalogue.

    def _flavor(self, name):
        gpu, count = _FLAVORS[name]
        sizes = {"cpu": 28, "ram": 58, "disk": 100, "ephemeral": 725}
        return {
            "id": [*_FLAVORS].index(name),
            "name": name,
            "gpu": gpu,
            "gpu_count": count,
            "features": {"no_hibernation": name in self.without_hibernation},
            **sizes,
        }

    @route("GET", "/v1/core/flavors")
    def flavors(self, request):
        groups = []
        for region, name in itertools.product(("CANADA-1", "NORWAY-1"), _FLAVORS):
            stock = {"region_name": region, "stock_available": name not in self.sold_out}
            limits = _restrictions("image", _IMAGES, *self.restricted_flavors.get(name, ()))
            flavors = [self._flavor(name) | stock | limits]
            groups.append({"gpu": _FLAVORS[name][0], "region_name": region, "flavors": flavors})
        return ok(data=groups)

    @route("GET", "/v1/core/images")
    def images(self, request):
        groups = []
        for region in ("CANADA-1", "NORWAY-1"):
            shared = {"region_name": region, "type": "Ubuntu"}
            images = [
                {"id": number, "name": name, **shared}
                | _restrictions("flavor", _FLAVORS, *self.restricted_images.get(name, ()))
                for number, name in enumerate(_IMAGES)
            ]
            groups.append({**shared, "images": images})
        return ok(images=groups)

    @route("GET", "/v1/pricebook")
    def pricebook(self, request):
        rows = [{"name": name, "value": f"{value:.9f}"} for name, value in self.prices.items()]
        return [*rows, {"name": "vCPU", "value": "0E-9"}]

    @route("GET", "/v1/billing/user-credit/credit")
    def credit(self, request):
        return ok(data={"credit": 50.0, "threshold": 0, "can_create_instance": True})

    @route("GET", "/v1/billing/billing/history/virtual-machine")
    def bills(self, request):
        for key in request.query.keys() & {"start_date", "end_date"}:
            if not re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", request.query[key]):
                raise bad(f"{key} is not formatted as YYYY-MM-DDTHH:MM:SS.")
        rows = [
            {"attributes": {"infrahub_id": number}, "metrics": {"incurred_bill": usd}}
            for number, usd in sorted(self.charges().items())
            if request.account == 1
        ]
        page, size = int(request.query.get("page", 1)), int(request.query.get("per_page", 100))
        size = min(size, 2) if self.strikes("small_pages") else size
        history = {
            "billing_history": rows[(page - 1) * size : page * size],
            "pagination": {"page": page, "per_page": size, "pages": -(-len(rows) // size)},
        }
        return ok(
            billing_history_vm=history | {"org_id": request.account, "total_count": len(rows)}
        )

    @route("GET", "/v1/auth/organizations")
    def organization(self, request):
        if self.strikes("organization_hidden"):
            raise refusal(401, "unauthorized", "This needs a login.")
        return ok(organization={"id": request.account, "name": "lab"})

    def _listed(self, request, key, things, show=_public):
        search = request.query.get("search", "").lower()
        rows = [
            show(thing)
            for thing in things.values()
            if request.account == 1
            and search in thing["name"].lower()
            and self.clock() >= thing.get("_listed_from", 0)
        ]
        page, size = int(request.query.get("page", 1)), int(request.query.get("pageSize", 100))
        size = min(size, 2) if self.strikes("small_pages") else size
        rows = rows[(page - 1) * size : page * size]
        return ok(**{key: rows}, page=page, page_size=size, count=len(rows))

    def _named(self, things, name, kind):
        if found := next((thing for thing in things.values() if thing["name"] == name), None):
            return found
        raise refusal(404, "not_found", f"{kind} {name} does not exist.")

    def _add(self, things, **fields):
        number = next(self._ids)
        things[number] = {"id": number, "created_at": _CREATED, **fields}
        return things[number]

    # Environments and key pairs.

    def add_environment(self, name, region):
        return self._add(self.environments, name=name, region=region)

    @route("GET", "/v1/core/environments")
    def list_environments(self, request):
        return self._listed(request, "environments", self.environments)

    @route("POST", "/v1/core/environments")
    def create_environment(self, request):
        _require(body := request.body, "name", "region")
        if any(found["name"] == body["name"] for found in self.environments.values()):
            raise refusal(409, "already_exist", "The environment exists already.")
        return ok(environment=self.add_environment(body["name"], body["region"]))

    @route("DELETE", r"/v1/core/environments/(\d+)")
    def delete_environment(self, request, number):
        if number not in self.environments:
            raise refusal(404, "not_found", "The environment does not exist.")
        things = (*self.vms.values(), *self.volumes.values(), *self.keypairs.values())
        if any(thing["environment"]["id"] == number for thing in things):
            raise refusal(405, "not_allowed", "The environment is not empty.")
        del self.environments[number]
        return ok()

    @route("GET", "/v1/core/keypairs")
    def list_keypairs(self, request):
        return self._listed(request, "keypairs", self.keypairs)

    @route("POST", "/v1/core/keypairs")
    def create_keypair(self, request):
        _require(body := request.body, "name", "environment_name", "public_key")
        environment = self._named(self.environments, body["environment_name"], "Environment")
        if any(found["name"] == body["name"] for found in self.keypairs.values()):
            raise refusal(409, "already_exist", "The key pair exists already.")
        key = f"{body['public_key']}\n"
        return ok(
            keypair=self._add(
                self.keypairs, name=body["name"], environment=environment, public_key=key
            )
        )

    @route("DELETE", r"/v1/core/keypair/(\d+)")
    def delete_keypair(self, request, number):
        if not self.keypairs.pop(number, None):
            raise refusal(404, "not_found", "The key pair does not exist.")
        return ok()

    # Virtual machines.

    def _vm(self, request, number):
        if number not in self.vms or request.account != 1:
            raise refusal(404, "not_found", f"VM {number} does not exists.")
        return self.vms[number]

    def _shown(self, vm):
        attachments = [
            _without(attachment, "instance_id", "volume_id")
            | {"volume": {key: volume[key] for key in ("id", "name", "size")}}
            for volume in self.volumes.values()
            for attachment in volume["attachments"]
            if attachment["instance_id"] == vm["id"]
        ]
        labels = [] if self.strikes("labels_missing") else vm["labels"]
        shown = {"environment": _without(vm["environment"], "created_at"), "labels": labels}
        return _public(vm) | shown | {"volume_attachments": attachments}

    def _refuse_creation(self, body):
        _require(body, "name", "environment_name", "flavor_name", "key_name", "count")
        if "volume_name" in body and self.strikes("bootable_volume_unknown"):
            raise bad(f"Volume {body['volume_name']} does not exist")
        if body["flavor_name"] not in _FLAVORS or body.get("image_name") not in _IMAGES:
            raise refusal(404, "not_found", "The flavor or image does not exist.")
        flavor, image = body["flavor_name"], body["image_name"]
        for (kind, names), other in (
            (self.restricted_images.get(image, (None, ())), flavor),
            (self.restricted_flavors.get(flavor, (None, ())), image),
        ):
            if kind == "hard" and other not in names:
                raise refusal(400, "compatibility_blocked", f"{image} cannot run on {flavor}.")
        if not re.fullmatch(r"[A-Za-z0-9-]+", body["name"]) or len(body.get("labels", [])) > 10:
            raise bad("The name or the labels are not valid.")
        for fault, status in (
            ("no_money", 400),
            ("no_money_as_402", 402),
            ("false_under_200", 200),
        ):
            if self.strikes(fault):
                raise refusal(status, "bad_request", "Insufficient balance to create the resource")
        if body["flavor_name"] in self.sold_out or self.strikes("stock_shown_but_refused"):
            gpu = _FLAVORS[body["flavor_name"]][0]
            raise bad(f"Not Enough Stock of {gpu}. Unable to launch virtual-machines.")
        is_taken = any(vm["name"] == body["name"] for vm in self.vms.values())
        if is_taken and self.strikes("duplicate_name_refused"):
            raise refusal(409, "already_exist", "A VM of this name exists already.")

    @route("POST", "/v1/core/virtual-machines")
    def create_vm(self, request):
        self._refuse_creation(body := request.body)
        pair = self._named(self.keypairs, body["key_name"], "Key pair")
        if pair["environment"]["name"] != body["environment_name"]:
            raise refusal(404, "not_found", f"Key pair {body['key_name']} does not exist.")
        key = pair["public_key"]
        planted = yaml.safe_load(body.get("user_data", "{}")).get("ssh_keys")
        egress = [
            _EGRESS | {"ethertype": e, "remote_ip_prefix": "0.0.0.0/0"} for e in ("IPv4", "IPv6")
        ]
        vm = self._add(
            self.vms,
            name=body["name"],
            environment=self._named(self.environments, body["environment_name"], "Environment"),
            flavor=self._flavor(body["flavor_name"]),
            image={"name": body["image_name"]},
            fixed_ip=None,
            floating_ip="",
            floating_ip_status="NO FLOATING IP",
            requires_public_ip=bool(body.get("assign_floating_ip")),
            port_randomization=body.get("enable_port_randomization", True),
            labels=body.get("labels", []),
            security_rules=[
                self._rule(rule) for rule in (*egress, *body.get("security_rules", []))
            ],
            _key="" if self.strikes("key_refused") else key,
            _planted=None if self.strikes("host_key_not_planted") else planted,
            created_at=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            _listed_from=self.clock() + self.listing_delay,
            _user_data=body.get("user_data", ""),
            _host=None,
            _open=True,
            _booting=bool(self.hosts),
            _address_due=0,
        )
        self.created += 1
        seconds = (
            1e9 if self.strikes("endless_build") else 3000 if self.strikes("slow_build") else 3
        )
        self._pass(vm, "CREATING", "ERROR" if self.strikes("build_error") else "ACTIVE", seconds)
        if self.hosts:
            self.in_background(lambda: self._boot(vm))
        if self.strikes("create_reply_lost"):
            raise Dropped
        return ok(instances=[self._shown(vm) | {"security_rules": []}])

    @route("GET", "/v1/core/virtual-machines")
    def list_vms(self, request):
        return self._listed(request, "instances", self.vms, self._shown)

    @route("GET", VM)
    def get_vm(self, request, number):
        return ok(instance=self._shown(self._vm(request, number)))

    @route("GET", f"{VM}/events")
    def events(self, request, number):
        failed = self._vm(request, number)["status"] == "ERROR"
        return ok(instance_events=[{"message": "No valid host was found" if failed else "Created"}])

    @route("DELETE", VM)
    def delete_vm(self, request, number):
        vm = self._vm(request, number)
        if self.strikes("delete_fails"):
            raise Answer(500, {"message": "Internal Server Error"})
        if vm["status"] == "CREATING":
            raise bad(f"VM {vm['name']} is currently being created and cannot be deleted yet.")
        if vm["status"] == "DELETING":
            raise refusal(409, "already_exist", "The VM is being deleted.")
        self._pass(vm, "DELETING", "GONE", 1)
        return ok()

    @route("GET", f"{VM}/(stop|start|hibernate|hibernate-restore)")
    def act(self, request, number, action):
        vm = self._vm(request, number)
        before, meanwhile, after = {
            "stop": ("ACTIVE", "STOPPING", "SHUTOFF"),
            "start": ("SHUTOFF", "STARTING", "ACTIVE"),
            "hibernate": ("ACTIVE", "HIBERNATING", "HIBERNATED"),
            "hibernate-restore": ("HIBERNATED", "RESTORING", "ACTIVE"),
        }[action]
        self.starts[number] += after == "ACTIVE"
        if vm["status"] != before:
            raise bad(f"VM {vm['name']} must be {before}.")
        if action == "hibernate" and vm["flavor"]["features"]["no_hibernation"]:
            raise bad("Hibernation is not supported for this flavor.")
        if action == "hibernate-restore":
            if vm.get("_is_taken") or self.strikes("restore_without_stock"):
                raise bad(f"Not Enough Stock of {vm['flavor']['gpu']}.")
            if self.strikes("restore_falls_back"):  # how it tells of no stock is not documented
                self._pass(vm, meanwhile, before)
                return ok()
            if self.strikes("address_not_restored"):
                vm["requires_public_ip"] = False
        if action == "hibernate" and request.query.get("retain_ip") != "true":
            vm.update(floating_ip=None, floating_ip_status="NO FLOATING IP")
        if action == "hibernate" and vm["_host"]:
            vm["_host"].run("find /ephemeral -mindepth 1 -delete")
            vm["_host"] = None
            vm["_guest"].power_off()
        if action == "hibernate-restore" and "_guest" in vm:
            vm["_booting"] = True
            self.in_background(lambda: self._restore(vm))
        self._pass(vm, meanwhile, after)
        return ok()

    @route("POST", f"{VM}/attach-floatingip")
    def attach_address(self, request, number):
        vm = self._vm(request, number)
        if vm["status"] not in ("ACTIVE", "SHUTOFF") or vm["floating_ip"]:
            raise bad("A public IP cannot be attached now.")
        vm.update(requires_public_ip=True, floating_ip_status="ATTACHING")
        return ok()

    @route("PUT", f"{VM}/label")
    def set_labels(self, request, number):
        self._vm(request, number)["labels"] = request.body["labels"]
        return ok()

    def _rule(self, body):
        _require(body, "direction", "ethertype", "protocol", "remote_ip_prefix")
        return {"id": next(self._ids), **body, "status": "pending", "created_at": _CREATED}

    @route("POST", f"{VM}/sg-rules")
    def add_rule(self, request, number):
        if (vm := self._vm(request, number))["status"] == "CREATING":
            raise bad(f"VM {vm['name']} is currently being created.")
        if any(request.body.items() <= rule.items() for rule in vm["security_rules"]):
            raise refusal(409, "already_exist", "The rule exists already.")
        vm["security_rules"].append(rule := self._rule(request.body))
        return ok(security_rule=rule)

    @route("DELETE", rf"{VM}/sg-rules/(\d+)")
    def delete_rule(self, request, number, rule_id):
        rules = self._vm(request, number)["security_rules"]
        if not (found := [rule for rule in rules if rule.get("id") == rule_id]):
            raise refusal(404, "not_found", "The rule does not exist.")
        rules.remove(found[0])
        return ok()

    # Volumes.

    @route("GET", "/v1/core/volumes")
    def list_volumes(self, request):
        return self._listed(request, "volumes", self.volumes, _shown_volume)

    @route("GET", r"/v1/core/volumes/(\d+)")
    def get_volume(self, request, number):
        if number in self.volumes and request.account == 1:
            return ok(volume=_shown_volume(self.volumes[number]))
        if self.strikes("missing_volume_as_400"):  # the description declares no 404 here
            raise bad("The volume does not exist.")
        raise refusal(404, "not_found", "The volume does not exist.")

    @route("POST", "/v1/core/volumes")
    def create_volume(self, request):
        _require(body := request.body, "name", "environment_name", "volume_type", "size")
        volume = self._add(
            self.volumes,
            **{key: body.get(key) for key in ("name", "description", "volume_type", "size")},
            environment=self._named(self.environments, body["environment_name"], "Environment"),
            status="creating",
            attachments=[],
            _listed_from=self.clock() + self.listing_delay,
        )
        return ok(volume=_shown_volume(volume))

    def disk_file(self, volume):
        path = Path(self.hosts.key_file).with_name(f"volume-{volume['id']}")
        with path.open("ab") as file:
            file.truncate(volume["size"] << 30)
        return path

    @route("POST", f"{VM}/attach-volumes")
    def attach(self, request, number):
        vm, volume = self._vm(request, number), self.volumes[request.body["volume_ids"][0]]
        if volume["status"] != "available":
            raise bad("There are already attached Volumes")
        if vm["status"] not in ("ACTIVE", "SHUTOFF") or self.strikes("attach_refused"):
            raise bad("The VM cannot take a volume now.")
        name = f"virtio-{volume['id']:020d}"
        if vm["_host"]:
            vm["_host"].attach_disk(self.disk_file(volume), name)
        attachment = {"id": next(self._ids), "instance_id": number, "volume_id": volume["id"]}
        attachment |= {"device": f"/dev/disk/by-id/{name}", "status": "ATTACHING"}
        volume["attachments"].append(attachment)
        volume["status"] = "in-use"
        return ok(volume_attachments=[attachment])

    @route("DELETE", r"/v1/core/volumes/(\d+)")
    def delete_volume(self, request, number):
        if not (volume := self.volumes.get(number)) or volume["status"] == "deleteed":
            raise refusal(404, "not_found", "The volume does not exist.")
        if volume["status"] == "in-use" or self.strikes("volume_delete_refused"):
            raise bad('The Volume is currently attached to vm "a". Detach it first.')
        if not self.strikes("endless_volume_delete"):
            volume["status"] = "deleting"
        return ok()
