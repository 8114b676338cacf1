"""jspec as a model of lm-evaluation-harness. Importing this registers it as `jspec`.

`python -m jspec.lm_eval` is the harness's own command, with that done.
"""

from jspec.utils.extras import require

require("lm-eval", "lm_eval", purpose="Evaluation")

import itertools
import math
from typing import Any

from lm_eval import utils
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry, register_model
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text

from jspec.api.sampling_params import SamplingParams
from jspec.cli.flags import run_command
from jspec.engine.call import Job
from jspec.engine.choices import SCORING
from jspec.llm import LLM, engine_of
from jspec.scheduler.sequence import Sequence
from jspec.text.chat import render_chat
from jspec.text.prompts import Prompt
from jspec.utils.errors import JspecError, RequestError, SetupError

_SPARE = 2  # The harness's window leaves out the last token, and jspec wants room for one more.
_TOKENS_AT_ONCE = 2**20  # Each scored token takes a few hundred bytes until it is summed.


class JspecLM(TemplateLM):  # type: ignore[misc]
    """The arguments that are named here are those of the `hf` model. The rest go to `LLM`."""

    def __init__(
        self,
        pretrained: str | LLM,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name in "batch_size", "max_batch_size", "device":  # The engine chooses these.
            options.pop(name, None)
        if isinstance(pretrained, LLM) and options:
            raise SetupError(f"{min(options)} cannot change an LLM that exists. Give it to LLM.")
        if max_length:
            options.setdefault("max_model_len", max_length + _SPARE)
        self._llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self._engine, self.tokenizer = engine_of(self._llm), self._llm.get_tokenizer()
        self.max_length = max_length or self._engine.plan.memory.max_model_len - _SPARE
        self.max_gen_toks, self._add_bos, self._prefix = (
            max_gen_toks,
            add_bos_token,
            prefix_token_id,
        )
        self._think_end, self._variables = think_end_token, dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        known = self._prefix, self.tokenizer.bos_token_id, self.eot_token_id
        return next(token for token in known if token is not None)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        ending = "add_generation_prompt" if add_generation_prompt else "continue_final_message"
        return render_chat(self.tokenizer, chat_history, {ending: True, **self._variables})

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_prefix = has_bos_prefix(string, self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos is not False and not has_prefix
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each continuation's logprob, and whether it is what greedy decoding would write."""
        prompts = [self._window(context, continuation) for _, context, continuation in requests]
        totals = itertools.accumulate(len(prompt.tokens) for prompt in prompts)
        scores: list[tuple[float, bool]] = []
        for _, group in itertools.groupby(prompts, lambda _: next(totals) // _TOKENS_AT_ONCE):
            inputs = ((prompt._replace, SCORING) for prompt in group)
            job = Job(self._engine, inputs, self._engine.plan.config.entropy())
            job.complete(show_progress=not disable_tqdm)
            scores += (_score(request.sequences[0]) for request in job.requests)
        return scores

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            tokens = self.tok_encode(text)
            rolling = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            return [(None, *utils.make_disjoint_window(window)) for window in rolling]

        each = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*each)), disable_tqdm))
        return [math.fsum(next(scores)[0] for _ in own) for own in each]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(r.args[0]) or [self.prefix_token_id] for r in requests]
        settings = [normalize_gen_kwargs(r.args[1], self.max_gen_toks) for r in requests]
        results = self._llm.generate(
            prompts, list(map(self._params, settings)), use_tqdm=not disable_tqdm
        )
        if failed := next((result for result in results if result.error), None):
            raise JspecError(f"Request {failed.request_id} failed: {failed.error}")
        return [
            postprocess_generated_text(result.outputs[0].text, own["until"], self._think_end)
            for result, own in zip(results, settings, strict=True)
        ]

    def _window(self, context: list[int], continuation: list[int]) -> Prompt:
        if len(continuation) > self.max_length:
            raise RequestError(
                f"A continuation has {len(continuation):,} tokens, more than "
                f"max_length={self.max_length}. Raise that."
            )
        tokens = (context + continuation)[-self.max_length - 1 :]
        return Prompt(None, tokens, scored_from=len(tokens) - len(continuation))

    def _params(self, settings: dict[str, Any]) -> SamplingParams:
        """As in transformers, a task's settings go over those of generation_config.json."""
        options = {"temperature": 0, **settings}
        stops, limit, _ = map(options.pop, ("until", "max_gen_toks", "do_sample"))
        if limit >= self.max_length:
            raise RequestError(
                f"max_gen_toks={limit} leaves no room for a prompt within "
                f"max_length={self.max_length}. Lower it, or raise that."
            )
        own = {"max_tokens": limit, "truncate_prompt_tokens": self.max_length - limit}
        stops = [] if self._think_end else list(filter(None, stops))  # Reasoning may hold them.
        return SamplingParams(
            **self._engine.plan.text.sampling_defaults | own | {"stop": stops} | options
        )


def _score(sequence: Sequence) -> tuple[float, bool]:
    if sequence.finish_reason != "length":
        raise JspecError(f"A request failed: {sequence.error}")
    steps = zip(sequence.tokens, sequence.prompt_logprobs or (), strict=True)
    entries = [step[token] for token, step in steps if step]
    return math.fsum(entry.logprob for entry in entries), all(entry.rank == 1 for entry in entries)


if "jspec" not in model_registry:
    register_model("jspec")(JspecLM)
if __name__ == "__main__":
    raise SystemExit(run_command(lambda: cli_evaluate() or 0))
