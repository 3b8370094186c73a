"""/v1/responses, through OpenAI's client."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from test_messages import ENDLESS
from test_tools import BRIEF, SCHEMAS, Weather

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [
    {"type": "function", "name": name, "parameters": model.model_json_schema(), "strict": True}
    for name, model in SCHEMAS.items()
]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    """Also checks each reply against OpenAI's types, and that a stream adds up to its response."""

    def ask(client, input="Hello there", **settings):
        settings = {"model": "any", "max_output_tokens": 20, "input": input, "extra_body": ENDLESS} | settings
        if not request.param:
            return Response.model_validate(client.responses.create(**settings).to_dict())
        events = [EVENT.validate_python(event.to_dict()) for event in client.responses.create(**settings, stream=True)]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return response

    return ask


def text_of(item):
    if item.type == "function_call":
        return item.arguments
    return item.input if item.type == "custom_tool_call" else item.content[0].text


def test_a_response_is_what_the_chat_api_answers(ask, client):
    reply = ask(client, instructions="Be", tools=[{"type": "web_search"}], text={"verbosity": "low"})
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hello there"}]
    same = client.chat.completions.create(model="any", messages=messages, max_tokens=20, extra_body=ENDLESS)
    assert reply.output_text == same.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    counted = client.responses.input_tokens.count(model="any", instructions="Be", input="Hello there")
    assert counted.input_tokens == reply.usage.input_tokens == same.usage.prompt_tokens


def test_reasoning_is_an_item_of_its_own(ask, client):
    reply = ask(client, reasoning={"effort": "high"})
    assert [item.type for item in reply.output] == ["reasoning"]
    assert reply.output[0].content[0].text
    assert 10 < reply.usage.output_tokens_details.reasoning_tokens <= 20


def test_logprobs_spell_the_text(ask, client):
    (part,) = ask(client, top_logprobs=2, include=["message.output_text.logprobs"]).output[0].content
    assert all(len(entry.top_logprobs) == 2 for entry in part.logprobs)
    assert "".join(entry.token for entry in part.logprobs if not entry.token.startswith("<|")) == part.text


@pytest.mark.parametrize("stored", [False, True])
def test_a_tool_loop(ask, any_style, stored):
    items, previous, lengths = [{"role": "user", "content": "Weather?"}], None, []
    for turn, name in enumerate(["weather", "clock", "weather"]):
        reply = ask(
            any_style,
            items,
            tools=TOOLS,
            tool_choice={"type": "function", "name": name},
            store=stored,
            previous_response_id=previous,
            max_output_tokens=512,
            extra_body={"seed": turn, "logit_bias": BRIEF},
        )
        call = reply.output[-1]
        assert (reply.status, call.type, call.name) == ("completed", "function_call", name)
        SCHEMAS[name].model_validate_json(call.arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        items, previous = ([result], reply.id) if stored else ([*items, *reply.output, result], None)
        lengths.append(reply.usage.input_tokens)
    assert lengths[0] < lengths[1] < lengths[2]


def test_custom_tools_and_namespaces_keep_their_form(ask, client):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    quotes = {"seed": 0, "logit_bias": BRIEF | {"15": 4}}
    settings = {"tools": tools, "reasoning": {"effort": "none"}}
    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    reply = ask(client, max_output_tokens=300, extra_body=quotes, **one_call, **settings)
    (call,) = reply.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert '"input"' not in call.input
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    later = ask(client, [result], previous_response_id=reply.id, **settings)
    assert later.usage.input_tokens > reply.usage.input_tokens + len("files__patch")


def test_a_stored_response_stands_for_its_items_until_it_is_deleted(ask, client):
    question = {"role": "user", "content": "A stored question. " * 10}
    more = {"role": "user", "content": [{"type": "input_text", "text": "More"}]}
    first = ask(client, [question])
    assert client.responses.retrieve(first.id).output_text == first.output_text
    continued = ask(client, [more], previous_response_id=first.id)
    repeated = ask(client, [question, *first.output, more])
    referred = ask(client, [question, {"type": "item_reference", "id": first.output[0].id}, more])
    assert continued.usage.input_tokens == repeated.usage.input_tokens == referred.usage.input_tokens
    assert continued.usage.input_tokens_details.cached_tokens >= 192

    client.responses.delete(first.id)
    assert ask(client, [more], previous_response_id=continued.id).usage.input_tokens > continued.usage.input_tokens
    for gone in (first.id, ask(client, store=False).id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as refused:
            ask(client, previous_response_id=gone)
        assert refused.value.code == "previous_response_not_found"


def test_the_clients_own_stream_parses_a_schema(client):
    extra = {"seed": 0, "logit_bias": BRIEF}
    with client.responses.stream(model="any", input="Weather?", text_format=Weather, extra_body=extra) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Weather)


def test_what_cannot_be_done_is_refused(ask, client):
    image = [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]
    for settings, cause in [({"background": True}, "background"), ({"input": image}, "input_image")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(client, **settings)
