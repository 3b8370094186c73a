//! `partita devices`

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::grouped::{CpuOptions, Device};
use serde::Serialize;

use super::output;

#[derive(Args)]
pub(super) struct Devices {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    /// What `--device` takes.
    device: String,
    name: String,
    software: bool,
    total_memory: Option<u64>,
    free_memory: Option<u64>,
    features: Vec<String>,
}

impl Devices {
    pub(super) fn execute(self) -> Result<()> {
        let rows: Vec<_> = [cpu()?].into_iter().chain(gpus()).collect();
        if self.json {
            return output::json(&serde_json::json!({ "devices": rows }));
        }
        let size = |bytes: Option<u64>| bytes.map_or("unknown".into(), |b| ByteSize(b).to_string());
        for Row {
            device,
            name,
            software,
            total_memory,
            free_memory,
            features,
        } in rows
        {
            let (free, total) = (size(free_memory), size(total_memory));
            let kind = if software { ", in software" } else { "" };
            output::line(&format!(
                "{device:7}{name}{kind}\n       memory: {free} free of {total}"
            ))?;
            output::line(&format!("       features: {}", features.join(", ")))?;
        }
        Ok(())
    }
}

fn cpu() -> Result<Row> {
    let mut system = sysinfo::System::new().into_diagnostic()?;
    system.refresh_memory();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    Ok(Row {
        device: "cpu".into(),
        name: system
            .cpus()
            .first()
            .map_or("", |cpu| cpu.brand())
            .trim()
            .into(),
        software: false,
        total_memory: Some(system.total_memory()),
        free_memory: Some(system.available_memory()),
        features: vec![Device::cpu(CpuOptions::default()).into_diagnostic()?.name()],
    })
}

#[cfg(feature = "gpu")]
fn gpus() -> Vec<Row> {
    let row = |adapter: partita::Adapter| Row {
        device: format!("gpu:{}", adapter.index),
        name: format!("{} ({}, {})", adapter.name, adapter.backend, adapter.driver),
        software: adapter.software,
        total_memory: adapter.total_memory,
        free_memory: adapter.free_memory,
        features: adapter.features,
    };
    partita::adapters().into_iter().map(row).collect()
}

#[cfg(not(feature = "gpu"))]
fn gpus() -> Vec<Row> {
    Vec::new()
}
