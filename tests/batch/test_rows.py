"""Input as people save it."""

import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from jspec import RequestError, SetupError
from jspec.batch import rows
from jspec.batch.source import open_source
from jspec.batch.survey import survey

CLEAN = [
    {"id": "007", "prompt": 'a, "b";\nç', "temperature": 0.5, "max_tokens": 3},
    {"id": "x", "prompt": "12"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
CSV = 'id,prompt,temperature,max_tokens\n007,"a, ""b"";\nç",0.5,3\nx,12,,\n'
SAVED = {
    "clean": lambda text: text,
    "a byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n{text}\n \n",
    "no final newline": lambda text: text.rstrip(),
    "capitals": lambda text: text.replace("prompt", "Prompt").replace("max_t", "Max T"),
}


@pytest.fixture
def read(tmp_path):
    def rows_of(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with open_source(str(tmp_path / name), None) as source:
            survey(source)
            return [
                (r.line, str(r.content)) if isinstance(r.content, RequestError) else r.content
                for r in source.rows()
            ]

    return rows_of


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.CSV", CSV)])
def test_ways_of_saving(read, name, text, saved):
    assert read(name, SAVED[saved](text)) == CLEAN


def test_other_delimiters_and_containers(read, monkeypatch):
    assert (
        read(
            "a.csv",
            'sep=;\nID;Prompt ;temperature;max_tokens;\n007;"a, ""b"";\nç";0,5;3.0\n;;\nx;12',
        )
        == CLEAN
    )
    assert read("a.tsv", "prompt\tstop\tignore_eos\na,b\t1\tTRUE") == [
        {"prompt": "a,b", "stop": "1", "ignore_eos": True}
    ]
    assert read("a.csv", 'prompt\na, b\n"c; d"') == [{"prompt": "a, b"}, {"prompt": "c; d"}]
    assert read("a.csv", 'id, prompt\n1, "a, b"') == [{"id": "1", "prompt": "a, b"}]
    assert read("a.txt", "\ufeffa\u2028b\r\n\r\nc") == [{"prompt": "a\u2028b"}, {"prompt": "c"}]
    assert read("a.jsonl.gz", gzip.compress(JSONL.encode())) == CLEAN
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(CLEAN), file := io.BytesIO())
    assert read("a.parquet", file.getvalue()) == CLEAN
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JSONL.encode())))
    with open_source("-", None) as source:
        assert [row.content for row in source.rows()] == CLEAN


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", b"{", "not valid JSON"),
        ("a.jsonl", b"3", "not an object"),
        ("a.jsonl", b'{"prompt": "\xe7"}', "not UTF-8"),
        ("a.jsonl", b"x" * 250, "over 100 characters"),
        ("a.csv", b"1,a,b", "more cells"),
        ("a.csv", b'1,"a"b', "not valid CSV"),
        ("a.csv", b"1,\xe7", "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_and_the_next_is_read(read, monkeypatch, name, bad, message):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 100)
    around = (b"id,prompt\n", b"\n,z") if name == "a.csv" else (b"\n", b'\n{"prompt": "z"}')
    (line, error), good = read(name, bad.join(around))
    assert (line, good) == (2, {"prompt": "z"}) and message in error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,question\n1,a", "names no prompt"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n3,c', "quote opens on line 2"),
        ("a.json", json.dumps(CLEAN, indent=1), "one JSON list"),
        ("a.jsonl", '{"text": "a"}', r"Line 1: It has \['text'\]"),
        ("a.tsv", 'id\tprompt\n1\t"a\n2\tb 5"', "takes in the rows"),
        ("a.parquet", "prompt", "not whole Parquet"),
        ("a.txt", "\n", "no rows"),
        ("a.xlsx", "", "--input-format"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(read, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(name, content)
