"""The type of the base step's job, which the modules that open and guard a node work on."""

from __future__ import annotations

from gpunode.common.params.base import BaseContext, BaseMemory, BaseParams, BaseResult, BaseSecrets
from gpunode.node.job.context import Job

BaseJob = Job[BaseParams, BaseContext, BaseSecrets, BaseMemory, BaseResult]
