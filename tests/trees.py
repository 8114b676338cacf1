"""Random trees of drafts, and a drafter that knows the answer but never proposes it first."""

import jax.numpy as jnp
import numpy as np

from jspec import Drafter, Proposal
from tests import tiny


def random_parents(rng, nodes, depth):
    parents, depths = [], {-1: 0}
    for node in range(nodes):
        parents.append(int(rng.choice([other for other in depths if depths[other] < depth])))
        depths[node] = depths[parents[-1]] + 1
    return parents


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def ancestors(parents):
    paths = [path_to(node, parents) for node in range(len(parents))]
    return np.array([[other in path for other in range(len(parents))] for path in paths])


class Forked(Drafter):
    """Each level holds a wrong token and then the right one, as far as `length % 5` levels.

    The right token also follows the wrong one, where it must not be accepted.
    """

    branches = shares_prefixes = True

    def __init__(self, texts):
        self.texts = jnp.array([np.resize(text, 2 * tiny.CONTEXT) for text in texts])

    def propose(self, state, context):
        own = (context.tokens(np.zeros((1, 1), int)) == self.texts[None, :, 0]).argmax(1)
        steps = jnp.arange(context.num_drafts)[None]
        right = self.texts[own[:, None], context.lengths[:, None] + steps]
        right = jnp.where(steps < context.lengths[:, None] % 5, right, right ^ 2)
        if not context.num_nodes:
            return Proposal(right), state
        level, kind = np.divmod(np.arange(context.num_nodes), 3)
        parents = np.where(level > 0, 3 * level - np.where(kind == 2, 3, 2), -1)
        tokens = right[:, level.clip(max=context.num_drafts - 1)] ^ (kind == 0)[None]
        return Proposal(tokens, parents=jnp.broadcast_to(parents, tokens.shape)), state
