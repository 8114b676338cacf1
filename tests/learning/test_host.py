"""What the host decides for a learning drafter: what to record, when to learn, what to refuse."""

import json

import numpy as np
import pytest

import jspec
from jspec.api.config import EngineConfig
from jspec.cli.flags import Parser, engine_keywords
from jspec.decode.tape import IDLE, TapeLayout
from jspec.learning.clips import Clips
from jspec.learning.share import TimeShare
from jspec.plan.learning import Learning
from jspec.scheduler.sequence import Sequence
from tests import learned, tiny

SIZES = Learning(TapeLayout(6, 40, 1, 1, np.dtype(int)), row=128, anchors=24, size=0)


@pytest.mark.parametrize("seed", range(3))
def test_every_position_of_a_step_is_on_the_tape(seed):
    """Every token is unique here, and stands for its own state. Sequences come, go and restart."""
    random, slots = np.random.default_rng(seed), [None] * 5
    clips, tape = Clips(SIZES, 3, random), np.zeros((6, 40), int)
    prompts, private, drawn, new = set(), set(), [], 0
    for burst in range(300):
        slot = int(random.integers(5))
        if (old := slots[slot]) and (old.finished or random.random() < 0.1):
            old.slot, old.num_computed_tokens = None, 0
            clips.update()
            slots[slot] = None if old.finished else old
        if slots[slot] is None:
            tokens = [1000 * (burst + 1) + n for n in range(random.integers(1, 60))]
            sizes = {
                "prompt_length": len(tokens),
                "max_length": len(tokens) + random.integers(1, 150),
            }
            slots[slot] = Sequence(tokens=tokens, cache_salt=b"x" * (burst % 7 == 0), **sizes)
            prompts.update(tokens)
            private.update([burst + 1] * (burst % 7 == 0))
        if slots[slot].slot is None:  # It may find a prefix cached.
            slots[slot].slot = slot
            slots[slot].num_computed_tokens = int(random.integers(len(slots[slot].tokens)))

        clips.follow(running := [s for s in slots if s and not s.finished])
        aims = clips.aims
        assert (aims[0] != IDLE).sum() <= 3
        for s in running:
            for position in range(
                s.num_computed_tokens, s.num_computed_tokens + random.integers(9)
            ):
                if s.finished:
                    break
                for clip in np.flatnonzero(
                    (aims[0] == s.slot) & np.isin(position - aims[1], range(40))
                ):
                    tape[clip, position - aims[1, clip]] = s.tokens[position]
                if position == len(s.tokens) - 1:
                    s.append(s.tokens[-1] + 1)
                s.num_computed_tokens = position + 1
        clips.update()
        while clips.suffice and random.random() < 0.7:
            (row, sources, anchors), fresh = clips.draw()
            known = np.arange(128) < row.end - 1
            assert (tape.ravel()[sources[known]] == row.tokens[known]).all()
            assert (sources[~known] == tape.size).all() and known[anchors[anchors >= 0]].all()
            drawn += row.tokens[anchors[anchors >= 0]].tolist()
            new += fresh
    assert new > 500 and not prompts & {*drawn} and not private & {t // 1000 for t in drawn}
    assert max(token % 1000 for token in drawn) > 100  # Far past a first clip.
    assert 4 * new >= len(drawn) > new >= len({*drawn})


@pytest.mark.parametrize(("share", "step"), [(0.05, 0.4), (0.5, 0.01), (0.9, 0.07)])
def test_learning_keeps_within_its_share(share, step):
    random, time, now = np.random.default_rng(0), TimeShare(share), [0.0]
    time.clock = lambda: now[0]
    for burst in range(2000):
        time.earn(seconds := random.uniform(0.01, 0.25))
        began = now[0] = now[0] + seconds
        while burst > 100 and time.covers_a_step:  # At first there is nothing to learn from.
            with time.spending(on_a_step=True):
                now[0] += step * random.uniform(0.8, 1.2)
        assert time.spent <= share * now[0] + 1.2 * step
        assert now[0] - began <= 2.4 * step + 0.5 * share / (1 - share)
    assert 0.9 * share < time.taken <= share


def test_the_flag_is_the_option_and_shows_in_the_plan(teacher, novice):
    parser = Parser("jspec", None)
    parser.add_engine_flags()
    flags = ["--model", str(novice("dflash")), "--skip-tokenizer-init"]
    plain, learning = (
        jspec.dry_run(**engine_keywords(parser.read(flags + more)))
        for more in (["--spec-learning-share", "0"], ["--spec-learning-share", "0.05"])
    )
    assert "learning in 5% of the time" in learning.facts["drafter"]
    assert "learning" not in plain.memory and learning.memory["learning"] > 0
    keys = {"model": "drafter", "adaptive": False, "learning_share": 0.1}
    assert EngineConfig.from_keywords({"model": "m", "speculative_config": keys}).couples_samples


def test_what_cannot_learn_is_refused(teacher, novice, checkpoint, tmp_path):
    def refusal(model=teacher, drafter=None, options=(), **keys):
        keys = {
            "model": drafter or novice("dflash"),
            "learning_share": 0.1,
            "num_speculative_tokens": 2,
            **keys,
        }
        with pytest.raises(jspec.SetupError) as error:
            jspec.dry_run(model, speculative_config=keys, skip_tokenizer_init=True, **dict(options))
        return str(error.value)

    assert "learning_share is 1, but must be from 0 to 0.9" in refusal(learning_share=1)
    assert "need learning_share" in refusal(learning_share=None, learning_rate=0.1)
    for drafter in "ngram", teacher, "auto":
        assert "learning_share applies only to method 'eagle3' or" in refusal(drafter=drafter)
    deep = checkpoint(num_hidden_layers=6)
    assert "This one is" in refusal(deep, drafter=learned.save(tmp_path / "two", "dflash2", deep))
    assert "A quantised drafter cannot learn" in refusal(quantization="int8")
    hosts = {"nnodes": 2, "tensor_parallel_size": 2}
    assert "devices of one host" in refusal(options=hosts)

    (tmp_path / "list").mkdir()
    (tmp_path / "list" / "config.json").write_text(json.dumps(3))
    for folder in novice("dflash"), tmp_path, tmp_path / "list", tmp_path / "list" / "config.json":
        assert "neither an empty folder" in refusal(learning_folder=folder)
    assert "local folder" in refusal(learning_folder="memory://drafter")
    assert "dummy weights" in refusal(options={"load_format": "dummy"}, learning_folder="new")


def test_a_drafter_that_is_not_learning_is_not_saved(plain, tmp_path):
    with pytest.raises(jspec.JspecError, match="Set learning_share"):
        plain.save_drafter(tmp_path)
    assert tiny.engine(plain).runner._state.tape is None
