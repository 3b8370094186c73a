//! A rank whose device only waits.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use partita_engine::{Cost, Device, Placer};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::SLOW_MOTION;
use crate::{
    Result,
    protocol::RankInfo,
    rank::{Rank, describe},
    runtime::{Executor, Job},
};

pub(super) fn open(cost: Cost) -> Result<Rank> {
    let device = Device::modelled(cost)?;
    let info = RankInfo {
        memory: 1 << 50,
        modelled: true,
        ..describe(&device)
    };
    let executor = Arc::new(Waiting {
        device: device.clone(),
        turn: Arc::default(),
        opened: Instant::now(),
    });
    Ok(Rank::new(
        Placer::new(device, Default::default()),
        executor,
        info,
    ))
}

struct Waiting {
    device: Device,
    /// Fair, so jobs run in the order in which they came.
    turn: Arc<Mutex<()>>,
    opened: Instant,
}

impl Executor for Waiting {
    fn run(&self, _rows: usize, job: Job) -> BoxFuture<'static, ()> {
        let (device, turn) = (self.device.clone(), self.turn.clone());
        Box::pin(async move {
            let _turn = turn.lock().await;
            job();
            let time = device.take_modelled_time();
            if !time.is_zero() {
                sleep(time * SLOW_MOTION).await;
            }
        })
    }

    fn run_aside(&self, job: Job) -> BoxFuture<'static, ()> {
        async { job() }.boxed()
    }

    fn was_just_paused(&self) -> bool {
        false
    }

    fn progress(&self, _: &Placer) -> u64 {
        self.opened.elapsed().as_millis() as u64
    }
}
