"""Why a node could not be used, sorted by what helps."""

from gpunode.common.errors import GpunodeError


class NoLogin(GpunodeError):
    """Nothing can be said of the node itself."""


class Unreachable(NoLogin):
    """No answer, or a lost connection. Waiting may help."""


class TurnedAway(Unreachable):
    """Its sshd runs, and drops our address for now. Waiting helps, and asking does no harm."""


class Refused(NoLogin):
    """The host answers, but does not take our key."""


class TooManyKeys(Refused):
    """It hung up after the agent's keys, before ssh came to the key files."""


class PortTaken(NoLogin):
    """Another program listens on the port of this machine that a tunnel needs."""


class NoForwarding(NoLogin):
    """An sshd lets us in, but no further. Waiting never helps."""


class WrongHostKey(NoLogin):
    """Another machine may have answered. Waiting never helps."""


class NodeError(GpunodeError):
    """The node was reached, and the work failed there."""
