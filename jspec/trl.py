"""jspec as the sampler of TRL's `GRPOTrainer`, in the trainer's own process."""

import tempfile
from typing import Any

from jspec.api.inputs import LoRARequest
from jspec.api.sampling_params import SamplingParams
from jspec.llm import LLM
from jspec.text.chat import is_conversation
from jspec.utils.errors import JspecError


class Rollout:
    """A `rollout_func`. The keywords are `LLM`'s, which is made when it is first needed."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self.llm: LLM | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt, once for each completion that it wants."""
        model, args = trainer.accelerator.unwrap_model(trainer.model), trainer.args
        llm = self.llm = self.llm or self._start(model, trainer)
        sampling = {
            "max_tokens": args.max_completion_length,
            "temperature": args.temperature,
            "top_p": args.top_p,
            "top_k": args.top_k or 0,
            "min_p": args.min_p or 0.0,
            "repetition_penalty": args.repetition_penalty,
        }
        params = SamplingParams(**sampling | (args.generation_kwargs or {}), logprobs=0)
        with tempfile.TemporaryDirectory(prefix="jspec-adapter-") as folder:
            options: dict[str, Any] = {"use_tqdm": False}
            if hasattr(model, "peft_config"):
                model.save_pretrained(folder, selected_adapters=["default"])
                options["lora_request"] = LoRARequest("policy", 1, folder)
            elif llm.get_weight_version() != (step := str(trainer.state.global_step)):
                llm.update_weights(model, step)
            if is_conversation(prompts[0]):
                template = args.chat_template_kwargs
                results = llm.chat(prompts, params, chat_template_kwargs=template, **options)
            else:
                results = llm.generate(prompts, params, **options)
        if error := next((result.error for result in results if result.error), None):
            raise JspecError(error)
        samples = [result.outputs[0] for result in results]
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [
                [step[t].logprob for step, t in zip(s.logprobs or (), s.token_ids, strict=True)]
                for s in samples
            ],
        }

    def _start(self, model: Any, trainer: Any) -> LLM:
        if trainer.tools:
            raise JspecError("A Rollout calls no tools. Write a rollout_func around an LLM.")
        options = {
            "tokenizer": trainer.processing_class,
            "logprobs_mode": "processed_logprobs",
            "seed": trainer.args.seed + trainer.accelerator.process_index,
        }
        if trainer.accelerator.num_processes > 1 and trainer.accelerator.device.type == "cuda":
            options["device_ids"] = [trainer.accelerator.device.index]
        if hasattr(model, "peft_config"):
            config = model.peft_config["default"]
            rank = max([config.r, *config.rank_pattern.values()])
            options |= {"enable_lora": True, "max_lora_rank": rank}
            model = _Base(model.get_base_model())
        return LLM(model, **options | self._options)


class _Base:
    """A model that PEFT has put adapters in, as it was before."""

    def __init__(self, model: Any) -> None:
        self._model, self.config, self.dtype = model, model.config, model.dtype
        self.generation_config = model.generation_config

    def state_dict(self, **options: Any) -> dict[str, Any]:
        held = self._model.state_dict(**options)
        return {k.replace(".base_layer.", "."): v for k, v in held.items() if ".lora_" not in k}
