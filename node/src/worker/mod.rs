//! A rank at work in one job: its actors, and the ways in which a job comes to it.

mod listen;
mod listener;
mod local;
mod peers;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kameo::prelude::{ActorRef, SendError};
#[cfg(feature = "simulation")]
pub(crate) use listen::{Host, serve};
pub use listener::Listener;
pub(crate) use listener::{Caller, RankSetup};
pub(crate) use local::Local;
#[cfg(feature = "simulation")]
pub(crate) use peers::Dial;
use tokio::sync::mpsc;

use crate::{
    Result,
    group::Exchanger,
    mesh::{Inbox, Port, Recipient},
    monitor::Monitor,
    pipeline::{Arrival, Install, PipelineActor},
    planner::pair,
    protocol::{Address, Envelope, Message, ShardId, malformed},
    rank::{Compute, Loader, Notice, Notices, Rank, RankActor, Shards},
    runtime::OwnedActor,
};

/// Enough for every rank of a large group to report the same lost peer.
const NOTICES: usize = 2 * crate::limits::MAX_RANKS;

/// The actors of one address. Dropping it stops them, and frees their weights.
pub(crate) struct Worker {
    pub loader: Loader,
    pub notices: mpsc::Receiver<Notice>,
    _experts: OwnedActor<RankActor>,
    _stages: OwnedActor<PipelineActor>,
}

impl Worker {
    /// Starts on the current runtime, and takes the messages for `port` from now on. Only the
    /// coordinator's own worker has a `monitor`.
    pub(crate) fn start(
        rank: Rank,
        port: Port,
        first_shard: ShardId,
        monitor: Option<Arc<Monitor>>,
    ) -> Self {
        let shards = Shards::new(rank.info.device.clone(), first_shard);
        let (notify, notices) = mpsc::channel(NOTICES);
        let experts = RankActor {
            rank: rank.clone(),
            shards: shards.clone(),
            port: port.clone(),
            notices: notify.clone(),
        };
        let experts = OwnedActor::<RankActor>::spawn(experts);
        let exchanger = Exchanger {
            rank: rank.clone(),
            port: port.clone(),
            monitor,
        };
        let stages = PipelineActor::start(exchanger, shards.clone(), notify.clone());
        let dispatcher = Dispatcher {
            coordinator: port.mesh.coordinator(),
            inbox: port.inbox,
            shards: shards.clone(),
            experts: experts.0.clone(),
            stages: stages.0.clone(),
            notices: notify,
        };
        port.mesh.attach(port.address, Arc::new(dispatcher));
        Self {
            loader: Loader { rank, shards },
            notices,
            _experts: experts,
            _stages: stages,
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.loader.shards.release_all();
    }
}

/// Hands each message to the actor that it is for.
struct Dispatcher {
    coordinator: Address,
    inbox: Arc<Inbox>,
    shards: Arc<Shards>,
    experts: ActorRef<RankActor>,
    stages: ActorRef<PipelineActor>,
    notices: Notices,
}

impl Recipient for Dispatcher {
    fn deliver(&self, envelope: Envelope) -> Result<()> {
        let Envelope {
            from,
            to,
            epoch,
            message,
        } = envelope;
        match message {
            Message::Mail(tag, mail) => self.inbox.put(epoch, from, tag, mail),
            Message::Compute(tag, work) => {
                let compute = Compute {
                    from,
                    epoch,
                    tag,
                    work,
                };
                queued(self.experts.tell(compute).try_send())
            }
            Message::Forward(forward) => {
                let arrival = Arrival {
                    from,
                    epoch,
                    forward,
                };
                queued(self.stages.tell(arrival).try_send())
            }
            Message::Install(stages) if from == self.coordinator => {
                self.inbox.begin_epoch(epoch);
                queued(self.stages.tell(Install { epoch, stages }).try_send())
            }
            Message::Release(shard) if from == self.coordinator => {
                self.shards.release(shard);
                Ok(())
            }
            Message::Heartbeat if to == self.coordinator => Ok(()),
            Message::PeerLost(peer) if to == self.coordinator => {
                let _ = self.notices.try_send(Notice::PeerLost(pair(from, peer)));
                Ok(())
            }
            _ => Err(malformed("it sends a message that is not its to send")),
        }
    }
}

/// An actor that has stopped belongs to a rank that is lost, which the coordinator learns anyway.
fn queued<M>(sent: Result<(), SendError<M>>) -> Result<()> {
    match sent {
        Err(SendError::MailboxFull(_)) => {
            Err(malformed("it sends more work than can be in flight"))
        }
        _ => Ok(()),
    }
}
