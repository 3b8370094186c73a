//! What threads share of an opened GPU without taking turns: its queue, its caches and its health.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use bytemuck::Pod;

use super::{
    commands::Command,
    memory::{Buffer, Memory},
    profile::KernelProfile,
};
use crate::{
    error::{Error, Result},
    gpu::{
        driver::{Abilities, Connection, Failure},
        kernels::{GRIDS, Pipeline, Variant},
    },
    sync::lock,
};

/// How long a wait polls before it sleeps. Waking costs as much as several kernels, which matters
/// for a token and not for a long prompt.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_millis(2);

pub(in crate::gpu) struct Context {
    pub name: String,
    pub driver: String,
    /// The connection's, without any that failed its test.
    pub abilities: Abilities,
    pub memory: Arc<Memory>,
    /// Idle buffers for read-backs.
    pub(super) readable: Mutex<Vec<Buffer>>,
    /// The tables of the formats that need them, made on first use.
    grids: OnceLock<Buffer>,
    pipelines: Mutex<HashMap<Variant, Arc<Pipeline>>>,
    pub(super) profile: Option<KernelProfile>,
    ticks: AtomicU64,
    connection: Arc<Connection>,
}

impl Deref for Context {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Context {
    /// `budget` bounds its memory, if that is known.
    pub(super) fn new(
        info: wgpu::AdapterInfo,
        connection: Arc<Connection>,
        budget: Option<u64>,
    ) -> Self {
        Self {
            profile: KernelProfile::if_wanted(&info.name, &connection.abilities),
            driver: format!("{} {} {}", info.backend, info.driver, info.driver_info),
            name: info.name,
            abilities: connection.abilities,
            memory: Arc::new(Memory::new(budget)),
            readable: Mutex::default(),
            grids: OnceLock::new(),
            pipelines: Mutex::default(),
            ticks: AtomicU64::new(0),
            connection,
        }
    }

    /// The compiled `variant`, which takes `immediates` bytes.
    fn pipeline(&self, variant: Variant, immediates: usize) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.pipelines).get(&variant) {
            return Ok(pipeline.clone());
        }
        // A driver can take seconds, during which the device must be seen to be alive.
        let compiled = thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            let variant = &variant;
            scope.spawn(move || {
                _ = sender.send(Pipeline::compile(self, variant, immediates as u32))
            });
            loop {
                match receiver.recv_timeout(Duration::from_millis(50)) {
                    Err(mpsc::RecvTimeoutError::Timeout) => self.tick(),
                    compiled => break compiled,
                }
            }
        });
        self.check()?;
        let pipeline = compiled.map_err(|_| self.error(format!("cannot compile {variant:?}")))?;
        Ok(lock(&self.pipelines)
            .entry(variant)
            .or_insert(Arc::new(pipeline))
            .clone())
    }

    fn grids(&self) -> Result<&Buffer> {
        if let Some(grids) = self.grids.get() {
            return Ok(grids);
        }
        let grids = self.constant(&GRIDS.bytes, "weights")?;
        Ok(self.grids.get_or_init(|| grids))
    }

    /// One run of a kernel over `grid` workgroups, with `values` as its immediates.
    pub(in crate::gpu) fn command(
        &self,
        variant: Variant,
        buffers: &[&Buffer],
        values: &impl Pod,
        grid: [usize; 3],
    ) -> Result<Command> {
        let values = bytemuck::bytes_of(values).to_vec();
        let with_grids;
        let buffers = if variant.needs_grids() {
            with_grids = [buffers, &[self.grids()?]].concat();
            &with_grids
        } else {
            buffers
        };
        let pipeline = self.pipeline(variant, values.len())?;
        let group = self
            .memory
            .bind(&self.device, &pipeline.layout, pipeline.writable, buffers);
        Ok(Command::Dispatch {
            pipeline,
            group,
            values,
            grid,
        })
    }

    /// Fails if the device has.
    pub(in crate::gpu) fn check(&self) -> Result<()> {
        match self.failure.get() {
            None => Ok(()),
            Some(Failure::Other(problem)) => Err(self.error(problem.clone())),
            Some(Failure::OutOfMemory) => Err(self.out_of_memory(
                "the driver has none left; close other programs that use the GPU".into(),
            )),
        }
    }

    pub(in crate::gpu) fn error(&self, problem: String) -> Error {
        Error::Device {
            device: self.name.clone(),
            problem,
        }
    }

    pub(in crate::gpu) fn out_of_memory(&self, problem: String) -> Error {
        Error::OutOfMemory {
            device: self.name.clone(),
            problem,
        }
    }

    /// Shows that work is going on. Waiting counts, since drivers end a hang by losing the device.
    pub(in crate::gpu) fn tick(&self) {
        self.ticks.fetch_add(1, Ordering::Relaxed);
    }

    pub(in crate::gpu) fn ticks(&self) -> u64 {
        self.ticks.load(Ordering::Relaxed)
    }

    /// Drives wgpu's callbacks until one has filled `answer`. If `urgent`, it spins at first.
    pub(in crate::gpu) fn wait_for<'a, T>(
        &self,
        answer: &'a OnceLock<T>,
        urgent: bool,
    ) -> Result<&'a T> {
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
    pub(in crate::gpu) fn settle(&self) -> Result<()> {
        self.drain(false)
    }

    /// As [`Context::settle`]. If `urgent`, it spins at first.
    pub(in crate::gpu) fn drain(&self, urgent: bool) -> Result<()> {
        let done = Arc::new(OnceLock::new());
        let signal = done.clone();
        self.queue.submit([]);
        self.queue
            .on_submitted_work_done(move || _ = signal.set(()));
        self.wait_for(&done, urgent).copied()
    }
}
