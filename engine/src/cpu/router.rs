//! Choosing a row's experts from its logits.

use super::{
    mixers::softplus,
    simd::{Isa, LINE, Line, Simd, sigmoid, vectorized},
};
use crate::{
    grouped::Route,
    model::{ExpertGroups, Router, Scoring},
};

/// Fills `routes`, the best expert first and the shared ones last. Overwrites `logits`.
pub(super) fn choose(
    isa: Isa,
    router: &Router,
    token: u32,
    logits: &mut [Line],
    routes: &mut [Route],
) {
    let experts = router.routed();
    let (chosen, shared) = routes.split_at_mut(router.top_k);
    let beyond = &mut bytemuck::cast_slice_mut::<_, f32>(logits)[experts..];
    for (index, route) in shared.iter_mut().enumerate() {
        let gate = router
            .gates_shared
            .then(|| 1.0 / (1.0 + (-beyond[index]).exp()));
        *route = Route {
            expert: (experts + index) as u32,
            weight: gate.unwrap_or(1.0),
        };
    }
    beyond.fill(f32::NEG_INFINITY);
    let total = match &router.scoring {
        Scoring::Softmax => {
            // By logit, since the scores of unlikely experts may all round to zero.
            pick(&bytemuck::cast_slice(logits)[..experts], |_| 0.0, chosen);
            vectorized!(isa, |simd| exponentials(simd, logits, chosen[0].weight))
        }
        Scoring::Sigmoid { selection_bias } => {
            vectorized!(isa, |simd| sigmoids(simd, logits));
            let scores = &bytemuck::cast_slice(logits)[..experts];
            match router.groups {
                Some(groups) => pick_in_groups(scores, selection_bias, groups, chosen),
                None => pick(scores, |expert| selection_bias[expert], chosen),
            }
            1.0
        }
        Scoring::RootSoftplus { selection_bias } => {
            let scores: &mut [f32] = &mut bytemuck::cast_slice_mut(logits)[..experts];
            scores.iter_mut().for_each(|it| *it = softplus(*it).sqrt());
            pick(scores, |expert| selection_bias[expert], chosen);
            1.0
        }
    };
    for (route, &expert) in chosen
        .iter_mut()
        .zip(router.experts_of(token).unwrap_or_default())
    {
        route.expert = expert.into();
    }
    let score = |route: &Route| logits[route.expert as usize / LINE][route.expert as usize % LINE];
    let total = if router.normalize {
        chosen.iter().map(score).sum::<f32>()
    } else {
        total
    };
    for route in chosen {
        let own = router
            .expert_scales
            .as_ref()
            .map_or(1.0, |all| all[route.expert as usize]);
        route.weight = score(route) / total.max(f32::MIN_POSITIVE) * router.scale * own;
    }
}

fn pick_in_groups(scores: &[f32], bias: &[f32], groups: ExpertGroups, best: &mut [Route]) {
    let size = scores.len() / groups.count;
    let mut worth = [0.0; ExpertGroups::MAX_COUNT];
    for (group, scores) in scores.chunks(size).enumerate() {
        let mut two: [Route; 2] = bytemuck::Zeroable::zeroed();
        pick(scores, |expert| bias[group * size + expert], &mut two);
        worth[group] = two[0].weight + two[1].weight;
    }
    let mut used: [Route; ExpertGroups::MAX_COUNT] = bytemuck::Zeroable::zeroed();
    let used = &mut used[..groups.used];
    pick(&worth[..groups.count], |_| 0.0, used);
    let open = used
        .iter()
        .fold(0u32, |open, group| open | 1 << group.expert);
    let is_open = |expert: usize| open >> (expert / size) & 1 == 1;
    pick(
        scores,
        |expert| {
            if is_open(expert) {
                bias[expert]
            } else {
                f32::NEG_INFINITY
            }
        },
        best,
    );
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
