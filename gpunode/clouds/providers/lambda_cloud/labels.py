"""An instance's name and tags. Both are stored data."""

from gpunode.clouds.providers.lambda_cloud.api import Vm
from gpunode.state.rental import PREFIX, Order, read_label

_LONGEST_NAME = 64
_MARK, _IMAGE, _VOLUME_GB, _OWN = (
    f"{PREFIX}:{k}" for k in ("mark", "image", "volume-gb", "labels")
)


def name(order: Order) -> str:
    """Returns the order's label, without as much of its middle as Lambda has no room for."""
    if len(label := order.label) <= _LONGEST_NAME:
        return label
    head = len(PREFIX) + 20  # the rest keeps the end of the node's name, and the token
    return f"{label[:head]}~{label[head + 1 - _LONGEST_NAME :]}"


def tags(order: Order, family: str) -> dict[str, str]:
    """Returns the label again, and what the API does not tell of an instance."""
    volume_gb = str(order.volume.size_gb) if order.volume else ""
    own = ",".join(order.machine.own_labels)
    found = {_MARK: name(order), _IMAGE: family, _VOLUME_GB: volume_gb, _OWN: own}
    return {key: value for key, value in found.items() if value}


def with_own_labels(vm: Vm, order: Order) -> dict[str, str] | None:
    """Returns all of the instance's tags with the user's present labels, if that is a change."""
    own = ",".join(order.machine.own_labels)
    if vm.tags is None or vm.tag(_OWN) == own:
        return None
    others = {tag.key: tag.value for tag in vm.tags if tag.key != _OWN}
    return others | ({_OWN: own} if own else {})


def as_list(found: dict[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in found.items()]


def label_of(vm: Vm) -> str:
    """Returns its label, also after someone has renamed it in the console."""
    return next(filter(read_label, (vm.name or "", vm.tag(_MARK))), vm.name or "")


def family_of(vm: Vm) -> str:
    return vm.tag(_IMAGE)


def volume_gb_of(vm: Vm) -> int:
    return int(size) if (size := vm.tag(_VOLUME_GB)).isdecimal() else 0
