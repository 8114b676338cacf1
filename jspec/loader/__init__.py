"""Reads checkpoints: configs, tokenizers, and which stored tensor fills which parameter."""
