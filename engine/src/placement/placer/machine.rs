//! The devices with their profiles, and the trace and statistics that all placed work adds to.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::{
    device::{Accelerator, Device},
    error::{Error, Result},
    placement::{
        ExpertStatistics, OpComplexity, Processor, Profile, ProfileStore,
        costs::FamilyDemand,
        decide::{Decision, Location, Operation, Profiles, decide},
        trace::{Entry, Tracer},
    },
    sync::lock,
};

/// Where experts are computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertsOn {
    /// Wherever they are predicted to be faster.
    #[default]
    Auto,
    /// All lie in RAM, and the CPU computes them.
    Cpu,
    /// Those that do not fit on the GPU stream through it, however few the rows.
    Gpu,
}

/// What a [`Placer`](super::Placer) has beside its CPU.
#[derive(Clone, Default)]
pub struct PlacerOptions {
    /// Without one, everything runs on the CPU.
    pub gpu: Option<Device>,
    /// Overrules the placing of experts.
    pub experts: ExpertsOn,
    /// Without one, nothing is measured unless that is asked for.
    pub profiles: Option<Arc<dyn ProfileStore>>,
}

pub(super) struct Machine {
    pub cpu: Unit,
    pub gpu: Option<Unit>,
    pub experts: ExpertsOn,
    pub store: Option<Arc<dyn ProfileStore>>,
    /// Loading and computing hold this lock for reading. A measurement holds it for writing, so that
    /// nothing else runs while a device is timed.
    pub turn: RwLock<()>,
    /// Grows with each computation.
    pub calls: AtomicU64,
    tracer: Mutex<Option<Tracer>>,
    statistics: Mutex<ExpertStatistics>,
}

pub(super) struct Unit {
    pub device: Device,
    profile: Mutex<Profile>,
}

/// One operation that has been placed.
pub(super) struct Call<'a> {
    pub decision: Decision,
    pub rows: usize,
    /// The first names its family.
    pub demands: &'a [FamilyDemand],
}

impl Unit {
    pub(super) fn profile(&self) -> MutexGuard<'_, Profile> {
        lock(&self.profile)
    }
}

impl Machine {
    pub(super) fn new(
        cpu: Device,
        PlacerOptions {
            gpu,
            experts,
            profiles,
        }: PlacerOptions,
    ) -> Self {
        let unit = |device: Device| {
            let stored = profiles
                .as_ref()
                .and_then(|store| store.read(&device.0.identity()));
            Unit {
                device,
                profile: stored.filter(Profile::is_sound).unwrap_or_default().into(),
            }
        };
        Self {
            cpu: unit(cpu),
            gpu: gpu.filter(|gpu| gpu.0.accelerator().is_some()).map(unit),
            experts,
            store: profiles,
            turn: RwLock::default(),
            calls: AtomicU64::new(0),
            tracer: Mutex::default(),
            statistics: Mutex::default(),
        }
    }

    pub(super) fn units(&self) -> impl Iterator<Item = &Unit> {
        [&self.cpu].into_iter().chain(&self.gpu)
    }

    pub(super) fn unit(&self, processor: Processor) -> &Unit {
        self.gpu
            .as_ref()
            .filter(|_| processor == Processor::Gpu)
            .unwrap_or(&self.cpu)
    }

    pub(super) fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.gpu.as_ref()?.device.0.accelerator()
    }

    pub(super) fn tracer(&self) -> MutexGuard<'_, Option<Tracer>> {
        lock(&self.tracer)
    }

    pub(super) fn statistics(&self) -> MutexGuard<'_, ExpertStatistics> {
        lock(&self.statistics)
    }

    /// Keeps measurements away while the guard lives. Guards may nest.
    pub(super) fn loading(&self) -> RwLockReadGuard<'_, ()> {
        self.turn.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`Machine::loading`], for a computation.
    pub(super) fn computing(&self) -> RwLockReadGuard<'_, ()> {
        self.calls.fetch_add(1, Relaxed);
        self.loading()
    }

    /// `on_gpu` if there is a GPU, it is `wanted`, and it has the memory.
    pub(super) fn try_gpu<T>(
        &self,
        wanted: bool,
        on_gpu: impl FnOnce(&Device) -> Result<T>,
    ) -> Result<Option<T>> {
        match self
            .gpu
            .as_ref()
            .filter(|_| wanted)
            .map(|gpu| on_gpu(&gpu.device))
            .transpose()
        {
            Err(cause @ Error::OutOfMemory { .. }) => {
                tracing::info!("some weights stay in RAM: {cause}");
                Ok(None)
            }
            loaded => loaded,
        }
    }

    /// Places `operation`. It is as if there were no GPU unless that is `able` to take it.
    pub(super) fn decide(&self, operation: &Operation, location: Location, able: bool) -> Decision {
        let (cpu, gpu) = (
            self.cpu.profile(),
            self.gpu.as_ref().filter(|_| able).map(Unit::profile),
        );
        decide(
            operation,
            location,
            Profiles {
                cpu: &cpu,
                gpu: gpu.as_deref(),
            },
        )
    }

    /// Places an operation that goes with the weights or the residual on `home`.
    pub(super) fn follow(&self, home: Processor, rows: usize) -> Decision {
        let (complexity, fused_with) = (OpComplexity::Low, Some(home));
        let operation = Operation {
            rows,
            complexity,
            elements: 0,
            fused_with,
            on_cpu: &[],
            on_gpu: &[],
        };
        let location = if home == Processor::Gpu {
            Location::Gpu
        } else {
            Location::Host
        };
        self.decide(&operation, location, true)
    }

    /// Times `work`, which waits for its device, and enters it.
    pub(super) fn run<T>(&self, call: Call, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = work()?;
        let duration = start.elapsed();
        self.enter(&call, self.learn(&call, duration), start, duration);
        Ok(result)
    }

    /// Corrects the profile by a call's `duration`, and says what it had predicted.
    pub(super) fn learn(&self, call: &Call, duration: Duration) -> Option<f64> {
        let mut profile = self.unit(call.decision.processor).profile();
        let predicted = profile.predict(call.demands, call.rows)?;
        profile.observe(
            &call.demands[0],
            call.rows,
            duration.as_secs_f64() / predicted,
        );
        Some(predicted)
    }

    pub(super) fn enter(
        &self,
        call: &Call,
        predicted: Option<f64>,
        start: Instant,
        duration: Duration,
    ) {
        if let Some(tracer) = &mut *self.tracer() {
            let &Call {
                decision,
                rows,
                demands,
            } = call;
            tracer.enter(Entry {
                family: demands[0].family,
                decision,
                rows,
                predicted,
                start,
                duration,
            });
        }
    }
}
