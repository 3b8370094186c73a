//! Choosing a row's experts from its logits.

use super::simd::{Isa, LINE, Line, Simd, sigmoid, vectorized};
use crate::{
    grouped::Route,
    model::{Router, Scoring},
};

/// Fills `routes`, the best expert first and the shared ones last. Overwrites `logits`.
pub(super) fn choose(isa: Isa, router: &Router, logits: &mut [Line], routes: &mut [Route]) {
    let experts = router.scores.weight.rows();
    bytemuck::cast_slice_mut::<_, f32>(logits)[experts..].fill(f32::NEG_INFINITY);
    let (chosen, shared) = routes.split_at_mut(router.top_k);
    let total = match &router.scoring {
        Scoring::Softmax => {
            // By logit, since the scores of unlikely experts may all round to zero.
            pick(&bytemuck::cast_slice(logits)[..experts], |_| 0.0, chosen);
            vectorized!(isa, |simd| exponentials(simd, logits, chosen[0].weight))
        }
        Scoring::Sigmoid { selection_bias } => {
            vectorized!(isa, |simd| sigmoids(simd, logits));
            pick(
                &bytemuck::cast_slice(logits)[..experts],
                |e| selection_bias[e],
                chosen,
            );
            1.0
        }
    };
    let score = |route: &Route| logits[route.expert as usize / LINE][route.expert as usize % LINE];
    let total = if router.normalize {
        chosen.iter().map(score).sum::<f32>()
    } else {
        total
    };
    for route in chosen {
        route.weight = score(route) / total.max(f32::MIN_POSITIVE) * router.scale;
    }
    for (expert, route) in (experts as u32..).zip(shared) {
        *route = Route {
            expert,
            weight: 1.0,
        };
    }
}

/// An insertion sort that keeps only the best. Of equals the first wins.
fn pick(scores: &[f32], bias: impl Fn(usize) -> f32, best: &mut [Route]) {
    for (expert, score) in scores.iter().enumerate() {
        let route = Route {
            expert: expert as u32,
            weight: score + bias(expert),
        };
        let mut place = expert.min(best.len());
        while place > 0 && best[place - 1].weight < route.weight {
            if place < best.len() {
                best[place] = best[place - 1];
            }
            place -= 1;
        }
        if place < best.len() {
            best[place] = route;
        }
    }
}

/// Replaces each `x` by `exp(x - largest)`, and returns their sum.
#[inline(always)]
fn exponentials<S: Simd>(simd: S, lines: &mut [Line], largest: f32) -> f32 {
    let mut sum = simd.splat(0.0);
    for line in lines {
        sum = simd.add(sum, line.exponentiate(simd, largest));
    }
    simd.sum_lanes(sum)
}

#[inline(always)]
fn sigmoids<S: Simd>(simd: S, lines: &mut [Line]) {
    for line in lines {
        for v in 0..S::VECTORS {
            line.set(simd, v, sigmoid(simd, line.get(simd, v)));
        }
    }
}
