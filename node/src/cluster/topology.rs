//! From a cluster's description to its slots: each rank's hardware and connector.

use std::{ffi::OsString, net::IpAddr, sync::Arc};

use partita_transport::Keys;

use super::{
    Cluster, Machine, RankOptions, RankSpec, Ranks, ReceptionSettings, Topology, folders, keys,
    loopback::Loopback,
    network::{Address, Dialer, Listening, interface_address},
    options::cache_folder,
    spec::Start,
    ssh::Destination,
    started::{self, Briefing, Started},
};
use crate::{
    DeviceChoice, Error, Result,
    group::{Described, Slot, SlotKind},
    limits::MAX_RANKS,
    rank::{Connector, Hardware, cores, numa_cores, real_gpus},
    worker::Local,
};

/// One rank, once groups are spelt out.
struct Placed {
    spec: RankSpec,
    /// What comes before its own command.
    launcher: Vec<String>,
    /// Whether it shares the coordinator's cores.
    local: bool,
    /// Its number among the ranks of its machine, where that is known.
    neighbour: usize,
}

impl Topology for Cluster {
    fn ranks(&self, machine: Machine) -> Result<Ranks> {
        self.check().map_err(|flaw| Error::Settings(flaw.problem))?;
        if let Some(interface) = &self.interface {
            interface_address(interface, false)?;
        }
        let mut ranks = self.place(machine)?;
        let own = ranks
            .iter()
            .position(|rank| rank.spec.start == Start::Inside);
        let kinds = Vec::from_iter(ranks.iter().map(|rank| self.kind(rank)));
        let mut decoder = RankOptions::default();
        let local = ranks
            .iter_mut()
            .filter(|rank| rank.local)
            .map(|rank| &mut rank.spec.options);
        let users = own
            .is_none()
            .then_some(&mut decoder)
            .into_iter()
            .chain(local);
        let spin = divide(machine, users.collect())?;

        let slot = |(index, rank): (usize, &Placed)| {
            let (spec, spin) = (&rank.spec, spin || !rank.local);
            Ok(Slot {
                name: spec.name.clone(),
                share: spec.share,
                memory: spec.options.memory,
                timeout: self.timeout,
                speed: None,
                connector: (own != Some(index))
                    .then(|| self.connector(rank, spin))
                    .transpose()?,
                kind: kinds[index].clone(),
            })
        };
        Ok(Ranks {
            home: self
                .options(own.map_or(&decoder, |own| &ranks[own].spec.options))
                .hardware(spin),
            slots: ranks.iter().enumerate().map(slot).collect::<Result<_>>()?,
            described: self.ranks.iter().filter_map(described).collect(),
            split: self.split,
            stages: self.stages,
            reception: ReceptionSettings {
                interface: self.interface.clone(),
                ports: self.ports.clone(),
                timeout: self.timeout,
            },
            plans: cache_folder(self.cache.as_deref()).map(|folder| folder.join("plans")),
        })
    }
}

impl Cluster {
    /// What a reload compares: a rank's settings as the user wrote them, but for its share and memory.
    fn kind(&self, Placed { spec, launcher, .. }: &Placed) -> SlotKind {
        let spec = RankSpec {
            share: None,
            options: self.options(&spec.options),
            ..spec.clone()
        };
        let shared = (&self.keys, &self.interface, &self.ports, self.timeout);
        let shared = (spec.start != Start::Inside).then_some(shared);
        SlotKind::Listed(format!("{:?}", (spec, launcher, shared)))
    }

    fn place(&self, machine: Machine) -> Result<Vec<Placed>> {
        let mut ranks = Vec::new();
        for spec in &self.ranks {
            let neighbours = ranks.iter().filter(|rank: &&Placed| rank.local).count();
            let alone = |local| Placed {
                neighbour: if local { neighbours } else { 0 },
                spec: spec.clone(),
                launcher: Vec::new(),
                local,
            };
            match &spec.start {
                Start::Inside if self.may_use_all_gpus(spec, machine) => {
                    ranks.extend(one_for_each_gpu(spec))
                }
                Start::Inside | Start::Loopback | Start::Process => ranks.push(alone(true)),
                Start::Described(_) => {}
                Start::Address(_) => ranks.push(alone(false)),
                Start::Ssh(host) => ranks.push(alone(destination(host)?.address.is_loopback())),
                Start::Slurm(layout) => {
                    ranks.extend(layout.steps()?.into_iter().map(|step| Placed {
                        spec: RankSpec {
                            name: format!("{}-{}", spec.name, step.suffix),
                            ..spec.clone()
                        },
                        launcher: step.srun,
                        local: step.beside_coordinator,
                        neighbour: step.socket
                            + if step.beside_coordinator {
                                neighbours
                            } else {
                                0
                            },
                    }))
                }
            }
        }
        match ranks.len() {
            1..=MAX_RANKS => Ok(ranks),
            count => Err(Error::Settings(format!(
                "this allocation makes {count} ranks, but a cluster has 1 to {MAX_RANKS}"
            ))),
        }
    }

    /// Whether `rank` is the only one on this machine, and is left to choose its device and share.
    fn may_use_all_gpus(&self, rank: &RankSpec, machine: Machine) -> bool {
        let here = self.ranks.iter().filter(|other| {
            matches!(
                other.start,
                Start::Inside | Start::Loopback | Start::Process
            )
        });
        let is_bounded = rank.share.is_some() || rank.options.memory.is_some();
        here.count() == 1
            && !is_bounded
            && rank.options.device.unwrap_or(machine.device) == DeviceChoice::Auto
    }

    /// The slot holds the bound on memory, so that the rank still reports what is really free.
    fn options(&self, own: &RankOptions) -> RankOptions {
        RankOptions {
            memory: None,
            cache: own.cache.clone().or_else(|| self.cache.clone()),
            cache_size: own.cache_size.or(self.cache_size),
            ..own.clone()
        }
    }

    fn connector(&self, rank: &Placed, spin: bool) -> Result<Arc<dyn Connector>> {
        let (spec, options) = (&rank.spec, self.options(&rank.spec.options));
        let dialer = |keys| Dialer {
            keys,
            interface: self.interface.clone(),
        };
        let shared = self
            .interface
            .clone()
            .filter(|name| name.parse::<IpAddr>().is_err());
        let mut interface = spec.interface.clone().or(shared);
        let hardware = || Hardware {
            neighbour: rank.neighbour,
            ..options.hardware(spin)
        };
        let (command, host) = match &spec.start {
            Start::Inside => return Ok(Arc::new(Local(hardware()))),
            Start::Loopback => return Ok(Arc::new(Loopback(hardware()))),
            Start::Described(_) => {
                return Err(Error::Internal("a described rank has no slot".into()));
            }
            Start::Address(address) => {
                let address: Address = address.parse().map_err(Error::Settings)?;
                let dialer = dialer(keys::read(self.keys.as_deref())?);
                return Ok(Arc::new(Listening { address, dialer }));
            }
            Start::Ssh(host) => {
                let destination = destination(host)?;
                (destination.command(spec)?, Some(destination.address.host))
            }
            Start::Process => {
                interface = Some("127.0.0.1".into());
                (self.command(rank), None)
            }
            Start::Slurm(_) => (self.command(rank), None),
        };
        let keys = Keys::generate()?;
        let ports = spec.ports.clone().or_else(|| self.ports.clone());
        let briefing = Briefing {
            keys: keys.to_pem().into(),
            options,
            spin,
            neighbour: rank.neighbour,
            interface,
            ports,
        };
        let name = spec.name.clone();
        Ok(Arc::new(Started {
            name,
            command,
            host,
            briefing,
            dialer: dialer(keys),
        }))
    }

    fn command(&self, Placed { spec, launcher, .. }: &Placed) -> Vec<OsString> {
        let binary = folders::expand(spec.binary.as_ref().unwrap_or(&self.program));
        let arguments = started::arguments(&spec.name).map(OsString::from);
        launcher
            .iter()
            .map(OsString::from)
            .chain([binary.into()])
            .chain(arguments)
            .collect()
    }
}

/// `spec` itself, unless this machine has several GPUs.
fn one_for_each_gpu(spec: &RankSpec) -> Vec<Placed> {
    let placed = |spec| Placed {
        spec,
        launcher: Vec::new(),
        local: true,
        neighbour: 0,
    };
    let on_gpu = |&index: &usize| {
        let mut rank = RankSpec {
            name: format!("{}-gpu{index}", spec.name),
            ..spec.clone()
        };
        rank.options.device = Some(DeviceChoice::Gpu(Some(index)));
        placed(rank)
    };
    match &real_gpus()[..] {
        several @ [_, _, ..] => several.iter().map(on_gpu).collect(),
        _ => vec![placed(spec.clone())],
    }
}

fn described(spec: &RankSpec) -> Option<Described> {
    let Start::Described(description) = &spec.start else {
        return None;
    };
    let memory = spec.options.memory.unwrap_or(u64::MAX);
    Some(Described {
        name: spec.name.clone(),
        share: spec.share,
        memory,
        speed: description.speed(),
    })
}

fn destination(host: &str) -> Result<Destination> {
    host.parse().map_err(Error::Settings)
}

/// Divides `machine` among those of its `users` that do not say what they take. Says whether every
/// thread then has a core, and so may spin.
fn divide(machine: Machine, mut users: Vec<&mut RankOptions>) -> Result<bool> {
    let total = machine.threads.unwrap_or_else(cores);
    if total == 0 {
        return Err(Error::Settings("at least one thread is needed".into()));
    }
    for user in &mut users {
        user.threads = user
            .threads
            .or(user.numa.and_then(numa_cores).map(|cores| cores.min(total)));
    }
    let threads =
        |users: &[&mut RankOptions]| users.iter().flat_map(|it| it.threads).sum::<usize>();
    let left = total.saturating_sub(threads(&users));
    let open = users.iter().filter(|user| user.threads.is_none()).count();
    for (index, user) in users
        .iter_mut()
        .filter(|user| user.threads.is_none())
        .enumerate()
    {
        user.threads = Some((left / open + usize::from(index < left % open)).max(1));
    }
    let devices: Vec<_> = users
        .iter()
        .map(|user| user.device.unwrap_or(machine.device))
        .collect();
    for (user, &device) in users.iter_mut().zip(&devices) {
        let sharers = devices.iter().filter(|&&other| other == device).count() as u64;
        user.device = Some(device);
        user.gpu_memory = user
            .gpu_memory
            .or(machine.gpu_memory.map(|bytes| bytes / sharers));
    }
    Ok(threads(&users) <= cores())
}
