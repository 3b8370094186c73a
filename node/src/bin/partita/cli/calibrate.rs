//! `partita calibrate`

use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{DeviceChoice, Format, Measurement, ProviderOperationFamily::Graph, RankOptions};

use super::output;

#[derive(Args)]
pub(super) struct Calibrate {
    /// cpu for the processor alone, or the GPU to measure beside it [default: the best adapter]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// Compute threads; each number has a profile of its own [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The weights' formats, such as q4_k,bf16 [default: as many usual ones as 10 s allow]
    #[arg(long, value_name = "FORMATS", value_delimiter = ',')]
    formats: Vec<Format>,
    /// Where to keep the profiles [default: ~/.cache/partita]
    #[arg(long, value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// Print the costs as JSON, in seconds
    #[arg(long)]
    json: bool,
}

impl Calibrate {
    pub(super) fn execute(self) -> Result<()> {
        let mut options = RankOptions::default();
        (options.device, options.threads, options.cache) = (self.device, self.threads, self.cache);
        let devices = options.calibrate(&self.formats).into_diagnostic()?;
        if self.json {
            return output::json(&serde_json::json!({ "devices": devices }));
        }
        for device in devices {
            output::line(&device.name)?;
            device
                .costs
                .iter()
                .try_for_each(|measurement| output::line(&describe(measurement)))?;
        }
        Ok(())
    }
}

fn describe(
    &Measurement {
        family,
        format,
        cost,
        ..
    }: &Measurement,
) -> String {
    let rate = |seconds: f64, unit| match seconds > 0.0 {
        true => format!("{:10.1} {unit}", 1e-9 / seconds),
        false => String::new(),
    };
    let rates = match family {
        Graph => format!("{:10.1} us a block", cost.per_operation * 1e6),
        _ => rate(cost.per_byte, "GB/s") + &rate(cost.per_operation, "GFLOP/s"),
    };
    let family = format!("{family:?}");
    let format = format.map_or("rows".into(), |it| it.to_string());
    format!("  {family:15}{format:7}{:8.1} us{rates}", cost.fixed * 1e6)
}
