"""Files of prompts, as people save them, and the conversations that come of them."""

import json

import pandas
import pytest

from jspec import SetupError
from jspec.data.source import InputOptions
from jspec.training.conversations import read_entries
from jspec.training.options import TrainConfig
from jspec.training.responses import regenerate
from tests import tiny

CLEAN = [{"prompt": "é one"}, {"prompt": "two"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffé one\r\n\r\ntwo\r\né one"),
        ("a.csv", "ID;Prompt\n1;é one\n2;two"),
        ("a.JSONL", '\ufeff{"Prompt": "é one", "id": 1}\r\n\r\n"two"'),
        ("a.json", '[\n"é one",\n{"prompt": "two"}]\n'),
    ],
)
def test_every_form_gives_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_entries(str(tmp_path / name)) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"one"\n{"prompt": ', "line 2: It is not valid JSON"),
        ("a.jsonl", b'"one"\n\n{"text": "two"}', "line 3: .* Give it a prompt"),
        ("a.jsonl", b'{"messages": [{"content": "x"}]}', "is no message"),
        ("a.txt", "one\ntwo".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"one\none\n", "1 distinct prompts"),
        ("a.doc", b"one\ntwo", "End its name in .jsonl"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_entries(str(tmp_path / name))


def test_conversations_that_differ_only_in_their_replies_count_once(tmp_path):
    asked = {"role": "user", "content": "a"}
    talks = [[asked, {"role": "assistant", "content": reply}] for reply in "xy"]
    (tmp_path / "a.json").write_text(json.dumps([*talks, {"conversations": []}]))
    assert read_entries(str(tmp_path / "a.json")) == [{"messages": [asked]}, {"messages": []}]


def test_rows_that_differ_in_any_part_of_the_prompt_are_asked_so(plain, tmp_path):
    rows = [{}, {"system": "s"}, {"input": "b"}, {"tools": [{"name": "t"}]}]
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "a"} | row for row in rows]))
    entries, path = read_entries(str(tmp_path / "a.json")), tmp_path / "responses.jsonl"
    talks = regenerate(plain, plain._plan, entries, TrainConfig(max_tokens=2), path)
    asked = [plain.get_tokenizer().decode(prompt) for [(prompt, _)] in talks]
    assert asked == ["user:a;bot:", "system:s;user:a;bot:", "user:a\n\nb;bot:", "user:a;t;bot:"]
    assert read_entries(str(path))[0] == {"turns": [[part.tolist() for part in talks[0][0]]]}


def test_the_target_gives_every_reply_itself_and_once(plain, oracle, tmp_path, caplog, monkeypatch):
    said = [("system", "s"), ("human", "a"), ("gpt", "THEIRS"), ("Human", "b"), ("gpt", "THEIRS")]
    lines = [
        {"conversations": [{"from": who, "value": text} for who, text in said]},
        "x" * 200,
        "c",
    ]
    (tmp_path / "a.json").write_text(json.dumps(lines))
    entries, path = read_entries(str(tmp_path / "a.json")), tmp_path / "responses.jsonl"
    talks = regenerate(plain, plain._plan, entries, TrainConfig(max_tokens=4), path)

    decode = plain.get_tokenizer().decode
    (first, reply), (second, _) = talks[0]
    assert decode(first) == "system:s;user:a;bot:"
    assert decode(second) == f"system:s;user:a;assistant:{decode(reply)};user:b;bot:"
    assert all(r.tolist() == oracle.greedy(p.tolist(), len(r)) for talk in talks for p, r in talk)
    assert (
        talks[1] == [] and "1 of the prompts are left out, the first being number 2" in caplog.text
    )

    whole, asked, generate = path.read_bytes(), [], plain.generate
    path.write_bytes(whole[:-5])
    monkeypatch.setattr(
        plain, "generate", lambda p, *a, **k: asked.extend(p) or generate(p, *a, **k)
    )
    regenerate(plain, plain._plan, entries, TrainConfig(max_tokens=4), path)
    assert path.read_bytes() == whole and len(asked) == 1
    tiny.assert_idle(plain)


def test_data_in_memory_is_read_as_a_file_is(tmp_path):
    (tmp_path / "a.txt").write_text("Say a\nSay b")
    options = InputOptions(prompt_template="Say {word}")
    expected = read_entries(tmp_path / "a.txt")
    assert read_entries(["Say a", {"Prompt": "Say b"}]) == expected
    assert read_entries(pandas.DataFrame({"word": ["a", "b", "a"]}), options) == expected
