//! The rows of one step: a ragged batch of runs of tokens.

use std::{collections::HashSet, ops::Range};

use serde::{Deserialize, Serialize};

use super::mixers::{MAX_NGRAM, Selection};
use crate::{
    cost::BatchShape,
    error::{Error, Result, ensure},
    limits::{MAX_PAGES, MAX_STATES, MAX_STEP_ROWS, PAGE_TOKENS},
};

/// How many pages and recurrent states the spans of all batches may name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSize {
    /// For [`Span::pages`].
    pub pages: usize,
    /// For [`Span::window_pages`].
    pub window_pages: usize,
    /// For [`Span::state`] and [`Span::resume`].
    pub states: usize,
}

impl CacheSize {
    /// Whether `span` names nothing beyond it.
    pub fn holds(&self, span: &Span) -> bool {
        let below = |ids: &[u32], limit: usize| ids.iter().all(|&id| (id as usize) < limit);
        below(&span.pages, self.pages)
            && below(&span.window_pages, self.window_pages)
            && below(&[span.state, span.resume.unwrap_or(0)], self.states)
    }

    /// The pages of a layer with that sliding `window`, or none.
    pub(crate) fn pages_of(&self, window: Option<usize>) -> usize {
        window.map_or(self.pages, |_| self.window_pages)
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    /// The tokens, at least one.
    pub tokens: Vec<u32>,
    /// The [`Span::EARLIER`] tokens before them, or all if there are fewer. Only models with an
    /// n-gram table need them.
    pub earlier: Vec<u32>,
    /// The position of the first.
    pub start: usize,
    /// The sequence's page table: position `p` lies in page `pages[p / PAGE_TOKENS]`. Devices grow
    /// their cache up to the highest page named, so low numbers should be used first.
    pub pages: Vec<u32>,
    /// The same for the layers with a sliding window, which never read the entries before it. If it
    /// is empty they use `pages`.
    pub window_pages: Vec<u32>,
    /// The slot of the sequence's recurrent state, which is cleared when `start` is 0.
    pub state: u32,
    /// A slot that is first copied to `state`, and so keeps the state as it was at `start`.
    pub resume: Option<u32>,
    /// How many of the last tokens need logits.
    pub outputs: usize,
}

/// Spans of different sequences; their tokens, in order, are the step's rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// The spans.
    pub spans: Vec<Span>,
}

impl Batch {
    /// The number of tokens.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// The same rows as two steps of equal size. The first must pass each block before the second.
    pub fn halves(self) -> [Self; 2] {
        let (mut first, mut second) = (Self::default(), Self::default());
        let mut room = self.rows() / 2;
        for mut span in self.spans {
            let later = span.tokens.split_off(room.min(span.tokens.len()));
            room -= span.tokens.len();
            let outputs = span.outputs.min(later.len());
            span.outputs -= outputs;
            let start = span.start + span.tokens.len();
            second.spans.push(Span {
                tokens: later,
                earlier: Span::last_few(&[&span.earlier[..], &span.tokens].concat()),
                start,
                outputs,
                resume: span.resume.filter(|_| span.tokens.is_empty()),
                ..span.clone()
            });
            first.spans.push(span);
        }
        [first, second].map(|mut half| {
            half.spans.retain(|span| !span.tokens.is_empty());
            half
        })
    }

    /// Each row's position.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.start..span.end())
    }

    /// Each row's token.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = u32> {
        self.spans.iter().flat_map(|span| &span.tokens).copied()
    }

    /// Whether any row has more entries than `selection` takes.
    pub(crate) fn is_sparse(&self, selection: Selection) -> bool {
        let mut spans = self.spans.iter();
        spans.any(|span| selection.is_sparse(span.end() - 1))
    }

    /// Each span's rows.
    pub(crate) fn span_rows(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let rows = |span: &Span| {
            end += span.tokens.len();
            end - span.tokens.len()..end
        };
        self.spans.iter().map(rows).collect()
    }

    /// The rows that need logits.
    pub fn output_rows(&self) -> Vec<usize> {
        let spans = self.spans.iter().zip(self.span_rows());
        spans
            .flat_map(|(span, rows)| rows.end - span.outputs..rows.end)
            .collect()
    }

    /// Fails unless devices can run it. It may have come from a peer.
    pub(crate) fn check(&self) -> Result<()> {
        let rows = self.rows();
        ensure(
            (1..=MAX_STEP_ROWS).contains(&rows),
            format_args!("a step has 1 to {MAX_STEP_ROWS} rows, not {rows}"),
        )?;
        self.spans.iter().try_for_each(Span::check)
    }

    /// Fails if a span would write to a recurrent state that another writes or copies.
    pub(crate) fn check_states_differ(&self) -> Result<()> {
        let mut seen = HashSet::<u32>::from_iter(self.spans.iter().filter_map(|span| span.resume));
        ensure(
            self.spans.iter().all(|span| seen.insert(span.state)),
            "two spans of a step cannot share a slot for recurrent state",
        )
    }
}

impl Span {
    /// The most tokens before a span that any model reads.
    pub const EARLIER: usize = MAX_NGRAM - 1;

    /// What [`Span::earlier`] is for a span that follows `tokens`.
    pub(crate) fn last_few(tokens: &[u32]) -> Vec<u32> {
        tokens[tokens.len().saturating_sub(Self::EARLIER)..].to_vec()
    }

    /// The position after its last token.
    pub(crate) fn end(&self) -> usize {
        self.start.saturating_add(self.tokens.len())
    }

    /// Its page table in a layer with that sliding `window`, or none.
    pub(crate) fn page_table(&self, window: Option<usize>) -> &[u32] {
        match window {
            Some(_) if !self.window_pages.is_empty() => &self.window_pages,
            _ => &self.pages,
        }
    }

    /// The span as a step of its own.
    pub(crate) fn shape(&self) -> BatchShape {
        BatchShape {
            rows: self.tokens.len(),
            sequences: 1,
            context: self.start + self.tokens.len() / 2,
        }
    }

    fn check(&self) -> Result<()> {
        ensure(
            !self.tokens.is_empty() && self.outputs <= self.tokens.len(),
            "a span needs a token, and one for each of its outputs",
        )?;
        self.check_table(&self.pages)?;
        if !self.window_pages.is_empty() {
            self.check_table(&self.window_pages)?;
        }
        let state = self.state.max(self.resume.unwrap_or(0));
        ensure(
            (state as usize) < MAX_STATES,
            format_args!("state slot {state} is past the limit of {MAX_STATES}"),
        )
    }

    fn check_table(&self, pages: &[u32]) -> Result<()> {
        ensure(
            self.end().div_ceil(PAGE_TOKENS) <= pages.len(),
            "a span's page table is shorter than its sequence",
        )?;
        ensure(
            pages.len() <= MAX_PAGES,
            format_args!("a page table has at most {MAX_PAGES} pages"),
        )?;
        match pages.iter().find(|&&page| page as usize >= MAX_PAGES) {
            Some(page) => Err(Error::Input(format!(
                "page {page} is past the limit of {MAX_PAGES}"
            ))),
            None => Ok(()),
        }
    }
}
