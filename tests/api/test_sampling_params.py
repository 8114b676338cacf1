import pytest

from jspec import RequestError, SamplingParams


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "above 0"),
        ({"n": 10**9}, "from 1 to 16384"),
        ({"max_tokens": 2.5}, "must be int"),
        ({"max_tokens": 2, "min_tokens": 3}, "above max_tokens"),
        ({"logprobs": -2}, "at least -1"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": ["a"]}, "must be integers"),
        ({"bad_words": ["a", " "]}, "not blank"),
        ({"bad_words": "\ud800"}, "valid text"),
        ({"bad_words": ["ab"] * 10**5}, "at most 4,096"),
        ({"bad_words": "ab" * 10**5}, "65,536 characters"),
        ({"truncate_prompt_tokens": 0}, "at least 1, or -1"),
        ({"detokenize": False, "stop": "a"}, "need the text"),
        ({"logits_processors": [abs]}, "Give them to LLM"),
        ({"stop": [""]}, "non-empty strings"),
        ({"stop_token_ids": "12"}, "must be integers"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"logit_bias": {1: float("inf")}}, "finite"),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, "at most 1024"),
        ({"guided_decoding": {"regex": "a"}}, "guided_decoding=.* is not supported"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**options)


def test_defaults_and_spellings_are_vllms():
    assert (SamplingParams().temperature, SamplingParams().max_tokens) == (1, 16)
    params = SamplingParams(stop="end", logit_bias={"7": 1}, seed=-1, temperature=1e-9)
    assert (params.stop, params.logit_bias) == (["end"], {7: 1.0})
    assert (params.seed, params.temperature) == (None, 0)
