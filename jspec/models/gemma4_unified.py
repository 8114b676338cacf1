"""Gemma 4 12B, which has no towers for images or sound. Its language model is a dense Gemma 4."""

from jspec.models.gemma4 import Gemma4

ARCHITECTURE = Gemma4
