"""Carries a node over a stop that wipes its disk, by way of the one mount that lasts.

Such a mount may keep neither owners nor modes, so that every user can read and write all of it.
Only the models and the engines therefore lie there as they are. Whatever is secret, or is run by
root, stays on the disk, and the mount has a sealed copy. `gpunode.clouds.wiped_disk` has the script
that unpacks this copy at each start.
"""
