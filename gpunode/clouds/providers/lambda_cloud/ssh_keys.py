"""The SSH key that a launch names. Each node has its own entry, so that it can go with the node."""

from gpunode.clouds import pace
from gpunode.clouds.errors import Gone, Retryable
from gpunode.clouds.providers.lambda_cloud.accounts import Account
from gpunode.clouds.providers.lambda_cloud.api import LambdaApi, Named, NotFound, Refused
from gpunode.keys import ssh_keys
from gpunode.state.rental import PREFIX, Order

_PATH = "/ssh-keys"


class SshKeys:
    def __init__(self, api: LambdaApi) -> None:
        self._api = api
        self._listed = pace.SingleFlightCache(lambda: list(api.rows(Named, _PATH)))

    def of_node(self, token: str) -> list[Named]:
        return [
            found for found in self._listed.get() if found.name.startswith(f"{PREFIX}-{token}-")
        ]

    def show(self, account: Account) -> bool:
        """Says whether an entry was made for that account, which proves that this is the one."""
        return any(found.name.endswith(f"-{account.key_digest}") for found in self._listed.get(60))

    def prepare(self, order: Order) -> str:
        """Makes sure of the node's entry, and returns its name."""

        def look() -> Named | None:
            return next(iter(self.of_node(order.token)), None)

        public_key = ssh_keys.load(order.private_key).public
        name = f"{PREFIX}-{order.token}-{Account.read(order.account).key_digest}"
        body = {"name": name, "public_key": public_key}
        return (look() or self._api.make(Named, _PATH, body, look)).name

    def delete(self, key: Named) -> None:
        """Raises Retryable if Lambda refuses. Only the list tells a used key from a deleted one."""
        try:
            self._api.delete(f"{_PATH}/{key.id}")
        except (Gone, NotFound, Refused) as error:
            raise Retryable(error.message) from None
