"""What a router, the watchdogs and the commands share for scaling and budgets."""
