//! Opens and closes devices one at a time, and not while the process exits.
//!
//! A driver tears itself down in an exit handler. NVIDIA's hangs or crashes if another thread is
//! closing a device just then, as a rank's thread does when its program has printed its answer. It
//! can also hang when two devices close at once.

#![allow(
    unsafe_code,
    reason = "an exit handler is registered with the C library"
)]

use std::{
    cell::Cell,
    ffi::c_int,
    ops::Deref,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use crate::sync::lock;

/// How long an exit waits for those already in the driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

static EXITING: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

// SAFETY: this is the C standard's signature, and the function has no preconditions.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Call it after opening a device: handlers run last first, and this one must precede the driver's.
pub(in crate::gpu) fn watch() {
    extern "C" fn drain() {
        EXITING.store(true, SeqCst);
        let began = Instant::now();
        while INSIDE.load(SeqCst) > 0 && began.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
    atexit(drain);
}

/// Runs `task` before the driver goes. If that is too late, what `task` owns is never dropped.
pub(in crate::gpu) fn unless_exiting(task: impl FnOnce()) {
    INSIDE.fetch_add(1, SeqCst);
    if EXITING.load(SeqCst) {
        std::mem::forget(task)
    } else {
        task()
    }
    INSIDE.fetch_sub(1, SeqCst);
}

/// Runs `task` while no other thread opens or closes anything. Calls may nest.
pub(in crate::gpu) fn alone<T>(task: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    thread_local!(static HAS_TURN: Cell<bool> = const { Cell::new(false) });

    let nested = HAS_TURN.replace(true);
    let _turn = (!nested).then(|| lock(&TURN));
    let result = task();
    HAS_TURN.set(nested);
    result
}

/// A value whose drop calls the driver, and closes the device if it is the last to use it.
pub(in crate::gpu) struct Guarded<T>(Option<T>);

impl<T> Guarded<T> {
    pub(in crate::gpu) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes the value")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        unless_exiting(move || alone(move || drop(value)));
    }
}
