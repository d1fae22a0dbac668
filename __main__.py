"""Turns the stack file into a fleet, and exports its outputs."""

import pulumi

from components import Fleet

for name, value in Fleet("fleet").outputs.items():
    pulumi.export(name, value)
