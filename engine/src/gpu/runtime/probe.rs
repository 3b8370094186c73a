//! Vulkan does not say which elements of a cooperative matrix a thread holds. So a driver has to
//! show that they are those that `mma.wgsl` expects.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{
    commands::{Command, encode},
    context::Context,
};
use crate::{
    error::Result,
    gpu::kernels::{Kernel, WARP},
};

/// One thread's elements, as `mma_probe.wgsl` reads them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operands {
    a: [f16; 8],
    /// Only four are used.
    b: [f16; 8],
    c: [f32; 4],
}

/// Small whole numbers without a pattern, whose products are exact.
fn element(matrix: usize, row: usize, column: usize) -> f32 {
    (((matrix * 16 + row) * 16 + column).pow(2) % 251 % 31) as f32
}

/// The row and column of a thread's `index`th element of `a` or `c`.
fn place(thread: usize, index: usize) -> (usize, usize) {
    (
        thread / 4 + index / 2 % 2 * 8,
        thread % 4 * 2 + index % 2 + index / 4 * 8,
    )
}

fn operands(thread: usize) -> Operands {
    let at = |matrix: usize, index: usize| {
        let (row, column) = place(thread, index);
        element(matrix, row, column)
    };
    let right = |index: usize| element(1, thread % 4 * 2 + index % 2 + index / 2 * 8, thread / 4);
    Operands {
        a: std::array::from_fn(|index| f16::from_f32(at(0, index))),
        b: std::array::from_fn(|index| f16::from_f32(right(index))),
        c: std::array::from_fn(|index| at(2, index)),
    }
}

fn expected(thread: usize) -> [f32; 4] {
    std::array::from_fn(|index| {
        let (row, column) = place(thread, index);
        let products = (0..16).map(|k| element(0, row, k) * element(1, k, column));
        products.sum::<f32>() + element(2, row, column)
    })
}

impl Context {
    pub(super) fn mma_works(&self) -> Result<bool> {
        let expected: [_; WARP] = std::array::from_fn(expected);
        let operands: [_; WARP] = std::array::from_fn(operands);
        let bytes = size_of_val(&expected);
        let operands = self.constant(&operands, "a test")?;
        let results = self.allocate(bytes, "a test")?;
        let readable = self.allocate_readable(bytes)?;
        let commands = [
            self.command(
                Kernel::MmaProbe.of(WARP),
                &[&operands, &results],
                &(),
                [1; 3],
            )?,
            Command::Copy {
                from: (*results).clone(),
                span: 0..bytes,
                to: (*readable).clone(),
                at: 0,
            },
        ];
        self.queue
            .submit([encode(&self.device, &commands, None).finish()]);
        let found = self.map(&readable, bytes).wait(0..bytes)?;
        let works = *found == *bytemuck::bytes_of(&expected);
        if !works {
            tracing::warn!(
                "{} lays out matrices in an unknown way, so slower kernels are used",
                self.name
            );
        }
        Ok(works)
    }
}
