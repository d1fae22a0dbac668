"""Lambda's client. A machine can only run or be terminated, and gets its parts at launch."""

import contextlib
import json
from collections.abc import Mapping

from gpunode.clouds import pace
from gpunode.clouds.base import Configured, Instance, Offer, Report, State
from gpunode.clouds.capabilities import (
    Disk,
    SupportsFirewall,
    SupportsPrices,
    SupportsSelfStop,
    SupportsValidation,
    SupportsVolumes,
    Then,
)
from gpunode.clouds.errors import (
    BadKey,
    CloudError,
    Gone,
    InvalidRequest,
    NoStock,
    OutcomeUnknown,
    Retryable,
    blaming,
    no_key,
)
from gpunode.clouds.lifecycle import first_login
from gpunode.clouds.providers.lambda_cloud import accounts, file_systems, firewall, labels
from gpunode.clouds.providers.lambda_cloud.api import (
    TERMINATE,
    FileSystem,
    LambdaApi,
    Refused,
    Vm,
)
from gpunode.clouds.providers.lambda_cloud.catalog import Catalog, Launch
from gpunode.clouds.providers.lambda_cloud.file_systems import USD_PER_GB_HOUR, FileSystems
from gpunode.clouds.providers.lambda_cloud.ssh_keys import SshKeys
from gpunode.common import Json
from gpunode.common.node_key import Key
from gpunode.plan.firewall import ingress
from gpunode.spec.providers.lambda_cloud import API_KEY, LambdaMachine
from gpunode.spec.providers.rented import Place
from gpunode.state.firewall import Rule
from gpunode.state.rental import PREFIX, Order, Rental

_URL, _VERSION = "https://cloud.lambda.com", "/api/v1"
_STATES: dict[str, State] = {
    "active": "running",
    "unhealthy": "broken",
    "preempted": "broken",
    "terminating": "deleting",
}
_RELEASE_SECONDS = 600


def _instance(vm: Vm) -> Instance:
    addresses = {"public": f"{vm.ip}:22"} if vm.ip else {}
    state = _STATES.get(vm.status, "starting")
    return Instance(vm.id, labels.label_of(vm), state, vm.status, addresses, details=vm)


def _token(instance: Instance) -> str:
    return instance.mark.token if instance.mark else ""


def _ingress(order: Order) -> list[Rule]:
    return ingress(order.allow_from, order.in_cluster, order.opened)


class Lambda(
    SupportsFirewall,
    SupportsVolumes,
    SupportsPrices,
    SupportsSelfStop,
    SupportsValidation,
    spec=LambdaMachine,
):
    SILENT_BOOT_FAILS = False
    PLANTS_HOST_KEY = True

    def __init__(self, url: str, key: str) -> None:
        super().__init__()
        self._url, self._key = url, key
        self._api = LambdaApi(url, key)
        self._catalog = Catalog(self._api)
        self._firewall = firewall.Firewall(self._api)
        self._file_systems = FileSystems(self._api)
        self._ssh_keys = SshKeys(self._api)
        self._terminated: set[str] = set()  # the machines that this process has asked to end

    @staticmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[str, str]:
        key = (environment.get(API_KEY.variable) or configured(API_KEY.name) or "").strip()
        if not key or not key.isascii():
            raise no_key(LambdaMachine.TITLE, API_KEY)
        url = (environment.get("LAMBDA_API_URL") or _URL).rstrip("/")
        return url.removesuffix(_VERSION) + _VERSION, key

    def find_account(self) -> str:
        return str(accounts.find(self._api, self._key))

    def expect_account(self, account: str) -> None:
        stored = accounts.Account.read(account)
        if not account or stored.key_digest == accounts.digest(self._key):
            return
        owner = accounts.Account.read(self.account()).owner
        if owner and stored.owner and owner != stored.owner:
            raise BadKey(
                f"this is Lambda's account {owner}, and the node is in {stored.owner}; "
                "use that account's key"
            )
        if not ((owner and stored.owner) or self._ssh_keys.show(stored)):
            raise BadKey(
                "the API key has changed, and Lambda does not tell whether it is of the node's "
                "account; use that account's key, or if it is, add any SSH key there under the "
                f"name {PREFIX}-{stored.key_digest}"
            )

    def list_instances(self) -> list[Instance]:
        vms = {vm.id: vm for vm in self._api.rows(Vm, "/instances")}  # a page may have shifted
        return [_instance(vm) for vm in vms.values() if vm.status != "terminated"]

    def get(self, instance_id: str) -> Instance | None:
        try:
            vm = self._api.read(Vm, f"/instances/{instance_id}")
        except Gone:
            return None
        return None if vm.status == "terminated" else _instance(vm)

    def _existing(self, instance_id: str) -> Instance:
        listed = (i for i in self.instances(pace.POLL_SECONDS) if i.id == instance_id)
        if not (instance := next(listed, None) or self.get(instance_id)):
            raise Gone(f"the machine {instance_id} is gone; run pulumi up again")
        return instance

    def user(self, instance: Instance) -> str:
        return "ubuntu"

    def _home(self, rental: Rental) -> FileSystem | None:
        """Returns the volume that keeps a new machine to its region, if there is one."""
        written = rental.machine_as(LambdaMachine).region
        home = self._file_systems.with_data(rental.volume) if rental.volume else None
        if home and written not in (None, home.region):
            raise InvalidRequest(
                f"the volume {file_systems.written_name(home)} is in {home.region}, and cannot "
                f"move to {written}; write that region, or give the volume another name"
            )
        return home

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        written = rental.machine_as(LambdaMachine).region
        if rental.in_cluster and not written:
            raise InvalidRequest("a cluster's nodes must share a private network; write region")
        home = self._home(rental)
        if region := (home.region if home else written):
            firewall.expect_guarded(region, rental)
        volume_gb = rental.volume.size_gb if rental.volume else 0
        volume_usd = max(volume_gb, file_systems.used_gb(home) if home else 0) * USD_PER_GB_HOUR
        offers, problems = self._catalog.offers(rental, region, volume_usd, oldest)
        if problems and not offers:  # without a region, another may have stock later
            raise problems[0] if region else NoStock(f"none in stock will do: {problems[0]}")
        if home and not offers and not written:
            raise NoStock(
                f"nothing that fits is in stock in {home.region}, where the volume "
                f"{file_systems.written_name(home)} is; try later, or give the volume another name"
            )
        return offers

    def _prepare(self, launch: Launch, order: Order) -> Json:
        """Makes what a launch can only name, and returns those fields of it."""
        body: Json = {"ssh_key_names": [self._ssh_keys.prepare(order)]}
        if ruleset := self._firewall.prepare(order.token, launch.region, _ingress(order)):
            body["firewall_rulesets"] = [{"id": ruleset.id}]
        if order.volume:
            volume = self._file_systems.prepare(order.volume, launch.region)
            body["file_system_names"] = [volume.name]
        return body

    def rent(self, offer: Offer, order: Order) -> str:
        launch: Launch = offer.details
        try:
            body = self._prepare(launch, order)
        except OutcomeUnknown as error:  # no machine was asked for, so none is to be looked for
            raise CloudError(error.message) from None
        body |= {
            "name": labels.name(order),
            "region_name": launch.region,
            "instance_type_name": launch.instance_type,
            "image": {"family": launch.family},
            "tags": labels.as_list(labels.tags(order, launch.family)),
            "user_data": f"#cloud-config\n{json.dumps(first_login.planting(order))}\n",
        }
        try:
            return self._api.launch(body)
        except OutcomeUnknown:
            raise
        except CloudError as error:
            with contextlib.suppress(CloudError):  # `cleanup` tries again
                self._discard_unused(order)
            if isinstance(error, NoStock | Gone):  # an image, too, may be missing in one region
                raise NoStock(f"{offer.text} was refused ({error})") from None
            raise

    def _discard_unused(self, order: Order) -> None:
        """Deletes what was made in a region that has no machine for the node after all."""
        if order.volume:
            self._file_systems.discard_if_blank(order.volume)
        for ruleset in self._firewall.of_node(order.token):
            if not ruleset.instance_ids:
                self._firewall.delete(ruleset)

    def destroy(self, instance_id: str) -> None:
        listed = self.instances(pace.POLL_SECONDS) if instance_id in self._terminated else []
        if any(i.id == instance_id and i.state == "deleting" for i in listed):
            return  # a second call may fail, and uses up the rate limit
        self._terminated.add(instance_id)
        try:
            self._api.post(TERMINATE, {"instance_ids": [instance_id]})
        except (OutcomeUnknown, Refused) as error:  # as while it boots, or terminates already
            raise Retryable(error.message) from None

    def settle(self, order: Order, instance: Instance | None, report: Report) -> None:
        try:
            if not instance and not self.carrying(order.token):
                self._discard_unused(order)
        except Retryable:
            return  # only a ruleset is left, which costs nothing and goes with the node
        except CloudError as error:  # the failure to rent is the one to report
            report.warn(str(error))

    def cleanup(self, rental: Rental, token: str | None) -> None:
        if not token or self.carrying(token):
            return
        said = ""
        for waited in pace.polls(_RELEASE_SECONDS):
            if waited and (late := self.carrying(token, pace.POLL_SECONDS)):
                raise CloudError(f"the machine {late[0].id} has appeared, and bills; try again")
            try:
                for ruleset in self._firewall.of_node(token):
                    self._firewall.delete(ruleset)
                for key in self._ssh_keys.of_node(token):
                    self._ssh_keys.delete(key)
            except Retryable as error:  # Lambda frees them a while after their machine is gone
                said = error.message
                continue
            if rental.volume:
                self._file_systems.discard_if_blank(rental.volume)
            return
        raise CloudError(f"the node's ruleset or SSH key cannot be deleted yet ({said}); try again")

    def validate(self, rentals: list[Rental], stack_token: str) -> None:
        """Refuses to open a port on a machine that already runs where no firewall applies."""
        for rental in rentals:
            for instance in self.carrying(token := rental.token_in(stack_token), 60):
                if instance.mark == (token, rental.shape_id):
                    with blaming(rental.group):
                        firewall.expect_guarded(instance.details.region, rental)

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        if not instance:
            return set()
        vm: Vm = instance.details
        return self._catalog.satisfied_keys(vm, labels.family_of(vm), rental)

    def configure(self, instance: Instance, order: Order, report: Report) -> None:
        # An adopted machine may have been made for another address of the operator's.
        self._firewall.set_rules(instance.details, order.token, _ingress(order))
        if (tags := labels.with_own_labels(instance.details, order)) is not None:
            body = {"name": instance.details.name or instance.label, "tags": labels.as_list(tags)}
            try:
                self._api.call("POST", f"/instances/{instance.id}", safe=True, json=body)
            except CloudError as error:
                report.warn(f"its labels could not be set: {error}")

    def set_rules(self, instance_id: str, wanted: list[Rule], report: Report) -> None:
        instance = self._existing(instance_id)
        self._firewall.set_rules(instance.details, _token(instance), wanted)
        self._firewall.warn_of_gaps(instance.details.region, wanted, report)

    def rule_drift(self, instance: Instance, wanted: list[Rule], report: Report) -> list[str]:
        self._firewall.warn_of_gaps(instance.details.region, wanted, report)
        return self._firewall.drift(instance.details, _token(instance), wanted)

    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        if then != "destroy":
            raise CloudError("Lambda cannot park a machine; write then: destroy in limits")
        body = {"instance_ids": [instance_id]}
        return {
            "title": self.TITLE,
            "headers": {"Authorization": f"Bearer {self._key}"},
            # Not the instance itself, whose reply would bring Jupyter's token to the node.
            "probe": {"method": "GET", "url": f"{self._url}/ssh-keys"},
            "act": {"method": "POST", "url": self._url + TERMINATE, "body": body},
        }

    def price(self, instance: Instance) -> float:
        """Counts a volume as its written size, or as what it holds if that is more."""
        vm: Vm = instance.details
        listed = self._file_systems.listed(60) if vm.file_system_names else []
        used_gb = sum(file_systems.used_gb(f) for f in listed if f.name in vm.file_system_names)
        volume_usd = max(labels.volume_gb_of(vm), used_gb) * USD_PER_GB_HOUR
        return vm.instance_type.price_cents_per_hour / 100 + volume_usd

    def _disk(self, found: FileSystem, size_gb: int | None = None) -> Disk:
        vms: list[Vm] = [instance.details for instance in self._instances.get(pace.POLL_SECONDS)]
        user = next((vm for vm in vms if found.name in vm.file_system_names), None)
        counted_gb = max(
            file_systems.used_gb(found), size_gb or (labels.volume_gb_of(user) if user else 0)
        )
        name, price = file_systems.written_name(found), counted_gb * USD_PER_GB_HOUR
        user_id = user.id if user else None
        return Disk(found.id, name, size_gb or counted_gb, price, user_id, region=found.region)

    def disks(self) -> list[Disk]:
        listed = self._file_systems.listed()
        return [self._disk(found) for found in listed if file_systems.is_ours(found.name)]

    def disk_of(self, rental: Rental, known_id: str | None = None) -> Disk | None:
        assert rental.volume
        found = self._file_systems.find(rental.volume)
        return self._disk(found, rental.volume.size_gb) if found else None

    def has_made(self, disk: Disk) -> bool:
        return disk.id in self._file_systems.made

    def is_in_reach(self, disk: Disk, rental: Rental) -> bool:
        return rental.machine_as(LambdaMachine).region in (None, disk.region)

    def attach_disk(self, instance_id: str, order: Order, report: Report) -> str:
        """Returns the folder at which Lambda has mounted the volume since the launch."""
        assert order.volume
        found, vm = self._file_systems.hand_over(order.volume), self._existing(instance_id).details
        if not found or found.name not in vm.file_system_names:
            raise CloudError(
                f"the machine was launched without {order.volume.name}, and Lambda attaches a "
                f"volume only then; run pulumi up --replace '**::{order.node}/machine'"
            )
        return found.mount_point

    def delete_disk(self, disk_id: str, report: Report) -> None:
        self._file_systems.delete(disk_id, report)


CLOUD = Lambda
