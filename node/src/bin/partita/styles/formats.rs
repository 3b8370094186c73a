//! The formats that are known. Each string is a [marker](super::marker).

/// How reasoning is set apart. It can only come first.
pub(crate) struct Reasoning {
    pub open: &'static str,
    pub close: &'static str,
    /// What may enclose the answer that follows.
    pub wrapper: Option<[&'static str; 2]>,
}

const fn reasoning(open: &'static str, close: &'static str) -> Reasoning {
    Reasoning {
        open,
        close,
        wrapper: None,
    }
}

pub(super) const THINK: Reasoning = reasoning("<think>", "</think>");

/// Each is told by its markers in the template. Any other model gets [`THINK`].
pub(super) const REASONINGS: [Reasoning; 4] = [
    reasoning("<|channel>thought", "<channel|>"),
    reasoning("[THINK]", "[/THINK]"),
    reasoning("<seed:think>", "</seed:think>"),
    Reasoning {
        wrapper: Some(["<response>", "</response>"]),
        ..THINK
    },
];

impl Reasoning {
    pub(super) fn markers(&self) -> Vec<&'static str> {
        let wrapper = self.wrapper.into_iter().flatten();
        [self.open, self.close].into_iter().chain(wrapper).collect()
    }
}

/// A run of calls is `open first CALL (next CALL)* close`, and text or another run may follow.
///
/// Each part lists its spellings, the usual one first. An empty one makes the part optional.
pub(crate) struct CallFormat {
    pub name: &'static str,
    pub open: &'static [&'static str],
    pub first: &'static [&'static str],
    pub call: Call,
    pub next: &'static [&'static str],
    pub close: &'static [&'static str],
    /// Whether an answer may also be a call with no `open` before it.
    pub bare: bool,
    pub(super) ids: Ids,
    /// What tells this format in a template that cannot render a call: all of these texts.
    pub(super) signs: &'static [&'static str],
}

pub(crate) enum Call {
    /// `{"name": ..., "arguments": ...}`
    Object,
    /// `NAME after_name ARGUMENTS end`
    Named {
        after_name: &'static [&'static str],
        arguments: Arguments,
        end: &'static str,
    },
}

pub(crate) enum Arguments {
    Json,
    /// JSON with bare keys, and with strings between two [`GEMMA_QUOTE`]s and never escaped.
    Gemma,
    Tagged(Tags),
}

/// A parameter is `key NAME string TEXT end`, or `key NAME other JSON end`.
pub(crate) struct Tags {
    pub key: &'static str,
    pub string: &'static str,
    /// Where this is the same as `string`, only the tool's schema tells a value's type.
    pub other: &'static str,
    pub end: &'static str,
    /// Whether a value stands between two line breaks that are not part of it.
    pub padded: bool,
}

/// What a template needs the ids of earlier calls to be.
#[derive(Clone, Copy)]
pub(super) enum Ids {
    Any,
    NineCharacters,
    /// `functions.NAME:NUMBER`
    Kimi,
}

pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// The keys under which [`Call::Object`] has its arguments.
pub(crate) const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// How a [bare](CallFormat::bare) call begins.
pub(crate) const OBJECT_HEADS: [&str; 4] = [
    r#"{ "name" :"#,
    r#"{ "type" : "function" , "name" :"#,
    r#"{ "arguments" :"#,
    r#"{ "parameters" :"#,
];

const NOTHING: &[&str] = &[""];

pub(super) const HERMES: CallFormat = CallFormat {
    name: "Hermes",
    open: &["<tool_call>\n"],
    first: NOTHING,
    call: Call::Object,
    next: &[],
    close: &["\n</tool_call>"],
    bare: false,
    ids: Ids::Any,
    signs: &[],
};

const fn parameters(padded: bool) -> Call {
    Call::Named {
        after_name: &[">"],
        arguments: Arguments::Tagged(Tags {
            key: "<parameter=",
            string: ">",
            other: ">",
            end: "</parameter>",
            padded,
        }),
        end: "</function>",
    }
}

const DSML: CallFormat = CallFormat {
    name: "DeepSeek-V3.2",
    open: &["<｜DSML｜function_calls>"],
    first: &["<｜DSML｜invoke name=\""],
    call: Call::Named {
        after_name: &["\">"],
        arguments: Arguments::Tagged(Tags {
            key: "<｜DSML｜parameter name=\"",
            string: "\" string=\"true\">",
            other: "\" string=\"false\">",
            end: "</｜DSML｜parameter>",
            padded: false,
        }),
        end: "</｜DSML｜invoke>",
    },
    next: &["<｜DSML｜invoke name=\""],
    close: &["</｜DSML｜function_calls>"],
    ..HERMES
};

/// A template gets the first that reads back a call which it rendered.
pub(super) static FORMATS: [CallFormat; 17] = [
    HERMES,
    CallFormat {
        name: "Seed-OSS",
        open: &["<seed:tool_call>"],
        first: &["<function="],
        call: parameters(false),
        close: &["</seed:tool_call>"],
        ..HERMES
    },
    CallFormat {
        name: "Qwen3-Coder",
        // Qwen3-Coder often leaves the outer tag out.
        open: &["<tool_call>", "<function="],
        first: &["<function=", ""],
        call: parameters(true),
        next: &["<function="],
        close: &["</tool_call>", ""],
        ..HERMES
    },
    CallFormat {
        name: "GLM",
        call: Call::Named {
            after_name: NOTHING,
            arguments: Arguments::Tagged(Tags {
                key: "<arg_key>",
                string: "</arg_key> <arg_value>",
                other: "</arg_key> <arg_value>",
                end: "</arg_value>",
                padded: false,
            }),
            end: "</tool_call>",
        },
        close: NOTHING,
        ..HERMES
    },
    CallFormat {
        name: "Gemma 4",
        open: &["<|tool_call>"],
        first: &["call:"],
        call: Call::Named {
            after_name: NOTHING,
            arguments: Arguments::Gemma,
            end: "",
        },
        close: &["<tool_call|>"],
        ..HERMES
    },
    CallFormat {
        name: "DeepSeek-V3",
        open: &["<｜tool▁calls▁begin｜>"],
        first: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        call: Call::Named {
            after_name: &["\n```json\n"],
            arguments: Arguments::Json,
            end: "\n```<｜tool▁call▁end｜>",
        },
        next: &["\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        close: &["<｜tool▁calls▁end｜>", ""],
        signs: &["<｜tool▁call▁begin｜>", "```json"],
        ..HERMES
    },
    CallFormat {
        name: "DeepSeek-V3.1",
        open: &["<｜tool▁calls▁begin｜>"],
        first: &["<｜tool▁call▁begin｜>"],
        call: Call::Named {
            after_name: &["<｜tool▁sep｜>"],
            arguments: Arguments::Json,
            end: "<｜tool▁call▁end｜>",
        },
        next: &["<｜tool▁call▁begin｜>"],
        close: &["<｜tool▁calls▁end｜>"],
        signs: &["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"],
        ..HERMES
    },
    DSML,
    CallFormat {
        name: "DeepSeek-V4",
        open: &["<｜DSML｜tool_calls>"],
        close: &["</｜DSML｜tool_calls>"],
        ..DSML
    },
    CallFormat {
        name: "Kimi K2",
        open: &["<|tool_calls_section_begin|>"],
        first: &["<|tool_call_begin|>functions."],
        call: Call::Named {
            after_name: &[":*<|tool_call_argument_begin|>"],
            arguments: Arguments::Json,
            end: "<|tool_call_end|>",
        },
        next: &["<|tool_call_begin|>functions."],
        close: &["<|tool_calls_section_end|>"],
        ids: Ids::Kimi,
        signs: &[
            "<|tool_calls_section_begin|>",
            "<|tool_call_argument_begin|>",
        ],
        ..HERMES
    },
    CallFormat {
        name: "MiniMax-M2",
        open: &["<minimax:tool_call>"],
        first: &["<invoke name=\""],
        call: Call::Named {
            after_name: &["\">"],
            arguments: Arguments::Tagged(Tags {
                key: "<parameter name=\"",
                string: "\">",
                other: "\">",
                end: "</parameter>",
                padded: false,
            }),
            end: "</invoke>",
        },
        next: &["<invoke name=\""],
        close: &["</minimax:tool_call>"],
        ..HERMES
    },
    CallFormat {
        name: "MiniMax-M1",
        open: &["<tool_calls>"],
        first: &["", "["],
        next: &["", ","],
        close: &["</tool_calls>", "] </tool_calls>"],
        ..HERMES
    },
    CallFormat {
        name: "Nemotron Nano 2",
        open: &["<TOOLCALL>"],
        first: &["["],
        next: &[","],
        close: &["] </TOOLCALL>"],
        ..HERMES
    },
    CallFormat {
        name: "Mistral Nemo",
        open: &["[TOOL_CALLS]"],
        first: &["["],
        next: &[","],
        close: &["]"],
        ids: Ids::NineCharacters,
        ..HERMES
    },
    CallFormat {
        name: "Mistral",
        open: &["[TOOL_CALLS]"],
        call: Call::Named {
            after_name: &["[ARGS]", "[CALL_ID]*[ARGS]"],
            arguments: Arguments::Json,
            end: "",
        },
        close: NOTHING,
        ids: Ids::NineCharacters,
        ..HERMES
    },
    CallFormat {
        name: "Llama 3",
        open: &["<|python_tag|>"],
        next: &[";"],
        close: NOTHING,
        bare: true,
        ..HERMES
    },
    CallFormat {
        name: "Granite 3",
        // Granite 3.1 often spells its tag the second way.
        open: &["<|tool_call|>", "<tool_call>"],
        first: &["[", ""],
        next: &[", "],
        close: &["]", ""],
        signs: &["<|tool_call|>"],
        ..HERMES
    },
];

impl CallFormat {
    pub(super) fn markers(&self) -> Vec<&'static str> {
        let mut markers = [self.open, self.first, self.next, self.close].concat();
        if let Call::Named {
            after_name,
            arguments,
            end,
        } = &self.call
        {
            markers.extend(after_name.iter().chain([end]));
            match arguments {
                Arguments::Json => {}
                Arguments::Gemma => markers.push(GEMMA_QUOTE),
                Arguments::Tagged(tags) => {
                    markers.extend([tags.key, tags.string, tags.other, tags.end]);
                }
            }
        }
        markers
    }
}
