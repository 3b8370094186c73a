//! One member's side of a stage: a batch comes in, passes the layers, and goes on.

use std::sync::Arc;

use futures::future::try_join_all;
use partita_engine::{Batch, CacheSize, Decoder, LoadedHead, LoadedShard, Rows, Span};
use tracing::Instrument;

use super::pass::{End, Half, Pass};
use crate::{
    Error, Result,
    group::{Exchanger, WorkLog},
    limits::{HALVING_ROWS, SMALL_ROWS},
    protocol::{
        Address, Forward, Holder, Mail, Message, Output, Precision, StageSpec, Tag, Tensor,
        malformed,
    },
    rank::{Shard, Shards},
};

pub(super) struct Stage {
    pub spec: StageSpec,
    pub exchanger: Exchanger,
    pub weights: Arc<Weights>,
    /// The output head, in place of [`Weights::head`], if the passes are to end before it.
    late_head: Option<Arc<LoadedHead>>,
}

/// What a member can compute without asking any actor.
pub(super) struct Weights {
    pub decoder: Decoder,
    /// For each of the stage's feed-forward blocks, this rank's shard if it gathers from no other.
    pub own_shards: Vec<Option<Arc<LoadedShard>>>,
    pub head: Option<Arc<LoadedHead>>,
    /// Whether it is the stage's only member, so that such a shard is the whole block.
    pub is_alone: bool,
    /// Whether this member hands the rows on. The others need not fetch them from their devices.
    pub leads: bool,
}

impl Weights {
    /// The entry of [`Weights::own_shards`] for one of the model's feed-forward blocks.
    pub(super) fn own_shard(&self, block: usize) -> Option<&LoadedShard> {
        self.own_shards[block - self.decoder.feed_forwards().start].as_deref()
    }
}

impl Stage {
    /// Checks `spec`. `None` if its weights are gone, which means that its epoch is over too.
    pub(super) fn new(
        spec: StageSpec,
        exchanger: Exchanger,
        shards: &Shards,
    ) -> Result<Option<Self>> {
        let own = exchanger.port.address;
        let decoder = match shards.get(spec.backbone)? {
            Some(Shard::Backbone(decoder)) => decoder,
            Some(_) => return Err(malformed("a stage's backbone is another kind of shard")),
            None => return Ok(None),
        };
        if !spec.members.contains(&own) || spec.feed_forwards.len() != decoder.feed_forwards().len()
        {
            return Err(malformed(
                "a stage's members or layers do not match its backbone",
            ));
        }
        let own_shards = spec
            .feed_forwards
            .iter()
            .map(|holders| own_shard(holders, own, shards))
            .collect::<Result<_>>()?;
        let mut head = match spec.head.map(|id| shards.get(id)).transpose()?.flatten() {
            Some(Shard::Head(head)) => Some(head),
            _ => None,
        };
        let late_head = head.take_if(|_| spec.returns_final_rows);
        let weights = Arc::new(Weights {
            decoder,
            own_shards,
            head,
            is_alone: spec.members.len() == 1,
            leads: spec.members[0] == own,
        });
        Ok(Some(Self {
            spec,
            exchanger,
            weights,
            late_head,
        }))
    }

    pub(super) fn reject(&self, sender: Address, cause: Error) -> Result<()> {
        self.exchanger.port.mesh.reject(sender, cause)
    }

    /// Takes a batch through the stage's layers. The leader then hands it on.
    pub(super) async fn run(&self, from: Address, forward: Forward) -> Result<()> {
        let Forward {
            number,
            batch,
            rows,
            work,
            ..
        } = forward;
        let rows = self
            .check(&batch)
            .and_then(|()| rows.expect(batch.rows(), self.weights.decoder.input_width()));
        let rows = self.exchanger.port.blame(from, rows).await?;
        let passes = self
            .halves(&batch, rows)
            .into_iter()
            .zip(Half::both())
            .map(|((batch, rows), half)| Pass::new(self, number, half).run(from, batch, rows));
        let span = tracing::debug_span!("stage", index = self.spec.index, batch = number);
        let (mut log, mut ends) = (WorkLog(work), Vec::new());
        for (end, work) in try_join_all(passes).instrument(span).await? {
            ends.push(end);
            log.merge(work);
        }
        // Poll instead of parking: the next batch comes soon in a group, or from another thread.
        let is_soon = !self.weights.leads || !self.exchanger.port.mesh.has_links();
        if is_soon && batch.rows() <= SMALL_ROWS && self.exchanger.monitor.is_none() {
            self.exchanger.rank.executor.expect_packet();
        }
        if !self.weights.leads {
            return Ok(());
        }
        let port = &self.exchanger.port;
        // A batch counts as an exchange with this rank, unless it never left the coordinator.
        let is_whole_job = self.spec.index == 0
            && self.spec.next.is_empty()
            && self.spec.members == [port.mesh.coordinator()];
        if !is_whole_job {
            log.add(port.address, 1, Default::default());
        }
        let end = End::join(ends, self.weights.decoder.hidden())?;
        self.hand_on(number, batch, end, log).await
    }

    /// Keeps a peer within the memory that was planned. The decoder checks all else.
    fn check(&self, batch: &Batch) -> Result<()> {
        let cache @ CacheSize { pages, states, .. } = self.spec.cache;
        let fits = |span: &Span| span.outputs <= span.tokens.len() && cache.holds(span);
        match batch.spans.iter().all(fits) {
            true => Ok(()),
            false => Err(malformed(format!(
                "its batch does not keep within its rows, {pages} pages and {states} states"
            ))),
        }
    }

    /// A large batch goes in two halves where rows travel, so that one is computed meanwhile.
    fn halves(&self, batch: &Batch, rows: Rows) -> Vec<(Batch, Rows)> {
        let mut batch = batch.clone();
        if self.spec.returns_final_rows {
            for span in &mut batch.spans {
                span.outputs = span.tokens.len();
            }
        }
        if !self.spec.exchanges || rows.count() < HALVING_ROWS {
            return vec![(batch, rows)];
        }
        let [first, second] = batch.halves();
        let first_rows = rows.slice(0..first.rows());
        let second_rows = rows.slice(first.rows()..rows.count());
        vec![(first, first_rows), (second, second_rows)]
    }

    /// The logits that `batch` asks for, from the final `rows` of all its tokens.
    async fn late_logits(&self, batch: &Batch, rows: &Rows) -> Result<Option<Rows>> {
        let outputs = batch.output_rows();
        let Some(head) = self.late_head.clone().filter(|_| !outputs.is_empty()) else {
            return Ok(None);
        };
        let rows = rows.select(&outputs);
        let job = move || Ok(head.logits(&rows)?);
        let logits = self.exchanger.rank.compute(outputs.len(), job).await?;
        Ok(Some(logits.value))
    }

    /// Sends the rows to the next stage, or from the last one back to the coordinator.
    async fn hand_on(
        &self,
        number: u64,
        batch: Batch,
        end: End,
        WorkLog(work): WorkLog,
    ) -> Result<()> {
        let (port, spec) = (&self.exchanger.port, &self.spec);
        let output = match end {
            End::Residual(rows) => {
                let precision = Precision::of_rows(spec.exact, rows.count());
                let forward = Forward {
                    stage: spec.index + 1,
                    number,
                    batch,
                    rows: Tensor::new(rows, precision),
                    work,
                };
                return port.send_batch(&spec.next, forward);
            }
            End::Hidden(rows) => {
                let precision = Precision::of_rows(spec.exact, rows.count());
                let logits = self.late_logits(&batch, &rows).await?;
                Output {
                    hidden: Some(Tensor::new(rows, precision)),
                    logits: logits.map(|it| Tensor::new(it, Precision::Full)),
                }
            }
            End::Logits(logits) => Output {
                hidden: None,
                logits: Some(Tensor::new(logits, Precision::Full)),
            },
        };
        port.send(
            port.mesh.coordinator(),
            Message::Mail(Tag::Output(number), Mail::Output(output, work)),
        )
    }
}

/// The shard of experts on the rank `own`, if `holders` name no other shard.
fn own_shard(
    holders: &[Holder],
    own: Address,
    shards: &Shards,
) -> Result<Option<Arc<LoadedShard>>> {
    let [holder] = holders else {
        return Ok(None);
    };
    if holder.rank != own || holder.shards.len() != 1 {
        return Ok(None);
    }
    match shards.get(holder.shards[0])? {
        Some(Shard::Experts(experts)) => Ok(Some(experts)),
        _ => Ok(None),
    }
}
