//! What an expert does between its up and down matrices.

use super::{
    matmul::SlabMut,
    simd::{Isa, LINE, Line, Simd, sigmoid, vectorized},
};
use crate::grouped::{Activation, Gate, GatedProduct};

/// Writes the activation of each line of `gate` and `up` to `out`, from line `first` on.
/// Overwrites `up`.
pub(super) fn activate(
    isa: Isa,
    activation: Activation,
    (gate, up): (&[Line], &mut [Line]),
    out: &mut SlabMut<'_>,
    first: usize,
) {
    vectorized!(isa, |simd| {
        match activation {
            Activation::GatedProduct(settings) => gated_products(simd, settings, gate, up),
            Activation::Relu2 => squared_relus(simd, up),
        }
        for (row, line) in up.iter().enumerate() {
            out.set(simd, first + row, line);
        }
    });
}

#[inline(always)]
fn squared_relus<S: Simd>(simd: S, up: &mut [Line]) {
    for up in up {
        for v in 0..S::VECTORS {
            let positive = simd.max(simd.splat(0.0), up.get(simd, v));
            up.set(simd, v, simd.mul(positive, positive));
        }
    }
}

#[inline(always)]
fn gated_products<S: Simd>(simd: S, settings: GatedProduct, gate: &[Line], up: &mut [Line]) {
    let limit = settings.limit.unwrap_or(f32::INFINITY);
    // Both gates are `g * sigmoid(linear * g + cubic * g^3)`, since tanh is a scaled sigmoid.
    let gelu = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
    let (linear, cubic) = match settings.gate {
        Gate::Swish { alpha } => (simd.splat(alpha), simd.splat(0.0)),
        Gate::GeluTanh => (simd.splat(gelu), simd.splat(0.044715 * gelu)),
    };
    for (gate, up) in gate.iter().zip(up) {
        for v in 0..S::VECTORS {
            let g = simd.min(simd.splat(limit), gate.get(simd, v));
            let u = simd.min(
                simd.splat(limit),
                simd.max(simd.splat(-limit), up.get(simd, v)),
            );
            let steepness = simd.mul_add(simd.mul(cubic, g), g, linear);
            let product = simd.mul(g, simd.add(u, simd.splat(settings.offset)));
            up.set(
                simd,
                v,
                simd.mul(product, sigmoid(simd, simd.mul(steepness, g))),
            );
        }
    }
}

/// The sigmoid of one value.
pub(super) fn logistic(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// Multiplies `values` by the sigmoids of `logits`.
pub(super) fn gate<'a>(isa: Isa, logits: impl Iterator<Item = &'a Line>, values: &mut [f32]) {
    vectorized!(
        isa,
        |simd| for (values, logits) in values.chunks_mut(LINE).zip(logits) {
            gate_line(simd, logits, values);
        }
    );
}

#[inline(always)]
fn gate_line<S: Simd>(simd: S, logits: &Line, values: &mut [f32]) {
    let mut line = Line::padded(values);
    for v in 0..S::VECTORS {
        line.set(
            simd,
            v,
            simd.mul(line.get(simd, v), sigmoid(simd, logits.get(simd, v))),
        );
    }
    line.copy_to(values);
}
