//! The coordinator: drives the decoder, hands each layer to the ranks and reduces their partials.
//!
//! Two things run side by side. The *actor* takes steps, each under one snapshot of the table of
//! who holds what. The *keeper* follows ranks as they come and go, moves weights, and publishes new
//! tables. A step never waits for the keeper: what a lost rank held is covered from the checkpoint.

mod actor;
mod cover;
mod exchange;
mod forward;
mod keeper;
mod lodging;
mod monitor;
mod recorder;
mod roster;
mod setup;
mod spilling;
mod supervisor;
mod table;

use std::{sync::Arc, time::Duration};

pub(crate) use actor::{Apply, CoordinatorActor, Explain, Record, Submit};
use kameo::actor::ActorRef;
use keeper::Keeper;
pub(crate) use lodging::Lodging;
pub(crate) use monitor::Monitor;
pub(crate) use roster::Roster;
pub(crate) use setup::{Connection, Connector, Fault, Seat, Setup};
pub(crate) use spilling::Habits;
use tracing::Instrument;

use crate::{Result, runtime::Task};

/// Time for the closing packets to leave, so that listening ranks are free at once.
const FAREWELL: Duration = Duration::from_millis(20);

/// A coordinator at work on the current runtime.
pub(crate) struct Running {
    pub actor: ActorRef<CoordinatorActor>,
    keeper: Task,
    _habits: Task,
    setup: Arc<Setup>,
}

impl Running {
    /// Reaches the ranks, plans, and loads the weights.
    pub(crate) async fn start(setup: Arc<Setup>) -> Result<Self> {
        let mut keeper = Keeper::new(Roster::gather(setup.clone()).await?);
        // A model that cannot fit is refused before anything is read.
        keeper.target().await?;
        let (placer, model) = (setup.home.placer.clone(), setup.workload.model().cloned());
        let load = move |(model, lodging): (Arc<partita_engine::Model>, Lodging)| {
            let mut loader = placer.begin_decoder(lodging.site);
            for layer in 0..model.layer_count() {
                loader.push(&model.backbone(layer, &[1.0], 0)?)?;
            }
            loader.finish()
        };
        let lodged = model.zip(setup.lodging);
        let trunk = move || Ok(lodged.map(load).transpose()?);
        let load = async { tokio::try_join!(setup.home.executor.aside(trunk), keeper.settle()) };
        let (decoder, ()) = load.instrument(tracing::info_span!("load")).await?;
        Ok(Self {
            actor: CoordinatorActor::start(setup.clone(), keeper.routing(), decoder),
            keeper: Task::spawn(keeper.keep()),
            _habits: Task::spawn(spilling::keep_habits_regularly(setup.clone())),
            setup,
        })
    }

    /// Ends every request and every link.
    pub(crate) async fn stop(self) {
        self.actor.kill();
        self.keeper.stop().await;
        self.actor.wait_for_shutdown().await;
        spilling::keep_habits(&self.setup).await;
        if self.setup.seats.iter().any(|seat| seat.connector.is_some()) {
            Self::farewell().await;
        }
    }

    /// Lets the runtime drop what was abandoned, and tell the ranks.
    pub(crate) async fn farewell() {
        tokio::time::sleep(FAREWELL).await;
    }
}
