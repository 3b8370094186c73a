//! Where the ranks of a Slurm allocation go, and the srun that starts each.

use std::{collections::BTreeSet, env, fs};

use crate::{Error, Result, limits::MAX_RANKS};

/// How ranks are laid over a Slurm allocation. By default there is one on each node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slurm {
    /// One rank on each socket, bound to it. The nodes must be allocated whole, and be built like
    /// the coordinator's.
    pub per_socket: bool,
    /// Leaves the coordinator's node to the coordinator and the ranks inside it.
    pub other_nodes_only: bool,
}

/// One rank's job step. Each has its own, so that it can die and be restarted alone.
pub(super) struct Step {
    /// Tells it from the others of its group.
    pub suffix: String,
    /// What comes before the rank's own command.
    pub srun: Vec<String>,
    pub beside_coordinator: bool,
    /// Its number among the steps on its node.
    pub socket: usize,
}

const SRUN: [&str; 7] = [
    "srun",
    "--nodes=1",
    "--ntasks=1",
    "--overlap",
    "--whole",
    "--mpi=none",
    "--job-name=partita",
];

impl Slurm {
    pub(super) fn steps(self) -> Result<Vec<Step>> {
        let number = |name| env::var(name).ok()?.parse::<usize>().ok();
        let nodes = number("SLURM_JOB_NUM_NODES").ok_or_else(|| {
            Error::Settings("Slurm's ranks need an allocation: run under sbatch or salloc".into())
        })?;
        let own = number("SLURM_NODEID");
        let bindings = if self.per_socket {
            socket_bindings()?
        } else {
            vec!["none".into()]
        };
        let mut steps = Vec::new();
        for node in (0..nodes).take(MAX_RANKS + 2) {
            if self.other_nodes_only && own == Some(node) {
                continue;
            }
            for (socket, binding) in bindings.iter().enumerate() {
                let place = [
                    format!("--relative={node}"),
                    format!("--cpu-bind={binding}"),
                ];
                steps.push(Step {
                    suffix: if self.per_socket {
                        format!("{node}.{socket}")
                    } else {
                        node.to_string()
                    },
                    srun: SRUN.map(String::from).into_iter().chain(place).collect(),
                    beside_coordinator: own == Some(node),
                    socket,
                });
            }
        }
        Ok(steps)
    }
}

/// The CPUs of each of this machine's sockets, as srun takes them. Slurm runs only on Linux.
fn socket_bindings() -> Result<Vec<String>> {
    let cpus = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten()
        .flatten();
    let masks = cpus.flat_map(|cpu| fs::read_to_string(cpu.path().join("topology/core_siblings")));
    let masks: BTreeSet<_> = masks.map(|mask| mask.trim().replace(',', "")).collect();
    if masks.is_empty() {
        return Err(Error::Settings(
            "this machine lists no sockets: use one rank per node".into(),
        ));
    }
    Ok(masks
        .iter()
        .map(|mask| format!("mask_cpu:0x{mask}"))
        .collect())
}
