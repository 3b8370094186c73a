//! Keeping the health true while no request comes.

use std::{sync::Arc, time::Duration};

use kameo::prelude::*;

use super::CoordinatorActor;
use crate::{group::Home, scheduler::Sequence};

/// How often the checkpoint's files are looked at, and a job that fails is tried again.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Without traffic, only a step of its own tells the coordinator whether it could answer.
pub(super) async fn probe_when_in_doubt(home: Arc<Home>, actor: WeakActorRef<CoordinatorActor>) {
    let Some(model) = home.workload.model() else {
        return;
    };
    loop {
        tokio::time::sleep(PROBE_INTERVAL).await;
        let model = model.clone();
        let files = home.executor().aside(move || Ok(model.check_files()?));
        if (home.monitor.is_failing() || files.await.is_err())
            && let Some(actor) = actor.upgrade()
        {
            let _ = actor.tell(Probe).try_send();
        }
    }
}

struct Probe;

impl Message<Probe> for CoordinatorActor {
    type Reply = ();

    async fn handle(&mut self, _: Probe, _: &mut Context<Self, ()>) {
        if self.with_scheduler(|scheduler| scheduler.is_idle()) == Some(true) {
            let (sequence, score) = Sequence::probe();
            self.probe = Some(score);
            self.with_scheduler(|scheduler| scheduler.add(sequence));
        }
    }
}
