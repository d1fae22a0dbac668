"""A node's volume, which on Lambda is a file system. It has no size, and lives in one region."""

import contextlib
import math
import re

from gpunode.clouds import pace
from gpunode.clouds.base import Report
from gpunode.clouds.errors import CloudError, Gone, InvalidRequest, Retryable
from gpunode.clouds.providers.lambda_cloud.api import FileSystem, LambdaApi, NotFound
from gpunode.state.rental import PREFIX, VolumePlan

USD_PER_GB_HOUR = 0.20 / 730  # from Lambda's documentation, since the API tells no price

# A file system has no description, so only its name can show the audit that gpunode made it.
_BEFORE_A_WRITTEN_NAME = f"{PREFIX}--"
_DELETE_SECONDS = 600


def cloud_name(volume: VolumePlan) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]+", volume.name):
        raise InvalidRequest(
            f"Lambda cannot call a volume {volume.name}; write a volume.name of letters, digits "
            "and hyphens"
        )
    return volume.name if is_ours(volume.name) else _BEFORE_A_WRITTEN_NAME + volume.name


def is_ours(name: str) -> bool:
    return name.startswith(f"{PREFIX}-")


def written_name(found: FileSystem) -> str:
    return found.name.removeprefix(_BEFORE_A_WRITTEN_NAME)


def used_gb(found: FileSystem) -> int:
    return math.ceil((found.bytes_used or 0) / 1e9)


class FileSystems:
    def __init__(self, api: LambdaApi) -> None:
        self._api = api
        self._listed = pace.SingleFlightCache(self._list)
        # Those that this process has made and no node has got yet. Only they are known to be
        # empty, since Lambda may show 0 bytes for a full one.
        self._blank: dict[str, FileSystem] = {}
        self.made: set[str] = set()  # the ids of all that this process has made

    def _list(self) -> list[FileSystem]:
        try:
            return list(self._api.rows(FileSystem, "/file-systems"))
        except NotFound:
            return list(self._api.rows(FileSystem, "/filesystems"))  # which is to replace it

    def listed(self, oldest: float = 0) -> list[FileSystem]:
        return self._listed.get(oldest)

    def find(self, volume: VolumePlan, oldest: float = 0) -> FileSystem | None:
        """Finds the one that gpunode has made for the volume, or the user's own of that name."""
        names = (cloud_name(volume), volume.name)
        if len(found := [one for one in self.listed(oldest) if one.name in names]) > 1:
            twins = ", ".join(f"{one.name} in {one.region}" for one in found)
            raise InvalidRequest(
                f"the file systems {twins} all stand for the volume {volume.name}; "
                "delete all but one"
            )
        return found[0] if found else None

    def with_data(self, volume: VolumePlan) -> FileSystem | None:
        """Finds the volume unless it is blank, and so could as well be made elsewhere."""
        found = self.find(volume)
        return None if not found or volume.name in self._blank else found

    def prepare(self, volume: VolumePlan, region: str) -> FileSystem:
        """Returns the volume for a launch, which is the only time at which it can be attached."""
        if (blank := self._blank.get(volume.name)) and blank.region != region:
            self.discard_if_blank(volume)
        if found := self.find(volume):
            return found
        body = {"name": cloud_name(volume), "region": region}
        made = self._api.make(FileSystem, "/filesystems", body, lambda: self.find(volume))
        self._blank[volume.name] = made
        self.made.add(made.id)
        return made

    def hand_over(self, volume: VolumePlan) -> FileSystem | None:
        """Finds the volume for a node that is about to write to it."""
        self._blank.pop(volume.name, None)
        return self.find(volume)

    def discard_if_blank(self, volume: VolumePlan) -> None:
        """Deletes a volume that was made for a machine which never came, and ties the node."""
        if blank := self._blank.get(volume.name):
            self.delete(blank.id)

    def delete(self, file_system_id: str, report: Report | None = None) -> None:
        said = ""
        for _ in pace.polls(_DELETE_SECONDS):
            try:
                with contextlib.suppress(Gone):
                    self._api.delete(f"/filesystems/{file_system_id}")
            except Retryable as error:  # it stays mounted for a while after its machine is gone
                said = error.message
                if report:
                    report.progress(f"deleting the volume {file_system_id}: {said}")
                continue
            for name, blank in list(self._blank.items()):
                if blank.id == file_system_id:
                    del self._blank[name]
            return
        raise CloudError(
            f"the volume {file_system_id} is not gone yet ({said}), and bills; try again"
        )
