//! The rows of one step: a ragged batch of runs of tokens.

use crate::{
    error::{Error, Result},
    limits::{MAX_STEP_ROWS, PAGE_TOKENS},
};

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// The tokens, at least one.
    pub tokens: Vec<u32>,
    /// The position of the first.
    pub start: usize,
    /// The sequence's page table: position `p` lies in page `pages[p / PAGE_TOKENS]`. Devices grow
    /// their cache up to the highest page named, so low numbers should be used first.
    pub pages: Vec<u32>,
    /// The slot of the sequence's recurrent state, which is cleared when `start` is 0.
    pub state: u32,
    /// How many of the last tokens need logits.
    pub outputs: usize,
}

/// Spans of different sequences; their tokens, in order, are the step's rows.
#[derive(Clone, Debug, Default)]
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
                start,
                outputs,
                ..span.clone()
            });
            first.spans.push(span);
        }
        [first, second].map(|mut half| {
            half.spans.retain(|span| !span.tokens.is_empty());
            half
        })
    }

    /// The rows that need logits.
    pub(super) fn output_rows(&self) -> Vec<usize> {
        let mut end = 0;
        let outputs = |span: &Span| {
            end += span.tokens.len();
            end - span.outputs..end
        };
        self.spans.iter().flat_map(outputs).collect()
    }

    pub(super) fn check(&self, vocabulary: usize) -> Result<()> {
        let refuse = |problem: String| Err(Error::Input(problem));
        if !(1..=MAX_STEP_ROWS).contains(&self.rows()) {
            return refuse(format!(
                "a step has 1 to {MAX_STEP_ROWS} rows, not {}",
                self.rows()
            ));
        }
        for Span {
            tokens,
            start,
            pages,
            outputs,
            ..
        } in &self.spans
        {
            if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
                return refuse(format!(
                    "token id {id} is outside the vocabulary of {vocabulary}"
                ));
            }
            if tokens.is_empty() || *outputs > tokens.len() {
                return refuse("a span needs a token, and one for each of its outputs".into());
            }
            if start.saturating_add(tokens.len()) > pages.len() * PAGE_TOKENS {
                return refuse("a span's page table is shorter than its sequence".into());
            }
        }
        Ok(())
    }
}
