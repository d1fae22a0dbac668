"""A Cinder backend that accepts every operation and stores no bytes."""

from cinder.volume import driver


def nothing(*args, **kwargs):
    return None


class Driver(driver.BaseVD):
    VERSION = "1"
    check_for_setup_error = create_volume = delete_volume = extend_volume = nothing
    create_snapshot = delete_snapshot = create_volume_from_snapshot = create_cloned_volume = nothing
    ensure_export = create_export = remove_export = terminate_connection = nothing

    def clone_image(self, *args, **kwargs):
        return None, True

    def initialize_connection(self, volume, connector):
        return {"driver_volume_type": "local", "data": {"device_path": "/dev/null"}}

    def get_volume_stats(self, refresh=False):
        return {
            "volume_backend_name": "rig",
            "vendor_name": "rig",
            "driver_version": "1",
            "storage_protocol": "local",
            "reserved_percentage": 0,
            "total_capacity_gb": 100000,
            "free_capacity_gb": 100000,
        }
