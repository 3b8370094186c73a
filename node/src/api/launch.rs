//! From a builder to a coordinator at work on its own thread.

use std::{path::PathBuf, sync::Arc};

use tokio::sync::{mpsc, oneshot, watch};

use super::{Builder, Coordinator, Loaded, drafts::PlacedDraft, reload::Reloader};
use crate::{
    Error, JoinedMachines, Result,
    cluster::{Ranks, Reception},
    coordinator::{Launch, Options, Running},
    group::{Change, ExpertUsage, Planning, SlotKind, Survey, Waiting},
    limits::MAX_RANKS,
    planner::Preferences,
    rank::Hardware,
    records::Record,
    runtime::on_own_thread,
};

/// What a coordinator is prepared for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    Work,
    Measure,
}

impl Builder {
    /// Refuses to download a model for which the ranks have no room, if all of them are there.
    async fn check_fit(&self) -> Result<()> {
        if self.on_invitation.is_some() {
            return Ok(());
        }
        let Some(outlined) = self.outlined().await? else {
            return Ok(());
        };
        match outlined.plan().await {
            Err(error) if matches!(&error, Error::DoesNotFit { absent, .. } if absent.is_empty()) => {
                Err(error)
            }
            // Any other fault may pass, and is met again if it does not.
            _ => Ok(()),
        }
    }

    /// Listens for machines and adds those that have joined to `ranks`, if there are or may be any.
    pub(super) fn open_reception(
        &self,
        ranks: &mut Ranks,
        changes: mpsc::Sender<Change>,
    ) -> Result<Option<Reception>> {
        let open = |machines, invites| {
            let settings = ranks.reception.clone();
            Reception::open(machines, invites, settings, &mut ranks.slots, changes)
        };
        match (self.joined.clone(), &self.on_invitation) {
            (None, None) => Ok(None),
            (Some(machines), None) => open(machines, false).or_else(|cause| {
                tracing::warn!("going on without joined machines: {cause}");
                Ok(None)
            }),
            (machines, Some(show)) => {
                let reception = open(
                    machines.map_or_else(|| JoinedMachines::new(None), Ok)?,
                    true,
                )?;
                if let Some(reception) = &reception {
                    show(&reception.invite()?);
                }
                Ok(reception)
            }
        }
    }

    /// Opens the device and the model. It must run on the thread that the coordinator is to have.
    pub(super) async fn prepare(&self, aim: Aim) -> Result<Prepared> {
        let mut ranks = self.topology.ranks(self.machine)?;
        let survey = (aim == Aim::Measure).then(|| running_job(&ranks)).flatten();
        let (changes, changed) = mpsc::channel(MAX_RANKS);
        let reception = match survey {
            Some(_) => None,
            None => self.open_reception(&mut ranks, changes.clone())?,
        };
        let is_listed = |kind: &SlotKind| matches!(kind, SlotKind::Listed(_));
        let may_grow = reception.is_some() || ranks.slots.iter().any(|it| is_listed(&it.kind));
        let surveys = surveys(&ranks).filter(|_| may_grow);
        let Ranks {
            home,
            slots,
            described,
            plans,
            split,
            stages,
            ..
        } = ranks;
        let hardware = Hardware {
            experts: self.experts,
            ..home
        };
        let mut rank =
            hardware.open(may_grow || slots.iter().any(|slot| slot.connector.is_some()))?;
        let (builder, mut info) = (self.clone(), rank.info.clone());
        let open = move || {
            let loaded = builder.open()?;
            let draft = builder.place_draft(&loaded, &mut info)?;
            Ok((loaded, draft, info))
        };
        let (loaded, draft);
        (loaded, draft, rank.info) = rank.executor.aside(open).await?;
        let workload = loaded.workload.clone();
        let model = serde_json::json!([loaded.name, workload.units(), workload.total_bytes()]);
        let terms = loaded.terms(aim == Aim::Measure, hardware.cache.as_deref());
        let usage = hardware
            .cache
            .map(|folder| Record::new(&folder.join("usage"), &model));
        let preferences = Preferences {
            split: self.split.unwrap_or(split),
            stages: self.stages.or(stages),
            limits: self.limits,
        };
        let options = Options {
            planning: Planning {
                preferences,
                folder: plans,
                always_measures: false,
                reports: reception.is_some()
                    || (self.is_long_running && (may_grow || slots.len() > 1)),
                surveys,
                is_open: reception.is_some(),
                described,
            },
            usage: ExpertUsage::new(usage),
            waiting: match self.on_invitation {
                Some(_) => Waiting::ForAnyone,
                None => self.waiting,
            },
            changes: Some(changed),
            faults: self.faults.clone(),
            ..Options::default()
        };
        Ok(Prepared {
            launch: Launch::new(workload, rank, slots, self.progress.clone(), terms),
            options,
            loaded,
            draft,
            reloader: Reloader::new(self, changes, reception),
            survey,
        })
    }

    /// Says where the context is not what the user or the model had in mind.
    fn warn_of_context(&self, running: &Running) {
        let Some((model, capacity)) = running.home.workload.model().zip(running.capacity) else {
            return;
        };
        let (trained, room) = (model.context(), capacity.context);
        match self.limits.context {
            Some(wanted) if room < wanted => tracing::warn!(
                "the KV cache holds only {room} of {wanted} tokens; raise --kv-memory"
            ),
            None if room < trained => {
                tracing::info!("the KV cache holds {room} of the model's {trained} tokens")
            }
            _ => {}
        }
        if room > trained {
            tracing::warn!("the model was made for {trained} tokens; past them its answers decay");
        }
    }
}

pub(super) struct Prepared {
    pub launch: Launch,
    pub options: Options,
    pub loaded: Loaded,
    pub draft: Option<PlacedDraft>,
    /// Machines can join for as long as this lives.
    pub reloader: Reloader,
    /// That of a job which is running on the same ranks, if they are only to be measured.
    pub survey: Option<Survey>,
}

fn surveys(ranks: &Ranks) -> Option<PathBuf> {
    ranks.home.cache.as_ref().map(|cache| cache.join("jobs"))
}

/// What a job that is running on `ranks` from this machine has measured of them.
pub(super) fn running_job(ranks: &Ranks) -> Option<Survey> {
    let mut survey = Survey::of_running_job(&surveys(ranks)?, &ranks.slots)?;
    for rank in &mut survey.ranks {
        if let Some(slot) = ranks.slots.iter().find(|slot| slot.name == rank.name) {
            (rank.share, rank.bound) = (slot.share, slot.memory);
        }
    }
    Some(survey)
}

pub(super) async fn start(builder: Builder) -> Result<Coordinator> {
    let (mut started, handle) = oneshot::channel();
    on_own_thread("partita", async move {
        let (stop, mut stopping) = watch::channel(false);
        let launch = async {
            builder.check_fit().await?;
            let Prepared {
                launch,
                mut options,
                loaded,
                draft,
                reloader,
                ..
            } = builder.prepare(Aim::Work).await?;
            let reloader = Arc::new(reloader);
            options.speculator = builder.load_drafts(draft, &launch.home).await?;
            for machine in options.planning.described.drain(..) {
                tracing::warn!(
                    "rank {} is only described, so only `plan` counts on it",
                    machine.name
                );
            }
            let running = launch.start(options).await?;
            builder.warn_of_context(&running);
            let reloads = Some(Arc::downgrade(&reloader));
            let coordinator = Coordinator::new(&running, loaded, &builder, stop, reloads);
            Ok((coordinator, running, reloader))
        };
        let launched = tokio::select! {
            launched = launch => launched,
            () = started.closed() => return stopping,
        };
        match launched {
            Err(cause) => {
                Running::farewell().await;
                drop(started.send(Err(cause)));
            }
            Ok((coordinator, running, _reloader)) => {
                drop(started.send(Ok(coordinator)));
                // This also ends when the last handle is dropped.
                drop(stopping.wait_for(|stop| *stop).await);
                running.stop().await;
            }
        }
        // `shutdown` waits for this to be dropped.
        stopping
    })?;
    handle
        .await
        .map_err(|_| Error::Internal("the coordinator's thread has died".into()))?
}
