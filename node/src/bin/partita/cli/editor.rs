//! Reading what is typed into `chat`.

use std::{
    env, fs,
    io::{IsTerminal, stdin},
    path::PathBuf,
};

use rustyline::{
    Cmd, ConditionalEventHandler, Config, DefaultEditor, Event, EventContext, EventHandler,
    KeyEvent, Movement, RepeatCount, Result, error::ReadlineError,
};

const HISTORY_LINES: usize = 1000;

pub(super) struct Editor {
    lines: DefaultEditor,
    /// `None` if the lines come from a pipe.
    history: Option<PathBuf>,
}

impl Editor {
    pub(super) fn new() -> Result<Self> {
        let settings = Config::builder().auto_add_history(true);
        let settings = settings.history_ignore_space(true);
        let settings = settings.max_history_size(HISTORY_LINES)?.build();
        let mut lines = DefaultEditor::with_config(settings)?;
        let clear = EventHandler::Conditional(Box::new(ClearLine));
        lines.bind_sequence(KeyEvent::ctrl('C'), clear);
        let history = history_file().filter(|_| stdin().is_terminal());
        if let Some(file) = &history {
            // There is none at first.
            let _ = lines.load_history(file);
        }
        Ok(Self { lines, history })
    }

    /// `None` when the user leaves.
    pub(super) fn line(&mut self) -> Result<Option<String>> {
        let line = match self.lines.readline("> ") {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(None),
            line => line?,
        };
        if let Err(cause) = self.save() {
            self.history = None;
            tracing::warn!("the history cannot be saved: {cause}");
        }
        Ok(Some(line))
    }

    fn save(&mut self) -> Result<()> {
        let Some(file) = &self.history else {
            return Ok(());
        };
        file.parent().map(fs::create_dir_all).transpose()?;
        self.lines.append_history(file)
    }
}

fn history_file() -> Option<PathBuf> {
    let set = env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty());
    let state = (set.map(PathBuf::from)).or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(state.join("partita/chat-history"))
}

/// Ctrl-C clears a line that has been begun, and otherwise leaves as usual.
struct ClearLine;

impl ConditionalEventHandler for ClearLine {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, typed: &EventContext) -> Option<Cmd> {
        (!typed.line().is_empty()).then_some(Cmd::Kill(Movement::WholeBuffer))
    }
}
