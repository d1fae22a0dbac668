"""The real ssh is the judge: with one configuration, either both log in or neither does."""

import os

import pytest

from gpunode.remote.errors import NoForwarding
from gpunode.remote.ssh import openssh
from gpunode.remote.ssh.link import Link
from tests.support import assets
from tests.support.machines.sshd import public_key

pytestmark = pytest.mark.slow("ssh, and an sshd for each test")

EXPIRED = ("-V", "20200101:20200102")
STRICT = "StrictHostKeyChecking yes\n"


@pytest.mark.parametrize("form", ["RFC4716", "PEM", "PKCS8"])  # the first is OpenSSH's own
@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_key_of_each_type_and_format(desk, kind, form):
    desk.serve(key := desk.key("id", kind, "-m", form))
    desk.both_log_in(f"IdentityFile {key}")


@pytest.mark.parametrize("form", ["RFC4716", "PKCS8"])
def test_a_passphrase_comes_from_askpass(desk, monkeypatch, form):
    desk.serve(key := desk.key("id", "ecdsa", "-m", form, "-a", "1", "-N", "a passphrase"))
    desk.neither_logs_in(f"IdentityFile {key}", f"{key} has a passphrase; run ssh-add")
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    for answer in ("another", "a passphrase"):
        (program := desk.folder / answer).write_text(f"#!/bin/sh\necho {answer}\n")
        program.chmod(0o700)
        monkeypatch.setenv("SSH_ASKPASS", str(program))
        if answer == "another":
            desk.neither_logs_in(f"IdentityFile {key}", "has another passphrase")
    desk.both_log_in(f"IdentityFile {key}")


def test_a_locked_key_is_found_in_the_agent_without_its_public_file(desk):
    desk.serve(key := desk.key())
    config = desk.agent(key) + "IdentitiesOnly yes\n"
    desk.lock(key)
    public = key.with_suffix(".pub").rename(desk.folder / "alone.pub")
    desk.both_log_in(f"{config}IdentityFile {key}")
    desk.both_log_in(f"{config}IdentityFile {public}")
    desk.neither_logs_in(config, "needs a key")


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_beside_its_key_in_the_config_or_in_the_agent(desk, kind):
    user = desk.serve().address.partition("@")[0]
    certificate = desk.sign(key := desk.key("id", kind), user)
    desk.both_log_in(f"IdentityFile {key}")
    agent = desk.agent(key)
    desk.both_log_in(agent)
    moved = certificate.rename(desk.folder / "moved")
    desk.both_log_in(f"IdentityFile {key}\nCertificateFile {moved}")
    desk.add("-D")
    desk.add(key)
    key.unlink()
    desk.neither_logs_in(agent, "refuses our keys")
    desk.both_log_in(f"{agent}CertificateFile {moved}")


def test_an_expired_certificate_is_passed_over_or_named(desk):
    server = desk.serve(key := desk.key())
    desk.sign(key, server.address.partition("@")[0], *EXPIRED)
    desk.both_log_in(f"IdentityFile {key}")
    server.authorized.write_text("")
    desk.neither_logs_in(f"IdentityFile {key}", "the certificate 'ada' has expired; get a new one")


def test_a_key_that_the_agent_does_not_sign_with_is_passed_over_or_named(desk, monkeypatch):
    monkeypatch.setenv("SSH_ASKPASS", "/bin/false")
    server = desk.serve(unconfirmed := desk.key("unconfirmed"))
    agent = desk.agent("-c", unconfirmed)
    desk.neither_logs_in(agent, "the ssh agent does not sign")
    desk.add(good := desk.key())
    server.authorized.write_text(f"{public_key(unconfirmed)}\n{public_key(good)}")
    desk.both_log_in(agent)


def test_the_agents_key_gets_its_turn_before_sshd_has_had_enough(desk):
    desk.serve(key := desk.key(), "MaxAuthTries 2\n")
    others = "".join(f"IdentityFile {desk.key(name)}\n" for name in "abcde")
    desk.both_log_in(others + desk.agent(key))


def test_two_keys_are_given_and_a_password_is_named(desk):
    first, second = desk.key("first"), desk.key("second")
    server = desk.serve(first, "AuthenticationMethods publickey,publickey\n")
    server.authorized.write_text(f"{public_key(first)}\n{public_key(second)}")
    desk.both_log_in(f"IdentityFile {first}\nIdentityFile {second}")
    methods = "KbdInteractiveAuthentication yes\nAuthenticationMethods keyboard-interactive\n"
    desk.serve(first, methods, name="other")
    desk.neither_logs_in(f"IdentityFile {first}", "asks for keyboard-interactive, and gpunode")


def test_a_hardened_sshds_algorithms_are_spoken_or_named(desk):
    hardened = "KexAlgorithms curve25519-sha256\nCiphers aes256-gcm@openssh.com\n"
    desk.serve(key := desk.key(), hardened)
    desk.both_log_in(f"IdentityFile {key}")
    desk.serve(key, "Ciphers chacha20-poly1305@openssh.com\n", name="other")
    desk.neither_logs_in(f"IdentityFile {key}\nCiphers aes256-ctr", "shares no algorithm")


def test_the_configs_source_address_and_variables_count(desk, monkeypatch):
    monkeypatch.setenv("KEYS", str(desk.folder))
    desk.serve(desk.key(f"id{os.getuid()}"), options='from="127.0.0.9"')
    desk.both_log_in("IdentityFile ${KEYS}/id%i\nBindAddress 127.0.0.9")


def test_a_failing_proxy_command_is_quoted(desk):
    desk.serve()
    desk.neither_logs_in("ProxyCommand sh -c 'echo token expired >&2'", "says: token expired")


def test_a_jump_host_that_forbids_forwarding_is_not_waited_for(desk):
    jump = desk.serve(key := desk.key(), "AllowTcpForwarding no\n", name="jump")
    desk.serve(key)
    config = f"IdentityFile {key}\nHost jump\nHostName 127.0.0.1\nPort {jump.port}\n"
    error = desk.neither_logs_in(f"{config}Host 127.0.0.1\nProxyJump jump", "AllowTcpForwarding")
    assert isinstance(error, NoForwarding)


def certified_host(desk, kind="ed25519", name="127.0.0.1", options=("-h",), by="ca"):
    """Returns the config, and the certificate."""
    certificate = desk.sign(own := desk.key("host", kind), name, *options, by=by)
    server = desk.serve(key := desk.key(), f"HostKey {own}\nHostCertificate {certificate}\n")
    desk.known_hosts.write_text(f"@cert-authority [127.0.0.1]:{server.port} {desk.authority}\n")
    return f"{STRICT}IdentityFile {key}\n", certificate


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_an_authority_vouches_for_a_host_whose_bare_key_is_pinned(desk, kind):
    pinned = desk.both_log_in(certified_host(desk, kind)[0])
    assert pinned.host_key == public_key(desk.folder / "host")
    Link(pinned).close()
    with openssh.command(pinned, []) as command:
        assert assets.run(*command, "echo hello") == "hello\n"


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ({"name": "other"}, "does not name 127.0.0.1"),
        ({"options": ("-h", *EXPIRED)}, "has expired"),
        ({"options": ("-h", "-V", "+52w:+53w")}, "is not valid yet"),
        ({"by": "stranger"}, "of no @cert-authority"),
    ],
)
def test_a_flawed_host_certificate_counts_for_nothing(desk, flaw, said):
    desk.key("stranger")
    config, _ = certified_host(desk, **flaw)
    desk.neither_logs_in(config, said)
    assert not desk.server.logins()
    with desk.known_hosts.open("a") as file:
        file.write(f"[127.0.0.1]:{desk.server.port} {public_key(desk.folder / 'host')}\n")
    desk.both_log_in(config)


@pytest.mark.parametrize("place", ["known_hosts", "list", "krl"])
@pytest.mark.parametrize("revoked", ["ca", "host"])
def test_a_revoked_authority_or_key_is_refused(desk, revoked, place):
    config, _ = certified_host(desk)
    public = desk.folder / f"{revoked}.pub"
    if place == "known_hosts":
        desk.known_hosts.write_text(
            f"{desk.known_hosts.read_text()}@revoked * {public.read_text()}"
        )
    elif place == "list":
        config += f"RevokedHostKeys {public}"
    else:
        config += f"RevokedHostKeys {desk.folder}/krl"
        assets.run("ssh-keygen", "-k", "-f", desk.folder / "krl", desk.folder / "id.pub")
        desk.both_log_in(config)
        assets.run("ssh-keygen", "-k", "-f", desk.folder / "krl", public)
    desk.neither_logs_in(config, "is revoked")


def test_a_host_is_known_without_its_port_by_an_alias_or_by_a_command(desk):
    config, _ = certified_host(desk, name="127.0.0.1,gpu")
    own = public_key(desk.folder / "host")
    desk.known_hosts.write_text(f"@cert-authority 127.0.0.1 {desk.authority}\n")
    desk.both_log_in(config)
    desk.known_hosts.write_text(f"@cert-authority gpu {desk.authority}\n")
    desk.both_log_in(f"{config}HostKeyAlias gpu")
    desk.known_hosts.write_text(f"127.0.0.1 {own}\n")
    desk.both_log_in(config)
    desk.known_hosts.write_text("")
    desk.neither_logs_in(config, "is unknown")
    desk.both_log_in(f"{config}KnownHostsCommand /bin/echo %H {own}")
