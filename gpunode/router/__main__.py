"""The router as a node's service: `python -m gpunode.router TABLE PORT FOLDER`."""

import hashlib
import json
import logging
import sys
from pathlib import Path
from typing import cast

from gpunode.common.errors import GpunodeError
from gpunode.common.params.router import TABLE_FORMAT, Table
from gpunode.router import server


class FileSource:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.digest = ""  # by which the `router` step sees that its table is in use

    def read(self) -> Table | None:
        try:
            data = self._path.read_bytes()
            if (digest := hashlib.sha256(data).hexdigest()) == self.digest:
                return None
            table = json.loads(data)
        except (OSError, ValueError) as error:
            raise GpunodeError(f"{self._path} cannot be read ({error}); run pulumi up") from None
        is_whole = isinstance(table, dict) and table.keys() >= Table.__required_keys__
        if not is_whole or table["format"] != TABLE_FORMAT:
            raise GpunodeError(f"{self._path} is no table of format {TABLE_FORMAT}; run pulumi up")
        self.digest = digest
        return cast(Table, table)

    def cloud_key(self, name: str) -> None:
        return None  # the table has each machine's own credentials


def main() -> None:
    table, port, folder = sys.argv[1:]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpunode.router").setLevel(logging.INFO)
    try:
        server.run(FileSource(Path(table)), int(port), Path(folder))
    except GpunodeError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
