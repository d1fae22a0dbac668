"""Tells whether an API key is of a node's account. Only the audit log names that, and it may not.

So an account is stored as its owner's id, if known, together with a digest of the API key. The
names of the nodes' SSH keys have that digest too, and show the account to a later API key.
"""

from typing import NamedTuple, Self

from gpunode.clouds.errors import BadKey, CloudError, OutcomeUnknown
from gpunode.clouds.providers.lambda_cloud.api import LambdaApi
from gpunode.common import files

_OWNER = "lrn:cloud:account:"


class Account(NamedTuple):
    owner: str
    key_digest: str

    @classmethod
    def read(cls, stored: str) -> Self:
        owner, _, key_digest = stored.partition("/")
        return cls(owner, key_digest)

    def __str__(self) -> str:
        return f"{self.owner}/{self.key_digest}"


def digest(key: str) -> str:
    return files.fingerprint(["lambda", key])[:12]


def find(api: LambdaApi, key: str) -> Account:
    try:
        page = api.read(object, "/audit-events")
    except (BadKey, OutcomeUnknown):
        raise
    except CloudError:
        page = None
    if isinstance(page, dict):  # as in the API of 2025
        page = page.get("events")
    events = page if isinstance(page, list) else []
    owners = (str(one.get("resource_owner_lrn")) for one in events if isinstance(one, dict))
    owner = next((one.removeprefix(_OWNER) for one in owners if one.startswith(_OWNER)), "")
    return Account(owner, digest(key))
