"""What a drafter gains by learning while it serves: `python -m jspec.bench.learning --help`.

The prompts ask for SQL, which those of `jspec.bench.training_prompts` never do. The held-out ones
are about tables that no served prompt names.
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterator

from jspec import LLM, SamplingParams
from jspec.llm import engine_of

_TABLES = """customers orders products employees invoices flights students books patients payments
    shipments suppliers tickets movies songs hotels bookings cars courses teachers projects tasks
    players teams stores articles comments accounts loans devices sensors events recipes
    museums trains farms doctors albums visitors contracts warehouses messages drivers ships"""
_COLUMNS = "price rating quantity age salary score weight duration amount size year cost"
_GROUPS = "country city category status region department type owner"
_TASKS = """finds the {table} with the highest {column}; gives the average {column} of the {table}
    in each {group}; counts the {table} whose {column} is above {number}; lists the top {number}
    {table} by {column}; deletes the {table} that have no {group}; raises the {column} of all
    {table} by {number} percent; creates a table of {table} with a {column} and a {group}; finds
    each {group} that has more than {number} {table}"""
_FORMS = "Write a SQL query that {}.", "I need a SQL statement that {}.", "Show SQL that {}."
_HELD_OUT_TABLES = 8


def sql_prompts(tables: list[str]) -> Iterator[list[dict[str, str]]]:
    chance, tasks = random.Random(0), " ".join(_TASKS.split()).split("; ")
    for task in itertools.cycle(tasks):
        column, group = (chance.choice(words.split()) for words in (_COLUMNS, _GROUPS))
        words = {"table": chance.choice(tables), "number": chance.randint(2, 50)}
        text = chance.choice(_FORMS).format(task.format(column=column, group=group, **words))
        yield [{"role": "user", "content": text}]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--spec-model", required=True, help="a drafter that can learn")
    parser.add_argument("--spec-tokens", type=int)
    parser.add_argument("--spec-learning-share", type=float, default=0.2, help="default: 0.2")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--minutes", type=float, default=30, help="of serving (default: 30)")
    parser.add_argument("--held-out", type=int, default=32, help="prompts (default: 32)")
    parser.add_argument("--max-num-seqs", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--output", required=True, help="a new folder, for the drafter afterwards")
    return parser


def main(argv: list[str] | None = None) -> None:
    given = _parser().parse_args(argv)
    tables, params = _TABLES.split(), SamplingParams(temperature=0, max_tokens=given.max_tokens)
    held_out = list(itertools.islice(sql_prompts(tables[-_HELD_OUT_TABLES:]), given.held_out))
    served = sql_prompts(tables[:-_HELD_OUT_TABLES])

    def start(drafter: str, **keys: object) -> LLM:
        keys |= {"model": drafter, "num_speculative_tokens": given.spec_tokens}
        sizes = {"max_num_seqs": given.max_num_seqs, "max_model_len": 256 + given.max_tokens}
        return LLM(given.model, dtype=given.dtype, speculative_config=keys, **sizes)

    def measure(when: str, drafter: str) -> tuple[float, list[list[int]]]:
        """In an engine that always drafts, and does not learn."""
        with start(drafter, adaptive=False) as llm:
            results = llm.chat(held_out, params, use_tqdm=False)
        total = results.speculation
        found = 1 + total.accepted / (total.rounds - len(held_out))  # Prefill gives a token too.
        print(
            f"{when}: {found:.3f} tokens per round on {len(held_out)} held-out prompts", flush=True
        )
        return found, [list(result.outputs[0].token_ids) for result in results]

    learning = {"learning_share": given.spec_learning_share, "learning_folder": given.output}
    with start(given.spec_model, **learning) as llm:
        learner, began, tokens = engine_of(llm).learner, time.monotonic(), 0
        assert learner is not None
        tally = learner.tally
        while (seconds := time.monotonic() - began) < 60 * given.minutes:
            wave = list(itertools.islice(served, 2 * given.max_num_seqs))
            results = llm.chat(wave, params, use_tqdm=False)
            tokens += sum(len(result.outputs[0].token_ids) for result in results)
            print(
                f"{(time.monotonic() - began) / 60:.1f} min: {tokens:,} tokens served, lately "
                f"{results.speculation.tokens_per_round:.2f} a round; {tally.steps:,} steps "
                f"on {tally.tokens:,} tokens, loss {tally.loss:.2f}",
                flush=True,
            )
        print(
            f"Learning took {learner.time.spent / seconds:.2%} of {seconds / 60:.1f} minutes, and "
            f"was allowed {given.spec_learning_share:.2%}"
        )
        llm.save_drafter(given.output)
    (before, answers), (after, again) = (
        measure("Before", given.spec_model),
        measure("After", given.output),
    )
    same = sum(a == b for a, b in zip(answers, again, strict=True))
    print(f"Gain: {after / before - 1:+.1%}. Equal answers: {same} of {len(held_out)}")


if __name__ == "__main__":
    main()
