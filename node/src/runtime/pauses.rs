//! Noticing that this process has stood still, as under a laptop's closed lid.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use super::{Task, lock};

const TICK: Duration = Duration::from_millis(100);

/// A gap between ticks that no work on the actors' thread explains.
const PAUSE: Duration = Duration::from_millis(700);

/// The links that a pause has broken are all found so within this time.
pub(crate) const AFTERMATH: Duration = Duration::from_secs(5);

/// It reads the wall clock, since the monotonic one stands still while a machine sleeps.
pub(super) struct PauseWatch {
    ticks: Arc<Mutex<Ticks>>,
    _ticking: Task,
}

struct Ticks {
    last: SystemTime,
    last_after_pause: Option<SystemTime>,
}

impl Ticks {
    fn tick(&mut self) {
        let now = SystemTime::now();
        if now.duration_since(self.last).is_ok_and(|gap| gap > PAUSE) {
            self.last_after_pause = Some(now);
        }
        self.last = now;
    }
}

impl PauseWatch {
    pub(super) fn start() -> Self {
        let ticks = Arc::new(Mutex::new(Ticks {
            last: SystemTime::now(),
            last_after_pause: None,
        }));
        let shared = ticks.clone();
        let ticking = Task::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                lock(&shared).tick();
            }
        });
        Self {
            ticks,
            _ticking: ticking,
        }
    }

    pub(super) fn was_just_paused(&self) -> bool {
        let mut ticks = lock(&self.ticks);
        ticks.tick();
        ticks
            .last_after_pause
            .is_some_and(|at| at.elapsed().is_ok_and(|since| since < AFTERMATH))
    }
}
