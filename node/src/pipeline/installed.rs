//! The coordinator's end of the pipeline, for one epoch.

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream::FuturesUnordered,
};
use partita_engine::{Batch, Model, Routes, Rows, reduce};

use crate::{
    Error, Result,
    group::{Exchanger, Home, Routing, Table, WorkLog},
    limits::{MAX_BATCHES_IN_FLIGHT, SMALL_ROWS},
    protocol::{
        Address, Forward, Holder, Mail, Message, Output, Precision, StageSpec, Tag, Tensor,
        malformed,
    },
};

/// A table that the ranks have been told to work by.
pub(crate) struct Installed {
    pub table: Arc<Table>,
    home: Arc<Home>,
    exchanger: Exchanger,
    routing: Routing,
    exact: bool,
    returns_final_rows: bool,
    loss: Shared<BoxFuture<'static, ()>>,
}

/// What the stages have made of a batch.
pub(crate) struct Computed {
    /// For the rows that asked for them.
    pub logits: Rows,
    /// The output head's input for every row, in an epoch that returns it.
    pub final_rows: Option<Rows>,
}

/// The last stage's [`Output`], checked and decoded.
struct Returned {
    hidden: Option<Rows>,
    logits: Option<Rows>,
    log: WorkLog,
}

impl Installed {
    /// Begins the epoch of `exchanger`.
    pub(crate) fn new(
        table: Arc<Table>,
        home: Arc<Home>,
        exchanger: Exchanger,
        returns_final_rows: bool,
    ) -> Result<Arc<Self>> {
        let losses: FuturesUnordered<_> = table
            .ranks()
            .into_iter()
            .map(|rank| async move { rank.lost().map(drop).await })
            .collect();
        let loss = losses
            .chain(futures::stream::pending())
            .into_future()
            .map(drop)
            .boxed()
            .shared();
        let routing = Routing::new(&table, &home)?;
        let exact = Precision::is_exact(&home.workload);
        let installed = Self {
            table,
            home,
            exchanger,
            routing,
            exact,
            returns_final_rows,
            loss,
        };
        for rank in installed.members() {
            let stages =
                (0..installed.table.stages.len()).filter_map(|index| installed.spec(index, rank));
            installed
                .exchanger
                .port
                .send(rank, Message::Install(stages.collect()))?;
        }
        Ok(Arc::new(installed))
    }

    /// The ranks that run stages, and the coordinator.
    pub(crate) fn members(&self) -> BTreeSet<Address> {
        self.table
            .stages
            .iter()
            .flat_map(|stage| stage.members())
            .chain([self.home.address()])
            .collect()
    }

    /// Ready once a rank that the epoch relies on is lost.
    pub(crate) fn loss(&self) -> Shared<BoxFuture<'static, ()>> {
        self.loss.clone()
    }

    /// The number of stages that can work at the same time.
    pub(crate) fn width(&self) -> usize {
        let leaders = BTreeSet::from_iter(self.table.stages.iter().map(|stage| stage.leader()));
        leaders.len().clamp(1, MAX_BATCHES_IN_FLIGHT - 1)
    }

    pub(crate) fn is_on_gpus(&self) -> bool {
        self.table
            .stages
            .iter()
            .all(|stage| stage.plan.is_on_gpu_of(stage.leader()))
    }

    /// A stage as `rank` sees it, if it is a member.
    fn spec(&self, index: usize, rank: Address) -> Option<StageSpec> {
        let stage = &self.table.stages[index];
        let next = self.table.stages.get(index + 1);
        let (members, capacity) = (stage.members(), self.table.capacity?);
        let member = members.iter().position(|&member| member == rank)?;
        let leads = member == 0;
        let model = self.home.workload.model()?;
        let blocks = &self.routing.blocks[model.feed_forwards(stage.plan.layers.clone())];
        // The leader also gathers from the ranks that hold only experts.
        let gathers =
            |holder: &&Holder| holder.rank == rank || (leads && !members.contains(&holder.rank));
        let head = match &self.routing.head[..] {
            [whole] if next.is_none() && leads && whole.rank == rank => Some(whole.shard),
            _ => None,
        };
        Some(StageSpec {
            index,
            backbone: stage.backbones[member].id,
            feed_forwards: blocks
                .iter()
                .map(|holders| holders.iter().filter(gathers).cloned().collect())
                .collect(),
            head,
            returns_final_rows: self.returns_final_rows && next.is_none(),
            next: next.map(|stage| stage.members()).unwrap_or_default(),
            exact: self.exact,
            cache: capacity.cache,
            exchanges: members.len() > 1
                || blocks
                    .iter()
                    .flatten()
                    .any(|holder| holder.rank != stage.leader()),
            members,
        })
    }

    /// Sends a batch through all stages.
    pub(crate) async fn forward(self: Arc<Self>, number: u64, batch: Batch) -> Result<Computed> {
        let stages = &self.table.stages;
        let (Some(model), Some(first), Some(last)) =
            (self.home.workload.model(), stages.first(), stages.last())
        else {
            return Err(Error::Internal("a batch has no model".into()));
        };
        let (count, outputs) = (batch.rows(), batch.output_rows());
        let (batch, rows) = self.embed(model, batch).await?;
        let forward = Forward {
            stage: 0,
            number,
            batch,
            rows: Tensor::new(rows, Precision::of_rows(self.exact, count)),
            work: Vec::new(),
        };
        self.exchanger.port.send_batch(&first.members(), forward)?;

        let open = |mail| self.open_output(mail, model, count, outputs.len());
        let returned = self
            .exchanger
            .receive(last.leader(), Tag::Output(number), count, open)
            .await?;
        self.finish(model, returned, &outputs).await
    }

    /// Checks the last stage's mail for a batch of `rows` rows, of which `outputs` need logits.
    fn open_output(
        &self,
        mail: Mail,
        model: &Model,
        rows: usize,
        outputs: usize,
    ) -> Result<Returned> {
        let Mail::Output(Output { hidden, logits }, work) = mail else {
            return Err(malformed("the end of a batch was due"));
        };
        if hidden.is_none() && (self.returns_final_rows || logits.is_none()) {
            return Err(malformed("the end of a batch lacks its final rows"));
        }
        let hidden_rows = if self.returns_final_rows {
            rows
        } else {
            outputs
        };
        let hidden = hidden.map(|it| it.expect(hidden_rows, model.hidden()));
        let logits = logits.map(|it| it.expect(outputs, model.vocabulary()));
        Ok(Returned {
            hidden: hidden.transpose()?,
            logits: logits.transpose()?,
            log: WorkLog(work),
        })
    }

    /// Has the output head compute the logits of the rows at `outputs`, unless the last stage has.
    async fn finish(
        &self,
        model: &Model,
        returned: Returned,
        outputs: &[usize],
    ) -> Result<Computed> {
        let Returned {
            hidden,
            logits,
            mut log,
        } = returned;
        let (head_input, final_rows) = match hidden {
            Some(all) if self.returns_final_rows => (Some(all.select(outputs)), Some(all)),
            hidden => (hidden, None),
        };
        let mut logits = match (logits, head_input) {
            (Some(logits), _) => logits,
            (None, Some(rows)) if rows.count() > 0 => {
                self.exchanger
                    .logits(&self.routing.head, rows, &mut log)
                    .await?
            }
            _ => Rows::zeros(0, model.vocabulary()),
        };
        model.finish_logits(&mut logits);
        self.home.monitor.worked(&log.0);
        Ok(Computed { logits, final_rows })
    }

    /// Embeddings are read from the checkpoint, and many reads could hold up the packets.
    async fn embed(&self, model: &Arc<Model>, batch: Batch) -> Result<(Batch, Rows)> {
        let is_quick = batch.rows() <= SMALL_ROWS || !self.home.has_links();
        let model = model.clone();
        let embed = move || Ok(model.embed(&batch).map(|rows| (batch, rows))?);
        if is_quick {
            embed()
        } else {
            self.home.executor().aside(embed).await
        }
    }

    /// One grouped operation over the ranks, with operands that have been checked.
    pub(crate) async fn apply(
        self: Arc<Self>,
        block: usize,
        rows: Arc<Rows>,
        routes: Arc<Routes>,
    ) -> Result<Rows> {
        let post_reduce = self.home.workload.layer(block)?.post_reduce(&routes)?;
        let mut log = WorkLog::default();
        let partials = self
            .exchanger
            .partials(
                &self.routing.blocks[block],
                &rows,
                &routes,
                Precision::Full,
                &mut log,
            )
            .await?;
        self.home.monitor.worked(&log.0);
        Ok(reduce(partials, post_reduce)?)
    }
}
