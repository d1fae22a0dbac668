"""From a stack's spec to its nodes and their steps. Nothing here touches a network."""
