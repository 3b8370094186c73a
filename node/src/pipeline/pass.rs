//! A batch, or half of one, on its way through a stage's layers. The member's decoder and the
//! group take turns: the decoder runs until it needs a sum, and the group makes that sum.

use std::sync::Arc;

use partita_engine::{Batch, Partial, PostReduce, Routes, Rows, Step, Stop, reduce};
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

pub(super) struct Pass<'a> {
    stage: &'a Stage,
    all_reduce: AllReduce<'a>,
    log: WorkLog,
    /// The turns that the decoder has had.
    turns: u32,
    /// A sequence's earlier half must pass each mixer first. So the first half counts its turns
    /// `ahead`, and the second keeps `behind` that count.
    ahead: Option<watch::Sender<u32>>,
    behind: Option<watch::Receiver<u32>>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        stage: &'a Stage,
        batch: u64,
        half: usize,
        ahead: Option<watch::Sender<u32>>,
        behind: Option<watch::Receiver<u32>>,
    ) -> Self {
        let all_reduce = AllReduce {
            exchanger: &stage.exchanger,
            members: &stage.spec.members,
            precision: Precision::of_all_reduce(stage.spec.exact),
            tag: Tag::Round {
                stage: stage.spec.index,
                batch,
                half,
                round: 0,
            },
            unreported: Default::default(),
        };
        Self {
            stage,
            all_reduce,
            log: WorkLog::default(),
            turns: 0,
            ahead,
            behind,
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
        if let Some(behind) = &mut self.behind {
            // An error means that the first half has ended.
            let _ = behind
                .wait_for(|&ahead| ahead >= self.turns)
                .await
                .map(drop);
        }
        let (exchanger, weights) = (&self.stage.exchanger, self.stage.weights.clone());
        exchanger.port.mesh.flush().await;
        let Timed { value, time } = exchanger.rank.compute(rows, move || job(&weights)).await?;
        if let Some(ahead) = &self.ahead {
            ahead.send_replace(self.turns);
        }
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
            let (leaders, partials) = self
                .all_reduce
                .try_own_routes(own, &routes, &mut self.log)
                .await?;
            routes = leaders.into();
            if let Some(partials) = partials {
                return Ok(reduce(partials, self.post_reduce(block, &routes).await?)?);
            }
        }
        let post_reduce = self.post_reduce(block, &routes).await?;
        let own = self.own_partial(block, &rows, &routes, partial).await?;
        self.all_reduce.sum(own, post_reduce, &mut self.log).await
    }

    /// The term for the leader's `routes`, which this also checks.
    async fn post_reduce(&self, block: usize, routes: &Routes) -> Result<PostReduce> {
        let term = self
            .stage
            .weights
            .decoder
            .post_reduce(block, routes)
            .map_err(Into::into);
        self.stage
            .exchanger
            .port
            .blame(self.stage.spec.members[0], term)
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

    /// What this member brings to the all-reduce, unless that is `ready`.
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
    loop {
        return Ok(match step.advance()? {
            Stop::FeedForward(block) => {
                let own =
                    weights.own_shards[block - weights.decoder.feed_forwards().start].as_ref();
                if let Some(whole) = own.filter(|_| weights.is_alone) {
                    tracing::debug_span!("layer", layer = block)
                        .in_scope(|| step.feed_forward(whole))?;
                    continue;
                }
                let (rows, routes) = step.route()?;
                // A small step does not wait for the leader's routes, so it need not pause yet.
                let own = own.filter(|_| rows.count() < SCATTER_ROWS);
                let partial = own.map(|shard| shard.partial(&rows, &routes)).transpose()?;
                Pause::FeedForward(
                    step,
                    Routed {
                        block,
                        rows: rows.into(),
                        routes: routes.into(),
                        partial,
                    },
                )
            }
            Stop::Mixer => {
                let (partial, bias) = step.mixer_partial()?;
                Pause::Mixer(step, partial, bias)
            }
            Stop::End | Stop::Head if !weights.leads => Pause::End(None),
            Stop::End => Pause::End(Some(End::Residual(step.residual()?))),
            Stop::Head => Pause::End(Some(match &weights.head {
                Some(head) => End::Logits(step.logits(head)?),
                None => End::Hidden(step.final_rows()?),
            })),
            Stop::Done => Pause::End(None),
        });
    }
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
