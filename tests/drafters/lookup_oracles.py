"""Lookup restated in plain Python, and the rounds that it should lead to."""

import itertools

DEPTH = 24


def common(a, b):
    """How many tokens two iterables start with alike."""
    return sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(a, b, strict=False)))


def suffix_drafts(text, responses, count, shortest=1, depth=DEPTH):
    best, drafts = shortest, []
    for source in [*responses, text]:  # Later sources and places win ties.
        for place in range(1, len(source)):
            size = common(reversed(source[max(place - depth, 0) : place]), reversed(text))
            if size >= best:
                following = itertools.cycle(source[place:]) if source is text else source[place:]
                best, drafts = size, list(itertools.islice(following, count))
    return drafts


def newest(responses, capacity, most):
    """What a corpus keeps. Each response takes one entry more than it has tokens."""
    kept = [response[: capacity - 1] for response in responses][-most:]
    while sum(len(response) + 1 for response in kept) > capacity:
        kept.pop(0)
    return kept


class Follower:
    """One row's place in its prediction."""

    def __init__(self, prediction, cursor=0):
        self.prediction, self.cursor = prediction, cursor

    def drafts(self, output, count):
        """Also notes whether they are `sure`."""
        padded = [None] * DEPTH + self.prediction
        ending = ([None] * DEPTH + output)[-DEPTH:]

        def judge(place):
            size = common(reversed(padded[place : place + DEPTH]), reversed(ending))
            distance = place - self.cursor if place >= self.cursor else 4 * (self.cursor - place)
            return size > 0, 4 * size - distance.bit_length(), -distance, place, size

        _, evidence, _, self.place, self.size = max(map(judge, range(len(self.prediction))))
        if not self.size and ending[-2] == padded[DEPTH + self.cursor - 1]:
            self.place += 1
        self.sure = evidence >= 8
        return self.prediction[self.place : self.place + count]

    def commit(self, tokens):
        start = self.place - self.size
        end = self.place + common(tokens, self.prediction[self.place :])
        if end - start >= DEPTH or end - start > max(start - self.cursor, self.cursor - end):
            self.cursor = end


def rounds_of(answer, propose, commit=lambda tokens: None):
    """The rounds, drafts and acceptances with which `propose(output)` arrives at `answer`."""
    done, rounds, drafted = 1, 1, 0  # The first token comes from prefill.
    while done < len(answer):
        drafts = propose(answer[:done])[: len(answer) - done - 1]
        step = common(drafts, answer[done:]) + 1
        commit(answer[done : done + step])
        done, rounds, drafted = done + step, rounds + 1, drafted + len(drafts)
    return rounds, drafted, done - rounds


def predicted_rounds(answer, prediction, count):
    follower = Follower(prediction)
    return rounds_of(answer, lambda output: follower.drafts(output, count), follower.commit)


def counts(output):
    return output.speculation.rounds, output.speculation.drafted, output.speculation.accepted


def edited(answer):
    """A prediction from which `answer` differs by a replacement, an insertion and a deletion."""
    return [*answer[:7], 1, *answer[8:15], *answer[18:26], 1, 1, 1, 1, *answer[26:]]
