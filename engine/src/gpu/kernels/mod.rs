//! The kernels: which WGSL files each is made of, and their compiled variants.

mod formats;
mod grids;
mod pipeline;
mod unroll;

pub(super) use formats::{Formats, Layout};
pub(super) use grids::GRIDS;
pub(super) use pipeline::Pipeline;

use super::driver::Abilities;

macro_rules! shaders {
    ($($path:literal),*) => {
        concat!($(include_str!(concat!("../shaders/", $path, ".wgsl"))),*)
    };
}
use shaders;

/// Threads in a workgroup, unless a variant says otherwise. Every adapter allows as many.
pub(super) const THREADS: usize = 128;

/// Threads that take part in one `mma`.
pub(super) const WARP: usize = 32;

/// Kernels take rows so many values at a time, so rows are padded with zeros to a multiple of it.
pub(super) const CHUNK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    StreamDense,
    StreamUp,
    StreamUpRouting,
    StreamDown,
    TileDense,
    TileExperts,
    MmaDense,
    MmaExperts,
    MmaProbe,
    Schedule,
    Combine,
    Measure,
    Unstrip,
    Prepare,
    Add,
    Route,
    Store,
    Attend,
    AttendTiles,
    AttendMma,
    AttendMmaStoring,
    Merge,
    Gate,
    CopyHeads,
    Latent,
    OutputNorm,
    Convolve,
    MambaScan,
    MambaNorm,
    DeltaScan,
    DeltaNorm,
    RouteByToken,
    TurnHeads,
    Remember,
    Compress,
    IndexScores,
    SelectBest,
    AttendCompressed,
    NgramGate,
    NgramConvolve,
    Sinkhorn,
    NormalizeStreams,
    LowRank,
    GatedMean,
    WriteStreams,
}

impl Kernel {
    fn source(self) -> &'static str {
        match self {
            Self::StreamDense => shaders!(
                "products/product",
                "products/stream",
                "products/stream_dense"
            ),
            Self::StreamUp => shaders!(
                "products/product",
                "products/stream",
                "products/stream_up",
                "products/routes_given"
            ),
            Self::StreamUpRouting => shaders!(
                "products/product",
                "products/stream",
                "products/stream_up",
                "products/routes_chosen",
                "library/router"
            ),
            Self::StreamDown => shaders!(
                "products/product",
                "products/stream",
                "products/stream_down"
            ),
            Self::TileDense => shaders!(
                "products/product",
                "products/job",
                "products/jobs_dense",
                "products/tile"
            ),
            Self::TileExperts => shaders!(
                "products/product",
                "products/job",
                "products/jobs_experts",
                "products/tile"
            ),
            Self::MmaDense => shaders!(
                "products/product",
                "products/job",
                "products/jobs_dense",
                "products/mma_product"
            ),
            Self::MmaExperts => shaders!(
                "products/product",
                "products/job",
                "products/jobs_experts",
                "products/mma_product"
            ),
            Self::MmaProbe => shaders!("library/mma_probe"),
            Self::Schedule => shaders!("products/schedule"),
            Self::Combine => shaders!("products/product", "products/combine"),
            Self::Measure => shaders!("products/measure"),
            Self::Unstrip => shaders!("products/unstrip"),
            Self::Prepare => shaders!("products/prepare"),
            Self::Add => shaders!("products/add"),
            Self::Route => shaders!("library/router", "products/route"),
            Self::Store => shaders!("mixers/heads", "mixers/cache_written", "mixers/store"),
            Self::Attend => shaders!("mixers/heads", "mixers/cache_written", "mixers/attend"),
            Self::AttendTiles => {
                shaders!("mixers/heads", "mixers/cache_read", "mixers/attend_tiles")
            }
            Self::AttendMma => shaders!("mixers/heads", "mixers/cache_read", "mixers/attend_mma"),
            Self::AttendMmaStoring => {
                shaders!("mixers/heads", "mixers/cache_written", "mixers/attend_mma")
            }
            Self::Gate => shaders!("mixers/gate"),
            Self::CopyHeads => shaders!("mixers/copy_heads"),
            Self::Latent => shaders!("mixers/latent"),
            Self::OutputNorm => shaders!("products/output_norm"),
            Self::Merge => shaders!("mixers/merge"),
            Self::Convolve => shaders!("mixers/recurrent", "mixers/convolve"),
            Self::MambaScan => shaders!("mixers/recurrent", "mixers/mamba", "mixers/mamba_scan"),
            Self::MambaNorm => shaders!("mixers/recurrent", "mixers/mamba", "mixers/mamba_norm"),
            Self::DeltaScan => shaders!("mixers/recurrent", "mixers/delta", "mixers/delta_scan"),
            Self::DeltaNorm => shaders!("mixers/recurrent", "mixers/delta", "mixers/delta_norm"),
            Self::RouteByToken => shaders!("library/router", "products/route_by_token"),
            Self::TurnHeads => shaders!("sparse/step", "sparse/head", "sparse/turn_heads"),
            Self::Remember => shaders!("sparse/step", "sparse/remember"),
            Self::Compress => shaders!("sparse/step", "sparse/head", "sparse/compress"),
            Self::IndexScores => shaders!("sparse/step", "sparse/index_scores"),
            Self::SelectBest => shaders!("sparse/step", "sparse/select_best"),
            Self::AttendCompressed => shaders!("sparse/step", "sparse/attend_compressed"),
            Self::NgramGate => shaders!("sparse/step", "sparse/ngram_gate"),
            Self::NgramConvolve => shaders!("sparse/step", "sparse/ngram_convolve"),
            Self::Sinkhorn => shaders!("streams/streams", "streams/sinkhorn"),
            Self::NormalizeStreams => shaders!("streams/streams", "streams/normalize"),
            Self::LowRank => shaders!("streams/streams", "streams/low_rank"),
            Self::GatedMean => shaders!("streams/streams", "streams/gated_mean"),
            Self::WriteStreams => shaders!("streams/streams", "streams/write"),
        }
    }

    /// What it makes of a chunk of weights, if it reads any.
    fn decoder(self) -> &'static str {
        match self {
            Self::StreamDense | Self::StreamUp | Self::StreamUpRouting | Self::StreamDown => {
                shaders!("library/decode_dot")
            }
            Self::MmaDense | Self::MmaExperts => shaders!("library/decode_halves"),
            _ => shaders!("library/decode_floats"),
        }
    }

    /// The kernel for workgroups of `threads`.
    pub(super) fn of(self, threads: usize) -> Variant {
        let mut constants = Vec::with_capacity(12);
        constants.push(("THREADS", threads as u32));
        Variant {
            kernel: self,
            constants,
            formats: Formats::default(),
        }
    }
}

/// A kernel with the values of the constants that its source leaves open.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    kernel: Kernel,
    /// `THREADS` comes first.
    constants: Vec<(&'static str, u32)>,
    formats: Formats,
}

impl Variant {
    pub(super) fn with(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value as u32));
        self
    }

    pub(super) fn flag(self, name: &'static str, set: bool) -> Self {
        self.with(name, set.into())
    }

    /// A constant with the bits of `value`.
    pub(super) fn float(self, name: &'static str, value: f32) -> Self {
        self.with(name, value.to_bits() as usize)
    }

    pub(super) fn is(&self, kernel: Kernel) -> bool {
        self.kernel == kernel
    }

    /// Lets the kernel read a bank of weights in these formats.
    pub(super) fn reading(self, formats: Formats) -> Self {
        Self { formats, ..self }
    }

    /// Whether the kernel has [`GRIDS`] bound after its own buffers.
    pub(super) fn needs_grids(&self) -> bool {
        self.formats.need_grids()
    }

    fn label(&self) -> String {
        let constants = self.constants.iter().filter(|(_, value)| *value > 0);
        let constants = constants.map(|(name, value)| format!(" {}={value}", name.to_lowercase()));
        format!(
            "{:?}{}{}",
            self.kernel,
            self.formats,
            constants.collect::<String>()
        )
    }

    /// The whole shader, for an adapter with `abilities`.
    pub(super) fn source(&self, abilities: &Abilities) -> String {
        let mut constants = self.constants.clone();
        let own = self.kernel.source();
        let mut source = [shaders!("library/numbers"), own].concat();
        if self.formats != Formats::default() {
            source += &self.formats.source();
            source += self.kernel.decoder();
        }
        if self.needs_grids() {
            source += &GRIDS.source(source.matches("@binding(").count());
        }
        if own.contains("reduce(") || own.contains("SHUFFLES") {
            source += match abilities.least_subgroup {
                None => shaders!("library/reduce_plain"),
                Some(size) => {
                    let subgroups = constants[0].1 / size;
                    constants.push(("SUBGROUP", size));
                    constants.extend([("SHUFFLES", size.ilog2()), ("SUBGROUPS", subgroups)]);
                    shaders!("library/reduce_subgroups")
                }
            };
        }
        if own.contains("swap(") {
            source += match abilities.least_subgroup {
                None => shaders!("library/team_plain"),
                Some(_) => shaders!("library/team_subgroups"),
            };
        }
        if matches!(self.kernel, Kernel::TileDense | Kernel::TileExperts) {
            source += match abilities.cooperative_subgroup {
                None => shaders!("products/multiply_plain"),
                Some(_) => shaders!("products/multiply_cooperative"),
            };
        }
        let uses_mma = own.contains("mma(");
        if uses_mma {
            source += match abilities.cooperative_subgroup {
                None => shaders!("library/mma_emulated"),
                Some(_) => shaders!("library/mma"),
            };
        }
        let enables = match (source.contains("coop_mat"), uses_mma) {
            (true, _) => "enable f16, wgpu_cooperative_matrix;\n",
            (false, true) => "enable f16;\n",
            (false, false) => "",
        };
        let declarations = constants
            .iter()
            .map(|(name, value)| format!("const {name} = {value}u;\n"));
        [
            enables,
            &declarations.collect::<String>(),
            &unroll::unroll(&source, &constants),
        ]
        .concat()
    }
}

#[cfg(all(test, target_os = "linux"))]
impl Variant {
    /// Checks a variant with cooperative matrices as far as can be done without such an adapter.
    pub(super) fn validate(&self, abilities: &Abilities) {
        use wgpu::naga::{back::spv, front::wgsl, valid};

        let source = self.source(abilities);
        let module =
            wgsl::parse_str(&source).unwrap_or_else(|e| panic!("{}", e.emit_to_string(&source)));
        let info = valid::Validator::new(valid::ValidationFlags::all(), valid::Capabilities::all())
            .validate(&module)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let shared = module.global_variables.iter().map(|(_, variable)| variable);
        let shared =
            shared.filter(|variable| variable.space == wgpu::naga::AddressSpace::WorkGroup);
        let bytes: u32 = shared
            .map(|v| module.types[v.ty].inner.size(module.to_ctx()))
            .sum();
        assert!(
            bytes <= 48 << 10,
            "{} takes {bytes} bytes of workgroup memory",
            self.label()
        );
        let options = spv::Options {
            lang_version: (1, 6),
            ..Default::default()
        };
        spv::write_vec(&module, &info, &options, None).unwrap();
        super::driver::spirv_with_mma(&source);
    }
}
