"""Results and tables as HTML.

Every value is escaped here. Styles are inline, since some viewers drop style sheets, and their
colours are translucent, to suit light themes and dark ones.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jspec.api.outputs import CompletionOutput, RequestOutput

MOST_SAMPLES = 20  # A page with thousands of them would hang the browser.
_MOST_PROMPT = 300  # Characters.

_DRAFTED = (
    "background:rgba(46,160,67,.18);text-decoration:underline;text-underline-offset:5px;"
    "margin-right:1px"
)
_OWN = "font-weight:bold;margin-right:1px"
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;line-height:1.8"
_QUIET = "opacity:.7;font-size:90%"
_UNSTYLED = "background:none;margin:0;padding:0;word-break:normal"  # Themes restyle <pre>.
_SAMPLE = "border-left:3px solid rgba(128,128,128,.4);padding-left:10px;margin:10px 0"
# Jupyter looks for formulas in output, between dollar signs, unless it has these classes.
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'


def results(shown: Sequence["RequestOutput"]) -> str:
    samples = ((result, output) for result in shown for output in result.outputs)
    parts = [_sample(output, result) for result, output in itertools.islice(samples, MOST_SAMPLES)]
    if more := sum(len(result.outputs) for result in shown) - len(parts):
        parts.append(_element("div", f"{more:,} more are not shown.", _QUIET))
    return _with_legend(parts)


def completion(output: "CompletionOutput") -> str:
    return _with_legend([_sample(output)])


def tree(lines: Iterable[tuple[str, str, bool]]) -> str:
    """From each node's stem, its label, and whether it was accepted."""
    drawn = "\n".join(
        escape(stem) + _element("span", label + " ✓" * accepted, _DRAFTED if accepted else _QUIET)
        for stem, label, accepted in lines
    )
    return f'<pre {_PLAIN} style="line-height:1.25;{_UNSTYLED}">{drawn}</pre>'


def paragraph(text: str) -> str:
    return f"<p {_PLAIN}>{escape(text)}</p>"


def table(rows: Iterable[Sequence[str]], heading: Sequence[str] = ()) -> str:
    """The first column names the rows. Under a heading, the others hold figures."""

    def row(cells: Sequence[str], tag: str) -> str:
        side = f"text-align:{'right' if heading else 'left'}"
        rest = "".join(_element(tag, cell, side) for cell in cells[1:])
        return f"<tr>{_element('th', cells[0], 'text-align:left')}{rest}</tr>"

    head = f"<thead>{row(heading, 'th')}</thead>" if heading else ""
    return f"<table {_PLAIN}>{head}<tbody>{''.join(row(r, 'td') for r in rows)}</tbody></table>"


def _with_legend(parts: list[str]) -> str:
    drafted = _element("span", "drafted and accepted", _DRAFTED)
    own = _element("span", "supplied by the target", _OWN)
    return f'<div {_PLAIN}><div style="{_QUIET}">{drafted} · {own}</div>{"".join(parts)}</div>'


def _sample(output: "CompletionOutput", result: "RequestOutput | None" = None) -> str:
    prompt = (result and result.prompt) or ""
    prompt = f"…{prompt[-_MOST_PROMPT:]}" if len(prompt) > _MOST_PROMPT else prompt
    tokens = "".join(
        _element("span", text, _DRAFTED if drafted else _OWN) for text, drafted in _pieces(output)
    )
    counted = output.speculation
    facts = [
        f"{len(output.token_ids):,} tokens",
        counted.drafted and f"{counted.accepted:,} of {counted.drafted:,} drafts accepted",
        counted.drafted and f"{counted.tokens_per_round:.2f} tokens per round",
        f"finished: {output.finish_reason}" if output.finish_reason else "running",
        output.finish_reason == "error" and result and result.error,
    ]
    return (
        f'<div style="{_SAMPLE}">{_element("div", prompt, f"{_TEXT};{_QUIET}")}'
        f'<pre style="{_TEXT};{_UNSTYLED}">{tokens}</pre>'
        f"{_element('div', ' · '.join(map(str, filter(None, facts))), _QUIET)}</div>"
    )


def _pieces(output: "CompletionOutput") -> Iterator[tuple[str, bool]]:
    """Each token's text, or its id with no tokenizer. A character goes to its last token."""
    marks = itertools.chain(output.from_drafter, itertools.repeat(False))
    if not (output.text or output._text_ends):
        texts = [f"{token} " for token in output.token_ids]
    else:
        cuts = [0, *output._text_ends[:-1], None]
        texts = [output.text[start:end] for start, end in itertools.pairwise(cuts)]
    return ((text, drafted) for text, drafted in zip(texts, marks, strict=False) if text)


def _element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'
