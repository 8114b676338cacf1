"""Chooses among an operation's candidates by timing them on the device."""

from jspec.pallas_kernels.tuning.problem import XLA, Choices, Problem, choosing, name_of, size_class

__all__ = ["XLA", "Choices", "Problem", "choosing", "name_of", "size_class"]
