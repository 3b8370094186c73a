//! Threads, tasks and actors of Partita's own.

use std::{cell::RefCell, sync::mpsc, time::Duration};

use kameo::{
    Actor,
    actor::{ActorRef, Spawn},
    mailbox,
};
use tokio::task::JoinHandle;

use crate::{Error, Result, limits::MAILBOX_MESSAGES};

/// How long a thread that has finished waits for those that it started. One may have hung.
const CHILD_TIMEOUT: Duration = Duration::from_secs(10);

thread_local! {
    /// Each thread that this one starts holds a clone until it has dropped all that it owns.
    static CHILDREN: RefCell<Option<mpsc::Sender<()>>> = const { RefCell::new(None) };
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    thread
        .map(drop)
        .map_err(|cause| Error::Internal(format!("cannot start a thread: {cause}")))
}

/// Runs `main` on a new thread with a runtime of its own, so that no caller's runtime is blocked.
///
/// What `main` returns is dropped last, once its tasks and the threads that it started this way
/// are gone. A GPU driver can hang if the process exits while one of them closes a device.
pub(crate) fn on_own_thread<Last>(
    name: &str,
    main: impl Future<Output = Last> + Send + 'static,
) -> Result<()> {
    let parent = CHILDREN.with_borrow(Clone::clone);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().thread_name("partita-aside");
    spawn(name, move || match builder.build() {
        Ok(runtime) => {
            let (children, ended) = mpsc::channel();
            CHILDREN.set(Some(children));
            let last = runtime.block_on(main);
            // A download or a hung device must not keep the thread.
            runtime.shutdown_background();
            CHILDREN.set(None);
            let _ = ended.recv_timeout(CHILD_TIMEOUT);
            drop((last, parent));
        }
        Err(cause) => tracing::error!("cannot start a runtime: {cause}"),
    })
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Task(JoinHandle<()>);

impl Task {
    pub(crate) fn spawn(body: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(body))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// An actor that is killed when this is dropped, even in the middle of a message.
pub(crate) struct OwnedActor<A: Actor>(pub ActorRef<A>);

impl<A: Actor> OwnedActor<A> {
    /// Starts an actor with a mailbox of [`MAILBOX_MESSAGES`].
    pub(crate) fn spawn(args: A::Args) -> Self {
        Self(A::spawn_with_mailbox(
            args,
            mailbox::bounded(MAILBOX_MESSAGES),
        ))
    }

    /// Kills the actor, and waits until all that it owned is dropped.
    pub(crate) async fn stop(self) {
        self.0.kill();
        self.0.wait_for_shutdown().await;
    }
}

impl<A: Actor> Drop for OwnedActor<A> {
    fn drop(&mut self) {
        self.0.kill();
    }
}
