"""The runner alone holds the weights, so they can be swapped or dropped there."""

import jax

from jspec.api.config import EngineConfig
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from tests import tiny


def test_other_weights_take_over_without_compiling_and_closing_frees_them(
    make_llm, sibling, oracle
):
    prompt = tiny.prompt(9)
    with make_llm() as llm:
        engine = tiny.engine(llm)
        assert {type(leaf) for leaf in jax.tree.leaves(engine.plan.target)} == {
            jax.ShapeDtypeStruct
        }
        [before] = tiny.run(llm, [prompt], tiny.params(20))
        programs = set(engine.runner.compiler.started)

        other = load_weights(make_plan(EngineConfig.from_keywords({"model": sibling})))
        engine.runner.weights.hold(other)
        engine.forget()
        [after] = tiny.run(llm, [prompt], tiny.params(20))
        assert before.token_ids == oracle.greedy(prompt, 20) != after.token_ids
        assert after.token_ids == tiny.Oracle(sibling).greedy(prompt, 20)
        assert set(engine.runner.compiler.started) == programs
    assert all(array.is_deleted() for array in jax.tree.leaves(other))
