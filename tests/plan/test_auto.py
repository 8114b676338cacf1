"""What `speculative_config="auto"` chooses."""

import pytest

from jspec import SetupError
from jspec.api.config import EngineConfig
from jspec.cli.flags import engine_keywords
from jspec.plan import make_plan
from tests import learned, mtp


def chosen(model, **keywords):
    keywords = {"model": model, "speculative_config": "auto"} | keywords
    plan = make_plan(EngineConfig.from_keywords(keywords))
    return plan.config.speculative_config, plan.settings.num_drafts


def test_the_head_if_the_files_hold_it_and_else_lookup(with_head, tmp_path):
    config, drafts = chosen(folder := with_head("qwen3_next"))
    assert (config.method, drafts) == ("mtp", 4)
    config, drafts = chosen(mtp.without_head(folder, tmp_path), spec_tokens=2)
    assert (config.method, config.ngram_range, drafts) == ("ngram", (2, 5), 2)


def test_a_published_drafter_if_it_can_be_opened(target, hub, tmp_path):
    hub(name := "meta-llama/Llama-3.1-8B-Instruct", target)
    assert chosen(name)[0].method == "ngram"
    (folder := tmp_path / "drafter").mkdir()
    drafter = "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"
    hub(drafter, learned.save(folder, "eagle3-speculators", target))
    assert chosen(name, spec_tokens=2)[0].model == drafter


@pytest.mark.parametrize("flag", ["spec_model", "spec_method", "speculative_config"])
def test_each_flag_takes_it(target, flag):
    assert chosen(**engine_keywords({"model": str(target), flag: "auto"}))[0].method == "ngram"


def test_it_leaves_no_room_for_a_method(target):
    with pytest.raises(SetupError, match="jspec chooses the drafter"):
        chosen(target, spec_method="mtp")
