"""Downloads that run in ranges side by side, resume, and are checked before they get their name."""

from gpunode.node.install.download.documents import open_url, read, why_unreachable
from gpunode.node.install.download.fetching import Consumer, fetch
from gpunode.node.install.download.partial import discard
from gpunode.node.install.download.retries import HttpRefusal

__all__ = ["Consumer", "HttpRefusal", "discard", "fetch", "open_url", "read", "why_unreachable"]
