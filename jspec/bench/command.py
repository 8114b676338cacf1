"""Time plain decoding, speculation and transformers on the same prompts, one request at a time."""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from convert.orbax import MANIFEST
from jspec.bench.agreement import Disagreement, check_agreement
from jspec.bench.bandwidth import measure_read_bandwidth
from jspec.bench.contenders import Contender, Jspec, Run, Transformers
from jspec.bench.edits import EDITS, compare
from jspec.bench.prompts import PROMPTS
from jspec.bench.report import FORMAT_VERSION, format_table, summarise
from jspec.bench.worker import Worker
from jspec.config import EngineConfig
from jspec.config.speculative import SPECULATIVE_KEYWORDS
from jspec.console import notice, progress
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.ngram import NgramDrafter
from jspec.errors import SetupError
from jspec.flags import Parser, engine_keywords, run_command
from jspec.plan import Plan, make_plan
from jspec.prompts import PromptReader, read_prediction

_PLAIN = "jspec plain"
_MAX_TOKENS, _MAX_EDITED_TOKENS = 64, 320


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _bench(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec bench", __doc__)
    help = "prompts to run, cycling through those there are (default: 4)"
    parser.add_argument("--num-prompts", type=int, default=4, metavar="N", help=help)
    help = f"most tokens for each (default: {_MAX_TOKENS}; {_MAX_EDITED_TOKENS} with --predicted)"
    parser.add_argument("--max-tokens", type=int, metavar="N", help=help)
    help = "time edits with the original as the prediction; there is no drafter unless one is named"
    parser.add_argument("--predicted", action="store_true", help=help)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--no-transformers", action="store_true", help="time only jspec")
    parser.add_argument(
        "--larger-pool", action="store_true", help="also time jspec with 8 times as many pages"
    )
    parser.add_engine_flags()
    return parser


def _bench(flags: dict[str, Any]) -> int:
    editing = "predicted" in flags
    flags.setdefault("max_tokens", _MAX_EDITED_TOKENS if editing else _MAX_TOKENS)
    if editing and not {"speculative_config", *SPECULATIVE_KEYWORDS} & flags.keys():
        flags["no_speculation"] = True
    if flags["num_prompts"] < 1 or flags["max_tokens"] < 2:
        raise SetupError("Timing needs at least --num-prompts 1 and --max-tokens 2.")
    if "json" in flags and (flags["json"].is_dir() or not os.access(flags["json"].parent, os.W_OK)):
        raise SetupError(f"Cannot write {flags['json']}. Name a file in a folder that exists.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The contenders share a GPU.

    keywords = {"max_num_seqs": 1, **engine_keywords(flags)}
    plan = make_plan(EngineConfig.from_keywords({"max_model_len": "auto", **keywords}))
    if plan.config.model != keywords["model"]:  # That is a drafter, which has named its target.
        drafter = {"model": keywords["model"], "revision": keywords.pop("revision", None)}
        keywords["speculative_config"] = keywords.get("speculative_config", {}) | drafter
        keywords["model"] = plan.config.model
    if editing and not plan.memory.predicted_drafts:
        raise SetupError(
            "--predicted needs a drafter on a recurrent model. Add --spec-method suffix."
        )
    texts = [edit.prompt for edit in EDITS] if editing else [text for _, text in PROMPTS]
    prompts = [_encode_prompt(plan, texts[i % len(texts)]) for i in range(flags["num_prompts"])]
    edits = zip(prompts, EDITS if editing else [], strict=False)
    predictions = {tuple(prompt): _encode(plan, edit.original) for prompt, edit in edits}
    needed = max(map(len, prompts)) + flags["max_tokens"]
    if needed > plan.memory.max_model_len:
        raise SetupError(
            f"The benchmark needs {needed} tokens of context, and there are "
            f"{plan.memory.max_model_len}. Lower --max-tokens, or raise --max-model-len."
        )
    contenders = _ours({"max_model_len": needed, **keywords}, "larger_pool" in flags, predictions)
    if not flags.get("no_transformers"):
        contenders |= _theirs(plan)

    try:
        report = _race(plan, contenders, prompts, flags["max_tokens"], list(predictions.values()))
    except Disagreement as error:
        print(f"jspec: no timings, because the outputs disagree. {error}", file=sys.stderr)
        return 1
    print(format_table(report))
    if "json" in flags:
        flags["json"].write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _encode_prompt(plan: Plan, text: str) -> list[int]:
    tokenizer = plan.text.tokenizer
    if tokenizer is None:
        return _encode(plan, text)
    reader = PromptReader(tokenizer, sys.maxsize)
    if not tokenizer.chat_template:
        return reader.completion(text).tokens
    return reader.chat([{"role": "user", "content": text}], add_generation_prompt=True).tokens


def _encode(plan: Plan, text: str) -> list[int]:
    if plan.text.tokenizer is None:
        return [byte % plan.target.vocab_size for byte in text.encode()]
    return read_prediction(text, plan.text.tokenizer, sys.maxsize)[0]


def _ours(
    keywords: dict[str, Any], larger_pool: bool, predictions: dict[tuple[int, ...], list[int]]
) -> dict[str, Callable[[], Contender]]:
    setups = {_PLAIN: {**keywords, "speculative_config": None}}
    if "speculative_config" in keywords:
        setups["jspec speculative"] = keywords
    if larger_pool:
        pages = make_plan(EngineConfig.from_keywords(keywords)).memory.layout.num_pages
        setups["jspec, 8x the pages"] = {**keywords, "num_gpu_blocks_override": 8 * pages}
    contenders: dict[str, Callable[[], Contender]] = {
        name: functools.partial(Jspec, setup) for name, setup in setups.items()
    }
    if predictions:
        contenders["jspec predicted"] = functools.partial(Jspec, keywords, predictions)
    return contenders


def _theirs(plan: Plan) -> dict[str, Callable[[], Contender]]:
    checkpoint, drafter = plan.weights.checkpoint, plan.drafting
    if checkpoint is None or plan.weights.quantization or checkpoint.repository.has(MANIFEST):
        notice("transformers is left out: it cannot share random, quantised or converted weights.")
        return {}
    if importlib.util.find_spec("torch") is None:
        notice("transformers is left out: it needs torch. Run `pip install torch` to include it.")
        return {}
    make = functools.partial(
        Transformers,
        str(checkpoint.repository.folder),
        str(plan.place.dtype),
        "cuda" if plan.hardware.platform == "gpu" else "cpu",
        sorted(plan.text.end_tokens),
    )
    contenders: dict[str, Callable[[], Contender]] = {"transformers plain": make}
    if type(drafter.drafter) is DraftModel and drafter.weights and drafter.weights.checkpoint:
        folder = str(drafter.weights.checkpoint.repository.folder)
        contenders["transformers assisted"] = functools.partial(make, assistant=folder)
    elif isinstance(drafter.drafter, NgramDrafter):
        drafts = plan.settings.num_drafts
        contenders["transformers lookup"] = functools.partial(make, lookup_tokens=drafts)
    return contenders


def _race(
    plan: Plan,
    contenders: dict[str, Callable[[], Contender]],
    prompts: list[list[int]],
    max_tokens: int,
    predictions: list[list[int]],
) -> dict[str, Any]:
    with Worker() as worker:
        bandwidth = worker.evaluate(measure_read_bandwidth)

    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker()) for name in contenders}
        for name in progress("Warming up", iterable=contenders):
            workers[name].create(contenders[name])
            workers[name].call("warm_up", prompts[: len(PROMPTS)])

        # All take each prompt in turn, so that a slow spell of the machine is shared.
        runs: dict[str, list[Run]] = {name: [] for name in workers}
        turns = [(prompt, name) for prompt in prompts for name in workers]
        for prompt, name in progress("Timing", iterable=turns):
            runs[name].append(workers[name].call("run", prompt, max_tokens))
        results = {n: summarise(runs[n], w.call("memory"), bandwidth) for n, w in workers.items()}

        judge = functools.partial(workers[_PLAIN].call, "next_logprobs")
        for name, figures in results.items():
            figures["identical_outputs"] = sum(
                check_agreement(name, prompt, plain.tokens, run.tokens, plan.place.dtype, judge)
                for prompt, plain, run in zip(prompts, runs[_PLAIN], runs[name], strict=True)
            )

    answers = zip(EDITS, predictions, runs[_PLAIN], strict=False)
    edits = [{"name": edit.name, **compare(guess, run.tokens)} for edit, guess, run in answers]
    return {
        "format_version": FORMAT_VERSION,
        "model": plan.config.model,
        "drafter": plan.drafting.description,
        "num_speculative_tokens": plan.settings.num_drafts,
        "synthetic": plan.weights.checkpoint is None,
        "device": plan.hardware.device.device_kind,
        "dtype": str(plan.place.dtype),
        "kernels": plan.settings.kernels,
        "jax": jax.__version__,
        "read_bandwidth": bandwidth,
        "runs": len(prompts),
        "max_tokens": max_tokens,
        "results": results,
        **({"edits": edits, "predicted_drafts": plan.memory.predicted_drafts} if edits else {}),
    }
