"""TRL's own GRPO trainer, with jspec as its sampler."""

import numpy as np
import pytest
import torch

from jspec.trl import Rollout
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_reward_rises_and_logprobs_are_the_trainers(target, tmp_path, with_lora):
    import datasets
    import peft
    import trl

    rollout, rewards = Rollout(max_model_len=tiny.CONTEXT, max_num_seqs=16), []

    def checked(prompts, trainer):
        output = rollout(prompts, trainer)
        prompt, tokens = output["prompt_ids"][0], output["completion_ids"][0]
        with torch.no_grad():
            logits = trainer.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = (logits.float() / 0.8).log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(output["logprobs"][0], expected, atol=1e-3)
        return output

    def low_ids(completion_ids, **_):
        rewards.append([np.mean(np.array(ids) < tiny.VOCAB / 2) for ids in completion_ids])
        return rewards[-1]

    prompt = [{"role": "user", "content": "abc"}] if with_lora else "abc"
    args = trl.GRPOConfig(
        tmp_path,
        per_device_train_batch_size=16,
        num_generations=16,
        max_completion_length=4,
        temperature=0.8,
        learning_rate=0.03,
        max_steps=30,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trl.GRPOTrainer(
        model=tiny.Oracle(target).model,
        reward_funcs=low_ids,
        args=args,
        train_dataset=datasets.Dataset.from_list([{"prompt": prompt}] * 30),
        peft_config=peft.LoraConfig(target_modules="all-linear") if with_lora else None,
        rollout_func=checked,
    ).train()
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.1
