"""The model's weights are random, so whatever is well formed here is the grammar's doing."""

import json
from typing import Literal

import openai
import pydantic
import pytest

# Ids of the test tokenizer. These bring free text, white space and a run of calls to an early end.
BRIEF = {"2": 6, "4": 6, "10": 6, "12": -8, "13": -8}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    metric: bool


class Clock(pydantic.BaseModel):
    zone: Literal["UTC", "CET"]


SCHEMAS = {"weather": Weather, "clock": Clock}
TOOLS = [openai.pydantic_function_tool(model, name=name) for name, model in SCHEMAS.items()]
QUESTION = {"role": "user", "content": "Weather?"}


def test_a_streamed_tool_loop(any_style):
    messages, lengths = [QUESTION], []
    for turn, name in enumerate(["weather", "clock", "weather"]):
        with any_style.chat.completions.stream(
            model="any",
            messages=messages,
            tools=TOOLS,
            tool_choice={"type": "function", "function": {"name": name}},
            stream_options={"include_usage": True},
            logit_bias=BRIEF,
            seed=turn,
        ) as stream:
            reply = stream.get_final_completion()
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", name)
        assert not choice.message.content
        SCHEMAS[name].model_validate_json(call.function.arguments)
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
        lengths.append(reply.usage.prompt_tokens)
    assert lengths[0] < lengths[1] < lengths[2]
    last = any_style.chat.completions.create(
        model="any", messages=messages, tools=TOOLS, tool_choice="none", max_tokens=8
    )
    assert last.choices[0].message.tool_calls is None


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_strict_calls_follow_their_schemas(any_style, choice):
    eager = BRIEF | {"5": 9, "7": 9}
    reply = any_style.chat.completions.create(
        model="any", messages=[QUESTION], tools=TOOLS, tool_choice=choice, n=8, seed=0, logit_bias=eager
    )
    calls = [answer.message.tool_calls or [] for answer in reply.choices]
    assert all(calls) if choice == "required" else any(calls)
    for call in (call for made in calls for call in made):
        SCHEMAS[call.function.name].model_validate_json(call.function.arguments)


def test_an_answer_follows_its_schema(any_style):
    reply = any_style.chat.completions.parse(
        model="any", messages=[QUESTION], response_format=Weather, n=4, seed=0, logit_bias=BRIEF
    )
    assert all(isinstance(choice.message.parsed, Weather) for choice in reply.choices)


def test_a_schema_holds_only_after_the_reasoning(client):
    schema = {"name": "answer", "schema": {"enum": ["<think>", "</think>"]}}
    reply = client.chat.completions.create(
        model="any",
        messages=[QUESTION],
        reasoning_effort="low",
        response_format={"type": "json_schema", "json_schema": schema},
        seed=0,
        n=4,
        logit_bias={"4": 2},
    )
    assert any(getattr(choice.message, "reasoning_content", None) for choice in reply.choices)
    assert all(json.loads(c.message.content) in schema["schema"]["enum"] for c in reply.choices)


def test_a_schema_that_cannot_be_enforced_is_refused(client):
    schema = {"name": "answer", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        client.chat.completions.create(
            model="any",
            messages=[QUESTION],
            response_format={"type": "json_schema", "json_schema": schema},
        )
