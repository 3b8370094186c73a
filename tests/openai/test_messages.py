"""/v1/messages, through Anthropic's client."""

import anthropic
import pytest
from test_tools import BRIEF, SCHEMAS, Weather

HELLO = [{"role": "user", "content": "Hello there"}]
ENDLESS = {"seed": 1, "ignore_eos": True, "logit_bias": {"3": -100, "4": -100}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
TOOLS = [{"name": name, "input_schema": model.model_json_schema()} for name, model in SCHEMAS.items()]
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    def ask(claude, messages=HELLO, **settings):
        settings = {"model": "any", "max_tokens": 20, "messages": messages, "extra_body": ENDLESS} | settings
        if not request.param:
            return claude.messages.create(**settings)
        with claude.messages.stream(**settings) as stream:
            return stream.get_final_message()

    return ask


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_message_is_what_the_chat_api_answers(ask, claude, client):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=a;"},
        {"type": "text", "text": "Be", "cache_control": {"type": "ephemeral"}},
    ]
    reply = ask(claude, system=system, tools=[WEB_SEARCH])
    same = client.chat.completions.create(
        model="any",
        messages=[{"role": "system", "content": "Be"}, *HELLO],
        max_tokens=20,
        extra_body=ENDLESS | {"enable_thinking": False},
    )
    assert [block.text for block in reply.content] == [same.choices[0].message.content]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 20)
    counted = claude.messages.count_tokens(model="any", system=system, messages=HELLO)
    assert counted.input_tokens == prompt_tokens(reply) == same.usage.prompt_tokens


def test_every_ending_has_its_reason(ask, claude):
    stop = ask(claude).content[0].text[6]
    reply = ask(claude, stop_sequences=["never", stop])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert ask(claude, extra_body={"logit_bias": {"2": 100}}).stop_reason == "end_turn"
    assert ask(claude, [{"role": "user", "content": "x" * 480}]).stop_reason == "model_context_window_exceeded"


def test_cached_tokens_are_counted_apart(ask, claude):
    long = [{"role": "user", "content": "Another long one. " * 15}]
    first, second = ask(claude, long), ask(claude, long)
    assert prompt_tokens(first) == prompt_tokens(second)
    assert second.usage.input_tokens <= 32 and second.usage.cache_read_input_tokens > 200


def test_thinking_is_a_block_of_its_own(ask, claude):
    (block,) = ask(claude, thinking=THINKING).content
    assert block.type == "thinking" and block.thinking and block.signature


def test_a_last_turn_of_the_assistants_is_continued(ask, claude):
    reply = ask(claude, [*HELLO, {"role": "assistant", "content": "Well"}])
    assert prompt_tokens(reply) == 29 + len("Well")


def test_events_come_in_order(claude):
    stream = claude.messages.create(model="any", max_tokens=1, messages=HELLO, extra_body=ENDLESS, stream=True)
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [event.type for event in stream] == ["message_start", *blocks, "message_delta", "message_stop"]


def test_a_tool_loop(ask, any_claude):
    messages, lengths = [{"role": "user", "content": "Weather?"}], []
    settings = {"tools": [*TOOLS, WEB_SEARCH], "max_tokens": 512}
    for turn, name in enumerate(["weather", "clock", "weather"]):
        choice = {"type": "tool", "name": name}
        extra = {"seed": turn, "logit_bias": BRIEF}
        reply = ask(any_claude, messages, tool_choice=choice, extra_body=extra, **settings)
        call = reply.content[-1]
        assert (reply.stop_reason, call.type, call.name) == ("tool_use", "tool_use", name)
        SCHEMAS[name].model_validate(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "ok"}]}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        lengths.append(prompt_tokens(reply))
    assert lengths[0] < lengths[1] < lengths[2]
    last = ask(any_claude, messages, tools=TOOLS, tool_choice={"type": "none"})
    assert all(block.type != "tool_use" for block in last.content)


def test_an_answer_follows_its_schema(claude):
    extra = {"seed": 0, "logit_bias": BRIEF}
    reply = claude.messages.parse(model="any", max_tokens=300, messages=HELLO, output_format=Weather, extra_body=extra)
    assert isinstance(reply.parsed_output, Weather)


def test_errors_are_anthropics_own(ask, claude):
    assert claude.models.with_raw_response.list().status_code == 200
    with pytest.raises(anthropic.AuthenticationError) as refused:
        ask(claude.with_options(api_key="wrong"))
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(claude, [{"role": "user", "content": "x" * 600}])
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].*image"):
        ask(claude, [{"role": "user", "content": [image]}])
