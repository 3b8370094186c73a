//! From a cluster's description to its seats: each rank's hardware and connector.

use std::{ffi::OsString, net::IpAddr, sync::Arc};

use partita_transport::Keys;

use super::{
    Cluster, Machine, RankOptions, RankSpec, Seating, Topology, folders, keys,
    loopback::{self, Loopback},
    network::{Address, Dialer, Listening, interface_address},
    options::cache_folder,
    spec::Start,
    ssh::Destination,
    started::{self, Briefing, Started},
};
use crate::{
    Error, Result,
    coordinator::{Connector, Seat},
    limits::MAX_RANKS,
    rank::cores,
};

/// One rank, once groups are spelt out.
struct Placed {
    spec: RankSpec,
    /// What comes before its own command.
    launcher: Vec<String>,
    /// Whether it shares the coordinator's cores.
    local: bool,
}

impl Topology for Cluster {
    fn seating(&self, machine: Machine) -> Result<Seating> {
        self.check().map_err(|flaw| Error::Settings(flaw.problem))?;
        if let Some(interface) = &self.interface {
            interface_address(interface, false)?;
        }
        let mut ranks = self.place()?;
        let own = ranks
            .iter()
            .position(|rank| rank.spec.start == Start::Inside);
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

        let seat = |(index, rank): (usize, &Placed)| {
            let (spec, spin) = (&rank.spec, spin || !rank.local);
            Ok(Seat {
                name: spec.name.clone(),
                share: spec.share,
                memory: spec.options.memory,
                patience: if spec.start == Start::Inside {
                    loopback::PATIENCE
                } else {
                    self.timeout
                },
                connector: (own != Some(index))
                    .then(|| self.connector(rank, spin))
                    .transpose()?,
            })
        };
        Ok(Seating {
            home: self
                .options(own.map_or(&decoder, |own| &ranks[own].spec.options))
                .hardware(spin),
            seats: ranks.iter().enumerate().map(seat).collect::<Result<_>>()?,
            plans: cache_folder(self.cache.as_deref()).map(|folder| folder.join("plans")),
        })
    }
}

impl Cluster {
    fn place(&self) -> Result<Vec<Placed>> {
        let mut ranks = Vec::new();
        for spec in &self.ranks {
            let alone = |local| Placed {
                spec: spec.clone(),
                launcher: Vec::new(),
                local,
            };
            match &spec.start {
                Start::Inside | Start::Process => ranks.push(alone(true)),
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

    /// The seat holds the bound on memory, so that the rank still reports what is really free.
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
        let (command, host) = match &spec.start {
            Start::Inside => return Ok(Arc::new(Loopback(options.hardware(spin)))),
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
