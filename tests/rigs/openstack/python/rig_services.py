"""Runs one OpenStack project in one process. Each imports its code only after `prepare`."""

import gc
import os
import sys
import time

from rig_common import PORT, REGION, URL, S, answers, done, mark, until


def manage(module, *words):
    """Runs a *-manage command in a fork: it shares our imports, and not our settings."""
    if (child := os.fork()) == 0:
        sys.argv += words
        sys.exit(__import__(module, fromlist=["main"]).main())
    if os.waitpid(child, 0)[1]:
        sys.exit(f"{module} {' '.join(words)} failed")


def speed_up_queries():
    """SQLAlchemy then finds the same rows, with less work to build its statements."""
    from sqlalchemy import orm, types
    from sqlalchemy.orm import strategies

    types.TypeDecorator.cache_ok = True  # else most statements are compiled at each use
    orm.RelationshipProperty.strategy_for(lazy="subquery")(strategies.SelectInLoader)


def prepare(name):
    """What every service needs before its own code is imported."""
    gc.set_threshold(100_000)  # their heaps are large, and live to the end
    if name not in ("keystone", "placement"):
        import eventlet

        eventlet.hubs.get_hub()
        eventlet.monkey_patch()
    import logging
    import socket

    logging.getLogger("oslo_messaging.rpc.client").setLevel(
        logging.ERROR
    )  # one deprecation, on every call
    from oslo_utils import netutils

    speed_up_queries()
    netutils.get_my_ipv4 = lambda: "127.0.0.1"  # the original aims a socket outward to find a route
    socket.getfqdn = lambda name="": "localhost"
    sys.argv = [name, "--config-file", os.path.abspath(f"etc/{name}.conf")]


def run_forever():
    import signal

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # all state is in the database: nothing to drain
    while True:
        time.sleep(60)


def serve(app, name):
    import waitress

    waitress.serve(app, listen=f"127.0.0.1:{PORT[name]}", threads=8)


def keystone():
    from keystone.cmd import cli  # noqa: F401 (shared with the forks)

    if not done("keystone"):
        manage("keystone.cmd.manage", "db_sync")
        manage(
            "keystone.cmd.manage",
            "bootstrap",
            "--bootstrap-password",
            S["ADMIN_PASSWORD"],
            "--bootstrap-region-id",
            REGION,
            "--bootstrap-public-url",
            URL["keystone"] + "/v3",
        )
        mark("keystone")
    os.environ["OS_KEYSTONE_CONFIG_FILES"] = sys.argv[2]
    del sys.argv[1:]
    from keystone.server import wsgi

    serve(wsgi.initialize_public_application(), "keystone")


def placement():
    os.environ["OS_PLACEMENT_CONFIG_DIR"] = os.path.abspath("etc")
    del sys.argv[1:]
    from placement import wsgi

    serve(wsgi.init_application(), "placement")


def glance():
    import glance.common.wsgi
    import glance.db.sqlalchemy.api  # noqa: F401 (shared with the fork)

    if not done("glance"):
        manage("glance.cmd.manage", "db", "sync")
        mark("glance")
    from glance.cmd import api

    api.main()


def neutron():
    # First, or security group rules would not show their descriptions.
    __import__("neutron.db.models.securitygroup")
    from neutron import server

    def run():
        from neutron import service
        from neutron.plugins.ml2 import ovo_rpc

        # It would read each changed object again, for agents that do not exist here.
        ovo_rpc.OVOServerRpcInterface = lambda: None
        if not done("neutron"):  # the models give the same tables as the migrations, far sooner
            from neutron.db.migration.models import head
            from neutron_lib.db import api

            head.get_metadata().create_all(api.get_context_manager().writer.get_engine())
            mark("neutron")
        service.serve_wsgi(service.NeutronApiService)
        run_forever()

    server.boot_server(run)


def cinder():
    from cinder import objects

    objects.register_all()
    from cinder import coordination, rpc, service
    from cinder.common import config
    from cinder.db import migration
    from oslo_log import log

    config.CONF(sys.argv[1:], project="cinder")
    log.setup(config.CONF, "cinder")
    if not done("cinder"):
        migration.db_sync()
        mark("cinder")
    coordination.COORDINATOR.start()
    rpc.init(config.CONF)
    service.Service.create(binary="cinder-volume", host="rig-host@rig", service_name="rig").start()
    service.Service.create(binary="cinder-scheduler").start()
    api = service.WSGIService("osapi_volume")
    api.start()
    run_forever()


def imitate_preemption():
    """A shelved server whose metadata has "rig_expired" shows Selectel's status EXPIRED."""
    from nova.api.openstack.compute.views.servers import ViewBuilder

    real = ViewBuilder._get_vm_status

    def shown(server):
        status = real(server)
        return (
            "EXPIRED"
            if status == "SHELVED_OFFLOADED" and "rig_expired" in server.metadata
            else status
        )

    ViewBuilder._get_vm_status = staticmethod(shown)


def nova():
    import uuid

    from nova import config, context, objects, service
    from nova.db import migration
    from oslo_log import log

    objects.register_all()
    import rig_hypervisor
    from nova.objects import host_mapping
    from nova.virt import fake

    fake.RigDriver = rig_hypervisor.RigDriver  # Nova loads drivers from nova.virt only
    config.parse_args(sys.argv)
    log.setup(config.CONF, "nova")
    admin = context.get_admin_context()
    if not done("nova"):
        migration.db_sync(database="api")
        main = config.CONF.database.connection
        for name, id_, db in (
            ("cell0", objects.CellMapping.CELL0_UUID, main.replace("/nova?", "/nova_cell0?")),
            ("cell1", str(uuid.uuid4()), main),
        ):
            cell = objects.CellMapping(
                admin, name=name, uuid=id_, transport_url="fake:/", database_connection=db
            )
            cell.create()
            with context.target_cell(admin, cell) as in_cell:
                migration.db_sync(database="main", context=in_cell)
        mark("nova")
    api = service.WSGIService("osapi_compute")
    imitate_preemption()
    until(lambda: done("catalog") and answers("keystone") and answers("placement"))
    for part in ("conductor", "compute", "scheduler"):
        service.Service.create(binary=f"nova-{part}").start()
        if part == "compute":
            host_mapping.discover_hosts(admin)
    api.start()
    run_forever()
