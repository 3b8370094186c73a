//! A small template for each format, which writes a call as the family's own does.

pub(crate) struct Family {
    pub name: &'static str,
    /// Around all of a turn's calls.
    around: [&'static str; 2],
    /// One call, of `name` with `arguments`.
    call: &'static str,
}

const MACROS: &str = r#"
{%- macro json(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{%- macro gemma(value) %}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is boolean %}{{ value | tojson }}
    {%- elif value is mapping %}{{ '{' }}
        {%- for k, v in value | dictsort %}{{ k }}:{{ gemma(v) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
    {%- elif value is sequence %}[{% for v in value %}{{ gemma(v) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ value }}{% endif %}
{%- endmacro %}"#;

impl Family {
    pub(crate) fn template(&self) -> String {
        let Self {
            around: [open, close],
            call,
            ..
        } = self;
        let calls = format!(
            "{{% if m.tool_calls %}}{open}{{% for c in m.tool_calls %}}\
             {{% set name = c.function.name %}}{{% set arguments = c.function.arguments %}}\
             {call}{{% endfor %}}{close}{{% endif %}}"
        );
        format!(
            "{MACROS}{{{{ tools | tojson }}}}{{% for m in messages %}}§{{{{ m.role }}}} \
             {{{{ m.content }}}}{calls}{{% endfor %}}§assistant "
        )
    }

    pub(crate) fn named(name: &str) -> &'static Self {
        FAMILIES.iter().find(|one| one.name == name).unwrap()
    }
}

const DSML: &str = "<｜DSML｜invoke name=\"{{ name }}\">\n{% for k, v in arguments | items %}\
    <｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ json(v) }}\
    </｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>\n";

pub(crate) static FAMILIES: [Family; 18] = [
    Family {
        name: "Hermes",
        around: ["", ""],
        call: "<tool_call>\n{{ c.function | tojson }}\n</tool_call>\n",
    },
    Family {
        name: "Seed-OSS",
        around: ["", ""],
        call: "<seed:tool_call>\n<function={{ name }}>\n{% for k, v in arguments | items %}\
            <parameter={{ k }}>{{ v }}</parameter>\n{% endfor %}</function>\n</seed:tool_call>",
    },
    Family {
        name: "Qwen3-Coder",
        around: ["", ""],
        call: "<tool_call>\n<function={{ name }}>\n{% for k, v in arguments | items %}\
            <parameter={{ k }}>\n{{ json(v) if v is sequence else v }}\n</parameter>\n{% endfor %}\
            </function>\n</tool_call>\n",
    },
    Family {
        name: "GLM",
        around: ["", ""],
        call: "<tool_call>{{ name }}{% for k, v in arguments | items %}<arg_key>{{ k }}</arg_key>\n\
            <arg_value>{{ json(v) }}</arg_value>{% endfor %}</tool_call>",
    },
    Family {
        name: "Gemma 4",
        around: ["", ""],
        call: "<|tool_call>call:{{ name }}{{ gemma(arguments) }}<tool_call|>{# <|channel>thought <channel|> #}",
    },
    Family {
        name: "DeepSeek-V3",
        around: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        // As the published template, it fails on arguments that are no string.
        call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name + '\\n```json\\n' + arguments }}\
            \n```<｜tool▁call▁end｜>",
    },
    Family {
        name: "DeepSeek-V3.1",
        around: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        call: "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>{{ json(arguments) }}<｜tool▁call▁end｜>",
    },
    Family {
        name: "DeepSeek-V3.2",
        around: ["<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"],
        call: DSML,
    },
    Family {
        name: "DeepSeek-V4",
        around: ["<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"],
        call: DSML,
    },
    Family {
        name: "Kimi K2",
        around: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        call: "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ json(arguments) }}<|tool_call_end|>",
    },
    Family {
        name: "MiniMax-M2",
        around: ["<minimax:tool_call>\n", "</minimax:tool_call>"],
        call: "<invoke name=\"{{ name }}\">\n{% for k, v in arguments | items %}\
            <parameter name=\"{{ k }}\">{{ json(v) }}</parameter>\n{% endfor %}</invoke>\n",
    },
    Family {
        name: "MiniMax-M1",
        around: ["<tool_calls>\n", "</tool_calls>"],
        call: "{{ c.function | tojson }}\n",
    },
    Family {
        name: "Nemotron Nano 2",
        around: ["<TOOLCALL>[", "]</TOOLCALL>"],
        call: "{{ c.function | tojson }}{{ ', ' if not loop.last }}",
    },
    Family {
        name: "Mistral Nemo",
        around: ["[TOOL_CALLS][", "]"],
        call: "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}",
    },
    Family {
        name: "Mistral",
        around: ["", ""],
        call: "{{ raise_exception('bad id') if c.id | length != 9 }}\
            [TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]{{ json(arguments) }}",
    },
    Family {
        name: "Llama 3",
        around: ["", ""],
        call: "{{ {'name': name, 'parameters': arguments} | tojson }}",
    },
    Family {
        name: "Granite 3",
        around: [
            "{# <|tool_call|> <think></think><response></response> #}",
            "",
        ],
        call: "",
    },
    Family {
        name: "Harmony",
        around: ["", ""],
        call: " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ json(arguments) }}<|call|>",
    },
];
