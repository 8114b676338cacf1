"""vLLM's routes and fields that deal in tokens."""

import openai
import pytest

import jspec
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, on completions.
MESSAGES = [{"role": "user", "content": "a bad café"}]


@pytest.fixture(scope="module")
def client(serve, plain):
    with serve(plain) as client:
        yield client


def post(client, route, **body):
    return client.post(str(client.base_url.join(route)), body=body, cast_to=object)


def test_text_goes_to_tokens_and_back_at_any_length(client):
    tokenizer, text = tiny.tokenizer(), "a bad café<sep> " * 200
    answer = post(client, "/tokenize", prompt=text, model="alias", return_token_strs=True)
    assert answer == {
        "tokens": tokenizer.encode(text),
        "count": len(tokenizer.encode(text)),
        "max_model_len": tiny.CONTEXT,
        "token_strs": tokenizer.tokenize(text),
    }
    assert post(client, "/detokenize", tokens=answer["tokens"]) == {"prompt": text}
    chat = post(client, "/tokenize", messages=MESSAGES, chat_template_kwargs={"mood": "!"})
    assert chat["tokens"] == tokenizer.encode("user:a bad café;!bot:")
    version = client.get(str(client.base_url.join("/version")), cast_to=object)
    assert version == {"version": jspec.__version__}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/tokenize", {}, 400, "needs prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, 400, "no option"),
        ("/tokenize", {"messages": MESSAGES, "chat_template": "{{ 1 }}"}, 400, "not supported"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "no model"),
        ("/detokenize", {"tokens": [-1]}, 400, "0 to 299"),
        ("/detokenize", {"tokens": ["a"]}, 400, "0 to 299"),
        ("/v1/embeddings", {"input": "a"}, 404, "only generates text"),
        ("/v1/completions", {"prompt": "a", "vllm_xargs": {"a": 1}}, 400, "no logits processor"),
    ],
)
def test_refusals(client, route, body, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        post(client, route, **body)
    assert caught.value.status_code == status


def test_tokenising_needs_the_key(client):
    with pytest.raises(openai.AuthenticationError):
        post(client.with_options(api_key="wrong"), "/tokenize", prompt="a")


def test_logprobs_can_name_tokens_by_id_after_a_truncated_prompt(client, oracle):
    text = "many words " * 500
    [best] = oracle.greedy(tiny.tokenizer().encode(text)[-9:], 1)
    body = {"max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}
    answer = post(
        client, "/v1/completions", prompt=text, logprobs=2, truncate_prompt_tokens=9, **body
    )
    logprobs = answer["choices"][0]["logprobs"]
    assert (logprobs["tokens"], answer["usage"]["prompt_tokens"]) == ([f"token_id:{best}"], 9)
    assert [name.startswith("token_id:") for name in logprobs["top_logprobs"][0]] == [True] * 2

    body |= {"logprobs": True, "top_logprobs": 1, "allowed_token_ids": [17]}
    answer = post(client, "/v1/chat/completions", messages=MESSAGES, **body)
    assert answer["choices"][0]["logprobs"]["content"][0]["token"] == "token_id:17"
