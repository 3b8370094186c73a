//! One opened GPU: its queue, its caches and its health.

use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use super::{
    adapter::{self, GpuOptions},
    connection::{Connection, Failure},
    exit::Guarded,
    kernels::Pipelines,
    memory::Memory,
    profile::Profile,
    submit::Submitter,
    transfer::HELPERS,
    vulkan,
    work::Recorder,
};
use crate::error::{Error, Result};

/// How long a wait polls before it sleeps. Waking costs as much as several kernels, which matters
/// for a token and not for a long prompt.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_millis(2);

/// Threads that together encode faster than any GPU runs.
const ENCODERS: usize = 3;

/// A shared handle to an opened GPU.
#[derive(Clone)]
pub(super) struct Gpu(Arc<Guarded<Context>>);

pub(super) struct Context {
    pub name: String,
    pub driver: String,
    pub memory: Arc<Memory>,
    pub pipelines: Pipelines,
    /// The grids of the IQ formats, once a kernel has needed them.
    pub grids: std::sync::OnceLock<super::memory::Buffer>,
    pub recorder: Mutex<Recorder>,
    pub profile: Option<Profile>,
    ticks: AtomicU64,
    connection: Arc<Connection>,
}

impl Deref for Context {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Deref for Gpu {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Gpu {
    /// Opens an adapter with a budget and temporaries of its own.
    pub(super) fn open(
        options: &GpuOptions,
        connect: impl FnOnce(&'static wgpu::Adapter) -> Result<Arc<Connection>>,
    ) -> Result<Self> {
        let (all, index) = (
            adapter::all(),
            options.index.unwrap_or_else(adapter::default_adapter),
        );
        let adapter = all.get(index).ok_or_else(|| Error::Device {
            device: options
                .index
                .map_or("gpu".into(), |index| format!("gpu:{index}")),
            problem: match all.len() {
                0 => "no GPU adapter was found; install the card's Vulkan driver, check \
                      CUDA_VISIBLE_DEVICES, or use the CPU"
                    .into(),
                count => format!("no such adapter; this machine's are 0 to {}", count - 1),
            },
        })?;
        let wgpu::AdapterInfo {
            name,
            driver,
            driver_info,
            backend,
            ..
        } = adapter.get_info();
        let connection = connect(adapter)?;
        let Connection {
            abilities,
            device,
            queue,
            ..
        } = &*connection;
        let free = vulkan::memory(adapter).and_then(|(_, free)| free);
        let budget = options.memory.into_iter().chain(free).min();
        let memory = Arc::new(Memory::new(budget));
        let submitter = Submitter::new(device, queue, &memory.spares, ENCODERS.min(*HELPERS));
        Ok(Self(Arc::new(Guarded::new(Context {
            pipelines: Pipelines::default(),
            grids: Default::default(),
            recorder: Mutex::new(Recorder::new(submitter)),
            profile: Profile::if_wanted(&name, abilities),
            ticks: AtomicU64::new(0),
            driver: format!("{backend} {driver} {driver_info}"),
            name,
            memory,
            connection,
        }))))
    }
}

impl Context {
    /// Fails if the device has.
    pub(super) fn check(&self) -> Result<()> {
        match self.failure.get() {
            None => Ok(()),
            Some(Failure::Other(problem)) => Err(self.error(problem.clone())),
            Some(Failure::OutOfMemory) => Err(self.out_of_memory(
                "the driver has none left; close other programs that use the GPU".into(),
            )),
        }
    }

    pub(super) fn error(&self, problem: String) -> Error {
        Error::Device {
            device: self.name.clone(),
            problem,
        }
    }

    pub(super) fn out_of_memory(&self, problem: String) -> Error {
        Error::OutOfMemory {
            device: self.name.clone(),
            problem,
        }
    }

    /// Shows that work is going on. Waiting counts, since drivers end a hang by losing the device.
    pub(super) fn tick(&self) {
        self.ticks.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn ticks(&self) -> u64 {
        self.ticks.load(Ordering::Relaxed)
    }

    /// Drives wgpu's callbacks until one has filled `answer`. If `urgent`, it spins at first.
    pub(super) fn wait_for<'a, T>(&self, answer: &'a OnceLock<T>, urgent: bool) -> Result<&'a T> {
        // Unlike the device's own `poll`, its core's does not panic when the device is lost.
        let core = self.device.as_core().expect("native devices have a core");
        let began = Instant::now();
        loop {
            let spin = urgent && !self.abilities.software && began.elapsed() < SPIN;
            let nap = wgpu::wgt::PollType::Wait {
                submission_index: None,
                timeout: Some(NAP),
            };
            let polled = core.poll(if spin { wgpu::wgt::PollType::Poll } else { nap });
            if let Some(error) = polled.err().filter(|error| error.to_poll_error().is_none()) {
                self.failure
                    .get_or_init(|| Failure::lost(&error.to_string()));
            }
            self.check()?;
            self.tick();
            if let Some(answer) = answer.get() {
                return Ok(answer);
            }
        }
    }

    /// Waits for all that has been submitted or written.
    pub(super) fn settle(&self) -> Result<()> {
        self.drain(false)
    }

    /// As [`Context::settle`]. If `urgent`, it spins at first.
    pub(super) fn drain(&self, urgent: bool) -> Result<()> {
        let done = Arc::new(OnceLock::new());
        let signal = done.clone();
        self.queue.submit([]);
        self.queue
            .on_submitted_work_done(move || _ = signal.set(()));
        self.wait_for(&done, urgent).copied()
    }
}

/// Locks a cache or a list, which a panic elsewhere cannot have left unusable.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
