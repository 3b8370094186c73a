//! The grids of the IQ formats, in one buffer. As constants of a shader they would be copied by
//! every thread.

use std::sync::LazyLock;

use crate::weights::grids::{self, Grid};

/// What is added to each level, so that it fits an unsigned byte. `grids.wgsl` takes it off.
const ZERO: i8 = 1;

#[derive(Default)]
pub(in crate::gpu) struct Grids {
    /// Every point, with a byte for each weight.
    pub bytes: Vec<u8>,
    /// The word at which each grid starts, as constants in WGSL.
    starts: String,
}

pub(in crate::gpu) static GRIDS: LazyLock<Grids> = LazyLock::new(|| {
    let mut all = Grids::default();
    all.push("IQ2_XXS", &grids::IQ2_XXS);
    all.push("IQ2_XS", &grids::IQ2_XS);
    all.push("IQ2_S", &grids::IQ2_S);
    all.push("IQ3_XXS", &grids::IQ3_XXS);
    all.push("IQ3_S", &grids::IQ3_S);
    all.push("IQ1", &grids::IQ1);
    all
});

impl Grids {
    fn push<const N: usize>(&mut self, name: &str, grid: &Grid<N>) {
        self.starts += &format!("const {name}_GRID = {}u;\n", self.bytes.len() / 4);
        for point in 0..N {
            let levels = (0..16 / grid.bits()).map(|weight| grid.level(point, weight) + ZERO);
            self.bytes.extend(levels.map(i8::cast_unsigned));
        }
    }

    /// The WGSL that reads the buffer at this binding.
    pub(super) fn source(&self, binding: usize) -> String {
        let buffer =
            format!("@group(0) @binding({binding}) var<storage, read> grids: array<u32>;\n");
        [&buffer, &self.starts, super::shaders!("library/grids")].concat()
    }
}
