"""Writes what the device returned into the sequences."""

from dataclasses import replace

import numpy as np

from jspec.api.outputs import DraftTree, Logprob, count_rounds
from jspec.decode.burst import BurstOutput
from jspec.decode.round import Round, TreeReport
from jspec.engine.acceptance_monitor import AcceptanceMonitor
from jspec.loader.tokenizer import Tokenizer
from jspec.sampling.logprobs import Logprobs
from jspec.scheduler.batch import Batch, PrefillChunk
from jspec.scheduler.sequence import Sequence
from jspec.text.spelling import spelling_of

_NOT_FINITE = (
    "The target's logits were NaN or infinite. In float16 this is usually overflow: "
    'set dtype to "bfloat16" or "float32".'
)


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer | None, monitor: AcceptanceMonitor) -> None:
        self._tokenizer, self._monitor = tokenizer, monitor

    def record(self, batch: Batch, output: BurstOutput) -> None:
        rows = batch.rows
        self._prefill(batch.chunks, output.rounds.prompt_logprobs)
        self._decode(rows, output.rounds)
        for sequence, cursor in zip(rows, output.cursors.tolist(), strict=False):
            sequence.cursor = cursor

    def _prefill(self, chunks: list[PrefillChunk], logprobs: Logprobs | None) -> None:
        for row, (sequence, start, size) in enumerate(chunks):
            # A prompt's last token is counted with the token that it yields.
            sequence.num_computed_tokens = min(start + size, len(sequence.tokens) - 1)
            known = sequence.prompt_logprobs
            if known is None or logprobs is None:
                continue
            # After a preemption, some are known already, and the rest of the chunk may be output.
            for position in range(len(known), min(start + size + 1, sequence.prompt_length)):
                at, count = (row, position - start - 1), sequence.params.prompt_logprobs
                known.append(
                    self._entry(sequence.tokens[position], logprobs, at, count, sequence, position)
                )

    def _decode(self, sequences: list[Sequence], outputs: Round) -> None:
        """Tokens after a stop string or a cancellation, unknown to the device, are dropped."""
        tokens, counts, drafted, failed = (np.swapaxes(a, 0, 1).tolist() for a in outputs[:4])
        for row, sequence in enumerate(sequences):
            rounds = []
            for step, count in enumerate(counts[row]):
                before = len(sequence.tokens)
                for index, token in enumerate(tokens[row][step][:count]):
                    if not sequence.finished:
                        at, best = (step, row, index), sequence.params.logprobs
                        sequence.append(
                            token,
                            self._entry(
                                token, outputs.logprobs, at, best, sequence, len(sequence.tokens)
                            ),
                        )
                if taken := len(sequence.tokens) - before:
                    rounds.append((drafted[row][step], taken - 1))
                    sequence.from_drafter[-taken:-1] = [True] * (taken - 1)
                if failed[row][step] and not sequence.finished:
                    sequence.fail(_failure(sequence))
            speculation = count_rounds(rounds)
            if outputs.tree and speculation.drafted:
                accepted = [count for _, count in rounds]
                self._keep_best_tree(sequence, outputs.tree, row, accepted)
                on_trunk = outputs.tree.trunk_accepted[: len(rounds), row]
                branched = int(np.less(on_trunk, accepted).sum())
                trees = speculation.drafted_by_position[0]
                speculation = replace(speculation, trees=trees, branched=branched)
            sequence.speculation += speculation
            if not sequence.prediction:  # A poor one is no fault of the drafter's.
                self._monitor.add(speculation)

    def _keep_best_tree(
        self, sequence: Sequence, trees: TreeReport, row: int, accepted: list[int]
    ) -> None:
        step = accepted.index(most := max(accepted))
        if sequence.tree is None or most > len(sequence.tree.accepted):
            tokens, parents, size, path, *_ = (np.asarray(a)[step, row].tolist() for a in trees)
            tokens, tokenizer = tokens[:size], self._tokenizer
            spell = str if tokenizer is None else lambda token: tokenizer.decode([token])
            sequence.tree = DraftTree(tokens, parents[:size], path[:most], [*map(spell, tokens)])

    def _entry(
        self,
        token: int,
        logprobs: Logprobs | None,
        at: tuple[int, ...],
        count: int | None,
        sequence: Sequence,
        position: int,
    ) -> dict[int, Logprob] | None:
        """The chosen token, and the `count` most likely."""
        if logprobs is None or count is None:
            return None
        chosen, rank, lse = (array[at].item() for array in logprobs[:3])
        top, top_tokens = (array[at][:count].tolist() for array in logprobs[3:])
        shift = lse if sequence.reports_logits else 0
        ranked = {token: (chosen + shift, rank)}
        ranked |= {other: (top[i] + shift, i + 1) for i, other in enumerate(top_tokens)}
        if self._tokenizer is None or not sequence.params.detokenize:
            return {other: Logprob(*values, None) for other, values in ranked.items()}
        spelling, is_last = spelling_of(self._tokenizer), position + 1 == sequence.max_length
        first = sequence.prompt_length * (position >= sequence.prompt_length)
        begun = spelling.unfinished(sequence.tokens[max(position - 3, first) : position])
        return {
            other: Logprob(*values, spelling.text(other, begun, is_last=is_last))
            for other, values in ranked.items()
        }


def _failure(sequence: Sequence) -> str:
    """The device does not say which of the two causes it was."""
    if sequence.grammar and sequence.grammar.problem:
        return (
            f"Cannot follow structured_outputs ({sequence.grammar.problem}). Simplify the request."
        )
    options = {
        "structured_outputs": sequence.grammar,
        "allowed_token_ids": sequence.params.allowed_token_ids,
        "bad_words": sequence.params.bad_words,
        "logit_bias": sequence.params.logit_bias,
        "logits_processors": sequence.arguments,
    }
    if not (named := ", ".join(name for name, value in options.items() if value)):
        return _NOT_FINITE
    cause = f"After {named}, no token was left with a finite logit. Rule out fewer."
    return f"{cause} Or else: {_NOT_FINITE}"
