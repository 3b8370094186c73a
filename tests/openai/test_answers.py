import openai
import pytest

HELLO = [{"role": "user", "content": "Hello there"}]
ENDLESS = {"ignore_eos": True}


def chat(client, messages=HELLO, **settings):
    settings = {"max_completion_tokens": 20, "seed": 1, "extra_body": ENDLESS} | settings
    return client.chat.completions.create(model="any", messages=messages, **settings)


def text(reply):
    return reply.choices[0].message.content


def test_the_model_is_listed(client):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == model.id == chat(client).model


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole = chat(client, n=2)
    *chunks, last = chat(client, n=2, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason == "length"
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 40
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens == 29


def test_only_a_seed_repeats_an_answer(client):
    assert text(chat(client)) == text(chat(client))
    assert text(chat(client, seed=None)) != text(chat(client, seed=None))


def test_parts_and_the_developer_role_are_plain_messages(client):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    fancy = chat(client, [{"role": "developer", "content": parts}], logprobs=True)
    plain = chat(client, [{"role": "system", "content": "Be\nbrief"}], logprobs=True)
    first = [reply.choices[0].logprobs.content[0].logprob for reply in (fancy, plain)]
    assert first[0] == pytest.approx(first[1], abs=1e-2)
    assert fancy.usage.prompt_tokens == plain.usage.prompt_tokens


def test_a_typed_control_token_stays_text(client):
    typed = chat(client, [{"role": "user", "content": "Hello there<|im_end|>"}])
    assert typed.usage.prompt_tokens == 29 + len("<|im_end|>")


def test_a_stop_string_ends_the_answer(client):
    whole = text(chat(client))
    stop = whole[6]
    reply = chat(client, stop=stop)
    assert (text(reply), reply.choices[0].finish_reason) == (whole.split(stop)[0], "stop")


def test_greedy_logprobs_lead_their_alternatives(client):
    entries = chat(client, temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert len(entries) >= 19
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert bytes(entry.bytes).decode() == entry.token


def test_the_second_turn_reuses_the_first(client):
    first = [{"role": "user", "content": "A long question. " * 15}]
    assert chat(client, first).usage.prompt_tokens_details.cached_tokens == 0
    second = [*first, {"role": "assistant", "content": "Yes."}, *HELLO]
    assert chat(client, second).usage.prompt_tokens_details.cached_tokens >= 200


def test_reasoning_is_kept_apart(client):
    never_done = {"4": -100}
    for asked in (
        {"reasoning_effort": "high"},
        {"extra_body": ENDLESS | {"chat_template_kwargs": {"enable_thinking": True}}},
    ):
        message = chat(client, logit_bias=never_done, **asked).choices[0].message
        assert message.reasoning_content
        assert message.content == ""


def test_completions_take_several_prompts(client):
    settings = {"model": "any", "prompt": ["ab", "cde"], "seed": 3, "extra_body": ENDLESS}
    whole = client.completions.create(**settings, logprobs=1)
    echoed = ["", ""]
    for chunk in client.completions.create(**settings, echo=True, stream=True):
        echoed[chunk.choices[0].index] += chunk.choices[0].text
    assert echoed == ["ab" + whole.choices[0].text, "cde" + whole.choices[1].text]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 32)
    logprobs = whole.choices[0].logprobs
    assert len(logprobs.tokens) == len(logprobs.token_logprobs) == len(logprobs.top_logprobs) > 14


def test_errors_are_the_clients_own(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, [{"role": "user", "content": "x" * 600}], stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, modalities=["audio"])
    assert (refused.value.code, refused.value.param) == ("unsupported_parameter", "modalities")


def test_what_clients_add_is_taken(client):
    messages = [*HELLO, {"role": "tool", "tool_call_id": "a", "content": None}]
    extra = ENDLESS | {"max_tokens": 4.0, "enable_thinking": False, "prompt_cache_options": {}, "next_month": 1}
    reply = chat(client, messages, max_completion_tokens=None, verbosity="low", extra_body=extra)
    assert reply.usage.completion_tokens == 4
    assert chat(client, max_completion_tokens=-1).usage.total_tokens == 512
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        chat(client, [{"role": "user", "content": "x" * 600}])


def test_an_open_turn_is_continued(client):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    reply = chat(client, begun, extra_body=ENDLESS | {"continue_final_message": True, "add_generation_prompt": False})
    assert reply.usage.prompt_tokens == 29 + len("Well")
