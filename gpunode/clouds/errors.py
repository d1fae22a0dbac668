"""Why a cloud did not do something, sorted by what helps."""

import contextlib
from collections.abc import Iterator

from gpunode.common.errors import GpunodeError
from gpunode.spec.providers.traits import ApiKey


class CloudError(GpunodeError):
    """The cloud refused, and repeating will not help. The subclasses say more."""


class BadKey(CloudError):
    """The credentials were refused. That says nothing about any machine."""


class NoKey(BadKey):
    """No credentials were given."""


class NoMoney(CloudError):
    """The account's balance or spending limit does not allow it."""


class NoStock(CloudError):
    """Another offer may do. `leftover` is a machine that the refused call made nonetheless."""

    leftover: str | None = None


class Retryable(CloudError):
    """The same call will work later."""


class Gone(CloudError):
    """The cloud says that this very thing does not exist."""


class OutcomeUnknown(CloudError):
    """The call may have taken effect, now or before. Look before repeating it."""


class InvalidRequest(CloudError):
    """The stack file asks for what the cloud does not have, or for too low a price."""


class QuotaSpent(InvalidRequest):
    """The account may not have that much more."""


class BootFailed(CloudError):
    """The machine was made, and is of no use."""


@contextlib.contextmanager
def blaming(group: str) -> Iterator[None]:
    """Puts the path of a group's machine before the message of an InvalidRequest."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"gpunode:groups.{group}.machine: {error}") from None


def bad_key(title: str, said: str, key: ApiKey) -> BadKey:
    return BadKey(
        f"{title} refuses the API key ({said}); set {key.variable}, or correct gpunode:{key.name} "
        "and add --run-program, without which destroy and refresh use the key of the last up"
    )


def no_key(title: str, key: ApiKey) -> NoKey:
    return NoKey(f"{title} needs an API key; set {key.variable} or gpunode:{key.name}")
