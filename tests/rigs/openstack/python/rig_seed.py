"""Fills a new cloud: catalog, a project, an image, volume types, an external network, flavors."""

import yaml
from rig_common import DOMAIN, REGION, URL, ZONE, S, answers, call, login, mark, until


def seed():
    until(lambda: answers("keystone"))
    admin = login("admin", S["ADMIN_PASSWORD"], "admin", "Default")["id"]

    def create(url, kind, /, token=admin, **fields):
        return call("POST", url, {kind: fields}, token)[kind]

    v3 = URL["keystone"] + "/v3"
    for name, kind, path in (
        ("placement", "placement", ""),
        ("glance", "image", ""),
        ("neutron", "network", ""),
        ("cinder", "volumev3", "/v3/%(project_id)s"),
        ("nova", "compute", "/v2.1"),
    ):
        service = create(v3 + "/services", "service", name=name, type=kind)
        for interface in ("public", "internal"):
            create(
                v3 + "/endpoints",
                "endpoint",
                service_id=service["id"],
                region_id=REGION,
                interface=interface,
                url=URL[name] + path,
            )
    mark("catalog")
    admin = login("admin", S["ADMIN_PASSWORD"], "admin", "Default")["id"]

    domain = create(v3 + "/domains", "domain", name=DOMAIN)["id"]
    project = create(v3 + "/projects", "project", name="demo", domain_id=domain)["id"]
    user = create(
        v3 + "/users", "user", name="demo", domain_id=domain, password=S["USER_PASSWORD"]
    )["id"]
    member = call("GET", v3 + "/roles?name=member", token=admin)["roles"][0]["id"]
    call("PUT", f"{v3}/projects/{project}/users/{user}/roles/{member}", token=admin)
    credential = create(
        f"{v3}/users/{user}/application_credentials",
        "application_credential",
        token=login("demo", S["USER_PASSWORD"], "demo", DOMAIN)["id"],
        name="rig",
    )

    until(lambda: answers("glance"))
    image = call(
        "POST",
        URL["glance"] + "/v2/images",
        token=admin,
        body={
            "name": "Ubuntu 24.04 LTS 64-bit GPU Driver 580",
            "visibility": "public",
            "disk_format": "raw",
            "container_format": "bare",
            "min_disk": 5,
            "os_distro": "ubuntu",
        },
    )["id"]
    call(
        "PUT",
        f"{URL['glance']}/v2/images/{image}/file",
        bytes(65536),
        admin,
        {"Content-Type": "application/octet-stream"},
    )

    until(lambda: answers("cinder"))
    for tier in ("fast", "universal"):
        create(URL["cinder"] + "/v3/types", "volume_type", name=f"{tier}.{ZONE}")

    until(lambda: answers("neutron"))
    network = create(
        URL["neutron"] + "/v2.0/networks",
        "network",
        name="external-network",
        **{
            "router:external": True,
            "provider:network_type": "flat",
            "provider:physical_network": "outside",
        },
    )
    create(
        URL["neutron"] + "/v2.0/subnets",
        "subnet",
        name="external-subnet",
        network_id=network["id"],
        ip_version=4,
        cidr=f"{S['EXTERNAL']}.0/24",
        enable_dhcp=False,  # with DHCP, Neutron refuses 127/8
    )

    until(lambda: answers("nova"))
    for name, vcpus, ram, gpus in (
        ("small", 1, 1024, 0),
        ("gpu.1x", 4, 16384, 1),
        ("gpu.2x", 8, 32768, 2),
        ("gpu.soldout", 4, 16384, 8),
    ):
        flavor = create(
            URL["nova"] + "/v2.1/flavors", "flavor", name=name, vcpus=vcpus, ram=ram, disk=0
        )
        if gpus:
            call(
                "POST",
                f"{URL['nova']}/v2.1/flavors/{flavor['id']}/os-extra_specs",
                {"extra_specs": {"pci_passthrough:alias": f"gpu:{gpus}"}},
                admin,
            )

    def by_password(name, password, domain):
        return {
            "auth_url": v3,
            "username": name,
            "password": password,
            "project_name": name,
            "user_domain_name": domain,
            "project_domain_name": domain,
        }

    demo = by_password("demo", S["USER_PASSWORD"], DOMAIN)
    clouds = {
        "rig": ("password", demo),
        "rig-admin": ("password", by_password("admin", S["ADMIN_PASSWORD"], "Default")),
        "rig-appcred": (
            "v3applicationcredential",
            {
                "auth_url": v3,
                "application_credential_id": credential["id"],
                "application_credential_secret": credential["secret"],
            },
        ),
    }
    with open("clouds.yaml", "w") as out:
        yaml.safe_dump(
            {
                "clouds": {
                    name: {
                        "auth_type": kind,
                        "auth": auth,
                        "region_name": REGION,
                        "interface": "public",
                        "identity_api_version": "3",
                    }
                    for name, (kind, auth) in clouds.items()
                }
            },
            out,
        )
    with open("openrc", "w") as out:
        for key, value in {**demo, "region_name": REGION, "identity_api_version": 3}.items():
            print(f"export OS_{key.upper()}={value}", file=out)
    mark("seed")
