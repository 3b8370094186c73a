//! What an expert does between its up and down matrices.

use super::{
    matmul::SlabMut,
    simd::{Isa, Line, Simd, sigmoid, vectorized},
};
use crate::grouped::{Activation, Gate, GatedProduct};

/// Writes the activation of each line of `gate` and `up` to `out`, from line `first` on.
pub(super) fn activate(
    isa: Isa,
    activation: Activation,
    [gate, up]: [&[Line]; 2],
    out: &mut SlabMut<'_>,
    first: usize,
) {
    vectorized!(isa, |simd| {
        for (row, (gate, up)) in gate.iter().zip(up).enumerate() {
            out.set(simd, first + row, &line(simd, activation, gate, up));
        }
    });
}

#[inline(always)]
fn line<S: Simd>(simd: S, activation: Activation, gate: &Line, up: &Line) -> Line {
    let mut out = Line::ZERO;
    for v in 0..S::VECTORS {
        let value = match activation {
            Activation::GatedProduct(settings) => {
                gated_product(simd, settings, gate.get(simd, v), up.get(simd, v))
            }
            Activation::Relu2 => {
                let positive = simd.max(simd.splat(0.0), up.get(simd, v));
                simd.mul(positive, positive)
            }
        };
        out.set(simd, v, value);
    }
    out
}

#[inline(always)]
fn gated_product<S: Simd>(
    simd: S,
    GatedProduct { gate, limit, offset }: GatedProduct,
    g: S::Floats,
    u: S::Floats,
) -> S::Floats {
    let limit = limit.unwrap_or(f32::INFINITY);
    let g = simd.min(simd.splat(limit), g);
    let u = simd.min(simd.splat(limit), simd.max(simd.splat(-limit), u));
    let steepness = match gate {
        Gate::Swish { alpha } => simd.splat(alpha),
        // (1 + tanh(z)) / 2 is sigmoid(2 * z).
        Gate::GeluTanh => {
            let linear = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
            simd.mul_add(simd.mul(g, g), simd.splat(0.044715 * linear), simd.splat(linear))
        }
    };
    let gated = simd.mul(g, sigmoid(simd, simd.mul(steepness, g)));
    simd.mul(gated, simd.add(u, simd.splat(offset)))
}
