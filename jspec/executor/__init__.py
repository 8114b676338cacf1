"""Compiles the device programs, builds their inputs, and runs them on one host or several."""
