"""A tiny target that drafters can be trained for."""

import numpy as np

from tests import tiny

VOCAB = 48


def save_teacher(folder):
    """Attention is toned down, since what a random one does cannot be learnt in seconds."""
    model = tiny.build(vocab_size=VOCAB)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.04
    model.save_pretrained(folder)
    return folder


def prompt(seed):
    return np.random.default_rng(seed).integers(1, VOCAB, 4 + seed % 3).tolist()
