"""Gets a node a machine from whichever entry of its `machine` list has one."""
