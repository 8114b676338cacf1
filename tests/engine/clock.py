"""A made-up clock for an engine."""

from jspec.decode.burst import burst
from tests import tiny


def with_clock(llm, cost):
    """A round takes `cost(drafts, length)` seconds. Gives the list of each round's drafts."""
    llm.warm_up(tiny.params())
    runner, now, lengths = tiny.engine(llm).runner, [0.0], []
    call = runner._call

    def timed(program, inputs):
        outputs = call(program, inputs)
        if program.function is burst and not (inputs[1] and inputs[1].counts.any()):
            drafts, rounds = program.settings.num_drafts, int(outputs.rounds.counts.any(1).sum())
            now[0] += rounds * cost(drafts, inputs[0].lengths[0])
            lengths.extend([drafts] * rounds)
        return outputs

    runner._call, runner.clock, tiny.engine(llm).stepper.overlap = timed, lambda: now[0], False
    return lengths
