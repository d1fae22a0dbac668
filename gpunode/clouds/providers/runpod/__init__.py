"""RunPod: containers, called pods, in its Secure Cloud."""

from gpunode.clouds.providers.runpod.cloud import CLOUD

__all__ = ["CLOUD"]
