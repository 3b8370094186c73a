//! Moving running requests to new backbones without keeping them waiting.

use std::sync::Arc;

use super::CoordinatorActor;
use crate::{
    Result,
    coordinator::warm_up::{Due, WarmUp},
    group::Table,
    rank::Notice,
    runtime::lock,
};

impl CoordinatorActor {
    /// Begins, keeps or drops the warm-up, as `latest` needs, and says what is due.
    pub(super) fn follow_warm_up(&mut self, latest: &Arc<Table>) -> Result<Due> {
        let (Some(current), Some(scheduler), Some(model)) = (
            self.epochs.being_replaced(),
            &self.scheduler,
            self.home.workload.model(),
        ) else {
            self.warm_up = None;
            return Ok(Due::Step);
        };
        let scheduler = lock(scheduler);
        match &mut self.warm_up {
            Some(warm_up) if latest.has_state(&warm_up.table.state()) => {
                warm_up.table = latest.clone();
            }
            _ if self.failed_warm_up == Some(latest.version) => self.warm_up = None,
            _ => self.warm_up = WarmUp::new(current, latest.clone(), scheduler.counters().running),
        }
        match &mut self.warm_up {
            Some(warm_up) if latest.is_usable() => warm_up.due(&scheduler, model.vocabulary()),
            _ => Ok(Due::Step),
        }
    }

    /// Lends the pipeline to the warm-up for one turn. Nothing may be in flight.
    pub(super) async fn take_warm_up_turn(&mut self) -> Result<()> {
        let (Some(mut warm_up), Some(answering)) =
            (self.warm_up.take(), self.epochs.being_replaced().cloned())
        else {
            return Ok(());
        };
        let pipeline = self.epochs.switch(warm_up.table.clone())?;
        let (epoch, pairs) = (self.epochs.number(), warm_up.table.pairs(&self.home));
        let mut heard = Vec::new();
        // Only a notice about this table ends the warm-up. All are handled after the turn.
        let failure = async {
            while let Some(notice) = self.worker.notices.recv().await {
                let concerns_it = match &notice {
                    Notice::ShardFailed(_) => true,
                    Notice::StageFailed(failed, _) => *failed == epoch,
                    Notice::PeerLost(pair) => pairs.contains(pair),
                };
                heard.push(notice);
                if concerns_it {
                    return;
                }
            }
        };
        let has_worked = tokio::select! {
            biased;
            () = pipeline.loss() => false,
            () = failure => false,
            taken = warm_up.take_turn(&pipeline) => taken.is_ok(),
        };
        if has_worked {
            self.warm_up = Some(warm_up);
        } else {
            self.failed_warm_up = Some(warm_up.table.version);
        }
        self.next_batch = 0;
        if answering.is_usable() {
            self.epochs.switch(answering)?;
        } else {
            self.abandon_epoch();
        }
        heard
            .into_iter()
            .for_each(|notice| self.handle_notice(notice));
        Ok(())
    }

    /// Has the scheduler begin again on the backbones of `table`, with what their warm-up has left.
    pub(super) fn take_up_cache_of(&mut self, table: &Table) {
        let warm_up = self.warm_up.take();
        let warm_up = warm_up.filter(|it| table.has_state(&it.table.state()));
        let Some(capacity) = table.capacity else {
            return;
        };
        self.with_scheduler(|scheduler| {
            scheduler.lose_cache(capacity);
            if let Some(warm_up) = warm_up {
                scheduler.inherit_cache(warm_up.finish());
            }
        });
    }
}
