"""Parks and wakes the nodes of the groups that have `scale`, and follows the nodes' budgets."""
