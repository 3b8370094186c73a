//! Who is in each seat now, and the plan that suits them.

use std::sync::Arc;

use partita_engine::{Division, ExpertPlan, GpuBudget, GroupedOperationRequirement, MAX_STEP_ROWS};
use tokio::sync::mpsc;

use super::{
    Setup,
    supervisor::{Presence, Supervisor},
};
use crate::{
    Error, Result,
    member::Member,
    planner::{Candidate, Planner, Remembered},
    protocol::RankInfo,
    runtime::Task,
};

pub(crate) struct Roster {
    pub(super) setup: Arc<Setup>,
    seats: Vec<Presence>,
    changes: mpsc::UnboundedReceiver<(usize, Presence)>,
    _supervisors: Vec<Task>,
}

impl Roster {
    /// Tries every seat at once, and waits until each is filled or has failed.
    pub(crate) async fn gather(setup: Arc<Setup>) -> Result<Self> {
        let undecided = setup.seats.len() > 1 && setup.seats.iter().any(|s| s.share.is_none());
        let (measure, port) = (undecided || setup.always_measure, Arc::default());
        let (sender, mut changes) = mpsc::unbounded_channel();
        let supervise = |seat| {
            let (setup, port, changes) = (setup.clone(), Arc::clone(&port), sender.clone());
            Task::spawn(
                Supervisor {
                    seat,
                    setup,
                    measure,
                    port,
                    changes,
                }
                .run(),
            )
        };
        let supervisors = (0..setup.seats.len()).map(supervise).collect();
        let mut seats = vec![None; setup.seats.len()];
        while seats.iter().any(Option::is_none) {
            let (seat, presence) = changes.recv().await.ok_or(Error::Stopped)?;
            seats[seat] = Some(presence);
        }
        let seats = seats.into_iter().flatten().collect();
        let roster = Self {
            setup,
            seats,
            changes,
            _supervisors: supervisors,
        };
        let lacks = roster
            .members()
            .map(|m| (roster.name(m.seat), roster.missing_operations(m)));
        let lacks: Vec<_> = lacks.filter(|(_, missing)| !missing.is_empty()).collect();
        if lacks.is_empty() {
            Ok(roster)
        } else {
            Err(Error::MissingOperations(lacks))
        }
    }

    pub(crate) fn member(&self, seat: usize) -> Option<&Arc<Member>> {
        let Presence::Present(member, _) = &self.seats[seat] else {
            return None;
        };
        Some(member).filter(|member| member.loss().is_none())
    }

    fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        (0..self.seats.len()).filter_map(|seat| self.member(seat))
    }

    pub(super) fn is_complete(&self) -> bool {
        self.members().count() == self.seats.len()
    }

    fn name(&self, seat: usize) -> String {
        self.setup.seats[seat].name.clone()
    }

    fn missing_operations(&self, member: &Member) -> Vec<GroupedOperationRequirement> {
        let mut needs = self.setup.workload.requirements(self.seats.len() > 1);
        needs.retain(|need| !member.info.operations.contains(need));
        needs
    }

    pub(super) fn has_news(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Takes in the changes that have come.
    pub(super) fn catch_up(&mut self) {
        while let Ok(change) = self.changes.try_recv() {
            self.apply(change);
        }
    }

    /// Waits for a change. `false` means that none can come any more.
    pub(super) async fn changed(&mut self) -> bool {
        self.changes
            .recv()
            .await
            .map(|change| self.apply(change))
            .is_some()
    }

    fn apply(&mut self, (seat, presence): (usize, Presence)) {
        if let Presence::Present(member, _) = &presence {
            let missing = self.missing_operations(member);
            if !missing.is_empty() {
                member.lose(&Error::MissingOperations(vec![(self.name(seat), missing)]));
            }
        }
        self.seats[seat] = presence;
    }

    /// The seats as the planner sees them.
    pub(crate) fn candidates(&self) -> Vec<Candidate> {
        let candidate = |(seat, presence): (usize, &Presence)| {
            let named = Candidate {
                name: self.name(seat),
                share: self.setup.seats[seat].share,
                ..Default::default()
            };
            match presence {
                Presence::Absent(cause) => Candidate {
                    absence: Some(cause.clone()),
                    ..named
                },
                Presence::Present(member, speed) => match member.loss() {
                    None => {
                        let (memory, gpu_room) = (self.memory(member), self.gpu_room(member));
                        Candidate {
                            memory,
                            gpu_room,
                            speed: *speed,
                            ..named
                        }
                    }
                    absence => Candidate { absence, ..named },
                },
            }
        };
        self.seats.iter().enumerate().map(candidate).collect()
    }

    /// Ranks that counted the same free memory divide it, after the decoder has had its part.
    fn memory(&self, member: &Member) -> u64 {
        let bound = self.setup.seats[member.seat].memory.unwrap_or(u64::MAX);
        let pool = &member.info.memory_pool;
        if pool.is_none() {
            return bound.min(member.info.memory);
        }
        let sharers = || {
            self.members()
                .filter(|other| other.info.memory_pool == *pool)
        };
        // A rank that was restarted saw less, because the others had loaded by then.
        let mut free = sharers().map(|other| other.info.memory).max().unwrap_or(0);
        if self.setup.home.info.memory_pool == *pool {
            free = free.saturating_sub(self.setup.lodging.map_or(0, |it| it.ram_bytes));
        }
        // A GPU that does not say how large it is may well be using that very RAM.
        let on_gpu = member.info.gpu.as_ref().filter(|gpu| gpu.memory < u64::MAX);
        let on_gpu = on_gpu.map_or(0, |gpu| {
            let streaming = GpuBudget(gpu.memory).streaming_bytes(&self.setup.workload);
            self.gpu_room(member).saturating_sub(streaming)
        });
        bound.min((free / sharers().count().max(1) as u64).saturating_add(on_gpu))
    }

    /// The bytes of a member's GPU that are left for weights, shared out as RAM is.
    pub(super) fn gpu_room(&self, member: &Member) -> u64 {
        let Some(gpu) = &member.info.gpu else {
            return 0;
        };
        let Setup {
            workload,
            lodging,
            home,
            ..
        } = &*self.setup;
        let shares = |other: &RankInfo| other.gpu.as_ref().is_some_and(|it| it.pool == gpu.pool);
        let budget = GpuBudget(gpu.memory);
        let decoder = lodging
            .filter(|_| shares(&home.info))
            .map_or(0, |it| it.gpu_bytes);
        let sharers = self
            .members()
            .filter(|other| shares(&other.info))
            .count()
            .max(1) as u64;
        let rows = lodging.map_or(MAX_STEP_ROWS, |lodging| lodging.capacity.rows());
        let steps = match self.setup.shares_decoders_gpu(member.seat) {
            true => 0,
            false => budget.step_bytes(workload, rows, false),
        };
        (budget.usable().saturating_sub(decoder) / sharers).saturating_sub(steps)
    }

    /// A fresh plan for `ranks`, unless the remembered one will do. `remember` keeps the choice.
    pub(crate) async fn choose(
        &self,
        ranks: Vec<Candidate>,
        remember: bool,
    ) -> Result<(Division, ExpertPlan)> {
        let setup = self.setup.clone();
        let choose = move || {
            let (workload, ranks) = (&setup.workload, &ranks);
            let file = setup
                .plans
                .as_ref()
                .map(|folder| Remembered::new(folder, workload, ranks));
            let previous = file.as_ref().and_then(Remembered::read);
            let (division, plan) = Planner { workload, ranks }.choose(previous.clone())?;
            if let Some(file) = file.filter(|_| remember && previous.as_ref() != Some(&division)) {
                file.write(&division);
            }
            Ok((division, plan))
        };
        self.setup.home.executor.aside(choose).await
    }
}
