"""Trees against plain Python, and the builder against a ranking of every path."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jspec.drafters.trees import Expansion, grow_tree
from jspec.sampling.tree import Tree, pick
from tests.quick import UNOPTIMISED
from tests.trees import path_to, random_parents

ROWS, DEPTH = 200, 4


def quickly(function, *arrays):
    return jax.device_get(jax.jit(function, compiler_options=UNOPTIMISED)(*arrays))


def test_a_proposal_loses_only_what_cannot_be_verified_and_is_followed_to_its_end():
    """Few tokens make for twins, which are joined. Some parents make no sense."""
    rng = np.random.default_rng(0)
    parents = np.array([random_parents(rng, 12, 6) for _ in range(ROWS)])
    parents = np.where(rng.random(parents.shape) < 0.05, rng.integers(-3, 14, (ROWS, 12)), parents)
    tokens, usable = rng.integers(0, 3, (ROWS, 12)), rng.random((ROWS, 12)) < 0.95
    limits, choices = rng.integers(0, DEPTH + 1, ROWS), rng.integers(0, 3, (ROWS, 10))

    def run():
        tree = Tree.from_parents(tokens, parents, usable, limits, (9, DEPTH))
        return tree.paths, tree.parents, tree.trunk, tree.follow(choices)

    lengths = set()
    for row, (paths, links, trunk, reached) in enumerate(zip(*quickly(run), strict=True)):
        known = {-1: ()}
        for node, parent in enumerate(parents[row]):
            if parent in known and usable[row, node] and len(known[parent]) < limits[row]:
                known[node] = (*known[parent], tokens[row, node])
        expected = list(dict.fromkeys(known.values()))[:10]  # By column, the anchor first.
        assert [tuple(path[path >= 0]) for path in paths if path[0] >= 0] == expected[1:]
        assert [*links[: len(expected) - 1]] == [expected.index(p[:-1]) - 1 for p in expected[1:]]

        walk, firsts = [0], [()]
        while (child := (*expected[walk[-1]], choices[row, walk[-1]])) in expected:
            walk.append(expected.index(child))
        while children := [path for path in expected[1:] if path[:-1] == firsts[-1]]:
            firsts.append(children[0])
        assert reached.tolist() == walk + walk[-1:] * (DEPTH + 1 - len(walk))
        assert [expected[node + 1] for node in np.flatnonzero(trunk)] == firsts[1:]
        lengths.add(len(walk))
    assert lengths >= {1, 2, 3, 4}


@pytest.mark.parametrize(("nodes", "shared"), [(3, False), (14, False), (14, True)])
def test_the_builder_finds_the_best_of_all_paths(nodes, shared):
    """A level's logits depend on the sum of the path, which each node learns from its parent."""
    rng, vocab = np.random.default_rng(nodes), 5
    sharpness = rng.uniform(0.3, 4, (ROWS, 1, 1, 1))
    table = log_softmax(sharpness * rng.normal(size=(ROWS, DEPTH, vocab, vocab)), -1)
    limits = rng.integers(0, DEPTH + 1, ROWS)
    context = SimpleNamespace(
        num_nodes=nodes,
        num_drafts=DEPTH,
        beam=nodes,
        candidates=lambda logits, *_: jax.lax.top_k(logits, vocab),
    )

    def grow(table):
        def expand(level, calls):
            sums = pick(level.memory + level.tree.tokens, level.beam)
            logits = pick(table[:, level.step], sums % vocab)
            return Expansion(table[:, level.step, :1] if shared else logits, sums), calls + 1

        first = Expansion(table[:, 0, :1], jnp.zeros((ROWS, 1), int))
        return grow_tree(context, jnp.array(limits), first, expand, 0)

    (tokens, sizes, _, parents), calls = quickly(grow, table)
    assert calls == DEPTH - 1
    for row in range(ROWS):
        scores = {(): 0.0}
        for depth in range(limits[row]):
            for path in itertools.product(range(vocab), repeat=depth + 1):
                own = table[row, depth, 0 if shared else sum(path[:-1]) % vocab, path[-1]]
                scores[path] = scores[path[:-1]] + own
        paths = [tuple(tokens[row, path_to(n, parents[row])]) for n in range(sizes[row])]
        assert paths == sorted(scores, key=scores.get, reverse=True)[1 : nodes + 1]
