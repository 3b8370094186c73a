//! Measuring this machine on request.

use std::time::{Duration, Instant};

use partita_engine::{Calibration, Format, Processor};

use super::RankOptions;
use crate::{
    DeviceChoice, Result,
    rank::{Hardware, best_gpu},
};

/// The formats that most models come in, the most telling first. Others borrow from the nearest.
const USUAL_FORMATS: &[Format] = &[
    Format::Q4_K,
    Format::BF16,
    Format::Q8_0,
    Format::MXFP4,
    Format::Q6_K,
    Format::Q4_0,
];

/// No further format is begun that would end after this.
const LIMIT: Duration = Duration::from_secs(8);

impl RankOptions {
    /// Measures the CPU and the GPU that these options name, and keeps their profiles. With no
    /// device named, the GPU is the best adapter, a software one too. It blocks for some seconds.
    ///
    /// Weights are measured in `formats` or, if that is empty, in as many of the usual ones as
    /// eight seconds allow.
    pub fn calibrate(&self, formats: &[Format]) -> Result<Vec<Calibration>> {
        let began = Instant::now();
        let best = |software| {
            best_gpu(software).map_or(DeviceChoice::Cpu, |index| DeviceChoice::Gpu(Some(index)))
        };
        let device = match self.device {
            None => best(true),
            Some(DeviceChoice::Auto) => best(false),
            Some(device) => device,
        };
        let placer = Hardware {
            device,
            ..self.hardware(true)
        }
        .placer()?;
        let (formats, limit) = if formats.is_empty() {
            (USUAL_FORMATS, LIMIT)
        } else {
            (formats, Duration::MAX)
        };
        let turns = match device {
            DeviceChoice::Cpu => &[(Processor::Cpu, limit)][..],
            _ => &[(Processor::Cpu, limit / 3), (Processor::Gpu, limit)],
        };
        let measure = |&(processor, limit): &(Processor, Duration)| {
            Ok(placer.calibrate(processor, formats, limit.saturating_sub(began.elapsed()))?)
        };
        turns.iter().map(measure).collect()
    }
}
