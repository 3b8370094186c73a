"""Prints, as JSON, how transformers renders some chats with each template file that is named."""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

PROPERTIES = {
    "city": {"type": "string", "description": "A city, such as Zürich or 'Paris' <EU>"},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "integer", "minimum": 1, "description": "How many"},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "Which"},
    "exact": {"type": ["boolean", "null"], "default": False, "description": "No rounding"},
    "near": {"type": "object", "properties": {"km": {"type": "number", "default": 0.5}}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def say(role, content, **extra):
    return {"role": role, "content": content, **extra}


def call(city, **extra):
    arguments = {"city": city, "days": 2, "hours": [1.5, 2], "exact": True, "near": {"km": None}}
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    answer = say("tool", '{"temp": "3 °C"}', tool_call_id="call00001")
    return [say("assistant", "", tool_calls=calls, **extra), answer]


SYSTEM, ASK = say("system", "Be brief. "), say("user", " Weather in Zürich?\n")
THOUGHT = say("assistant", "<think>\nHm.\n</think>\n\nCold.")
REASONED = call("Bern", reasoning_content="Look.", thinking="Look.")
THINKING = {"enable_thinking": True, "reasoning_effort": "max"}
CHATS = {
    "one turn": ([ASK], None, {}),
    "turns": ([SYSTEM, ASK, THOUGHT, ASK], None, {}),
    "variables": ([ASK], None, {"enable_thinking": False, "reasoning_effort": "high"}),
    "tools": ([ASK], TOOLS, {}),
    "thinking": ([SYSTEM, ASK, say("assistant", "Cold.", reasoning_content="Hm."), ASK], None, THINKING),
    "agent": ([SYSTEM, ASK, *REASONED, ASK], TOOLS, THINKING),
    "calls": ([SYSTEM, ASK, *call("Zürich"), THOUGHT, ASK, *REASONED, *call("Chur")], TOOLS, {}),
}


def case(path, name):
    messages, tools, variables = CHATS[name]
    variables = {"bos_token": "<s>", "eos_token": "</s>", **variables}
    template = path.read_text()
    try:
        [text], _ = render_jinja_template(
            [messages], tools, chat_template=template, add_generation_prompt=True, **variables
        )
    except Exception:  # noqa: BLE001  # A chat that the template refuses must be refused by Partita too.
        text = None
    chat = {"messages": messages, "tools": tools, "variables": variables}
    return {"name": f"{path.stem}: {name}", "template": template, "text": text, **chat}


json.dump([case(Path(path), name) for path in sys.argv[1:] for name in CHATS], sys.stdout)
