//! A layer without its experts' matrices: what a decoder holds, and what is sent to a rank that
//! runs the layer.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    boundary::Boundary,
    connection::Connection,
    feed_forward::Routing,
    mixers::Mixer,
    norm::Norm,
    output_norm::{Branch, OutputNorm},
};
use crate::{
    cost::{BatchShape, Demand},
    error::{Error, Result, ensure, expect_size},
    limits::MAX_LAYERS,
    weights::{Linear, Matrix},
};

/// Blocks in one layer. Published models have up to seven, norms and connections included.
const MAX_BLOCKS: usize = 8;

/// One layer's mixers, norms, router and down biases, as one member of a group holds them.
///
/// Serialising it writes each matrix as its shape alone; the bytes go by [`Backbone::matrices`] and
/// [`Backbone::with_matrices`]. Deserialising it checks everything, so every `Backbone` is valid.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Description")]
pub struct Backbone(pub(crate) Arc<Description>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    pub layer: usize,
    /// How many feed-forward blocks the model has before this layer.
    pub earlier_feed_forwards: usize,
    pub hidden: usize,
    /// Each block adds `residual_scale * block(x)` to the residual stream `x`.
    pub residual_scale: f32,
    pub input: Boundary,
    pub blocks: Vec<BackboneBlock>,
    pub output: Boundary,
    /// Present in the model's last layer.
    pub final_norm: Option<Norm>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum BackboneBlock {
    Mixer(Mixer),
    /// A mixer whose heads are divided among the members of a group.
    DividedMixer {
        /// This member's heads, if it has any.
        heads: Option<Mixer>,
        /// The post-reduce term of each row.
        output_bias: Option<Vec<f32>>,
    },
    FeedForward(Routing),
    OutputNorm(OutputNorm),
    Connection(Connection),
}

impl Backbone {
    /// The layer's index in its model.
    pub fn layer(&self) -> usize {
        self.0.layer
    }

    /// The width of the rows that a stage takes if it starts with this layer.
    pub fn input_width(&self) -> usize {
        self.0.input.width(self.0.hidden)
    }

    /// Its matrices, always in the same order. After deserialising, reading them is an error.
    pub fn matrices(&self) -> Vec<Matrix> {
        let mut description = Description::clone(&self.0);
        description
            .linears_mut()
            .map(|it| it.weight.clone())
            .collect()
    }

    /// The same layer with `matrices`, which must be shaped and ordered as its own are.
    pub fn with_matrices(self, matrices: Vec<Matrix>) -> Result<Self> {
        let mut description = Arc::unwrap_or_clone(self.0);
        let expected = description.linears_mut().count();
        expect_size("the number of a layer's matrices", matrices.len(), expected)?;
        let shape = |matrix: &Matrix| (matrix.format(), matrix.rows(), matrix.columns());
        for (Linear { weight, .. }, matrix) in description.linears_mut().zip(matrices) {
            ensure(
                shape(&matrix) == shape(weight),
                format_args!("a layer's matrix is {matrix:?}, but must be {weight:?}"),
            )?;
            *weight = matrix;
        }
        description.try_into()
    }

    /// The size of its matrices and down biases.
    pub fn weight_bytes(&self) -> u64 {
        let matrices: usize = self.matrices().iter().map(Matrix::bytes).sum();
        let biases: usize = self.routings().map(|it| it.down_biases.bytes()).sum();
        (matrices + biases) as u64
    }

    /// The size of its part of one page of the KV cache.
    pub fn page_bytes(&self) -> u64 {
        self.held_mixers().map(|it| it.page_bytes() as u64).sum()
    }

    /// The part of [`Backbone::page_bytes`] that lies in mixers with a sliding window.
    pub fn window_page_bytes(&self) -> u64 {
        let windowed = self.held_mixers().filter(|it| it.window().is_some());
        windowed.map(|it| it.page_bytes() as u64).sum()
    }

    /// The size of its part of one sequence's recurrent state.
    pub fn state_bytes(&self) -> u64 {
        self.held_mixers().map(|it| it.state_bytes() as u64).sum()
    }

    /// How many mixers with an output the layer has. Each costs a reduce when it is divided by heads.
    pub fn mixers(&self) -> usize {
        self.0.blocks.iter().filter(|it| it.has_output()).count() - self.routings().count()
    }

    /// What one step asks of the device that holds it.
    pub fn demand(&self, shape: BatchShape) -> Demand {
        let product = |linear: &Linear| Demand::product(linear.weight.shape(), shape.rows);
        let products = self.products().into_iter().map(product);
        let mixing = self.held_mixers().map(|mixer| mixer.demand(shape));
        products.chain(mixing).sum()
    }

    /// The matrices that every row is multiplied by: the mixers', the routers', the connections'.
    pub(crate) fn products(&self) -> Vec<&Linear> {
        let mixers = self.held_mixers().flat_map(|mixer| mixer.products());
        mixers
            .chain(self.routings().flat_map(Routing::products))
            .chain(self.connections().flat_map(Connection::products))
            .collect()
    }

    /// The mixers that this member has all or some heads of, in order.
    pub(crate) fn held_mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.0.blocks.iter().filter_map(BackboneBlock::held_mixer)
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.0.blocks.iter().filter_map(|block| match block {
            BackboneBlock::Connection(connection) => Some(connection),
            _ => None,
        })
    }

    pub(crate) fn output_norms(&self) -> impl Iterator<Item = &OutputNorm> {
        self.0.blocks.iter().filter_map(|block| match block {
            BackboneBlock::OutputNorm(norm) => Some(norm),
            _ => None,
        })
    }

    /// The routing of each feed-forward block, in order.
    pub(crate) fn routings(&self) -> impl Iterator<Item = &Routing> {
        self.0.blocks.iter().filter_map(|block| match block {
            BackboneBlock::FeedForward(routing) => Some(routing),
            _ => None,
        })
    }
}

impl Description {
    fn linears_mut(&mut self) -> impl Iterator<Item = &mut Linear> {
        self.blocks.iter_mut().flat_map(|block| match block {
            BackboneBlock::Mixer(mixer)
            | BackboneBlock::DividedMixer {
                heads: Some(mixer), ..
            } => mixer.linears_mut(),
            BackboneBlock::DividedMixer { heads: None, .. } | BackboneBlock::OutputNorm(_) => {
                Vec::new()
            }
            BackboneBlock::FeedForward(routing) => routing.linears_mut(),
            BackboneBlock::Connection(connection) => connection.linears_mut(),
        })
    }

    fn check(&self) -> Result<()> {
        let (layer, hidden, blocks) = (self.layer, self.hidden, self.blocks.len());
        ensure(
            layer < MAX_LAYERS && self.earlier_feed_forwards <= layer * MAX_BLOCKS,
            format_args!("a model has at most {MAX_LAYERS} layers of {MAX_BLOCKS} blocks"),
        )?;
        ensure(
            (1..=MAX_BLOCKS).contains(&blocks),
            format_args!("a layer has 1 to {MAX_BLOCKS} blocks, not {blocks}"),
        )?;
        ensure(
            (1..=1 << 20).contains(&hidden),
            format_args!("rows cannot be {hidden} values wide"),
        )?;
        ensure(
            self.residual_scale.is_finite(),
            "the residual's scale must be finite",
        )?;
        self.blocks.iter().try_for_each(|it| it.check(hidden))?;
        ensure(
            norms_are_in_place(&self.blocks),
            "a norm on an output must follow its block, and branches must come in pairs",
        )?;
        ensure(
            self.connections_are_in_place(),
            "with several streams, and only then, each block and the final norm need a connection",
        )?;
        let is_mixer = |it: &&BackboneBlock| {
            it.held_mixer().is_some() || matches!(it, BackboneBlock::DividedMixer { .. })
        };
        ensure(
            (self.blocks.iter().rfind(is_mixer)).is_none_or(BackboneBlock::has_output),
            "a layer's last mixer must have an output",
        )?;
        self.input.check(&self.blocks, self.output)?;
        self.final_norm.iter().try_for_each(|it| it.check(hidden))
    }

    fn connections_are_in_place(&self) -> bool {
        let streams = self.input.streams;
        // The connection that has read the streams, until a block's output returns to them.
        let mut open: Option<&Connection> = None;
        for block in &self.blocks {
            let is_in_place = match block {
                BackboneBlock::Connection(it) => {
                    it.streams() == streams && open.replace(it).is_none()
                }
                _ if streams == 1 => true,
                BackboneBlock::OutputNorm(_) => false,
                BackboneBlock::Mixer(Mixer::Ngrams(_)) => open.is_none(),
                _ if block.has_output() => open.take().is_some_and(Connection::writes),
                _ => open.is_some_and(Connection::writes),
            };
            if !is_in_place {
                return false;
            }
        }
        if streams > 1 && self.blocks.iter().all(|it| !it.has_output()) {
            return false;
        }
        let ends_streams = streams > 1 && self.final_norm.is_some();
        open.map(Connection::writes) == ends_streams.then_some(false)
    }
}

fn norms_are_in_place(blocks: &[BackboneBlock]) -> bool {
    use BackboneBlock::{FeedForward, OutputNorm};
    match blocks {
        [] => true,
        [OutputNorm(_), ..] => false,
        [
            FeedForward(_),
            OutputNorm(first),
            FeedForward(_),
            OutputNorm(second),
            rest @ ..,
        ] if matches!(
            (&first.branch, &second.branch),
            (Branch::First, Branch::Second(_))
        ) =>
        {
            norms_are_in_place(rest)
        }
        [block, OutputNorm(norm), rest @ ..] => {
            block.has_output() && matches!(norm.branch, Branch::Only) && norms_are_in_place(rest)
        }
        [_, rest @ ..] => norms_are_in_place(rest),
    }
}

impl BackboneBlock {
    /// Whether it gives something to add to the residual.
    pub(crate) fn has_output(&self) -> bool {
        match self {
            Self::Mixer(mixer) => mixer.output().is_some(),
            Self::DividedMixer { .. } | Self::FeedForward(_) => true,
            Self::OutputNorm(_) | Self::Connection(_) => false,
        }
    }

    pub(super) fn held_mixer(&self) -> Option<&Mixer> {
        match self {
            Self::Mixer(mixer) => Some(mixer),
            Self::DividedMixer { heads, .. } => heads.as_ref(),
            _ => None,
        }
    }

    fn check(&self, hidden: usize) -> Result<()> {
        match self {
            Self::Mixer(mixer) => mixer.check(hidden),
            Self::FeedForward(routing) => routing.check(hidden),
            Self::OutputNorm(norm) => norm.check(hidden),
            Self::Connection(connection) => connection.check(hidden),
            Self::DividedMixer { heads, output_bias } => {
                if let Some(mixer) = heads {
                    mixer.check(hidden)?;
                    ensure(
                        mixer.output().is_some_and(|it| it.bias.is_none()),
                        "a member's heads need an output, and it cannot have a bias of its own",
                    )?;
                }
                let length = output_bias.as_ref().map_or(hidden, Vec::len);
                expect_size("the length of an output bias", length, hidden)
            }
        }
    }
}

impl TryFrom<Description> for Backbone {
    type Error = Error;

    fn try_from(description: Description) -> Result<Self> {
        description.check()?;
        Ok(Self(Arc::new(description)))
    }
}
