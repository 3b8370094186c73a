//! Keeps a runtime polling its sockets for a moment instead of parking.

use std::time::{Duration, Instant};

use tokio::sync::watch;

/// Longer than the gap between two exchanges of a small model. Where gaps are longer than this,
/// a wake-up is too small a part of them to matter.
const AWAKE: Duration = Duration::from_millis(3);

pub(super) struct Spinner(watch::Sender<Instant>);

impl Spinner {
    /// Starts on the current runtime, asleep.
    pub(super) fn start() -> Self {
        let (sender, mut until) = watch::channel(Instant::now());
        tokio::spawn(async move {
            while until.changed().await.is_ok() {
                while Instant::now() < *until.borrow_and_update() {
                    tokio::task::yield_now().await;
                }
            }
        });
        Self(sender)
    }

    pub(super) fn stay_awake(&self) {
        self.0.send_replace(Instant::now() + AWAKE);
    }
}
