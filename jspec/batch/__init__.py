"""Batch jobs: `jspec generate --input FILE --output FILE`."""
