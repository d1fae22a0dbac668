"""What RunPod's disks cost, in dollars an hour. Its API tells only the prices of GPUs."""

_HOURS_A_MONTH = 730
_FIRST_TIER_GB = 1000


def network_volume(size_gb: int) -> float:
    beyond = max(size_gb - _FIRST_TIER_GB, 0)
    return (0.07 * (size_gb - beyond) + 0.05 * beyond) / _HOURS_A_MONTH


def pod_disks(container_gb: int, persistent_gb: int, is_parked: bool) -> float:
    """A stopped pod has no container disk, and pays twice as much for its persistent one."""
    a_month = 0.20 * persistent_gb if is_parked else 0.10 * (container_gb + persistent_gb)
    return a_month / _HOURS_A_MONTH
