"""How a drafter learns from the target's states: in `jspec train`, and while it serves."""
