"""The rig's tasks: run a service, write the configuration, seed, and check."""

import ipaddress
import os
import shutil
import socket
import string
import sys
from pathlib import Path

import rig_services
from rig_common import NAMES, PORT, URL, S, answers, done, until

TEMPLATES = Path(__file__).parent.parent / "config"
CATALOG_TYPES = {"glance": "image", "neutron": "network", "cinder": "volumev3", "nova": "compute"}


def loopback_only(event, args):
    """Audit hook: refuses any bind, connection or name look-up outside 127.0.0.0/8."""
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"):
        if not isinstance(args[1], tuple):
            return  # a Unix socket
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    try:
        if host == "localhost" or ipaddress.IPv4Address(host).is_loopback:
            return
    except ValueError:
        pass
    if host != "::1":  # urllib3 probes for IPv6 on import; not worth a log line
        print(f"rig: refused {event} for {host!r}", file=sys.stderr)
    raise PermissionError(f"{host!r} is not an IPv4 loopback address")


def configure():
    values = {**S, **{f"{name.upper()}_URL": url for name, url in URL.items()}, "DIR": os.getcwd()}
    # The socket's path is relative, so DIR may be longer than a socket's path can be.
    values["SQL"] = "mysql+pymysql://root@localhost"
    values["SQL_OPTIONS"] = "unix_socket=db/socket&charset=utf8"

    def filled(name):
        return string.Template((TEMPLATES / f"{name}.conf").read_text()).substitute(values)

    values["AS_ADMIN"] = filled("as-admin")
    for name in NAMES:
        values.update(NAME=name, OWN_PORT=PORT[name], CATALOG_TYPE=CATALOG_TYPES.get(name, name))
        common = "" if name == "keystone" else filled("common")
        Path(f"etc/{name}.conf").write_text(common + filled(name))
    for name in ("paste.ini", "cinder-filters.json"):
        shutil.copy(TEMPLATES / name, "etc")


def ready():
    """Seeds a new cloud, and returns when every service answers."""
    if not done("seed"):
        import rig_seed

        rig_seed.seed()
    until(lambda: all(map(answers, NAMES)))


def ports_free():
    for name in sys.argv[2:]:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", PORT[name]))
            except OSError:
                sys.exit(f"openstack rig: port {PORT[name]} ({name}) is taken; see RIG_PORT")


def ping():
    sys.exit(not answers(sys.argv[2]))


if __name__ == "__main__":
    sys.addaudithook(loopback_only)
    task = sys.argv[1]
    if task in NAMES:
        rig_services.prepare(task)
    getattr(rig_services if task in NAMES else sys.modules[__name__], task)()
