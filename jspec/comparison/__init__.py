"""`jspec.compare`: which drafter to use, and how much faster it will be."""
