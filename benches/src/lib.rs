//! What the benchmarks in `src/bin` share: the expert layers of four well-known models.

use partita_engine::*;
use rand::{rngs::ChaCha8Rng, seq::index::sample};

/// A model's layer of experts.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct LayerShape {
    pub name: &'static str,
    pub hidden: usize,
    pub width: usize,
    pub experts: usize,
    pub routes: usize,
}

/// From the smallest experts to the largest.
pub const SHAPES: [LayerShape; 4] = [
    LayerShape {
        name: "Granite",
        hidden: 1024,
        width: 512,
        experts: 32,
        routes: 8,
    },
    LayerShape {
        name: "Qwen3-30B-A3B",
        hidden: 2048,
        width: 768,
        experts: 128,
        routes: 8,
    },
    LayerShape {
        name: "gpt-oss-20b",
        hidden: 2880,
        width: 2880,
        experts: 32,
        routes: 4,
    },
    LayerShape {
        name: "Mixtral",
        hidden: 4096,
        width: 14336,
        experts: 8,
        routes: 2,
    },
];

/// The format that the first argument names, or BF16, and the shapes that its blocks divide.
pub fn chosen_format() -> Result<(Format, impl Iterator<Item = LayerShape>)> {
    let format = std::env::args()
        .nth(1)
        .map_or(Ok(Format::BF16), |name| name.parse())?;
    Ok((
        format,
        SHAPES
            .into_iter()
            .filter(move |it| it.hidden % format.block_values() == 0),
    ))
}

impl LayerShape {
    /// The whole layer, with random weights.
    pub fn shard(self, format: Format) -> Result<LayerShard> {
        let Self {
            hidden,
            width,
            experts,
            ..
        } = self;
        let linear = |seed: usize, rows, columns: usize| {
            let deviation = (columns as f32).powf(-0.5);
            Matrix::random(format, rows, columns, seed as u64, deviation).map(Linear::from)
        };
        let expert = |index: usize| {
            let gate = Some(linear(3 * index, width, hidden)?);
            let up = linear(3 * index + 1, width, hidden)?;
            Ok((
                index,
                Expert {
                    gate,
                    up,
                    down: linear(3 * index + 2, hidden, width)?,
                },
            ))
        };
        let pieces = (0..experts).map(expert).collect::<Result<_>>()?;
        LayerShard::new(Activation::swiglu(), hidden, experts, pieces)
    }

    /// Random rows.
    pub fn rows(self, count: usize) -> Result<Rows> {
        Rows::new(
            self.hidden,
            Matrix::random(Format::F32, count, self.hidden, 0, 1.0)?.to_values()?,
        )
    }

    /// Fresh routes for `count` rows.
    pub fn routes(self, count: usize, rng: &mut ChaCha8Rng) -> Result<Routes> {
        let chosen = (0..count).flat_map(|_| sample(rng, self.experts, self.routes));
        let route = |expert| Route {
            expert: expert as u32,
            weight: 1.0 / self.routes as f32,
        };
        Routes::new(self.routes, chosen.map(route).collect())
    }
}

/// The middle one of `values`, which are not empty.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
