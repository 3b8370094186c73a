//! The decoder's own weights on the GPU, with the KV cache and the recurrent states.

mod activations;
mod layers;
mod mixers;
mod output_norm;
mod pool;
mod routing;
mod streams;
mod table;

pub(super) use layers::GpuBackbone;
pub(super) use mixers::KINDS as MIXERS;
pub(super) use routing::add;
