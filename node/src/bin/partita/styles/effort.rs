//! The levels of `reasoning_effort`. Clients know seven, and a template two or three.

use partita::{Chat, Message, Tokenizer};

/// From the least to the most.
pub(crate) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The levels that a template takes as they are meant, by their places in [`EFFORTS`].
#[derive(Clone)]
pub(super) struct Efforts(Vec<usize>);

impl Efforts {
    /// gpt-oss's template prints any word, but the model knows only these.
    pub(super) fn of_harmony() -> Self {
        Self(
            ["low", "medium", "high"]
                .into_iter()
                .filter_map(place)
                .collect(),
        )
    }

    /// Qwen3.8's template refuses a level that it does not know, GLM-5's takes it for its highest,
    /// and DeepSeek-V4's for its lowest, which has no name.
    pub(super) fn of(tokenizer: &Tokenizer) -> Self {
        let render = |level: &str| {
            let mut chat = Chat::new([Message::user("Why?")]);
            let variables = &mut chat.variables;
            variables.extend(["thinking", "enable_thinking"].map(|it| (it.into(), true.into())));
            variables.insert("reasoning_effort".into(), level.into());
            tokenizer.render_verbatim(&chat).ok()
        };
        let (texts, unknown) = (EFFORTS.map(render), render("unknown"));
        let source = tokenizer.template_source().unwrap_or_default();
        let source = source.replace('"', "'");
        let named = EFFORTS.map(|level| source.contains(&format!("'{level}'")));
        let levels = 0..EFFORTS.len();
        let has_unnamed = !(levels.clone()).any(|at| named[at] && texts[at] == unknown);
        let is_taken = |&at: &usize| {
            let is_lowest = has_unnamed && !named[..at].contains(&true);
            texts[at].is_some() && (named[at] || texts[at] != unknown || is_lowest)
        };
        Self(levels.filter(is_taken).collect())
    }

    /// Replaces a chat's level with the nearest of these, or the higher of two.
    pub(super) fn apply(&self, chat: &mut Chat) {
        if let Some(effort) = chat.variables.get_mut("reasoning_effort")
            && let Some(wanted) = effort.as_str().and_then(place)
            && let Some(&nearest) = self.0.iter().rev().min_by_key(|at| at.abs_diff(wanted))
        {
            *effort = EFFORTS[nearest].into();
        }
    }
}

fn place(level: &str) -> Option<usize> {
    EFFORTS.iter().position(|&known| known == level)
}
