"""Tries a router's credentials on its own node, with the router's code and way out.

It reads handles by name as JSON, and prints a `Verdict` for each that does not work.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from gpunode.clouds.errors import BadKey
from gpunode.clouds.lifecycle.power import Handle, Power
from gpunode.common.errors import GpunodeError
from gpunode.common.params.router_keys import Verdict


def _verdict(handle: Handle) -> Verdict | None:
    try:
        if Power(handle, lambda name: None).look().state == "gone":
            return {"is_refused": False, "reason": "its cloud shows no such machine"}
    except GpunodeError as error:
        reason = error.message.partition("; ")[0]
        return {"is_refused": isinstance(error, BadKey), "reason": reason}
    return None


def main() -> None:
    handles: dict[str, Handle] = json.load(sys.stdin)
    with ThreadPoolExecutor(16) as pool:
        verdicts = zip(handles, pool.map(_verdict, handles.values()), strict=True)
    print(json.dumps({name: verdict for name, verdict in verdicts if verdict}))


if __name__ == "__main__":
    main()
