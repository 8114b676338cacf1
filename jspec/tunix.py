"""jspec as the rollout engine of Tunix's learners, in the trainer's own process."""

from jspec.utils.extras import require

require("tunix", "tunix", purpose="A rollout")

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jspec.api.outputs import Logprob, RequestOutput
from jspec.api.sampling_params import SamplingParams
from jspec.convert.tunix import (
    Parameters,
    checkpoint_tensors,
    held_adapter,
    held_model,
    parameters_of,
)
from jspec.engine.adapters import open_adapter
from jspec.engine.call import Job
from jspec.engine.choices import SCORING
from jspec.llm import LLM, engine_of, metrics_of
from jspec.loader.adapters import Adapter
from jspec.text.prompts import Prompt
from jspec.utils.console import notice
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.problems import as_setup_error

_UNSUPPORTED = {"beam_size": None, "return_logits": False, "num_logprobs": 1}
_BESIDE_THE_TRAINER = 0.2  # Of a device's memory, as Tunix gives its other engines.


class Rollout(BaseRollout):  # type: ignore[misc]
    """A `rollout_engine`. With `functools.partial`, give it `lora_alpha` or keywords of `LLM`."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        lora_alpha: float | None = None,
        **options: Any,
    ) -> None:
        self._tokenizer, self._config, self._alpha = tokenizer, rollout_config, lora_alpha
        self._sampling(rollout_config)  # For what it refuses.
        self._actor, self._is_synced = rollout_actor, False
        self._entropies: dict[tuple[int, ...], np.random.Generator] = {}
        self._adapter: Adapter | None = None
        parameters = parameters_of(rollout_actor)
        options = _engine_options(rollout_config, mesh, parameters) | options
        with as_setup_error():
            model, adapter = held_model(rollout_actor), self._held_adapter(parameters)
        if has_text := hasattr(tokenizer, "save_pretrained"):  # SentencePiece's has not.
            tokenizer.save_pretrained(model.repository.folder)
        self.llm = LLM(model, **{"skip_tokenizer_init": not has_text, **options})
        self._adapter = open_adapter(adapter, engine_of(self.llm).plan) if adapter else None

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Iterable[int]] | None = None,
    ) -> RolloutOutput:
        """A completion's tokens include the one that ended it, and its text does not."""
        rows = [list(map(int, row)) for row in prompt_token_ids or map(self._encode, prompts or ())]
        results = self._run(
            [Prompt(None, row) for row in rows], self._sampling(rollout_config), rollout_config.seed
        )
        samples, longest = [result.outputs[0] for result in results], max(map(len, rows))
        width = rollout_config.max_prompt_length or 0
        width = width if longest <= width else 1 << (longest - 1).bit_length()
        output = RolloutOutput(
            text=[
                self._tokenizer.decode(s.token_ids[: -1 if s.finish_reason == "stop" else None])
                for s in samples
            ],
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(row)) + row for row in rows], np.int32
            ),
            logprobs=[_chosen(s.logprobs or ()) for s in samples]
            if rollout_config.return_logprobs
            else None,
        )
        output.prompt_lengths = np.array([*map(len, rows)], np.int32)  # Read from 0.1.8 on.
        return output

    def get_per_token_logps(
        self,
        prompt_tokens: Int[Array, "rows prompt"],
        completion_tokens: Int[Array, "rows completion"],
    ) -> Float[Array, "rows completion"]:
        """As the trainer computes them: at its temperature, untruncated, and without padding."""
        tokens = np.concatenate([prompt_tokens, completion_tokens], 1)
        kept, width = tokens != self.pad_id(), prompt_tokens.shape[1]
        prompts = [
            Prompt(None, row[own].tolist(), scored_from=max(int(own[:width].sum()), 1))
            for row, own in zip(tokens, kept, strict=True)
        ]
        params = dataclasses.replace(SCORING, temperature=self._config.temperature or 0)
        logprobs = np.zeros(tokens.shape, np.float32)
        logprobs[kept] = np.concatenate(
            [_chosen(result.prompt_logprobs or ()) for result in self._run(prompts, params, None)]
        )
        return jnp.asarray(logprobs[:, width:])

    def update_params(self, params: nnx.State[Any, Any], filter_types: Any = None) -> None:
        """Whatever `params` has: the model's weights, an adapter's, or both."""
        parameters = parameters_of(params)
        # On a CPU, Tunix forbids transfers here. An adapter does pass through the host.
        with jax.transfer_guard("allow"), as_setup_error():
            if tensors := checkpoint_tensors(parameters):
                self.llm.update_weights(tensors)
            if adapter := self._held_adapter(parameters):
                self._adapter = open_adapter(adapter, engine_of(self.llm).plan)
        self._is_synced |= bool(parameters)

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """The next update brings the weights back, unless it is only an adapter's."""
        self.llm.sleep(0 if not free_weights else 1 if self._adapter else 2, "wait")
        self.llm.release_kv_cache_memory()

    def restore_after_training(self) -> None:
        with jax.transfer_guard("allow"):
            self.llm.wake_up()

    def close(self) -> None:
        self.llm.close()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the trainer's own, Tunix would see no need to send its weights."""

    def _run(self, prompts: list[Prompt], params: SamplingParams, seed: Any) -> list[RequestOutput]:
        """Each seed has a stream of its own, so that no two rows or calls get the same noise."""
        if not self._is_synced:  # The trainer may have restored a checkpoint since `__init__`.
            self.update_params(
                nnx.state(self._actor, nnx.LoRAParam if self._adapter else nnx.Param)
            )
        words = _words(seed)
        entropy = self._entropies.setdefault(words, np.random.default_rng(words))
        inputs = ((prompt._replace(adapter=self._adapter)._replace, params) for prompt in prompts)
        job = Job(engine_of(self.llm), inputs, entropy, metrics=metrics_of(self.llm))
        results = job.complete(show_progress=False).results()
        if error := next((result.error for result in results if result.error), None):
            raise JspecError(error)
        return results

    def _sampling(self, config: RolloutConfig) -> SamplingParams:
        """As in Tunix's own sampler, no `top_p` means greedy."""
        for name, fine in _UNSUPPORTED.items():
            if (value := getattr(config, name, fine)) != fine:
                raise SetupError(
                    f"The rollout config's {name}={value} is not supported. Leave it out."
                )
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=0 if config.top_p is None else config.temperature or 0,
            top_p=config.top_p or 1,
            top_k=config.top_k or 0,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            ignore_eos=True,
            logprobs=0 if config.return_logprobs else None,
            detokenize=False,
        )

    def _encode(self, text: str) -> list[int]:
        """As Tunix's own sampler does."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        tokens = self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(text))
        if self.pad_id() in tokens:
            notice(
                "A prompt has the padding token in it, which Tunix's trainer hides from the model "
                "and jspec does not. Give the tokenizer a pad_token that prompts never have."
            )
        return tokens

    def _held_adapter(self, parameters: Parameters) -> str | None:
        if not (factors := _factors(parameters)):
            return None
        if self._alpha is None:
            raise SetupError(
                "The actor has a LoRA, whose scale Tunix does not pass on. Give its alpha, as in "
                "rollout_engine=functools.partial(Rollout, lora_alpha=16)."
            )
        return held_adapter(factors, parameters_of(self._actor), self._alpha)


def _engine_options(
    config: RolloutConfig, mesh: jax.sharding.Mesh, parameters: Parameters
) -> dict[str, Any]:
    local = jax.local_devices()
    devices = local[:1] if mesh.empty else list(mesh.devices.flat)
    if not set(devices) <= set(local):
        raise SetupError("The rollout's mesh has other hosts' devices. Give it only this host's.")
    ways, replicas = (
        config.tensor_parallel_size * config.expert_parallel_size,
        config.data_parallel_size,
    )
    if ways < 0:
        ways = (
            len(devices) // replicas
            if replicas > 0
            else mesh.shape.get("tp", 1) * config.expert_parallel_size
        )
    is_shared = any(p.get_value().sharding.device_set & set(devices) for p in parameters.values())
    options = {
        "device_ids": [*map(local.index, devices)],
        "tensor_parallel_size": ways,
        "data_parallel_size": replicas if replicas > 0 else max(len(devices) // ways, 1),
        "enable_expert_parallel": config.expert_parallel_size > 1,
        "gpu_memory_utilization": _BESIDE_THE_TRAINER
        if is_shared and local[0].platform != "cpu"
        else None,
        "dtype": "auto" if config.data_type is None else config.data_type,
        # Scoring needs room for one token more.
        "max_model_len": 1
        + max(
            config.kv_cache_size, (config.max_prompt_length or 0) + config.max_tokens_to_generate
        ),
        "logprobs_mode": "processed_logprobs",
    }
    ranks = [p.shape[0] for name, p in _factors(parameters).items() if name.endswith("_b")]
    return options | ({"enable_lora": True, "max_lora_rank": max(ranks)} if ranks else {})


def _factors(parameters: Parameters) -> Parameters:
    return {name: p for name, p in parameters.items() if isinstance(p, nnx.LoRAParam)}


def _chosen(steps: Iterable[dict[int, Logprob] | None]) -> Float[np.ndarray, " tokens"]:
    """With no others asked for, each step has only its own token. An unscored one gets zero."""
    return np.array(
        [next(iter(step.values())).logprob if step else 0 for step in steps], np.float32
    )


def _words(seed: int | Array | None) -> tuple[int, ...]:
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return tuple(int(word) % 2**64 for word in np.ravel(0 if seed is None else seed))
