"""Print prompts to try `jspec train` on, one a line: made-up requests, crossed with topics."""

import itertools
import random

_COUNT = 1200
_TOPICS = """volcanoes; the Roman Empire; photosynthesis; black holes; inflation; jazz; chess;
    vaccines; the internet; electric cars; recycling; coffee; marathon training; the Moon; bees;
    democracy; machine learning; earthquakes; the printing press; meditation; coral reefs; taxes;
    gardening; ancient Egypt; solar power; the human heart; photography; bread baking; whales;
    climate change; public speaking; DNA; the stock market; remote work; Shakespeare; rainforests;
    learning a language; cybersecurity; the Olympic Games; dinosaurs; gravity; friendship; rivers;
    video games; architecture; antibiotics; the French Revolution; saving money; camping; robots;
    the piano; job interviews; glaciers; social media; dogs; libraries; nutrition; air travel;
    painting; time management; the water cycle; databases; football; Japan; Brazil; trains;
    magnets; poetry; starting a business; memory; deserts; electricity; teamwork; cats; bridges;
    the Renaissance; farming; hurricanes; cloud computing; yoga; birds; elections; tea; stress;
    sleep"""
_REQUESTS = """Explain {} in simple terms.; Write a short story that involves {}.; List five facts
    about {}.; Why should anyone care about {}?; Write an email inviting a colleague to a talk on
    {}.; What do people often get wrong about {}?; Give a beginner some advice on {}.; Write a poem
    about {}.; What is the history of {}?; Outline a lesson on {}.; What are the good and bad sides
    of {}?; Write three quiz questions on {}, with answers.; How might {} change in the future?;
    Summarise {} in one paragraph.; I have to give a talk on {}. Where do I start?; Write a dialogue
    between two students about {}."""
_TASKS = """reverses a string; checks whether a number is prime; counts the words in a file; finds
    the largest item in a list; computes a factorial; removes duplicates from a list; parses a date;
    converts Celsius to Fahrenheit; searches a sorted array; checks for a palindrome; sums the
    digits of a number; flattens a nested list; validates an email address; transposes a matrix;
    shuffles a deck of cards; finds the median; counts vowels; prints the Fibonacci numbers"""
_LANGUAGES = "Python; JavaScript; Java; C++; Go"
_CODING = "Write a {} function that {}.; Show me {} code that {}, and explain it."
_SUMS = """Tom has {} marbles and buys {} more. How many has he now?; A box holds {} pens. How many
    are in {} boxes?; A shirt costs ${} and is {}% off. What is its price?; A field is {} m long and
    {} m wide. What is its area?; Solve x + {} = {}, step by step."""


def _items(text: str) -> list[str]:
    return " ".join(text.split()).split("; ")


def training_prompts() -> list[str]:
    chance = random.Random(0)
    numbers = [(chance.randint(11, 99), chance.randint(2, 60)) for _ in range(20)]
    prompts = [
        *(form.format(topic) for form in _items(_REQUESTS) for topic in _items(_TOPICS)),
        *(
            form.format(*task)
            for form in _items(_CODING)
            for task in itertools.product(_items(_LANGUAGES), _items(_TASKS))
        ),
        *(form.format(*pair) for form in _items(_SUMS) for pair in numbers),
    ]
    chance.shuffle(prompts)
    return prompts


if __name__ == "__main__":
    print("\n".join(training_prompts()[:_COUNT]))
