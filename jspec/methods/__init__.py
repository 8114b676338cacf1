"""The drafter's part of the plan: `choice` finds out its kind, and each kind has a file."""
