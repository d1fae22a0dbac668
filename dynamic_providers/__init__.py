"""The lifecycles of gpunode's resources. State refers to `stored` alone."""
