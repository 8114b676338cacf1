import re

from jspec.utils import console


def test_off_a_terminal_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(console, "LINE_SECONDS", 0)
    with console.progress("Generating", total=9, initial=2, unit=" rows", disable=False) as bar:
        bar.set_postfix_str("0 errors", refresh=False)
        bar.update(3)
    line = r"Generating: 5 of 9 rows, +[\d.]+ rows/s, \d\d:\d\d left, 0 errors"
    assert re.fullmatch(rf"Generating\n{line}\n", capsys.readouterr().err)
