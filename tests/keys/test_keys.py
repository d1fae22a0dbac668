import pytest
from cryptography import x509

from gpunode.keys import certificates, derived_keys, ssh_keys
from tests.support import assets


def test_a_derived_key_has_one_text_which_openssh_reads(tmp_path):
    stack_key = ssh_keys.generate().private
    pair = derived_keys.tunnel(stack_key, "gn-1")
    assert pair == derived_keys.tunnel(stack_key, "gn-1") != derived_keys.tunnel(stack_key, "gn-2")
    (path := tmp_path / "key").touch(0o600)
    path.write_text(pair.private)
    assert assets.run("ssh-keygen", "-y", "-f", path).strip() == pair.public


@pytest.mark.parametrize(
    ("name", "kind"),
    [("Ann.Lee+ai@example.com", x509.RFC822Name), ("ci", x509.DNSName), ("a@@", x509.DNSName)],
)
def test_any_clients_name_fits_a_certificate(name, kind):
    signer = certificates.new_key()
    authority = certificates.self_signed("test", signer)
    made = certificates.issue(
        authority, signer, certificates.new_key(), name, "clients", "client", [name]
    )
    extensions = x509.load_pem_x509_certificate(made.encode()).extensions
    assert list(extensions.get_extension_for_class(x509.SubjectAlternativeName).value) == [
        kind(name)
    ]
