"""The routes that pause the engine and replace its weights."""

import openai

from tests import tiny


def call(client, route, body=None, **headers):
    """The answer, or the status of a refusal."""
    url = f"http://127.0.0.1:{client.base_url.port}{route}"
    try:
        if route == "/is_sleeping":
            return client.get(url, cast_to=object)
        return client.post(url, cast_to=object, body=body, options={"headers": headers})
    except openai.APIStatusError as error:
        return error.status_code


def test_they_are_off_unless_asked_for(serve, plain):
    with serve(plain) as client:
        assert {call(client, route) for route in ("/sleep", "/update_weights")} == {404}


def test_a_trainer_replaces_the_weights(serve, make_llm, sibling):
    prompt, body = tiny.prompt(9), {"path": str(sibling), "weight_version": "v1"}
    with make_llm() as llm, serve(llm, controlled=True) as client:
        assert call(client, "/sleep", Authorization="Bearer other") == 401
        assert call(client, "/sleep", Origin="http://localhost") == 403
        assert call(client, "/sleep?level=3") == 400
        assert call(client, "/update_weights", {"path": str(sibling / "x" / "y")}) == 400

        assert call(client, "/sleep?level=2")["level"] == 2
        assert call(client, "/is_sleeping") == {"is_sleeping": True}
        assert call(client, "/update_weights", body) == {"weight_version": "v1"}
        assert call(client, "/wake_up")["status"] == "awake"
        extra = {"return_token_ids": True, "ignore_eos": True}
        answer = client.completions.create(
            model="tiny", prompt=prompt, temperature=0, max_tokens=8, extra_body=extra
        )
    assert answer.choices[0].token_ids == tiny.Oracle(sibling).greedy(prompt, 8)
