"""The sampling options restated in NumPy, one position at a time."""

import numpy as np
from scipy.special import softmax


def next_probs(logits, prompt, output, params, stop_tokens=()):
    logits = np.array(logits, np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        logits[list(stop_tokens)] = -np.inf
    for token in {*prompt, *output}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    if params.temperature == 0:
        return np.eye(1, len(logits), logits.argmax())[0]

    probs = softmax(logits / params.temperature)
    probs[probs < params.min_p * probs.max()] = 0
    order = np.argsort(-probs)
    if params.top_k > 0:
        probs[order[params.top_k :]] = 0
    before = np.cumsum(probs[order]) - probs[order]
    probs[order[before >= params.top_p * probs.sum()]] = 0
    return probs / probs.sum()
