"""A server whose drafter keeps learning."""

import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jspec import LLM
from tests import learned, tiny


@pytest.mark.slow
@pytest.mark.extended
def test_it_learns_from_requests_and_says_so(serve, checkpoint, tmp_path):
    folder = checkpoint(num_hidden_layers=6)
    keys = {"model": learned.save(tmp_path, "dflash", folder), "learning_share": 0.5}
    llm = LLM(folder, speculative_config=keys, max_model_len=48, max_num_seqs=4)
    prompts = [tiny.prompt(5, seed) for seed in range(16)]
    with serve(llm) as client:
        answer = client.completions.create(
            model="tiny",
            prompt=prompts,
            max_tokens=26,
            temperature=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as page:
            families = text_string_to_metric_families(page.read().decode())
    found = {sample.name: sample.value for family in families for sample in family.samples}
    assert found["jspec:learning_steps_total"] > 0 and found["jspec:learning_tokens_total"] > 0
    assert found["jspec:learning_loss"] > 0 and 0 < found["jspec:learning_time_share"] < 1
    assert answer.choices[-1].token_ids == tiny.Oracle(folder).greedy(prompts[-1], 26)
