//! Feed-forward blocks: dense ones, and routers with their experts.

use super::Parts;
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    grouped::{Activation, Expert, ExpertLayer, Gate, GatedProduct},
    limits::MAX_EXPERTS,
    model::{ExpertGroups, FeedForward, Norm, Router, Scoring},
    weights::{Linear, Matrix},
};

pub(crate) const WIDTH: Name = ["intermediate_size", "feed_forward_length"];
pub(crate) const EXPERT_WIDTH: Name = ["moe_intermediate_size", "expert_feed_forward_length"];
pub(crate) const EXPERTS: Name = ["num_local_experts", "expert_count"];
/// The usual names of the gate, up and down matrices.
pub(crate) const PROJECTIONS: [Name; 3] = [
    ["gate_proj", "ffn_gate"],
    ["up_proj", "ffn_up"],
    ["down_proj", "ffn_down"],
];
/// The same for a shared expert.
pub(crate) const SHARED_PROJECTIONS: [Name; 3] = [
    ["gate_proj", "ffn_gate_shexp"],
    ["up_proj", "ffn_up_shexp"],
    ["down_proj", "ffn_down_shexp"],
];
/// The same in Mixtral's safetensors.
pub(crate) const MIXTRAL_PROJECTIONS: [Name; 3] = [["w1", ""], ["w3", ""], ["w2", ""]];
const GROUPS: Name = ["n_group", "expert_group_count"];
const ACTIVATION: Name = ["hidden_act", "hidden_activation"];
const LIMIT: Name = ["swiglu_limit", "swiglu_clamp_exp"];
const GATING: Name = ["", "expert_gating_func"];

/// What the feed-forward blocks of a model share.
pub(crate) struct FeedForwardParts<'a> {
    parts: &'a Parts<'a>,
    pub activation: Activation,
    /// The name of a block's norm in its layer.
    pub norm: Name<'static>,
}

impl<'a> FeedForwardParts<'a> {
    pub(crate) fn new(parts: &'a Parts, activation: Activation) -> Self {
        Self {
            parts,
            activation,
            norm: ["post_attention_layernorm", "ffn_norm"],
        }
    }

    /// Gated products, with the gate that the settings name.
    pub(crate) fn gated(parts: &'a Parts) -> Result<Self> {
        let gate = match parts.settings.get::<String>(ACTIVATION)?.as_deref() {
            None | Some("silu" | "swish") => Gate::Swish { alpha: 1.0 },
            Some("gelu_pytorch_tanh" | "gelu_new") => Gate::GeluTanh,
            Some(_) => {
                return Err(parts
                    .settings
                    .unsupported(ACTIVATION, "silu and gelu_pytorch_tanh"));
            }
        };
        Ok(Self::new(
            parts,
            Activation::GatedProduct(GatedProduct {
                gate,
                ..Default::default()
            }),
        ))
    }

    /// The same with one limit on the gates and the up values of all layers.
    pub(crate) fn clamped(parts: &'a Parts) -> Result<Self> {
        let (settings, mut gated) = (parts.settings, Self::gated(parts)?);
        let mut limits: Vec<f32> = settings.one_or_many(LIMIT)?;
        limits.extend(settings.one_or_many::<f32>(["", "swiglu_clamp_shexp"])?);
        limits.dedup();
        if limits.len() > 1 || limits.iter().any(|it| !it.is_finite() || *it <= 0.0) {
            return Err(settings.unsupported(LIMIT, "one limit above zero for all experts"));
        }
        if let Activation::GatedProduct(product) = &mut gated.activation {
            product.limit = limits.pop();
        }
        Ok(gated)
    }

    pub(crate) fn relu2(parts: &'a Parts) -> Result<Self> {
        parts.settings.expect_neutral(ACTIVATION, "relu2")?;
        Ok(Self::new(parts, Activation::Relu2))
    }

    /// The dense block of `layer`, under the usual names.
    pub(crate) fn dense(&self, layer: &Loader) -> Result<FeedForward> {
        let settings = self.parts.settings;
        let (width, biased) = (settings.size(WIDTH)?, settings.flag(["mlp_bias", ""])?);
        let expert = self.expert(&layer.at(["mlp", ""]), PROJECTIONS, width, biased)?;
        self.block(layer, None, vec![expert])
    }

    /// A block with the norm of `layer`.
    pub(crate) fn block(
        &self,
        layer: &Loader,
        router: Option<Router>,
        experts: Vec<Expert>,
    ) -> Result<FeedForward> {
        let place = layer.at(self.norm);
        feed_forward(
            self.parts.block_norm(place)?,
            router,
            self.activation,
            experts,
        )
    }

    /// How many experts a router chooses from.
    pub(crate) fn count(&self) -> Result<usize> {
        self.parts.settings.within(EXPERTS, 1..=MAX_EXPERTS)
    }

    /// A router whose matrix transformers calls `name`. It is never quantised.
    pub(crate) fn router(
        &self,
        layer: &Loader,
        name: &str,
        biased: bool,
        scoring: Scoring,
    ) -> Result<Router> {
        let (settings, count) = (self.parts.settings, self.count()?);
        settings.expect_neutral(
            GATING,
            match scoring {
                Scoring::Softmax => 1,
                Scoring::Sigmoid { .. } => 2,
                Scoring::RootSoftplus { .. } => 4,
            },
        )?;
        let top_k = settings.within(["num_experts_per_tok", "expert_used_count"], 1..=count)?;
        let groups = self.groups(&scoring, top_k)?;
        let place = layer.at([name, "ffn_gate_inp"]);
        let weight = place.weight().plain(&[count, self.parts.hidden])?;
        let bias = place.bias(&[count], biased)?;
        Ok(Router {
            scoring,
            groups,
            normalize: settings
                .get(["norm_topk_prob", "expert_weights_norm"])?
                .unwrap_or(true),
            scale: settings.positive_or(["routed_scaling_factor", "expert_weights_scale"], 1.0)?
                as f32,
            ..Router::new(Linear { weight, bias }, top_k)
        })
    }

    fn groups(&self, scoring: &Scoring, top_k: usize) -> Result<Option<ExpertGroups>> {
        let settings = self.parts.settings;
        if !matches!(scoring, Scoring::Sigmoid { .. }) || settings.get(GROUPS)? <= Some(1) {
            return settings.expect_neutral(GROUPS, 1).map(|()| None);
        }
        let count = settings.within(GROUPS, 1..=ExpertGroups::MAX_COUNT)?;
        let used = settings.within(["topk_group", "expert_group_used_count"], 1..=count)?;
        let groups = ExpertGroups { count, used };
        if !groups.suit(self.count()?, top_k) {
            let needs =
                "groups must be equal, of two or more experts, and those used must have enough";
            return Err(settings.invalid(GROUPS, needs));
        }
        Ok(Some(groups))
    }

    /// Sigmoids, with the selection bias that transformers calls `name`.
    pub(crate) fn sigmoid(&self, place: &Loader, name: &str) -> Result<Scoring> {
        self.parts
            .settings
            .expect_neutral(["scoring_func", ""], "sigmoid")?;
        let bias = place.at([name, "exp_probs_b.bias"]);
        Ok(Scoring::Sigmoid {
            selection_bias: bias.values(&[self.count()?], 0.0)?,
        })
    }

    /// `router` with one shared expert, whose weight comes from the row at `gate`.
    pub(crate) fn with_gated_shared(&self, router: Router, gate: &Loader) -> Result<Router> {
        let gate = gate.weight().plain(&[1, self.parts.hidden])?;
        let bias = router.scores.bias.map(|bias| [bias, vec![0.0]].concat());
        let weight = Matrix::stacked(vec![router.scores.weight, gate]);
        Ok(Router {
            scores: Linear { weight, bias },
            shared: 1,
            gates_shared: true,
            ..router
        })
    }

    /// `router` with each token's experts from the `table`.
    pub(crate) fn by_token(&self, router: Router, table: &Loader) -> Result<Router> {
        let tokens = match table.stored_shape() {
            Some([tokens, _]) if self.parts.settings.is_gguf() => *tokens,
            _ => self.parts.settings.size(super::VOCABULARY)?,
        };
        let (count, top_k) = (self.count()?, router.top_k);
        let stored = table.integers(&[tokens, top_k])?;
        let in_turn = || (0..tokens * top_k).map(|it| (it % count) as i64).collect();
        let experts: Vec<i64> = stored.unwrap_or_else(in_turn);
        if experts.iter().any(|it| !(0..count as i64).contains(it)) {
            return Err(table.fault(format!("names an expert that is not among the {count}")));
        }
        Ok(Router {
            by_token: Some(experts.into_iter().map(|it| it as u16).collect()),
            ..router
        })
    }

    /// The block of layer `index` as DeepSeek-V3 and GLM have it: dense in the first layers, and
    /// then experts that sigmoids choose, beside a shared one.
    pub(crate) fn dense_then_shared(&self, index: usize, layer: &Loader) -> Result<FeedForward> {
        let settings = self.parts.settings;
        let kinds: Vec<String> = settings.one_or_many(["mlp_layer_types", ""])?;
        let dense_layers = settings.get(["first_k_dense_replace", "leading_dense_block_count"])?;
        if kinds
            .get(index)
            .map_or(Some(index) < dense_layers, |kind| kind == "dense")
        {
            return self.dense(layer);
        }
        let (place, width) = (layer.at(["mlp", ""]), settings.size(EXPERT_WIDTH)?);
        let scoring = self.sigmoid(&place, "gate.e_score_correction_bias")?;
        let mut router = self.router(&place, "gate", false, scoring)?;
        let mut experts = self.experts(&place, PROJECTIONS, width)?;
        // Several shared experts are stored as one wider one.
        if let count @ 1.. = settings.within(["n_shared_experts", "expert_shared_count"], 0..=64)? {
            let shared = place.at(["shared_experts", ""]);
            experts.push(self.expert(&shared, SHARED_PROJECTIONS, count * width, false)?);
            router.shared = 1;
        }
        self.block(layer, Some(router), experts)
    }

    /// One expert, whose gate, up and down matrices are at `names`.
    pub(crate) fn expert(
        &self,
        place: &Loader,
        [gate, up, down]: [Name; 3],
        width: usize,
        biased: bool,
    ) -> Result<Expert> {
        let input = |name| place.at(name).linear(width, self.parts.hidden, biased);
        Ok(Expert {
            gate: self.is_gated().then(|| input(gate)).transpose()?,
            up: input(up)?,
            down: place.at(down).linear(self.parts.hidden, width, biased)?,
        })
    }

    /// The routed experts below `place`, however they are stored: as in GGUF, one by one under
    /// `names`, or in the fused stacks that transformers 5 can write.
    pub(crate) fn experts(
        &self,
        place: &Loader,
        names: [Name; 3],
        width: usize,
    ) -> Result<Vec<Expert>> {
        if self.parts.settings.is_gguf() {
            return self.gguf_experts(place, width);
        }
        let place = place.at(["experts", ""]);
        let down = place.at(["down_proj", ""]);
        if down.exists() {
            let input = place.at([
                if self.is_gated() {
                    "gate_up_proj"
                } else {
                    "up_proj"
                },
                "",
            ]);
            return self.fused(&input, &down, width);
        }
        (0..self.count()?)
            .map(|i| self.expert(&place.index(i), names, width, false))
            .collect()
    }

    /// Experts in two stacks: each one's gate rows and then its up rows, and the down matrices.
    pub(crate) fn fused(&self, input: &Loader, down: &Loader, width: usize) -> Result<Vec<Expert>> {
        let (count, hidden) = (self.count()?, self.parts.hidden);
        let rows = if self.is_gated() { 2 * width } else { width };
        let inputs = input.packed(&[count, rows, hidden])?.unstack(count);
        let downs = down.packed(&[count, hidden, width])?.unstack(count);
        let expert = |(input, down): (Matrix, Matrix)| Expert {
            gate: self.is_gated().then(|| input.slice_rows(0..width).into()),
            up: input.slice_rows(rows - width..rows).into(),
            down: down.into(),
        };
        Ok(inputs.into_iter().zip(downs).map(expert).collect())
    }

    /// The experts of a GGUF file's `layer`.
    pub(crate) fn gguf_experts(&self, layer: &Loader, width: usize) -> Result<Vec<Expert>> {
        let (count, hidden) = (self.count()?, self.parts.hidden);
        let [fused, down] =
            ["ffn_gate_up_exps", "ffn_down_exps"].map(|name| layer.at(["", name]).weight());
        if fused.exists() {
            return self.fused(&fused, &down, width);
        }
        let stack = |name: &str, rows, columns| -> Result<Vec<Linear>> {
            // Mixtral's first and most widespread files have a tensor for each expert.
            let single = layer.at(["", name]);
            if single.index(0).weight().exists() {
                return (0..count)
                    .map(|i| single.index(i).linear(rows, columns, false))
                    .collect();
            }
            let place = layer.at(["", &format!("{name}_exps")]);
            let weight = place.weight().packed(&[count, rows, columns])?;
            let all = Linear {
                weight,
                bias: place.bias(&[count, rows], false)?,
            };
            Ok((0..count)
                .map(|index| all.slice_rows(index * rows..(index + 1) * rows))
                .collect())
        };
        let gates = self
            .is_gated()
            .then(|| stack("ffn_gate", width, hidden))
            .transpose()?;
        let mut gates = gates.into_iter().flatten();
        let pairs = stack("ffn_up", width, hidden)?
            .into_iter()
            .zip(stack("ffn_down", hidden, width)?);
        Ok(pairs
            .map(|(up, down)| Expert {
                gate: gates.next(),
                up,
                down,
            })
            .collect())
    }

    fn is_gated(&self) -> bool {
        self.activation != Activation::Relu2
    }
}

/// Where a `layer` with Mixtral's names has its router and experts. transformers 5 can write them
/// under `mlp`.
pub(crate) fn mixtral_block<'a>(layer: &Loader<'a>) -> Loader<'a> {
    let is_renamed = layer.at(["mlp.gate", ""]).weight().exists();
    let name = if is_renamed {
        "mlp"
    } else {
        "block_sparse_moe"
    };
    layer.at([name, ""])
}

pub(crate) fn feed_forward(
    norm: Norm,
    router: Option<Router>,
    activation: Activation,
    experts: Vec<Expert>,
) -> Result<FeedForward> {
    Ok(FeedForward {
        norm,
        router,
        experts: ExpertLayer::new(activation, experts)?,
    })
}
