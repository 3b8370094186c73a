//! Taking in the logits of a batch that has come back.

use std::{collections::HashMap, ops::Range};

use partita_engine::Rows;
use rayon::prelude::*;

use super::{Scheduler, Sent, Sequence, sequence::Recorded};
use crate::speculation::FinalRows;

/// Logits of a step from which its sequences are sampled on several threads.
const MANY_LOGITS: usize = 1 << 20;

impl Scheduler {
    /// Hands each sequence its rows of the oldest batch's logits, lets the finished ones go, and
    /// drafts for the others. Gives the numbers of the tokens that it has sampled, counted over all
    /// requests. An MTP layer needs the `final_rows` of the whole batch.
    pub(crate) fn record(&mut self, mut logits: Rows, final_rows: Option<Rows>) -> Range<u64> {
        let (width, before) = (logits.width(), self.generated);
        let Some(batch) = self.in_flight.pop_front() else {
            return before..before;
        };
        if logits.values().len() >= MANY_LOGITS {
            self.sample_ahead(&batch.spans, &mut logits);
        }
        let (mut logits, mut first_row) = (logits.values_mut().chunks_mut(width), 0);
        for sent in &batch.spans {
            let rows = first_row..first_row + sent.rows;
            first_row = rows.end;
            self.computed += sent.rows as u64;
            let logits = logits.by_ref().take(sent.outputs).collect();
            self.record_span(sent, logits, final_rows.as_ref().map(|it| it.slice(rows)));
        }
        self.time_step(&batch);
        self.draft();
        before..self.generated
    }

    /// Samples from the first row of each sequence's `logits`, on several threads.
    fn sample_ahead(&mut self, spans: &[Sent], logits: &mut Rows) {
        let width = logits.width();
        let (mut rows, mut firsts) = (logits.values_mut().chunks_mut(width), HashMap::new());
        for sent in spans {
            let own: Vec<_> = rows.by_ref().take(sent.outputs).collect();
            let first = own.into_iter().next().filter(|_| !sent.is_void);
            firsts.extend(first.map(|row| (sent.admission, row)));
        }
        let running = self.running.iter_mut();
        let work: Vec<_> = running
            .filter_map(|it| Some((firsts.remove(&it.admission)?, it)))
            .collect();
        work.into_par_iter()
            .for_each(|(row, sequence)| sequence.sample_ahead(row));
    }

    fn record_span(&mut self, sent: &Sent, logits: Vec<&mut [f32]>, final_rows: Option<Rows>) {
        let is_owner = |it: &Sequence| it.admission == sent.admission && !sent.is_void;
        let Some(index) = self.running.iter().position(is_owner) else {
            return;
        };
        let sequence = &mut self.running[index];
        let (length, accepted) = (sequence.length(), sequence.drafts.accepted);
        let outcome = sequence.record(sent.rows, logits, &mut self.cache);
        self.generated += (sequence.length() - length) as u64;
        self.drafts.accepted += sequence.drafts.accepted - accepted;
        if let Ok(Recorded { kept, rejects, .. }) = &outcome {
            let final_rows = final_rows.map(|rows| FinalRows {
                start: kept.start,
                rows: rows.slice(0..kept.len()),
            });
            (self.speculator).follow(sequence.context(), final_rows.as_ref());
            let later = self.in_flight.iter_mut().flat_map(|batch| &mut batch.spans);
            for later in later.filter(|it| *rejects && it.admission == sent.admission) {
                later.is_void = true;
            }
        }
        if outcome.as_ref().map_or(true, |it| it.finishes) {
            let mut ended = self.running.remove(index);
            ended.vacate(&mut self.cache);
            ended.kind.end(outcome.map(drop));
            self.speculator.change_load();
        }
    }
}
