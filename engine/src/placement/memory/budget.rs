//! What a model needs of a GPU beside its experts and its head.

use crate::{
    footprint::{
        LOGIT_BYTES, Streaming, matrix_bytes, overhead_bytes, row_bytes, spare_bytes,
        temporary_bytes,
    },
    grouped::{Expert, ExpertLayer, Route},
    limits::MAX_STEP_ROWS,
    model::{Backbone, CacheSize, MAX_STREAMS, Mixer, Model, Routing},
    sharding::Workload,
    weights::Shape,
};

/// The bytes that a GPU may use in all. What its methods return are upper bounds.
#[derive(Clone, Copy, Debug)]
pub struct GpuBudget(pub u64);

impl GpuBudget {
    /// What is left once the driver has had its part.
    pub fn usable(self) -> u64 {
        self.0 - overhead_bytes(self.0)
    }

    /// One layer of a decoder, with its part of a cache of that size.
    pub fn backbone_bytes(layer: &Backbone, cache: CacheSize) -> u64 {
        let row = row_bytes(layer.0.hidden);
        let mixer = |mixer: &Mixer| {
            let pages = cache.pages_of(mixer.window());
            let pages = (mixer.gpu_page_bytes() as u64).saturating_mul(pages as u64);
            let states = (mixer.state_bytes() as u64).saturating_mul(cache.states as u64);
            (mixer.gpu_constant_bytes() as u64)
                .saturating_add(pages)
                .saturating_add(states)
        };
        let routing = |routing: &Routing| {
            let down_bias = routing.down_biases.rows().map_or(0, |_| row);
            let bias_and_scale = 2 * size_of::<f32>() as u64;
            let dense_routes = usize::from(routing.router.is_none()) * MAX_STEP_ROWS;
            routing.experts() as u64 * (down_bias + bias_and_scale)
                + (dense_routes * size_of::<Route>()) as u64
        };
        // Each block's norm, the final one, and the padding of small buffers.
        let norms = layer.0.blocks.len() as u64 * (2 * row + 512);
        let norms = norms + (layer.connections().count() * layer.0.input.streams) as u64 * row;
        let products = layer.products().into_iter();
        (products.map(|it| matrix_bytes(it.weight.shape())))
            .chain(layer.held_mixers().map(mixer))
            .chain(layer.routings().map(routing))
            .fold(norms, u64::saturating_add)
    }

    /// The temporaries of steps of up to `rows` rows, with or without the decoder's own blocks.
    pub fn step_bytes(self, workload: &Workload, rows: usize, with_decoder: bool) -> u64 {
        let (rows, slab) = (rows as u64, temporary_bytes(self.0));
        let (mut hidden, mut width, mut routes, mut experts) = (0, 0, 0, 0);
        for (layer, per_row) in workload.layers() {
            hidden = hidden.max(row_bytes(layer.hidden()));
            width = layer
                .experts()
                .iter()
                .map(|it| row_bytes(it.width()))
                .fold(width, u64::max);
            routes = routes.max(*per_row as u64);
            experts = experts.max(layer.experts().len() as u64);
        }
        let in_slabs = |row: u64| (rows * row).min(slab.max(row));
        let vocabulary = workload
            .model()
            .map_or(0, |model| row_bytes(model.vocabulary()));
        let logits = in_slabs(vocabulary).min(vocabulary.max(LOGIT_BYTES as u64));
        let input = if with_decoder {
            rows * hidden
        } else {
            in_slabs(hidden)
        };
        let Temporaries {
            projected,
            mixed,
            scratch,
        } = match workload.model() {
            Some(model) if with_decoder => Temporaries::of(model, rows),
            _ => Temporaries::default(),
        };
        let (between, stream) = (in_slabs(routes * width), u64::from(with_decoder) * input);
        let temporaries = [
            input,
            in_slabs(hidden).max(logits),
            input.max(mixed) / 2,
            between,
            between / 2,
            in_slabs(routes * hidden),
            scratch,
            input / hidden.max(1) * (routes * 40 + 32) + 16 * experts + 1024,
            projected,
            mixed,
            // The normalised rows, and the residuals of two steps that are open at once.
            stream,
            stream,
            stream,
            // Each of those steps' outputs on their way to a norm.
            4 * stream * u64::from(workload.model().is_some_and(|it| it.has_output_norms())),
            (workload.model().filter(|_| with_decoder)).map_or(0, |it| rows * extra_row_bytes(it)),
        ];
        let small = 8 * spare_bytes(rows * routes * 8, self.0);
        temporaries
            .iter()
            .map(|&bytes| bytes + spare_bytes(bytes, self.0))
            .sum::<u64>()
            + small
    }

    /// The buffers through which experts stream from RAM.
    pub fn streaming_bytes(self, workload: &Workload) -> u64 {
        let shapes = |expert: &Expert| -> Vec<Shape> {
            expert
                .linears()
                .map(|linear| linear.weight.shape())
                .collect()
        };
        let layer = |layer: &ExpertLayer| {
            let experts = layer
                .experts()
                .iter()
                .map(|expert| shapes(expert).into_iter());
            let bytes = Streaming::new(self.0, experts).map(|sizes| sizes.bytes());
            // Slices of the experts may be small enough where whole ones are not.
            bytes.map_or(Streaming::most_bytes(self.0), |bytes| {
                bytes + 3 * spare_bytes(bytes, self.0)
            })
        };
        workload
            .layers()
            .iter()
            .map(|(experts, _)| layer(experts))
            .max()
            .unwrap_or(0)
    }
}

/// What hyper-connections and selections take for each row: in two steps that are open at once,
/// and in the temporaries that hold all streams.
fn extra_row_bytes(model: &Model) -> u64 {
    let selections = model.mixer_blocks().filter_map(|it| it.selection());
    let selected = selections.map(|it| row_bytes(it.budget)).max();
    let connected = model.connections().next().map(|connection| {
        let streams = row_bytes(connection.streams() * model.hidden());
        let of_step = streams + 2 * row_bytes(model.hidden()) + row_bytes(MAX_STREAMS.pow(2) * 2);
        2 * of_step + streams * 7 / 2
    });
    2 * selected.unwrap_or(0) + connected.unwrap_or(0)
}

/// The largest temporaries of any of a decoder's blocks.
#[derive(Default)]
struct Temporaries {
    /// The output of a block's first products.
    projected: u64,
    /// The input of a mixer's output matrix.
    mixed: u64,
    /// What a mixer needs between the two, or to copy its state.
    scratch: u64,
}

impl Temporaries {
    fn of(model: &Model, rows: u64) -> Self {
        let mut most = Self::default();
        for (layer, _) in model.layers() {
            most.projected = most.projected.max(rows * row_bytes(layer.experts().len()));
        }
        for mixer in model.mixer_blocks() {
            let projections = mixer.projections().into_iter();
            let projected: u64 = projections.map(|it| row_bytes(it.weight.rows())).sum();
            most.projected = most.projected.max(rows * projected);
            let mixed = mixer.output().map_or(0, |it| it.weight.columns());
            most.mixed = most.mixed.max(rows * row_bytes(mixed));
            most.scratch = most
                .scratch
                .max(mixer.gpu_scratch_bytes(rows, model.context))
                .max(mixer.state_bytes() as u64);
        }
        most
    }
}
