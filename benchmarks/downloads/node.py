"""Downloads a model as a node's step does, in a process of its own, and prints its peak memory."""

import json
import os
import sys
from pathlib import Path
from typing import cast

from benchmarks.meter import peak_mb
from gpunode.common.params.step import Context
from gpunode.node.install import model_download
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout

if __name__ == "__main__":
    folder, hub, model = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    job: Job = Job(Layout("user", folder, folder), "", {}, {}, cast(Context, {"hub": hub}), {})
    model_download.fetch_model(job, model, model_download.pin(job, model), folder, "gguf")
    print(peak_mb(os.getpid()))
