"""`jspec train`: makes a drafter for a target, from prompts alone."""
