"""Tables with columns of their own, in files, folders and data sets."""

import gzip

import pytest

from jspec import RequestError, SetupError
from jspec.data.source import InputOptions, open_source


def read(name, **options):
    with open_source(str(name), InputOptions(**options)) as source:
        return [(dict(row.cells), row.content) for row in source.rows()]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('n;Review Text\r\n1;"a\r\nb"\r\n', {"n": "1", "Review Text": "a\r\nb"}),
        ('"n,\nm",review text\n1,"a\nb"', {"n,\nm": "1", "review text": "a\nb"}),
        (',review_text,\n0,"a\rb",', {"Unnamed: 0": "0", "review_text": "a\rb"}),
        ('review_text\tn\n"a\nb"', {"review_text": "a\nb", "n": None}),
    ],
)
def test_cells_stay_as_they_are_and_the_prompt_is_one(tmp_path, text, cells):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read(tmp_path / "a.csv", prompt_column="review_text") == [(cells, {"prompt": "a\nb"})]


def test_values_of_any_kind_fill_a_template(tmp_path):
    lines = '{"a": 3.0, "b:c": ["é"], "k": 7.0}', '{"a": "x", "b:c": NaN, "k": " y"}', '{"a": 1}'
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    rows = read(tmp_path / "a.jsonl", prompt_template="{a}|{b:c}|{a}", id_column="k")
    first, second, third = (content for _, content in rows)
    assert (first, second) == ({"prompt": '3|["é"]|3', "id": 7}, {"prompt": "x||x", "id": "y"})
    assert isinstance(third, RequestError) and "Its k is empty" in str(third)
    with pytest.raises(SetupError, match=r"no column 'd'\. Name one of 'a', 'b:c', 'k'"):
        read(tmp_path / "a.jsonl", prompt_template="{a}{d}")


def test_each_file_of_a_folder_has_its_own_header(tmp_path):
    (tmp_path / "in[1]" / "b").mkdir(parents=True)
    (tmp_path / "in[1]" / "a.csv").write_text("q,n\nx,1")
    (tmp_path / "in[1]" / "b" / "c.csv.gz").write_bytes(gzip.compress(b"n;q\n2;y\n3;z"))
    (tmp_path / "in[1]" / ".hidden.csv").write_text("q\nno")
    for name in "in[1]", "in*/**/[ac].csv*":
        rows = read(tmp_path / name, prompt_column="q", limit=2)
        assert [cells for cells, _ in rows] == [{"q": "x", "n": "1"}, {"q": "y", "n": "2"}]
    (tmp_path / "in[1]" / "d.csv").write_text("q,n\nx,1\nn,q\n2,y")
    with pytest.raises(SetupError, match=r"d\.csv: line 3 is a header"):
        read(tmp_path / "in[1]", prompt_column="q")
    (tmp_path / "in[1]" / "e.txt").write_text("x")
    for name, message in ("in[1]", "of csv and of text"), ("*.tsv", "There is no file"):
        with pytest.raises(SetupError, match=message):
            read(tmp_path / name, prompt_column="q")


@pytest.mark.slow
def test_data_sets(tmp_path, monkeypatch):
    """The one on the Hub is a folder here."""
    import datasets

    def load(path, subset, *, revision, streaming):
        assert (path, subset, revision) == ("acme/reviews", "default", "v1")
        return load_dataset(str(tmp_path / "repository"), subset, streaming=streaming)

    load_dataset = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    parts = {name: datasets.Dataset.from_dict({"q": [name, "b"]}) for name in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    for name, part in parts.items():
        part.to_parquet(tmp_path / "repository" / f"{name}.parquet")

    for name, subset in (tmp_path / "saved", None), ("hf://datasets/acme/reviews@v1", "default"):
        options = {"prompt_column": "q", "hf_subset": subset}
        assert read(name, **options, hf_split="test", limit=1) == [
            ({"q": "test"}, {"prompt": "test"})
        ]
        with pytest.raises(SetupError, match=r"--hf-split train\|test"):
            read(name, **options)
    assert len(read(tmp_path / "saved" / "train", prompt_column="q")) == 2
