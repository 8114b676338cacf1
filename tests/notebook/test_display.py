"""What a notebook is given to show."""

import functools
from html.parser import HTMLParser

import pytest

from jspec import Results, Speculation
from jspec.api.display import html
from jspec.api.outputs import joined
from tests import tiny
from tests.scripted import Scripted

PROMPT = tiny.prompt(9)
HOSTILE = '<script>alert(1)</script> & "$x$" </div>'


class Page(HTMLParser):
    """Its tags, and the texts of its spans after the legend, with whether each is underlined."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self._spans, self._style = set(), "", [], None
        self.feed(markup)

    @property
    def tokens(self):
        return self._spans[2:]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._style = dict(attributes)["style"] if tag == "span" else None

    def handle_endtag(self, tag):
        self._style = None

    def handle_data(self, data):
        self.text += data
        if self._style:
            assert ("underline" in self._style) != ("bold" in self._style)
            self._spans.append((data, "underline" in self._style))


def test_each_token_is_marked_as_the_rounds_went(make_llm, oracle):
    text = PROMPT + oracle.greedy(PROMPT, 30)
    llm = make_llm(Scripted(text, (3, -1, 0, 4, 1)), skip_tokenizer_init=True)
    [result] = llm.generate(PROMPT, tiny.params(14))
    expected = [mark for n in (0, 3, 0, 0, 4, 1) for mark in [True] * n + [False]]
    assert result.outputs[0].from_drafter == expected
    ids = [f"{token} " for token in text[9:23]]
    assert Page(result._repr_html_()).tokens == list(zip(ids, expected, strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_adds_up_to_the_whole_result(speculative, seed):
    """Random bytes split characters over tokens, and a stop string holds text back and cuts it."""
    prompt = tiny.prompt(5, seed)
    free = speculative.generate(prompt, tiny.params(40))[0].outputs[0].text
    params = tiny.params(40, stop=[free[-9:-4], free[3:6] + "\0\0"])
    [whole] = speculative.generate(prompt, params)
    streamed = functools.reduce(joined, speculative.stream(prompt, params))
    assert streamed == whole and whole.outputs[0].finish_reason == "stop"
    assert streamed._repr_html_() == whole._repr_html_()
    assert "".join(text for text, _ in Page(whole._repr_html_()).tokens) == whole.outputs[0].text
    assert sum(whole.outputs[0].from_drafter) == whole.outputs[0].speculation.accepted


def test_prompts_output_errors_and_names_stay_text(plain, make_llm, target, tmp_path):
    forced = tiny.params(60, ignore_eos=False, structured_outputs={"choice": [HOSTILE]})
    results = plain.generate([HOSTILE, {"<b>": 1}], forced)
    page = Page(results._repr_html_())
    assert (
        page.tags == {"div", "pre", "span"} and page.text.count(HOSTILE) == 2 and "<b>" in page.text
    )

    page = Page(make_llm(model=tiny.copy(target, tmp_path / "<img src=x>")).plan._repr_html_())
    assert "img" not in page.tags and "<img src=x>" in page.text and "target weights" in page.text


def test_an_empty_answer_shows_nothing(plain, oracle):
    [result] = plain.generate(PROMPT, tiny.params(stop_token_ids=oracle.greedy(PROMPT, 1)))
    assert result.outputs[0].token_ids and Page(result._repr_html_()).tokens == []


def test_many_results_are_cut_short(plain):
    results = Results(plain.generate("abc", tiny.params(2)) * 1000)
    text = Page(results._repr_html_()).text
    assert text.count("abc") == html.MOST_SAMPLES and "980 more" in text


def test_the_plot_has_a_bar_for_each_position():
    figure = Speculation(4, 11, 5, (4, 4, 3), (3, 2)).plot()
    assert [bar.get_height() for bar in figure.axes[0].patches] == [0.75, 0.5, 0]
    assert figure._repr_png_().startswith(b"\x89PNG") and Speculation().plot()._repr_png_()
