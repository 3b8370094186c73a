//! One batch through the whole model: the decoder and the ranks take turns.

use std::{collections::VecDeque, sync::Arc};

use partita_engine::{Batch, Decoder, Routes, Rows, Step, Stop};
use tracing::Instrument;

use super::{
    exchange::{Exchanger, LayerExchange},
    table::Table,
};
use crate::{Result, protocol::Precision, rank::Held};

/// From this many rows on, a batch goes in two halves, so that the decoder attends to one while
/// the ranks work on the other. With fewer, reading the weights twice costs more than that gains.
const PIPELINE_ROWS: usize = 192;

/// Where the decoder's own work on a batch has come to.
#[allow(clippy::large_enum_variant, reason = "there is one for each step")]
enum Pause {
    Layer {
        step: Step,
        layer: usize,
        rows: Rows,
        routes: Routes,
    },
    /// The output head's input.
    Head(Rows),
    Logits(Rows),
    Done,
}

/// A batch that waits for a layer's exchange.
struct Lane<'a> {
    step: Step,
    layer: usize,
    rows: usize,
    exchange: LayerExchange<'a>,
}

/// The logits of the rows of `batch` that asked for them.
pub(super) async fn forward(
    mut exchanger: Exchanger<'_>,
    decoder: &Decoder,
    batch: Batch,
) -> Result<Rows> {
    let (table, executor) = (exchanger.table, &exchanger.setup.home.executor);
    let model = exchanger.setup.workload.model().cloned();
    let model = model.expect("a decoder has a model");
    let pipelined = batch.rows() >= PIPELINE_ROWS && table.is_networked();
    let mut batches = if pipelined {
        batch.halves().to_vec()
    } else {
        vec![batch]
    }
    .into_iter();
    // Lanes take strict turns, so a sequence's earlier half passes each block first.
    let mut lanes: VecDeque<Lane> = VecDeque::new();
    let mut outputs = Vec::new();
    loop {
        let table = table.clone();
        let pause = if let Some(batch) = batches.next() {
            let (decoder, model, rows) = (decoder.clone(), model.clone(), batch.rows());
            executor
                .compute(rows, move || {
                    advance(
                        decoder.begin(&batch, model.embed(&batch)?)?,
                        &table,
                        pipelined,
                    )
                })
                .await?
        } else if let Some(Lane {
            mut step,
            layer,
            rows,
            exchange,
        }) = lanes.pop_front()
        {
            let output = exchange
                .finish()
                .instrument(tracing::debug_span!("layer", layer))
                .await?;
            let resume = move || {
                step.add(&output)?;
                advance(step, &table, pipelined)
            };
            executor.compute(rows, resume).await?
        } else {
            break;
        };
        match pause {
            Pause::Layer {
                step,
                layer,
                rows,
                routes,
            } => {
                let (count, span) = (rows.count(), tracing::debug_span!("layer", layer));
                let precision = Precision::of_step(exchanger.setup.workload.layer(layer)?, count);
                let exchange = exchanger
                    .layer(layer, rows, routes, precision)
                    .instrument(span)
                    .await;
                lanes.push_back(Lane {
                    step,
                    layer,
                    rows: count,
                    exchange,
                });
            }
            Pause::Head(rows) => outputs.extend(rows.into_values()),
            Pause::Logits(logits) => return Ok(logits),
            Pause::Done => {}
        }
    }
    if outputs.is_empty() {
        return Ok(Rows::zeros(0, model.vocabulary()));
    }
    exchanger
        .logits(Rows::new(model.hidden(), outputs)?, model.vocabulary())
        .await
}

/// Runs `step` until it needs an exchange. Stages that lie whole on its own device need none.
fn advance(mut step: Step, table: &Arc<Table>, pipelined: bool) -> Result<Pause> {
    loop {
        return Ok(match step.advance()? {
            Stop::FeedForward(layer) => {
                if let Some(Held::Parcel(whole)) = table.resident(layer) {
                    tracing::debug_span!("layer", layer).in_scope(|| step.feed_forward(whole))?;
                    continue;
                }
                let (rows, routes) = step.route()?;
                Pause::Layer {
                    step,
                    layer,
                    rows,
                    routes,
                }
            }
            Stop::Head => match table.resident(table.stages.len() - 1) {
                Some(Held::Head(head)) if !pipelined => Pause::Logits(step.logits(head)?),
                _ => Pause::Head(step.final_rows()?),
            },
            Stop::Done => Pause::Done,
            Stop::Mixer | Stop::End => unreachable!("the decoder has the whole model"),
        });
    }
}
