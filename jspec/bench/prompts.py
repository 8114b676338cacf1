"""The benchmark's prompts. Kinds alternate, so any first few are a fair mix."""

PROMPTS = [
    ("chat", "Why do leaves change colour in autumn? Explain it to a curious ten-year-old."),
    (
        "code",
        "Write a Python function that merges two sorted lists into one sorted list, without "
        "calling sort.",
    ),
    (
        "arithmetic",
        "A bakery packs 12 rolls to a tray and bakes 17 trays. It sells 149 rolls before noon. "
        "How many are left? Work it out step by step.",
    ),
    (
        "editing",
        "Correct the spelling in this note, and give back the whole note:\n\nThe commitee will "
        "meet on Wensday to discuss next year's budjet. Please bring your recipts, and let me "
        "know tommorow if you can not attend. Lunch will be provided in the libary afterwards.",
    ),
    ("chat", "I have a free weekend and a bicycle. Suggest three things to do, with reasons."),
    (
        "code",
        "Write an SQL query that lists the five customers who spent most last month, given the "
        "tables customers(id, name) and orders(customer_id, total, placed_at). Then explain it.",
    ),
    (
        "arithmetic",
        "A train covers 210 km in 2.5 hours, then 90 km in 1.5 hours. What is its average speed "
        "over the whole journey? Show each step.",
    ),
    (
        "editing",
        "Rename the variable x to total in this code, and give back all of it:\n\n"
        "def average(values):\n    x = 0\n    for value in values:\n        x += value\n"
        "    if not values:\n        return None\n    return x / len(values)",
    ),
]
