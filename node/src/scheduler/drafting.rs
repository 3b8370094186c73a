//! Giving the sequences that decode their drafts, and timing the steps that check them.

use partita_engine::SHORT_SPAN_ROWS;
use tokio::time::Instant;

use super::{InFlight, Scheduler, Sequence};
use crate::{limits::MAX_LOGIT_ROWS, speculation::Candidate};

impl Scheduler {
    /// The most rows that the sequences which decode may have in one batch.
    pub(super) fn decode_rows(&self) -> usize {
        self.capacity.rows().min(MAX_LOGIT_ROWS)
    }

    /// A prompt keeps the devices busy, so that no row beside it comes cheap.
    pub(super) fn has_prompt(&self) -> bool {
        !self.running.iter().all(Sequence::is_decoding)
    }

    /// Drafts for the sequences whose next step is due.
    pub(super) fn draft(&mut self) {
        let running = Vec::from_iter(self.running.iter().map(|it| it.admission));
        self.speculator.retain(&running);
        if self.speculator.is_off() || self.has_prompt() {
            return;
        }
        let (rows, others) = (self.decode_rows(), running.len().saturating_sub(1));
        let mut due = Vec::from_iter(self.running.iter_mut().filter(|it| it.awaits_draft()));
        let rows = SHORT_SPAN_ROWS.min(rows / due.len().max(1));
        let candidates = Vec::from_iter(due.iter_mut().map(|sequence| Candidate {
            room: sequence.reserve_guesses(rows, &mut self.cache, others),
            replayed: self.cache.is_recurrent.then_some(sequence.replayed()),
            context: sequence.context(),
        }));
        let drafts = self.speculator.draft(&candidates);
        for (sequence, draft) in due.into_iter().zip(drafts) {
            sequence.guesses = draft;
        }
    }

    /// Extends the draft of a lone sequence while that is being checked, to fill the next stage.
    pub(super) fn draft_ahead(&mut self) {
        let rows = SHORT_SPAN_ROWS.min(self.decode_rows());
        let [sequence] = &mut self.running[..] else {
            return;
        };
        if sequence.guesses.is_empty() || sequence.pending() > 0 || self.cache.is_recurrent {
            return;
        }
        let room = sequence.reserve_guesses(rows, &mut self.cache, 0);
        let further = (self.speculator).draft_ahead(sequence.context(), &sequence.guesses, room);
        sequence.guesses.extend(further);
    }

    /// Tells the speculator what `batch` has taken, now that it is recorded.
    pub(super) fn time_step(&mut self, batch: &InFlight) {
        let now = Instant::now();
        let previous = std::mem::replace(&mut self.last_recorded, now);
        if let Some(sent) = batch.timed_since {
            let rows = batch.spans.iter().map(|span| span.rows).sum();
            (self.speculator).time_step(batch.spans.len(), rows, now - sent.max(previous));
        }
    }
}
