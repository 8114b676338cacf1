"""Input as people save it."""

import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from jspec import RequestError, SetupError
from jspec.batch.survey import survey
from jspec.data import formats
from jspec.data.rows import read_prompt
from jspec.data.source import open_source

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
    ("name", "text", "expected"),
    [
        ("a.txt", "  a\t \n\ufeff\tb", [{"prompt": "  a\t "}, {"prompt": "\tb"}]),
        ("a.csv", 'prompt,stop\n a ,"\n"', [{"prompt": " a ", "stop": "\n"}]),
        ("a.csv", 'prompt,stop\na," "\nb, ', [{"prompt": "a", "stop": " "}, {"prompt": "b"}]),
        ("a.csv", "prompt,stop\nnull,[1]", [{"prompt": "null", "stop": "[1]"}]),
        ("a.csv", 'prompt,stop\na,"[""\\n""]"', [{"prompt": "a", "stop": ["\n"]}]),
        ("a.csv", "prompt,system,input\na,1,[2]", [{"prompt": "a", "system": "1", "input": "[2]"}]),
    ],
)
def test_text_stays_as_written(read, name, text, expected):
    assert read(name, text) == expected


def test_files_that_were_joined_or_that_pandas_wrote(read):
    assert read("a.jsonl", f"\ufeff{JSONL}" * 2) == CLEAN * 2
    assert read("a.json", json.dumps(CLEAN, indent=1)) == CLEAN
    for name, text in (
        ("a.jsonl", '{"prompt": "a", "max_tokens": 30.0, "seed": null}'),
        ("a.csv", "prompt;max_tokens;seed\na;30,0;"),
    ):
        assert repr(read(name, text)) == repr([{"prompt": "a", "max_tokens": 30}])


def test_a_rows_fields_make_one_prompt():
    system, user = {"role": "system", "content": "s"}, {"role": "user", "content": "a\n\nb"}
    assert read_prompt({"prompt": "a", "input": "", "system": ""}) == {"prompt": "a"}
    assert read_prompt({"prompt": "a", "input": "b", "system": "s"}) == {"messages": [system, user]}
    assert read_prompt({"messages": [system, user], "system": "s"}) == {"messages": [system, user]}
    shared = {"conversations": [{"from": "human", "value": "a\n\nb"}], "tools": '[{"name": "t"}]'}
    assert read_prompt(shared) == {"messages": [user], "tools": [{"name": "t"}]}
    for row in {"messages": [user], "input": "b"}, {"prompt_token_ids": [1], "system": "s"}:
        with pytest.raises(RequestError, match="Rename that field"):
            read_prompt(row)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", b"{", "not valid JSON"),
        ("a.jsonl", b"3", "not an object"),
        ("a.jsonl", b"x" * 250, "over 100 characters"),
        ("a.csv", b"1,a,b", "more cells"),
        ("a.csv", b'1,"a"b', "not valid CSV"),
        ("a.csv", "\ufeffID,prompt".encode(), "repeats the header"),
    ],
)
def test_a_bad_row_is_named_and_the_next_is_read(read, monkeypatch, name, bad, message):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 100)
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
        ("a.json", json.dumps(CLEAN, indent=1)[:-1], "its list is not valid JSON"),
        ("a.txt", b"a\ngar\xe7on", r"not UTF-8 text, at b'a\\ngar\\xe7on'"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2", "line 3 is a header with other columns"),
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
