//! The work before a query joins the queue: its template, its tokens and its grammar. It blocks.

use partita::{Chat, Prompt};

use super::{Generator, Input, Options, Query, Tools, fill_in::FillIn};
use crate::server::{
    error::{ApiError, Result},
    grammar::{Demands, Grammar, Grammars, MIN_ANSWER_TOKENS},
};
use crate::styles::Turn;

/// The most tokens that a text is counted to, unless the context is longer.
const MAX_COUNTED_TOKENS: usize = 1 << 20;

/// Of all a query's choices together, each with its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 8 << 20;

/// The log-probabilities of echoed prompts in one reply, alternatives included.
const MAX_ECHOED_LOGPROBS: usize = 1 << 20;

/// The copies of a prompt's token that the scheduler, the sampler and the answer keep.
const BYTES_PER_PROMPT_TOKEN: usize = 3 * size_of::<u32>();

pub(in crate::server) struct Prepared {
    pub(super) prompts: Vec<Vec<u32>>,
    pub(super) options: Options,
    pub(super) echo: bool,
    /// `None` for a raw prompt.
    pub(super) turn: Option<Turn>,
    pub(super) grammar: Option<Grammar>,
}

impl Prepared {
    pub(in crate::server) fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// The memory that its prompts take until they are answered.
    pub(in crate::server) fn bytes(&self) -> usize {
        self.prompt_tokens() * self.options.choices * BYTES_PER_PROMPT_TOKEN
    }

    fn check_size(&self) -> Result<()> {
        let tokens = self.prompt_tokens() * self.options.choices;
        if tokens > MAX_PROMPT_TOKENS {
            let problem = format!("the prompts' tokens times n may be up to {MAX_PROMPT_TOKENS}");
            return Err(ApiError::invalid("n", problem));
        }
        let per_token = self
            .options
            .logprobs
            .map_or(0, |alternatives| alternatives + 1);
        if self.echo && tokens * per_token > MAX_ECHOED_LOGPROBS {
            let problem = format!("a reply has up to {MAX_ECHOED_LOGPROBS} log-probabilities");
            return Err(ApiError::invalid("echo", problem));
        }
        Ok(())
    }
}

impl Generator {
    pub(in crate::server) fn prepare(&self, query: Query, stream: bool) -> Result<Prepared> {
        let mut prepared = Prepared {
            prompts: Vec::new(),
            options: query.options,
            echo: false,
            turn: None,
            grammar: None,
        };
        let demands = match query.input {
            Input::Chat { mut chat, tools } => {
                let mut turn = self.shape_for_template(&mut chat, &tools)?;
                turn.json_answer = query.format.is_some();
                turn.whole_calls = !stream;
                let mut demands = tools.demands(query.format)?;
                self.add_prompt(&mut prepared, chat.into())?;
                let room = self.model.context - prepared.prompt_tokens();
                let room = prepared.options.max_tokens.unwrap_or(room).min(room);
                demands.preamble &= room >= MIN_ANSWER_TOKENS;
                prepared.turn = Some(turn.after(&prepared.prompts[0]));
                demands
            }
            Input::Raw {
                prompts,
                echo,
                suffix,
            } => {
                prepared.echo = echo;
                self.add_raw_prompts(&mut prepared, prompts, suffix)?;
                Tools::NONE.demands(query.format)?
            }
        };
        if demands.need_grammar() {
            if prepared.options.ignore_eos {
                let problem = "an answer to a schema has to end";
                return Err(ApiError::unsupported("ignore_eos", problem));
            }
            prepared.grammar = Some(self.compile(&demands, prepared.turn.as_ref())?);
        }
        Ok(prepared)
    }

    /// The tokens that the model would be given, whether or not they fit its context.
    pub(in crate::server) fn tokenize_chat(
        &self,
        mut chat: Chat,
        tools: &Tools,
    ) -> Result<Vec<u32>> {
        self.shape_for_template(&mut chat, tools)?;
        self.tokenize(chat.into())
    }

    pub(in crate::server) fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>> {
        let room = self.model.context.max(MAX_COUNTED_TOKENS);
        Ok(prompt.encode(&self.tokenizer, room)?)
    }

    fn shape_for_template(&self, chat: &mut Chat, tools: &Tools) -> Result<Turn> {
        chat.tools = tools.shown()?;
        let turn = self.style.prepare(chat);
        turn.map_err(|problem| ApiError::unsupported("tools", &problem))
    }

    fn add_raw_prompts(
        &self,
        prepared: &mut Prepared,
        prompts: Vec<Prompt>,
        suffix: Option<String>,
    ) -> Result<()> {
        let Some(suffix) = suffix else {
            return (prompts.into_iter()).try_for_each(|prompt| self.add_prompt(prepared, prompt));
        };
        let fill_in = FillIn::of(&self.tokenizer)?;
        let endings = fill_in.stop_tokens(&self.tokenizer);
        prepared.options.stop_tokens.extend(endings);
        for prompt in prompts {
            self.add_prompt(prepared, fill_in.prompt(prompt, &suffix)?)?;
        }
        Ok(())
    }

    fn add_prompt(&self, prepared: &mut Prepared, prompt: Prompt) -> Result<()> {
        let generates = prepared.options.max_tokens != Some(0);
        let ids = prompt.encode(&self.tokenizer, self.model.context - usize::from(generates))?;
        if ids.is_empty() {
            return Err(ApiError::bad_request("the prompt is empty"));
        }
        prepared.prompts.push(ids);
        prepared.check_size()
    }

    fn compile(&self, demands: &Demands, turn: Option<&Turn>) -> Result<Grammar> {
        let parameter = match demands.format {
            Some(_) => "response_format",
            None => "tools",
        };
        let refusal = |problem: &str| {
            ApiError::invalid(
                parameter,
                format!("the schema cannot be enforced: {problem}"),
            )
        };
        let build = || Grammars::new(self.model.vocabulary, &self.model.stop_tokens, &self.style);
        let grammars = self.grammars.get_or_init(build).as_ref();
        let grammars = grammars.map_err(|problem| refusal(problem))?;
        (grammars.compile(demands, turn)).map_err(|problem| refusal(&problem))
    }
}
