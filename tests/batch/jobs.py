"""Writes a job's input, and reads what it leaves."""

import json

import fsspec

ROWS = [{"id": f"r{n}", "prompt": f"abc {n % 9}", "max_tokens": 4 + n % 9} for n in range(30)]


def write(path, rows):
    path.write_text(
        "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
    )


def results(name):
    with fsspec.open(str(name)) as file:
        return [json.loads(line) for line in file]


def texts(*names):
    return sorted((row["id"], row["text"]) for name in names for row in results(name))


def seed_of(name):
    system, path = fsspec.url_to_fs(f"{name}.job.json")
    return str(json.loads(system.cat_file(path))["seed"])
