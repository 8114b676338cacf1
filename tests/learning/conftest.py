"""A target whose text can be learnt in seconds, and drafters for it that know nothing yet."""

import functools

import numpy as np
import pytest

from jspec.api.config import EngineConfig
from jspec.convert.drafters.writing import write_drafter
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from jspec.training.options import TrainConfig
from jspec.training.student import Student
from tests.training.teacher import VOCAB, save_teacher


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def novice(teacher, tmp_path_factory):
    """`novice("dflash")` is what `jspec train` would write before its first step."""

    @functools.cache
    def make(method, vocab=VOCAB):
        plan = make_plan(
            EngineConfig.from_keywords({"model": teacher, "skip_tokenizer_init": True})
        )
        options = TrainConfig(method=method, drafts=3, layers=1, draft_vocab_size=vocab)
        student, folder = Student.design(plan, options), tmp_path_factory.mktemp(method)
        frozen = student.frozen(load_weights(plan).target, np.arange(VOCAB))
        tensors = student.tensors(student.initial(frozen, np.random.default_rng(0)), frozen)
        write_drafter(
            folder, student.config | {"jspec_trained_tokens": 1}, tensors, folder / "partial"
        )
        return folder

    return make
