"""A table goes in, and comes back with its answers."""

import csv
import datetime
import decimal
import io
import json
from unittest import mock

import fsspec
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import scipy.special

from jspec import SamplingParams, SetupError, TableWorker, generate_table
from jspec.__main__ import main
from jspec.batch.answers import AnswerColumns
from tests.batch.jobs import results, write

REVIEWS = {
    "Review ID": ["007", "8", "-9", "+1.5e3"],
    "temperature": ["hot", "", "=1+1", "-2+3"],
    "review": ['a, "b"', "c\r\nd", "{temperature} {{", "@e"],
}
PROMPTS = ['{hot} a, "b"', "{} c\nd", "{=1+1} {temperature} {{", "{-2+3} @e"]
TEMPLATE = "{{{temperature}}} {review}"
FLAGS = "--prompt-template", TEMPLATE, "--temperature", "0", "--max-tokens", "4"
GREEDY = SamplingParams(temperature=0, max_tokens=4)
ADDED = ["generated_text", "finish_reason", "prompt_tokens", "completion_tokens", "error"]


@pytest.fixture(scope="module")
def expected(speculative):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    answers = speculative.chat(chats, GREEDY)
    return {
        "generated_text": [answer.outputs[0].text for answer in answers],
        "prompt_tokens": [len(answer.prompt_token_ids) for answer in answers],
    }


@pytest.fixture
def reviews(job, tmp_path):
    job.input = tmp_path / "reviews.csv"
    pandas.DataFrame(REVIEWS).to_csv(job.input, index=False)
    return job


def parquet(name):
    with fsspec.open(str(name)) as file:
        return pyarrow.parquet.read_table(io.BytesIO(file.read()))


@pytest.mark.parametrize("store", ["", "memory://"])
def test_parquet_has_each_cell_exactly(reviews, expected, tmp_path, store):
    out = f"{store}{tmp_path}/out.parquet"
    assert reviews(out, *FLAGS) == 0
    table = parquet(out).to_pydict()
    assert list(table) == [*REVIEWS, *ADDED]
    assert table == table | REVIEWS | expected | {"error": [None] * 4}


def test_no_cell_of_a_csv_is_a_formula(reviews, tmp_path):
    reviews.input.write_bytes(reviews.input.read_bytes().replace(b"Review ID", b"=ID"))
    assert reviews(tmp_path / "out.csv", *FLAGS) == 0
    with open(tmp_path / "out.csv", newline="") as file:
        ids, heat, review, *_ = zip(*csv.reader(file), strict=True)
    assert ids == ("'=ID", *REVIEWS["Review ID"])
    assert heat[1:] == ("hot", "", "'=1+1", "'-2+3")
    assert review[1:] == (*REVIEWS["review"][:3], "'@e")


def test_json_lines_keep_their_fields_and_gain_the_columns(reviews, expected, tmp_path):
    assert reviews(tmp_path / "out", *FLAGS, "--id-column", "review_id", "--limit", "3") == 0
    rows = results(tmp_path / "out")
    assert [(row["row"], row["id"]) for row in rows] == [(1, "007"), (2, "8"), (3, "-9")]
    assert [row["text"] for row in rows] == expected["generated_text"][:3]
    assert rows[1]["columns"] == {name: cells[1] for name, cells in REVIEWS.items()}


def test_parquets_own_types_are_kept_or_written_out(job, tmp_path):
    table = pyarrow.table(
        {
            "q": ["a", None, "b"],
            "when": pyarrow.array([1, None, 10**18 + 1], pyarrow.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 2, 1)] * 3,
            "price": [decimal.Decimal("-1.10"), None, decimal.Decimal("2.00")],
            "tags": [[{"n": 1}], [], None],
            "kind": pyarrow.array(["x", "y", "x"]).dictionary_encode(),
            "blob": [b"\xff", b"", None],
        }
    )
    job.input = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(table, job.input, row_group_size=2)
    flags = "--prompt-column", "q", "--max-tokens", "1"
    assert job(tmp_path / "out.parquet", *flags) == job(tmp_path / "out.tsv", *flags) == 3
    out = parquet(tmp_path / "out.parquet")
    assert out.select(table.column_names).schema == parquet(job.input).schema
    assert out.select(table.column_names).to_pylist() == table.to_pylist()
    assert out["error"].to_pylist() == [None, "It has nothing in q. Fill that in.", None]
    with open(tmp_path / "out.tsv", newline="") as file:
        first = next(csv.DictReader(file, delimiter="\t"))
    assert [first[name] for name in ("day", "price", "tags", "blob")] == [
        "2024-02-01",
        "-1.10",
        '[{"n": 1}]',
        "/w==",
    ]


def test_parquets_metadata_is_kept(job, tmp_path):
    frame = pandas.DataFrame({"prompt": ["a", "b"], "size": pandas.array([1, None], "Int64")})
    frame.index = pandas.Index(["x", "y"], name="spot")
    table = pyarrow.Table.from_pandas(frame)
    fields = [field.with_metadata({"about": field.name}) for field in table.schema]
    notes = {"owner": "me", "org.apache.spark.sql.parquet.row.metadata": "{}"}
    table = table.cast(pyarrow.schema(fields, table.schema.metadata | notes))
    job.input, out = tmp_path / "in", tmp_path / "out.parquet"
    job.input.mkdir()
    pyarrow.parquet.write_table(table, job.input / "0.parquet")
    assert job(out, "--max-tokens", "1") == 0
    schema, read = parquet(out).schema, pandas.read_parquet(out)
    assert schema.metadata.keys() == {b"pandas", b"owner"} and "generated_text" in read
    assert schema.field("size").metadata == {b"about": b"size"}
    pandas.testing.assert_frame_equal(read[["prompt", "size"]], frame)

    # pandas would be told that a column with a fraction in it holds integers.
    frame.assign(size=0.5, prompt=["c", "d"]).to_parquet(job.input / "1.parquet")
    assert job(out, "--max-tokens", "1") == 0
    assert pandas.read_parquet(out)["size"].tolist()[2:] == [0.5, 0.5]


def test_json_gets_the_narrowest_type_that_loses_nothing(job, tmp_path):
    rows = [
        {"prompt": "a", "count": 2**60, "share": 1, "mixed": 2**60, "half": "\ud800"},
        {"prompt": "b", "count": None, "share": 0.5, "mixed": 0.5, "late": {"k": [True]}},
    ]
    write(job.input, rows)
    assert job(tmp_path / "out.parquet", "--max-tokens", "1") == 0
    table = parquet(tmp_path / "out.parquet").to_pydict()
    assert [table[name] for name in ("count", "share", "mixed", "half", "late")] == [
        [2**60, None],
        [1.0, 0.5],
        [str(2**60), "0.5"],
        ["\\ud800", None],
        [None, '{"k": [true]}'],
    ]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("out.csv", [], "with --prompt-column or --prompt-template"),
        ("out.csv", ["--prompt-column", "text"], "no column 'text'. Name one of 'Review ID', "),
        ("out.csv", ["--prompt-template", '{"a": 1} {review}'], "double a brace"),
        ("out.csv", ["--prompt-template", "{review.__class__}"], "no column 'review.__class__'"),
        ("out.csv", ["--prompt-template", "review"], "names no column"),
        ("out.csv", [*FLAGS, "--prompt-column", "review"], "contradicts"),
        ("out.csv", [*FLAGS, "--limit", "0"], "at least 1"),
        ("out.csv", [*FLAGS, "--json-columns"], "--structured-outputs"),
        ("out.jsonl", [*FLAGS, "--json-columns"], "is for a table"),
        ("out.csv", [*FLAGS, "--choices", "a", "b"], "Drop --max-tokens"),
        ("mine.csv", FLAGS, "says what made it"),
    ],
)
def test_refusals_come_before_loading(reviews, tmp_path, capsys, name, flags, message):
    (tmp_path / "mine.csv").write_text("mine")
    assert reviews(tmp_path / name, *flags) == 2 and not reviews.loads
    assert message in capsys.readouterr().err and (tmp_path / "mine.csv").read_text() == "mine"


def test_a_finished_table_is_the_input_of_the_next_job(reviews, tmp_path, capsys):
    assert reviews(tmp_path / "first.parquet", *FLAGS) == 0
    reviews.input = tmp_path / "first.parquet"
    assert reviews(tmp_path / "second.parquet", *FLAGS) == 2
    assert "--column-prefix" in capsys.readouterr().err
    assert reviews(tmp_path / "second.parquet", *FLAGS, "--column-prefix", "b_") == 0
    table = parquet(tmp_path / "second.parquet")
    assert table["generated_text"][2:] == table["b_generated_text"][2:]


def test_choices_get_their_whole_probabilities(reviews, speculative, oracle, tmp_path, capsys):
    choices, encode = ["x", "yyz"], speculative.get_tokenizer().encode
    flags = "--raw", "--choices", *choices
    assert reviews(tmp_path / "out.parquet", "--prompt-column", "review_id", *flags) == 0
    table = parquet(tmp_path / "out.parquet")
    row = table.to_pylist()[0]
    totals = []
    for choice in choices:
        tokens = encode(f"007{choice}")
        logprobs = scipy.special.log_softmax(oracle.logits(tokens), axis=-1)
        totals.append(sum(logprobs[n - 1, tokens[n]] for n in range(3, len(tokens))))
    assert [row[f"logprob_{choice}"] for choice in choices] == pytest.approx(totals, abs=1e-3)
    assert row["probability_yyz"] == pytest.approx(scipy.special.softmax(totals)[1], rel=1e-2)
    assert row["choice"] == choices[totals.index(max(totals))]
    options = {"prompt_column": "review_id", "choices": choices, "raw": True}
    [own, *_] = generate_table(speculative, pyarrow.table(REVIEWS), **options).to_pylist()
    assert own == pytest.approx(row, abs=1e-4)

    with mock.patch("jspec.generate.LLM", return_value=speculative):
        assert main(["generate", "007", "--model", "tiny", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["x"] == pytest.approx(row["probability_x"], abs=1e-4)


def test_a_schemas_properties_become_typed_columns():
    properties = {
        "mood": {"$ref": "#/$defs/Mood"},
        "stars": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "price": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "more": {"type": "object"},
    }
    schema = {"properties": properties, "$defs": {"Mood": {"type": "string", "enum": ["up"]}}}
    added = AnswerColumns({"json_columns": True, "structured_outputs": {"json": schema}}, (), ())
    whole = {"mood": "up", "stars": 3, "price": 2, "tags": ["a"], "more": {"b": 1}}
    texts = json.dumps(whole), '{"mood": "u', json.dumps({"stars": 10**30})
    arrays = added.arrays([*({"text": text} for text in texts), {"error": "No."}])
    table = pyarrow.table(arrays).select(list(properties))
    assert list(map(str, table.schema.types)) == [
        "string",
        "int64",
        "double",
        "list<item: string>",
        "string",
    ]
    assert table.to_pylist() == [whole | {"more": '{"b": 1}'}, *[dict.fromkeys(whole)] * 3]


@pytest.mark.parametrize("kind", [pandas.DataFrame, pyarrow.table, dict])
def test_a_frame_comes_back_as_its_own_kind(speculative, expected, kind):
    given = REVIEWS | {"review": [text.replace("\r", "") for text in REVIEWS["review"]]}
    table = generate_table(speculative, kind(given), GREEDY, prompt_template=TEMPLATE)
    assert type(table) is type(kind(given))
    table = pyarrow.table(table).to_pydict()
    assert list(table) == [*REVIEWS, *ADDED] and table == table | given | expected


def test_a_pandas_frame_keeps_its_index_and_its_gaps(speculative, oracle):
    frame = pandas.DataFrame({"q": ["abc", None], 0: [object(), 1]}, index=["z", "z"])
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    out = generate_table(speculative, frame, params, prompt_column="q", raw=True)
    pandas.testing.assert_frame_equal(out[["q", 0]], frame)
    assert out["error"].notna().tolist() == [False, True] and out["prompt_tokens"].dtype == "Int64"
    first, second = speculative.get_tokenizer().encode("abc")
    logits = oracle.logits([first, second])[0]
    logprob = logits[second] - scipy.special.logsumexp(logits)
    assert out["cumulative_prompt_logprob"].iloc[0] == pytest.approx(logprob, abs=1e-3)
    assert generate_table(speculative, frame[:0], prompt_column="q").shape == (0, 7)
    with pytest.raises(SetupError, match="with prompt_column or prompt_template"):
        generate_table(speculative, frame)


def test_files_shards_frames_and_workers_sample_alike(reviews, speculative, tmp_path, monkeypatch):
    flags = "--prompt-column", "Review ID", "--id-column", "review", "--max-tokens", "6"
    reviews.input.write_bytes(reviews.input.read_bytes().replace(b"\r", b""))
    frame = pandas.read_csv(reviews.input, dtype=str)
    for shard in range(5):  # The last has no rows.
        out = tmp_path / "shards" / f"{shard}.{('csv', 'jsonl')[shard % 2]}"
        assert reviews(out, *flags, "--seed", "3", "--shard", f"{shard}/5") == 0
    files = "--input", str(reviews.input), "--output", str(tmp_path / "all.parquet")
    assert main(["merge", str(tmp_path / "shards"), *files]) == 0
    merged = parquet(tmp_path / "all.parquet")["generated_text"].to_pylist()

    params = SamplingParams(seed=3, max_tokens=6)
    options = {"prompt_column": "Review ID", "id_column": "review"}
    assert list(generate_table(speculative, frame, params, **options)["generated_text"]) == merged
    monkeypatch.setattr("jspec.batch.ray_data.LLM", lambda *_, **__: speculative)
    worker = TableWorker("tiny", params, **options)
    assert list(worker(frame[2:])["generated_text"]) == merged[2:]
    with pytest.raises(SetupError, match="needs id_column"):
        TableWorker("tiny", params, prompt_column="review")


@pytest.mark.parametrize("shard", [0, 1])
def test_partitions_string_views_and_text_in_bytes_are_read(job, speculative, tmp_path, shard):
    job.input = tmp_path / "day=1"
    notes = pyarrow.array(["x", None, "z"], pyarrow.string_view())
    for folder in "lang=a%2Fb", "lang=b":
        (job.input / folder).mkdir(parents=True)
        table = pyarrow.table({"note": notes, "text": [b"a", b"ab", b"abc"]})
        pyarrow.parquet.write_table(table, job.input / folder / "0.parquet")
    flags = "--prompt-template", "{lang}{text}", "--raw", *FLAGS[2:], "--shard", f"0/{shard + 1}"
    assert job(tmp_path / "out.parquet", *flags) == 0
    table, own = parquet(tmp_path / "out.parquet").to_pydict(), slice(None, None, shard + 1)
    assert list(table) == ["note", "text", "lang", *ADDED]
    assert table["note"] == (notes.to_pylist() * 2)[own]
    prompts = [lang + text for lang in ("a/b", "b") for text in ("a", "ab", "abc")][own]
    assert table["prompt_tokens"] == [len(speculative.get_tokenizer().encode(p)) for p in prompts]


def test_a_frame_is_read_as_a_file_is(speculative, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}bc")
    table = generate_table(
        speculative, {"a": [b"a", b"\xff"]}, GREEDY, prompt_column="a", chat_template=str(template)
    )
    tokens = speculative.get_tokenizer().encode("abc", add_special_tokens=False)
    assert table["prompt_tokens"] == [len(tokens), None] and "not UTF-8" in table["error"][1]
    with pytest.raises(SetupError, match="has response_format"):
        generate_table(speculative, {"prompt": ["a"], "response_format": [{"type": "json_object"}]})


def test_lines_that_are_lists_are_not_read_whole(job, tmp_path, monkeypatch):
    write(job.input, [[5, 6], [7]])
    monkeypatch.setattr("jspec.data.formats.json", mock.Mock(loads=json.loads, spec=["loads"]))
    assert job(tmp_path / "out", *FLAGS[2:]) == 0
    assert [row["prompt_tokens"] for row in results(tmp_path / "out")] == [2, 1]


def test_choices_follow_the_header_of_the_final_channel(speculative):
    template = {"chat_template": "{{ messages[0].content }}<|start|>assistant"}
    chat, choices = [{"role": "user", "content": "a"}], ["b", "cd"]
    [answer] = speculative.choose(chat, choices, chat_template_kwargs=template)
    text = "a<|start|>assistant<|channel|>final<|message|>"
    [wanted] = speculative.choose(text, choices, tokenization_kwargs={"add_special_tokens": False})
    assert answer.logprobs == pytest.approx(wanted.logprobs, abs=1e-4) and not answer.error
