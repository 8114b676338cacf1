"""The editing benchmark: texts with a small change to make, and how much an answer changed."""

import difflib
from typing import NamedTuple


class Edit(NamedTuple):
    name: str
    request: str
    original: str
    """Both part of the prompt, and the prediction."""

    @property
    def prompt(self) -> str:
        return f"{self.original}\n\n{self.request}"


def compare(prediction: list[int], answer: list[int]) -> dict[str, int]:
    """The difference as a diff would show it. A replaced token is one deleted and one inserted."""
    matcher = difflib.SequenceMatcher(None, prediction, answer, autojunk=False)
    kept = sum(block.size for block in matcher.get_matching_blocks())
    return {
        "prediction_tokens": len(prediction),
        "answer_tokens": len(answer),
        "kept": kept,
        "inserted": len(answer) - kept,
        "deleted": len(prediction) - kept,
        "places": sum(kind != "equal" for kind, *_ in matcher.get_opcodes()),
    }


_INVENTORY = '''\
class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self):
        self.stock = {}

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.stock[name] = self.stock.get(name, 0) + quantity

    def remove(self, name, quantity):
        if self.stock.get(name, 0) < quantity:
            raise ValueError("not enough in stock")
        self.stock[name] -= quantity
        if self.stock[name] == 0:
            del self.stock[name]

    def total(self):
        return sum(self.stock.values())

    def report(self):
        for name in sorted(self.stock):
            print(f"{name}: {self.stock[name]}")'''

_LETTER = """\
Dear residents,

The water supply to the building will be turned off on Tuesday from nine in the morning until \
about three in the afternoon, while the main pump is replaced. Please fill a few bottles the night \
before, and do not start a washing machine or a dishwasher that morning.

The engineers will need to enter each flat for about ten minutes to check the pressure. If you \
will not be at home on Tuesday, please leave a key with Mr Harris at the front desk.

When the supply returns, the water may look cloudy for a short time. This is harmless, and it will \
clear if you let the cold tap run. If you notice a leak, tell Mr Harris at once.

Thank you for your patience,
The building committee"""

_SCORES = """\
import csv


def load_scores(path):
    print("DEBUG: opening", path)
    scores = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            print("DEBUG: row", row)
            scores.setdefault(row["student"], []).append(float(row["score"]))
    return scores


def best_student(scores):
    averages = {}
    for student, values in scores.items():
        averages[student] = sum(values) / len(values)
    print("DEBUG: averages", averages)
    return max(averages, key=averages.get)


def main():
    scores = load_scores("scores.csv")
    print("The best student is", best_student(scores))


if __name__ == "__main__":
    main()"""

_NOTES = """\
The team met on Monday to review the launch of the new website. Traffic has doubled since the \
launch, but many visitors leave before they recieve a confirmation of their order. Maria thinks \
that the payment page is too slow, and she will measure it this week.

The budget for advertising is nearly spent. We agreed that it is not neccessary to ask for more \
until the payment page is fixed. Tom will write a seperate report on which campaigns brought in \
the most customers.

Support has had fewer complaints than we expected. Most of them are about delivery times, which \
are definately longer in the north. Priya will talk to the courier tommorow and report back at \
our next meeting, which is on the first Monday of next month."""

EDITS = [
    Edit(
        "rename in code",
        "Rename the attribute stock to items in the code above. Reply with the whole code only.",
        _INVENTORY,
    ),
    Edit(
        "change facts in prose",
        "Rewrite the letter above with Friday in place of Tuesday, and Mrs Okafor in place of Mr "
        "Harris. Change nothing else, and reply with the whole letter only.",
        _LETTER,
    ),
    Edit(
        "delete lines of code",
        "Remove the three DEBUG print lines from the code above. Reply with the whole code only.",
        _SCORES,
    ),
    Edit(
        "correct spelling",
        "Correct the spelling mistakes in the text above. Change nothing else, and reply with the "
        "whole text only.",
        _NOTES,
    ),
]
