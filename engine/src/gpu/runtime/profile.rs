//! Times each kernel with timestamp queries when `PARTITA_GPU_PROFILE` is set, and prints the
//! totals when the device closes. Every submission is then waited for, so the whole runs slower.

use std::{collections::HashMap, sync::Mutex};

use crate::{gpu::driver::Abilities, sync::lock};

pub(super) struct KernelProfile {
    device: String,
    /// Calls and nanoseconds, by kernel and grid.
    pub totals: Mutex<HashMap<String, (u64, f64)>>,
}

impl KernelProfile {
    pub(super) fn if_wanted(device: &str, abilities: &Abilities) -> Option<Self> {
        let wanted = abilities.timestamps && std::env::var_os("PARTITA_GPU_PROFILE").is_some();
        wanted.then(|| Self {
            device: device.into(),
            totals: Mutex::default(),
        })
    }
}

impl Drop for KernelProfile {
    fn drop(&mut self) {
        let mut totals: Vec<_> = lock(&self.totals).drain().collect();
        if totals.is_empty() {
            return;
        }
        totals.sort_by(|(_, (_, a)), (_, (_, b))| b.total_cmp(a));
        eprintln!(
            "{:>10} {:>8} {:>9}  kernel on {}",
            "total ms", "calls", "each us", self.device
        );
        for (label, (calls, nanoseconds)) in totals {
            let each = nanoseconds / 1e3 / calls as f64;
            eprintln!(
                "{:>10.2} {calls:>8} {each:>9.1}  {label}",
                nanoseconds / 1e6
            );
        }
    }
}
