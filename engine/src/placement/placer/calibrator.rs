//! When devices are measured: on request, or in the background once a profile is missed.
//!
//! A measurement needs the machine to itself. So a background thread measures in the first pause
//! after some work, and stops as soon as work returns. If no pause comes, it measures at the end.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Placer,
    machine::{Machine, Unit},
};
use crate::{
    cost::Cost,
    error::Result,
    placement::{
        Measurement, Processor, Profile,
        ProviderOperationFamily::{Library, MatrixMultiply, Upload},
        costs::Bench,
    },
    sync::lock,
    weights::Format,
};

/// Longer than any gap within an answer, and shorter than a person's.
const PAUSE: Duration = Duration::from_secs(1);

/// What was measured on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Calibration {
    /// Which kind it is.
    pub device: Processor,
    /// What a person would call it.
    pub name: String,
    /// A family that is missing is one that it has no use for.
    pub costs: Vec<Measurement>,
}

/// What computing experts costs on a machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speeds {
    /// For weights in RAM.
    pub in_ram: Cost,
    /// For weights on its GPU, if it has one.
    pub on_gpu: Option<Cost>,
}

pub(super) struct Calibrator {
    background: Arc<Background>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What the calibrator shares with its thread.
struct Background {
    machine: Arc<Machine>,
    /// Of the weights that were loaded.
    formats: Mutex<BTreeSet<Format>>,
    wanted: AtomicBool,
    closing: AtomicBool,
}

impl Calibrator {
    pub(super) fn new(machine: Arc<Machine>) -> Self {
        let real_gpu = machine.accelerator().is_some_and(|gpu| !gpu.is_software());
        let (formats, wanted, closing) = (Mutex::default(), real_gpu.into(), false.into());
        Self {
            background: Arc::new(Background {
                machine,
                formats,
                wanted,
                closing,
            }),
            thread: None.into(),
        }
    }

    /// Says that weights in `format` were loaded, and whether placing them `needs` a profile.
    pub(super) fn note(&self, format: Format, needs: bool) {
        lock(&self.background.formats).insert(format);
        if needs || self.background.wanted.load(Relaxed) {
            self.request();
        }
    }

    /// Starts the background thread, if a profile lacks something.
    pub(super) fn request(&self) {
        self.background.wanted.store(true, Relaxed);
        let (background, mut thread) = (self.background.clone(), lock(&self.thread));
        let idle = thread.as_ref().is_none_or(JoinHandle::is_finished);
        if idle && background.machine.store.is_some() && background.next(&[]).is_some() {
            let builder = thread::Builder::new().name("partita-measure".into());
            *thread = builder.spawn(move || background.measure_in_pauses()).ok();
        }
    }
}

impl Drop for Calibrator {
    fn drop(&mut self) {
        self.background.closing.store(true, Relaxed);
        if let Some(thread) = lock(&self.thread).take() {
            thread.thread().unpark();
            _ = thread.join();
        }
        self.background
            .machine
            .units()
            .for_each(|unit| self.background.machine.save(unit));
    }
}

/// One thing to measure.
#[derive(Clone, Copy, PartialEq)]
struct Subject {
    device: Processor,
    /// Of the weights, or `None` for the operations that have none.
    format: Option<Format>,
}

fn is_measured(profile: &Profile, Subject { device, format }: Subject) -> bool {
    let family = match (format, device) {
        (None, _) => Library,
        (_, Processor::Cpu) => MatrixMultiply,
        (_, Processor::Gpu) => Upload,
    };
    profile.has(family, format)
}

impl Background {
    /// Something that the profiles lack, and that has not been `tried`.
    fn next(&self, tried: &[Subject]) -> Option<Subject> {
        let formats = lock(&self.formats).clone();
        let devices = &[Processor::Cpu, Processor::Gpu][..self.machine.units().count()];
        let subjects = [None].into_iter().chain(formats.into_iter().map(Some));
        let all = subjects.flat_map(|format| {
            devices
                .iter()
                .map(move |&device| Subject { device, format })
        });
        all.filter(|subject| !tried.contains(subject))
            .find(|&subject| !is_measured(&self.machine.unit(subject.device).profile(), subject))
    }

    /// The thread's loop. A measurement that work interrupts is tried again in the next pause.
    fn measure_in_pauses(&self) {
        let (machine, mut seen, mut tried) = (&*self.machine, 0, Vec::new());
        while let Some(subject) = self.next(&tried) {
            let (calls, closing) = (machine.calls.load(Relaxed), self.closing.load(Relaxed));
            let paused = calls > 0 && (closing || calls == seen);
            let interrupted = || machine.calls.load(Relaxed) != calls;
            if paused && self.try_to_measure(subject, &interrupted) {
                tried.extend((!interrupted()).then_some(subject));
            } else if closing {
                return;
            } else {
                seen = calls;
                thread::park_timeout(PAUSE);
            }
        }
    }

    /// Says `false` if the machine is at work.
    fn try_to_measure(&self, subject: Subject, interrupted: &dyn Fn() -> bool) -> bool {
        /// Ranks in one process pause together, and would time each other's measurements.
        static MEASURING: Mutex<()> = Mutex::new(());

        let (machine, _alone) = (&*self.machine, lock(&MEASURING));
        let unit = machine.unit(subject.device);
        let stored = machine
            .store
            .as_ref()
            .and_then(|it| it.read(&unit.device.0.identity()));
        if let Some(stored) = stored.filter(|it| it.is_sound() && is_measured(it, subject)) {
            stored
                .measurements()
                .iter()
                .for_each(|it| unit.profile().insert(*it));
            return true;
        }
        let Ok(_busy) = machine.turn.try_write() else {
            return false;
        };
        if let Err(cause) = machine.measure(unit, subject.format, interrupted) {
            tracing::info!("a device cannot be measured now: {cause}");
        }
        true
    }
}

impl Machine {
    /// Measures weights in `format`, or else the families that have none, and keeps the result.
    fn measure(
        &self,
        unit: &Unit,
        format: Option<Format>,
        interrupted: &dyn Fn() -> bool,
    ) -> Result<()> {
        let tidy = || unit.device.0.accelerator().map_or(Ok(()), |gpu| gpu.tidy());
        let bench = Bench {
            device: &unit.device,
            cpu: &self.cpu.device,
            interrupted,
        };
        tidy()?;
        let measured = format.map_or_else(|| bench.rows(), |format| bench.weights(format));
        tidy()?;
        measured?
            .into_iter()
            .for_each(|measurement| unit.profile().insert(measurement));
        self.save(unit);
        Ok(())
    }

    fn save(&self, unit: &Unit) {
        let profile = unit.profile().clone();
        if let Some(store) = self
            .store
            .as_ref()
            .filter(|_| !profile.measurements().is_empty())
        {
            store.write(&unit.device.0.identity(), &profile);
        }
    }
}

impl Placer {
    /// Measures a device now, or the CPU if it has no GPU: every family, with as many of `formats`
    /// as `limit` allows.
    pub fn calibrate(
        &self,
        device: Processor,
        formats: &[Format],
        limit: Duration,
    ) -> Result<Calibration> {
        let device = Processor::gpu_if(device == Processor::Gpu && self.machine.gpu.is_some());
        let (unit, began) = (self.machine.unit(device), Instant::now());
        self.machine.measure(unit, None, &|| false)?;
        for &format in formats {
            let start = Instant::now();
            self.machine.measure(unit, Some(format), &|| false)?;
            if began.elapsed() + start.elapsed().mul_f64(1.3) > limit {
                break;
            }
        }
        let costs = unit.profile().measurements().to_vec();
        Ok(Calibration {
            device,
            name: unit.device.name(),
            costs,
        })
    }

    /// Its profiles' costs for experts in `format`, first brought up to date: a machine may be
    /// busier than it was.
    pub fn speeds(&self, format: Format) -> Result<Speeds> {
        if let Some(in_ram) = self.cpu().modelled_cost() {
            return Ok(Speeds {
                in_ram,
                on_gpu: None,
            });
        }
        let machine = &*self.machine;
        let _busy = machine.loading();
        let refresh = |unit: &Unit| {
            let bench = Bench {
                device: &unit.device,
                cpu: &machine.cpu.device,
                interrupted: &|| false,
            };
            let measured = bench.products(format).map(|(measurement, _)| measurement);
            unit.device
                .0
                .accelerator()
                .map_or(Ok(()), |gpu| gpu.tidy())?;
            unit.profile().insert(measured?);
            machine.save(unit);
            Ok(unit
                .profile()
                .cost(MatrixMultiply, Some(format))
                .unwrap_or_default())
        };
        let on_gpu = machine.try_gpu(true, |_| refresh(machine.unit(Processor::Gpu)))?;
        Ok(Speeds {
            in_ram: refresh(&machine.cpu)?,
            on_gpu,
        })
    }

    /// Whether its GPU was measured to both read and multiply more slowly than its CPU.
    pub fn gpu_is_slower(&self) -> bool {
        let cost = |unit: &Unit| unit.profile().cost(MatrixMultiply, Some(Format::Q4_K));
        let costs = self
            .machine
            .gpu
            .as_ref()
            .and_then(cost)
            .zip(cost(&self.machine.cpu));
        costs.is_some_and(|(gpu, cpu)| {
            gpu.per_byte > cpu.per_byte && gpu.per_operation > cpu.per_operation
        })
    }
}
