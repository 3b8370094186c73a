//! What the ranks keep of earlier tokens, and how much of a prompt that spares.

use partita_engine::PAGE_TOKENS;

use super::pool::{Pool, PrefixKey};
use crate::planner::Capacity;

/// A chat's next turn may differ in the last few tokens of this prompt, as when a template drops
/// the reasoning that they open.
const TURN_TOKENS: usize = 8;

/// A long prompt is often followed by one that differs in about so many: another question.
const QUESTION_TOKENS: usize = 64;
const LONG_PROMPT: usize = 256;

/// Earlier resume points are multiples of this, where a step usually ends anyway.
const FAR_TOKENS: usize = 512;

pub(super) struct Cache {
    pub pages: Pool,
    /// For the layers with a sliding window.
    pub window_pages: Pool,
    pub states: Pool,
    pub window: Option<usize>,
    pub is_recurrent: bool,
}

/// How many of a prompt's first tokens are cached.
#[derive(Clone, Copy)]
pub(super) struct Hit {
    /// In the pages.
    pub shared: usize,
    /// In the window pages and the recurrent state too, so that it can start there.
    pub resumable: usize,
}

impl Cache {
    pub(super) fn new(capacity: &Capacity) -> Self {
        Self {
            pages: Pool::new(capacity.cache.pages),
            window_pages: Pool::new(capacity.cache.window_pages),
            states: Pool::new(capacity.cache.states),
            window: capacity.window,
            is_recurrent: capacity.is_recurrent,
        }
    }

    /// The first window page that the token at `position` reads.
    pub(super) fn first_in_window(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.unwrap_or(1)) / PAGE_TOKENS
    }

    /// Looks up a prompt by the `keys` of its pages.
    pub(super) fn find(&self, keys: &[PrefixKey]) -> Hit {
        let shared = keys.iter().take_while(|key| self.pages.knows(key)).count();
        let resumes = |&end: &usize| {
            let window = &keys[self.first_in_window(end * PAGE_TOKENS)..end];
            (!self.is_recurrent || self.states.knows(&keys[end - 1]))
                && window.iter().all(|key| self.window_pages.knows(key))
        };
        Hit {
            shared: shared * PAGE_TOKENS,
            resumable: (1..=shared).rev().find(resumes).unwrap_or(0) * PAGE_TOKENS,
        }
    }
}

impl Hit {
    /// The positions in a prompt of `length` tokens where later ones are likely to part from it,
    /// and where this one has parted from an earlier. States and windows are kept there.
    pub(super) fn resume_points(self, length: usize) -> Vec<usize> {
        let back = |tokens: usize, unit: usize| length.saturating_sub(tokens) / unit * unit;
        let mut points = vec![self.shared, back(TURN_TOKENS, PAGE_TOKENS)];
        if length - self.resumable >= LONG_PROMPT {
            points.push(back(QUESTION_TOKENS, PAGE_TOKENS));
        }
        let distances = std::iter::successors(Some(FAR_TOKENS), |it| Some(4 * it));
        let distances = distances.take_while(|&it| it < length);
        points.extend(distances.map(|it| back(it, FAR_TOKENS)));
        points.retain(|&point| point > self.resumable);
        points.sort_unstable();
        points
    }
}
