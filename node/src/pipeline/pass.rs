//! A batch, or half of one, on its way through a stage's layers. The member's decoder and the
//! group take turns: the decoder runs until it needs a sum, and the group makes that sum.

use std::sync::Arc;

use partita_engine::{Batch, LoadedShard, Partial, PostReduce, Routes, Rows, Step, Stop, reduce};
use tokio::sync::watch;
use tracing::Instrument;

use super::stage::{Stage, Weights};
use crate::{
    Result,
    group::{AllReduce, WorkLog},
    limits::SCATTER_ROWS,
    protocol::{Address, Precision, Tag},
    rank::Timed,
};

/// What a stage makes of a batch.
pub(super) enum End {
    /// The next stage's input.
    Residual(Rows),
    /// The output head's input, for the rows that need logits.
    Hidden(Rows),
    Logits(Rows),
}

/// Where the decoder's own work has come to.
enum Pause {
    Mixer(Step, Partial, PostReduce),
    FeedForward(Step, Routed),
    /// `None` if there are no rows to hand on.
    End(Option<End>),
}

/// The input of a feed-forward block.
struct Routed {
    block: usize,
    rows: Arc<Rows>,
    routes: Arc<Routes>,
    /// This member's partial for these routes, if it was computed in the same turn.
    partial: Option<Partial>,
}

/// Which half of its batch a pass has. A batch that goes whole is a first half.
///
/// A sequence's earlier tokens must pass each mixer first. So the first half publishes how many
/// turns it has had, and the second never overtakes that count.
pub(super) enum Half {
    First(watch::Sender<u32>),
    Second(watch::Receiver<u32>),
}

impl Half {
    pub(super) fn both() -> [Self; 2] {
        let (sender, receiver) = watch::channel(0);
        [Self::First(sender), Self::Second(receiver)]
    }

    fn index(&self) -> usize {
        match self {
            Self::First(_) => 0,
            Self::Second(_) => 1,
        }
    }

    async fn wait_for_turn(&mut self, turn: u32) {
        if let Self::Second(first) = self {
            // An error means that the first half has ended.
            let _ = first.wait_for(|&turns| turns >= turn).await.map(drop);
        }
    }

    fn end_turn(&self, turn: u32) {
        if let Self::First(turns) = self {
            turns.send_replace(turn);
        }
    }
}

pub(super) struct Pass<'a> {
    stage: &'a Stage,
    half: Half,
    all_reduce: AllReduce<'a>,
    log: WorkLog,
    /// The turns that the decoder has had.
    turns: u32,
}

impl<'a> Pass<'a> {
    pub(super) fn new(stage: &'a Stage, batch: u64, half: Half) -> Self {
        let all_reduce = AllReduce {
            exchanger: &stage.exchanger,
            members: &stage.spec.members,
            precision: Precision::of_all_reduce(stage.spec.exact),
            tag: Tag::Round {
                stage: stage.spec.index,
                batch,
                half: half.index(),
                round: 0,
            },
            unreported: Default::default(),
        };
        Self {
            stage,
            half,
            all_reduce,
            log: WorkLog::default(),
            turns: 0,
        }
    }

    pub(super) async fn run(
        mut self,
        sender: Address,
        batch: Batch,
        rows: Rows,
    ) -> Result<(Option<End>, WorkLog)> {
        let count = rows.count();
        let first = self
            .turn(count, move |weights| {
                advance(weights.decoder.begin(&batch, rows)?, weights)
            })
            .await;
        let mut pause = match first {
            Err(cause) if cause.is_bad_operand() => {
                self.stage.exchanger.port.blame(sender, Err(cause)).await?
            }
            first => first?,
        };
        loop {
            let (mut step, sum) = match pause {
                Pause::Mixer(step, partial, bias) => (
                    step,
                    self.all_reduce.sum(partial, bias, &mut self.log).await?,
                ),
                Pause::FeedForward(step, routed) => {
                    let span = tracing::debug_span!("layer", layer = routed.block);
                    (step, self.feed_forward(routed).instrument(span).await?)
                }
                Pause::End(end) => return Ok((end, self.log)),
            };
            let resume = move |weights: &Weights| {
                step.add(&sum)?;
                advance(step, weights)
            };
            pause = self.turn(count, resume).await?;
        }
    }

    /// Gives the decoder its next turn.
    async fn turn(
        &mut self,
        rows: usize,
        job: impl FnOnce(&Weights) -> Result<Pause> + Send + 'static,
    ) -> Result<Pause> {
        self.turns += 1;
        self.half.wait_for_turn(self.turns).await;
        let (exchanger, weights) = (&self.stage.exchanger, self.stage.weights.clone());
        exchanger.port.mesh.flush().await;
        let Timed { value, time } = exchanger.rank.compute(rows, move || job(&weights)).await?;
        self.half.end_turn(self.turns);
        self.log.add(exchanger.port.address, 0, time);
        self.all_reduce.unreported += time;
        Ok(value)
    }

    /// The output of a feed-forward block, from all who hold its experts.
    async fn feed_forward(&mut self, routed: Routed) -> Result<Rows> {
        let Routed {
            block,
            rows,
            mut routes,
            mut partial,
        } = routed;
        let Weights {
            decoder, is_alone, ..
        } = &*self.stage.weights;
        if *is_alone {
            let partials = self.partials(block, &rows, &routes).await?;
            return Ok(reduce(partials, decoder.post_reduce(block, &routes)?)?);
        }
        // Unlike devices may break a near tie in the router differently.
        let has_router = decoder.experts(block)? > 1;
        if has_router && rows.count() >= SCATTER_ROWS {
            routes = self.all_reduce.leaders_routes(routes).await?;
        } else if has_router {
            let own = self
                .own_partial(block, &rows, &routes, partial.take())
                .await?;
            let round = self
                .all_reduce
                .try_own_routes(own, &routes, &mut self.log)
                .await?;
            routes = round.leaders_routes.into();
            if let Some(partials) = round.partials {
                return Ok(reduce(partials, self.post_reduce(block, &routes).await?)?);
            }
        }
        let post_reduce = self.post_reduce(block, &routes).await?;
        let own = self.own_partial(block, &rows, &routes, partial).await?;
        self.all_reduce.sum(own, post_reduce, &mut self.log).await
    }

    /// The post-reduce term for the leader's `routes`. Bad routes are the leader's fault.
    async fn post_reduce(&self, block: usize, routes: &Routes) -> Result<PostReduce> {
        let stage = self.stage;
        let term = stage.weights.decoder.post_reduce(block, routes);
        let leader = stage.spec.members[0];
        stage
            .exchanger
            .port
            .blame(leader, term.map_err(Into::into))
            .await
    }

    /// The partials of the holders that this member gathers from.
    async fn partials(
        &mut self,
        block: usize,
        rows: &Arc<Rows>,
        routes: &Arc<Routes>,
    ) -> Result<Vec<Partial>> {
        let Stage {
            spec,
            exchanger,
            weights,
            ..
        } = self.stage;
        let holders = &spec.feed_forwards[block - weights.decoder.feed_forwards().start];
        let precision = Precision::of_rows(spec.exact, rows.count());
        exchanger
            .partials(holders, rows, routes, precision, &mut self.log)
            .await
    }

    /// What this member brings to the all-reduce: `ready`, or else the sum of those it gathers.
    async fn own_partial(
        &mut self,
        block: usize,
        rows: &Arc<Rows>,
        routes: &Arc<Routes>,
        ready: Option<Partial>,
    ) -> Result<Partial> {
        if let Some(partial) = ready {
            return Ok(partial);
        }
        let own = self.stage.exchanger.port.address;
        let before = self.log.time_of(own);
        let mut partials = self.partials(block, rows, routes).await?.into_iter();
        self.all_reduce.unreported += self.log.time_of(own) - before;
        let first = partials
            .next()
            .unwrap_or_else(|| Partial::zeros(rows.count(), rows.width()));
        Ok(partials.try_fold(first, |sum, partial| sum.merge(&partial))?)
    }
}

/// Runs `step` until it needs the group. Blocks that lie whole on this rank need none.
fn advance(mut step: Step, weights: &Weights) -> Result<Pause> {
    let end = loop {
        match step.advance()? {
            Stop::FeedForward(block) => match weights.own_shard(block) {
                Some(whole) if weights.is_alone => {
                    tracing::debug_span!("layer", layer = block)
                        .in_scope(|| step.feed_forward(whole))?;
                }
                own => {
                    let routed = route(&mut step, block, own)?;
                    return Ok(Pause::FeedForward(step, routed));
                }
            },
            Stop::Mixer => {
                let (partial, bias) = step.mixer_partial()?;
                return Ok(Pause::Mixer(step, partial, bias));
            }
            Stop::End | Stop::Head if !weights.leads => break None,
            Stop::End => break Some(End::Residual(step.residual()?)),
            Stop::Head => match &weights.head {
                Some(head) => break Some(End::Logits(step.logits(head)?)),
                None => break Some(End::Hidden(step.final_rows()?)),
            },
            Stop::Done => break None,
        }
    };
    Ok(Pause::End(end))
}

/// Routes the rows of the feed-forward block that `step` has stopped at.
fn route(step: &mut Step, block: usize, own: Option<&LoadedShard>) -> Result<Routed> {
    let (rows, routes) = step.route()?;
    // A small step does not wait for the leader's routes, so its partial can follow at once.
    let own = own.filter(|_| rows.count() < SCATTER_ROWS);
    let partial = own.map(|shard| shard.partial(&rows, &routes)).transpose()?;
    Ok(Routed {
        block,
        rows: rows.into(),
        routes: routes.into(),
        partial,
    })
}

impl End {
    /// The ends of a batch's halves as one.
    pub(super) fn join(halves: Vec<Option<Self>>, hidden: usize) -> Result<Self> {
        let mut halves = halves.into_iter().flatten();
        let mut whole = halves
            .next()
            .unwrap_or(Self::Hidden(Rows::zeros(0, hidden)));
        for mut half in halves {
            let (first, second) = (whole.rows_mut(), half.rows_mut());
            *first = Rows::new(first.width(), [first.values(), second.values()].concat())?;
        }
        Ok(whole)
    }

    fn rows_mut(&mut self) -> &mut Rows {
        let (Self::Residual(rows) | Self::Hidden(rows) | Self::Logits(rows)) = self;
        rows
    }
}
