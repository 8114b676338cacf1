"""Answer prompts. A single answer streams. Text goes to stdout; progress and speed go to stderr."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from jspec.api.config.options import field_names
from jspec.api.outputs import ChoiceOutput, RequestOutput
from jspec.api.sampling_params import SamplingParams
from jspec.cli.batch import BATCH_FLAGS, add_batch_flags, run_batch
from jspec.cli.flags import Parser, engine_keywords, fresh_seed, run_command
from jspec.engine.choices import check_choices
from jspec.llm import LLM
from jspec.loader.hf import keep_torch_out
from jspec.plan.dry_run import dry_run
from jspec.utils.console import notice
from jspec.utils.errors import RequestError, SetupError


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _generate(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec generate", __doc__)
    parser.add_argument("prompts", nargs="*", default=[], help="default: read one from stdin")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    help = "give the probability of each of these answers, and generate nothing"
    parser.add_argument("--choices", nargs="+", action="extend", metavar="TEXT", help=help)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and load nothing")
    parser.add_argument(
        "--hardware", metavar="16xH100", help="with --dry-run: plan for this, from configs alone"
    )
    skip = "seed", "prediction", "detokenize", "output_kind"
    parser.add_fields("sampling", SamplingParams, skip).add_argument(
        "--prediction",
        metavar="TEXT",
        help='what the answer will resemble, which makes it faster: --prediction "$(cat FILE)"',
    )
    add_batch_flags(parser)
    parser.add_engine_flags()
    return parser


def _generate(flags: dict[str, Any]) -> int:
    keywords = engine_keywords(flags)
    sampling = {name: flags[name] for name in field_names(SamplingParams) & flags.keys()}
    choices = check_choices(flags["choices"]) if "choices" in flags else []
    if choices and (stray := sorted(sampling.keys() - {"seed"})):
        raise RequestError(
            f"--choices are scored, not sampled. Drop --{stray[0].replace('_', '-')}."
        )
    sampling.setdefault("max_tokens", None)
    samples = SamplingParams(**sampling).n  # Also refuses bad options before anything loads.
    if flags.get("raw") and "system" in flags:
        raise RequestError("--system needs the chat template. Drop it, or drop --raw.")
    sequences = max(len(flags["prompts"]), 1) * (len(choices) or samples)
    if "hardware" in flags:
        if not flags.get("dry_run"):
            raise SetupError("--hardware describes devices to plan for. Add --dry-run.")
        print(dry_run(hardware=flags["hardware"], **keywords))
        return 0
    if "input" not in flags:
        if stray := sorted(BATCH_FLAGS & flags.keys()):
            raise SetupError(f"--{stray[0].replace('_', '-')} is for batch jobs. Add --input.")
        keywords = {"max_num_seqs": min(sequences, 32), "disable_log_stats": False} | keywords
    elif flags["prompts"]:
        raise SetupError("--input contradicts the prompts on the command line. Give one.")
    if flags.get("dry_run"):
        print(dry_run(**keywords))
        return 0
    if "input" in flags:
        return run_batch(flags, keywords)

    texts = flags["prompts"] or [_read_stdin()]
    if not any(texts):
        raise RequestError('There is no prompt. Try: jspec generate "Why is the sky blue?"')
    keywords.setdefault("seed", fresh_seed())
    with LLM(**keywords) as llm:
        defaults = llm.get_default_sampling_params()
        params = dataclasses.replace(defaults, **sampling)
        prompts = _prompts(llm, texts, flags)
        if choices:
            return _print_choices(llm.choose(prompts, choices))
        if sequences == 1:
            return _print(llm.stream(prompts, params, use_tqdm=True))
        return _print((llm.generate if prompts is texts else llm.chat)(prompts, params))


def _read_stdin() -> str:
    try:
        return "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeError as error:
        raise RequestError(f"The prompt on stdin is not UTF-8 ({error}). Convert it.") from error


def _prompts(llm: LLM, texts: list[str], flags: dict[str, Any]) -> list[Any]:
    if flags.get("raw"):
        return texts
    if not llm.get_tokenizer().chat_template and "system" not in flags:
        notice("This model has no chat template, so the prompt is completed as it is (--raw).")
        return texts
    system = [{"role": "system", "content": flags["system"]}] if "system" in flags else []
    return [[*system, {"role": "user", "content": text}] for text in texts]


def _print(results: Iterable[RequestOutput]) -> int:
    status = 0
    for result in results:
        for output in result.outputs:
            print(output.text, end="\n" if output.finish_reason else "", flush=True)
        if result.error:
            print(f"jspec: prompt {result.request_id} failed: {result.error}", file=sys.stderr)
            status = 1
    return status


def _print_choices(outputs: list[ChoiceOutput]) -> int:
    for number, output in enumerate(outputs):
        print(json.dumps(output.probabilities, ensure_ascii=False))
        if output.error:
            print(f"jspec: prompt {number} failed: {output.error}", file=sys.stderr)
    return int(any(output.error for output in outputs))


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(main())
