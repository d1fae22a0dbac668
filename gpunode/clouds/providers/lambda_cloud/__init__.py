"""Lambda: virtual machines with GPUs, which cannot be parked."""

from gpunode.clouds.providers.lambda_cloud.cloud import CLOUD

__all__ = ["CLOUD"]
