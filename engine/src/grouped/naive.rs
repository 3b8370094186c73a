//! The grouped operations in plain f64 loops, which every kernel is tested against.

use super::{Activation, ExpertLayer, Gate, GatedProduct, Routes, Rows};
use crate::weights::Linear;

/// `weight * x + bias`, from the decoded weights.
pub(crate) fn linear(linear: &Linear, x: &[f64]) -> Vec<f64> {
    let weights = linear.weight.to_values().unwrap();
    let output = |row: usize| {
        let products = weights[row * x.len()..]
            .iter()
            .zip(x)
            .map(|(&w, x)| f64::from(w) * x);
        products.sum::<f64>() + linear.bias.as_ref().map_or(0.0, |bias| bias[row].into())
    };
    (0..linear.weight.rows()).map(output).collect()
}

pub(crate) fn activate(activation: Activation, g: f64, u: f64) -> f64 {
    let Activation::GatedProduct(GatedProduct {
        gate,
        limit,
        offset,
    }) = activation
    else {
        return u.max(0.0).powi(2);
    };
    let limit = limit.map_or(f64::INFINITY, f64::from);
    let (g, u) = (g.min(limit), u.clamp(-limit, limit) + f64::from(offset));
    u * match gate {
        Gate::Swish { alpha } => g / (1.0 + (-f64::from(alpha) * g).exp()),
        Gate::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (g + 0.044715 * g.powi(3));
            0.5 * g * (1.0 + inner.tanh())
        }
    }
}

/// The whole operation, row after row.
pub(crate) fn whole(layer: &ExpertLayer, rows: &Rows, routes: &Routes) -> Vec<f64> {
    let mut out = vec![0.0; rows.values().len()];
    for ((sums, row), routes) in out
        .chunks_mut(rows.width())
        .zip(rows.iter())
        .zip(routes.iter())
    {
        let x: Vec<f64> = row.iter().map(|&x| x.into()).collect();
        for route in routes {
            let expert = &layer.experts()[route.expert as usize];
            let up = linear(&expert.up, &x);
            let gate = expert
                .gate
                .as_ref()
                .map_or_else(|| up.clone(), |gate| linear(gate, &x));
            let h = gate
                .iter()
                .zip(&up)
                .map(|(&g, &u)| activate(layer.activation(), g, u));
            let y = linear(&expert.down, &h.collect::<Vec<_>>());
            sums.iter_mut()
                .zip(y)
                .for_each(|(sum, y)| *sum += f64::from(route.weight) * y);
        }
    }
    out
}
