//! One stage's round trip: rows go out to the ranks that hold it, and answers come back.

use std::sync::Arc;

use futures::future::BoxFuture;
use partita_engine::{Part, Routes, Rows, reduce};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{
    Setup, cover,
    monitor::Waited,
    table::{Post, Table},
};
use crate::{
    Error, Result,
    limits::SMALL_ROWS,
    protocol::{Answer, Precision, Ticket, Work},
    rank::Computed,
};

/// What one rank was asked.
struct Errand<'a> {
    posts: &'a [Arc<Post>],
    work: Work,
    /// The rows that it was sent, if not all.
    selection: Option<Vec<usize>>,
    answer: Option<BoxFuture<'static, Option<Computed>>>,
}

/// An exchange in flight.
pub(super) struct Exchange<'a> {
    setup: &'a Arc<Setup>,
    stage: usize,
    /// In rank order.
    errands: Vec<Errand<'a>>,
    span: Span,
}

/// Starts exchanges under one table.
pub(super) struct Exchanger<'a> {
    pub setup: &'a Arc<Setup>,
    pub table: &'a Arc<Table>,
    pub next_id: &'a mut u64,
}

/// A layer's exchange.
pub(super) struct LayerExchange<'a> {
    exchange: Exchange<'a>,
    routes: Arc<Routes>,
}

impl<'a> Exchanger<'a> {
    /// Sends each rank the rows that are routed to its pieces.
    pub(super) async fn layer(
        &mut self,
        layer: usize,
        rows: Rows,
        routes: Routes,
        precision: Precision,
    ) -> LayerExchange<'a> {
        let (rows, routes) = (Arc::new(rows), Arc::new(routes));
        let experts = self.setup.workload.layers()[layer].0.experts().len();
        let errand = |posts: &'a [Arc<Post>]| {
            let visitors = visitors(posts, &routes, experts);
            let parcels = posts.iter().map(|post| post.holding.id).collect();
            let (rows, routes, selection) = match visitors.len() {
                0 => return None,
                all if all == rows.count() => (rows.clone(), routes.clone(), None),
                _ => (
                    rows.select(&visitors).into(),
                    routes.select(&visitors).into(),
                    Some(visitors),
                ),
            };
            Some(Errand {
                posts,
                work: Work::Partial {
                    parcels,
                    rows,
                    routes,
                    precision,
                },
                selection,
                answer: None,
            })
        };
        let by_rank = self.table.stages[layer].chunk_by(|a, b| Arc::ptr_eq(a.member(), b.member()));
        let errands = by_rank.filter_map(errand).collect();
        LayerExchange {
            exchange: self.start(layer, errands).await,
            routes,
        }
    }

    /// Has each holder of the output head compute its tokens' logits, and joins them.
    pub(super) async fn logits(&mut self, rows: Rows, vocabulary: usize) -> Result<Rows> {
        let (stage, rows) = (self.table.stages.len() - 1, Arc::new(rows));
        let errand = |posts: &'a [Arc<Post>]| {
            let work = Work::Logits {
                head: posts[0].holding.id,
                rows: rows.clone(),
            };
            Errand {
                posts,
                work,
                selection: None,
                answer: None,
            }
        };
        let errands = self.table.stages[stage].chunks(1).map(errand).collect();
        let mut logits = Rows::zeros(rows.count(), vocabulary);
        for (errand, answer) in self.start(stage, errands).await.finish().await? {
            let (Part::Tokens(tokens), Answer::Logits(part)) = (&errand.posts[0].part, answer)
            else {
                return Err(Error::Internal("a partial answered for the head".into()));
            };
            cover::place(&mut logits, tokens.start, &part);
        }
        Ok(logits)
    }

    async fn start(&mut self, stage: usize, mut errands: Vec<Errand<'a>>) -> Exchange<'a> {
        *self.next_id += 1;
        let ticket = Ticket {
            exchange: *self.next_id,
            epoch: self.table.epoch,
        };
        let span = tracing::debug_span!("exchange", id = ticket.exchange, epoch = ticket.epoch);
        let (own, remote): (Vec<_>, Vec<_>) = errands
            .iter_mut()
            .partition(|errand| errand.posts[0].holding.resident.is_some());
        let shares_thread = !own.is_empty() && !remote.is_empty();
        for errand in remote {
            errand.start(ticket).await;
        }
        if shares_thread {
            // The packets must leave before the coordinator's own rank takes the thread.
            tokio::task::yield_now().await;
        }
        for errand in own {
            errand.start(ticket).await;
        }
        Exchange {
            setup: self.setup,
            stage,
            errands,
            span,
        }
    }
}

/// The rows that have a route to one of the `posts`' pieces.
fn visitors(posts: &[Arc<Post>], routes: &Routes, experts: usize) -> Vec<usize> {
    let mut held = vec![false; experts];
    for post in posts {
        if let Part::Pieces(pieces) = &post.part {
            pieces.iter().for_each(|piece| held[piece.expert] = true);
        }
    }
    let visits = routes
        .iter()
        .map(|row| row.iter().any(|route| held[route.expert as usize]));
    visits
        .enumerate()
        .filter_map(|(row, visits)| visits.then_some(row))
        .collect()
}

impl Errand<'_> {
    async fn start(&mut self, ticket: Ticket) {
        let (post, work) = (&self.posts[0], self.work.clone());
        let width = match &post.part {
            Part::Pieces(_) => work.rows().width(),
            Part::Tokens(tokens) => tokens.len(),
        };
        if post.member().loss().is_none() {
            self.answer = Some(post.member().start(ticket, work, width).await);
        }
    }
}

impl<'a> Exchange<'a> {
    /// Every errand's answer, in rank order. A lost rank's is computed here, from the checkpoint.
    async fn finish(self) -> Result<Vec<(Errand<'a>, Answer)>> {
        let Self {
            setup,
            stage,
            errands,
            span,
        } = self;
        let mut answers = Vec::with_capacity(errands.len());
        for mut errand in errands {
            let (remote, rows) = (
                errand.posts[0].holding.resident.is_none(),
                errand.work.rows().count(),
            );
            if remote && rows <= SMALL_ROWS {
                setup.home.executor.expect_packet();
            }
            let (seat, start) = (errand.posts[0].member().seat, Instant::now());
            let computed = match errand.answer.take() {
                Some(answer) => answer.instrument(span.clone()).await,
                None => None,
            };
            let answer = match computed {
                Some(Computed { answer, time }) => {
                    setup.monitor.update(|status| {
                        let rank = &mut status.ranks[seat];
                        rank.exchanges += 1;
                        rank.compute_time = rank.compute_time.saturating_add(time);
                    });
                    if remote {
                        setup.monitor.waited(Waited {
                            seat,
                            start,
                            end: Instant::now(),
                        });
                    }
                    answer
                }
                None => {
                    let parts = errand.posts.iter().map(|post| post.part.clone()).collect();
                    cover::from_checkpoint(setup, stage, parts, errand.work.clone()).await?
                }
            };
            answers.push((errand, answer));
        }
        Ok(answers)
    }
}

impl LayerExchange<'_> {
    /// Reduces the partials in rank order, and adds the post-reduce term once.
    pub(super) async fn finish(self) -> Result<Rows> {
        let Self { exchange, routes } = self;
        let post_reduce = exchange
            .setup
            .workload
            .layer(exchange.stage)?
            .post_reduce(&routes)?;
        let partial = |(errand, answer): (Errand, Answer)| match (answer, errand.selection) {
            (Answer::Partial(partial), None) => Ok(partial),
            (Answer::Partial(partial), Some(rows)) => Ok(partial.scatter(&rows, routes.count())?),
            (Answer::Logits(_), _) => Err(Error::Internal("logits answered for a layer".into())),
        };
        let partials = exchange.finish().await?.into_iter().map(partial);
        Ok(reduce(partials.collect::<Result<Vec<_>>>()?, post_reduce)?)
    }
}
