//! How many rows each running sequence gets in the next batch.

use super::{Pipelining, Scheduler};
use crate::limits::MAX_LOGIT_ROWS;

/// Prompt tokens per step while others are decoding, who wait for a whole step between tokens.
/// A GPU takes little longer over four times as many.
const SHARED_CHUNK: usize = 128;
const SHARED_GPU_CHUNK: usize = 512;

impl Scheduler {
    /// The rows of each running sequence in the next batch. Those that decode go in as many groups
    /// as there are stages. Prompts share the chunk equally, so a long one stalls nobody.
    pub(super) fn divide_rows(&self, Pipelining { stages, on_gpus }: Pipelining) -> Vec<usize> {
        let (running, mut rows) = (&self.running, vec![0; self.running.len()]);
        let (decoding, mut prompts): (Vec<_>, Vec<_>) =
            (0..running.len()).partition(|&index| running[index].is_decoding());
        let ready = decoding
            .iter()
            .filter(|&&index| running[index].pending() > 0);
        let group = Vec::from_iter(ready.take(decoding.len().div_ceil(stages)));
        let mut spare = self.decode_rows() - group.len();
        for &index in group {
            let unwanted = running[index].guesses.len() * usize::from(!prompts.is_empty());
            rows[index] = (running[index].pending().saturating_sub(unwanted)).min(1 + spare);
            spare -= rows[index].saturating_sub(1);
        }

        let prompt_tokens = prompts
            .iter()
            .map(|&index| running[index].prompt_rows)
            .sum();
        let mut chunk = self
            .capacity
            .pipelined_chunk(prompt_tokens, stages, on_gpus);
        if !decoding.is_empty() {
            let left = self.capacity.rows() - rows.iter().sum::<usize>();
            let shared = if on_gpus {
                SHARED_GPU_CHUNK
            } else {
                SHARED_CHUNK
            };
            chunk = chunk.min(shared).min(left);
        }
        let mut logits = MAX_LOGIT_ROWS - rows.iter().sum::<usize>();
        prompts.retain(|&index| running[index].pending() > 0);
        prompts.sort_by_key(|&index| running[index].pending());
        for (served, &index) in prompts.iter().enumerate() {
            let sequence = &running[index];
            let fair = sequence
                .pending()
                .min(chunk.div_ceil(prompts.len() - served));
            rows[index] = fair - sequence.outputs(fair).saturating_sub(logits);
            chunk -= rows[index];
            logits -= sequence.outputs(rows[index]);
        }
        rows
    }
}
