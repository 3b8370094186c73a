"""Raw prompts, as evaluations and editors send them, and the tokenizer's paths."""

import json
import os
import subprocess

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

END_OF_TURN, FILE_SEPARATOR = "2", "11"
ENDLESS = {"ignore_eos": True}


def complete(client, prompt, **settings):
    return client.completions.create(model="any", prompt=prompt, **settings)


def post(client, path, **body):
    return client.post(str(client.base_url.join(path)), body=body, cast_to=object)


def test_an_echo_has_the_logprobs_that_score_gives(client):
    ids = post(client, "/tokenize", prompt="The quick brown fox jumps over the lazy dog.")["tokens"]
    model = client.models.list().data[0].id
    command = [os.environ["PARTITA_BINARY"], "score", "--json", "--model", model, "--device", "cpu"]
    score = json.loads(subprocess.check_output([*command, "--token-ids", ",".join(map(str, ids))]))
    for new in (0, 1, 0):
        # Evaluations drop the last entry, so it must be there even for a token that ends the answer.
        reply = complete(client, ids, echo=True, logprobs=2, max_tokens=new, logit_bias={END_OF_TURN: 100})
        logprobs = reply.choices[0].logprobs
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), new)
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(score["logprobs"], abs=1e-3)
        assert logprobs.text_offset == list(range(len(ids) + new))
        for top, likeliest in zip(logprobs.top_logprobs[1:], score["argmax"], strict=False):
            assert max(top, key=top.get) == post(client, "/detokenize", tokens=[likeliest])["prompt"]


def test_each_prompt_has_its_own_echo(client):
    reply = complete(client, ["ab", "cde"], n=2, echo=True, logprobs=0, max_tokens=0)
    assert ["".join(choice.logprobs.tokens) for choice in reply.choices] == ["ab", "ab", "cde", "cde"]
    assert reply.usage.prompt_tokens == 5


def test_the_bytes_of_an_emoji_stay_apart(coder):
    (choice,) = complete(coder, "a😀b😀😀😀", echo=True, logprobs=20, max_tokens=0).choices
    logprobs = choice.logprobs
    assert choice.text == "a😀b😀😀😀"
    assert logprobs.tokens[:6] == ["a", r"bytes:\xf0", r"bytes:\x9f", r"bytes:\x98", r"bytes:\x80", "b"]
    assert logprobs.text_offset[:7] == [0, 1, 1, 1, 1, 2, 3]
    assert all(len(top) >= 20 for top in logprobs.top_logprobs[1:])


def test_no_offset_runs_past_a_stop(client):
    settings = {"seed": 1, "logprobs": 0, "extra_body": ENDLESS}
    stop = complete(client, "ab", **settings).choices[0].text[5:9]
    (whole,) = complete(client, "ab", stop=stop, **settings).choices
    chunks = complete(client, "ab", stop=stop, stream=True, **settings)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == whole.logprobs.text_offset
    assert max(whole.logprobs.text_offset) == len(whole.text) == 5


@pytest.mark.parametrize("stop", [{"stop": ["<|file_sep|>"]}, {"stop_token_ids": [int(FILE_SEPARATOR)]}])
def test_a_control_token_can_stop_an_answer(coder, stop):
    assert complete(coder, "ab", logit_bias={FILE_SEPARATOR: 100}).choices[0].finish_reason == "length"
    reply = complete(coder, "ab", logit_bias={FILE_SEPARATOR: 100}, extra_body=stop)
    assert (reply.choices[0].finish_reason, reply.choices[0].text, reply.usage.completion_tokens) == ("stop", "", 1)


def test_a_suffix_asks_for_the_middle(coder, client):
    settings = {"max_tokens": 1, "logprobs": 3, "logit_bias": {"67": 100}}
    filled = complete(coder, "ab", suffix="cd", **settings)
    spelt = complete(coder, "<|fim_prefix|>ab<|fim_suffix|>cd<|fim_middle|>", **settings)
    assert (filled.usage.prompt_tokens, filled.choices) == (7, spelt.choices)
    assert complete(coder, "ab", suffix="cd", logit_bias={FILE_SEPARATOR: 100}).choices[0].finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="filling in"):
        complete(client, "ab", suffix="cd")


def test_the_models_own_sampling_applies_until_the_request_speaks(coder):
    def texts(**settings):
        return {choice.text for choice in complete(coder, "ab", n=4, seed=0, extra_body=ENDLESS | settings).choices}

    assert texts() == texts(temperature=0, top_k=0)
    assert len(texts(top_k=0)) > 1


def test_the_served_name_replaces_the_path(coder):
    assert coder.models.retrieve("team/coder").id == complete(coder, "ab").model == "team/coder"


def test_tokens_make_a_round_trip(coder):
    text = "a😀<|file_sep|>"
    for field in ("prompt", "content"):
        reply = post(coder, "/tokenize", **{field: text})
        assert (reply["tokens"], reply["count"]) == ([67, 60, 61, 62, 63, 11], 6)
        assert post(coder, "/detokenize", tokens=reply["tokens"])[field] == text
    pieces = post(coder, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert pieces[:2] == [{"id": 67, "piece": "a"}, {"id": 60, "piece": [0xF0]}]
    assert post(coder, "/tokenize", prompt="a" * 1000)["count"] == 1000
    assert post(coder, "/tokenize", messages=[{"role": "user", "content": "Hello there"}])["count"] == 29
    assert coder.get(str(coder.base_url.join("/tokenizer_info")), cast_to=object)["eos_token"] == "<|im_end|>"
    with pytest.raises(openai.BadRequestError, match="out of range"):
        post(coder, "/detokenize", tokens=[96])
