"""What a node's plan asks of its host. The preflight holds the facts against it."""

import urllib.parse

from pydantic import BaseModel


def origin(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


class Source(BaseModel):
    what: str
    places: list[str]  # any one of them will do
    unless: str | None = None  # not needed on a host that has this


class Needs(BaseModel):
    sudo: bool = False
    gpu: bool = False
    gpu_ids: list[str] = []
    oldest_driver: int = 0
    nvidia_smi: str = "nvidia-smi"
    ports: list[int] = []
    software_gb: float = 0
    models_dir: str | None = None
    sources: list[Source] = []
    start_at_boot: bool = False
    ignore: list[str] = []

    @property
    def places(self) -> set[str]:
        return {place for source in self.sources for place in source.places}
