"""The lifecycles of gpunode's resources. State refers to `stored` alone."""

import atexit
import gc

# The program and the provider both come through here first. They live for seconds and keep most
# of what they make, so searching for cycles eagerly, and again at the exit, only costs time.
gc.set_threshold(max(gc.get_threshold()[0], 50_000))
atexit.register(gc.freeze)
