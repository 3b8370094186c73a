//! GGUF files, made by taking the tiny ones apart.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_refused, assert_same, cases_with, open, tiny, values};
use crate::{
    Format,
    checkpoint::gguf::{self, Metadata},
};

#[derive(Clone)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    bytes: Vec<u8>,
}

#[derive(Clone, Default)]
struct File {
    /// The count of keys, and the keys and values as they are stored.
    metadata: (u64, Vec<u8>),
    tensors: Vec<Tensor>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A value's type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(value) => (7, vec![u8::from(*value)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let start = [
                &encode(&items[0]).0.to_le_bytes()[..],
                &(items.len() as u64).to_le_bytes(),
            ];
            (
                9,
                start
                    .concat()
                    .into_iter()
                    .chain(items.iter().flat_map(|x| encode(x).1))
                    .collect(),
            )
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

fn original(case: &str) -> PathBuf {
    tiny(case).join("model.gguf")
}

impl File {
    fn read(case: &str) -> Self {
        let bytes = fs::read(original(case)).unwrap();
        let stored = gguf::read(&original(case), None).unwrap().1;
        let place = |name: &String| {
            bytes
                .windows(8 + name.len())
                .position(|at| at == string(name))
        };
        let table = stored.keys().filter_map(place).min().unwrap();
        let tensors = stored.into_iter().map(|(name, tensor)| {
            let format = tensor.format.unwrap();
            let length = format.bytes(tensor.shape.iter().product());
            let bytes = bytes[tensor.offset as usize..][..length].into();
            Tensor {
                name,
                shape: tensor.shape,
                kind: if format == Format::F32 { 0 } else { 30 },
                bytes,
            }
        });
        let keys = u64::from_le_bytes(bytes[16..24].try_into().unwrap());
        Self {
            metadata: (keys, bytes[24..table].into()),
            tensors: tensors.collect(),
        }
    }

    fn with(mut self, members: Value) -> Self {
        for (key, value) in members.as_object().unwrap() {
            let (kind, bytes) = encode(value);
            self.metadata.0 += 1;
            self.metadata
                .1
                .extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        self
    }

    fn take(&mut self, name: &str) -> Tensor {
        self.tensors.remove(
            self.tensors
                .iter()
                .position(|tensor| tensor.name == name)
                .unwrap(),
        )
    }

    fn write(&self, folder: &TempDir, name: &str) -> PathBuf {
        let counts = [self.tensors.len() as u64, self.metadata.0].map(u64::to_le_bytes);
        let mut header = [b"GGUF\x03\0\0\0", counts.as_flattened(), &self.metadata.1].concat();
        let mut data = Vec::new();
        for Tensor {
            name,
            shape,
            kind,
            bytes,
        } in &self.tensors
        {
            header.extend(string(name));
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(
                shape
                    .iter()
                    .rev()
                    .flat_map(|axis| (*axis as u64).to_le_bytes()),
            );
            header.extend(kind.to_le_bytes());
            header.extend((data.len() as u64).to_le_bytes());
            data.extend_from_slice(bytes);
            data.resize(data.len().next_multiple_of(32), 0);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        let path = folder.path().join(name);
        fs::write(&path, [header, data].concat()).unwrap();
        path
    }
}

#[test]
fn gguf_has_the_same_weights_as_safetensors() {
    for case in cases_with("model.gguf") {
        let [before, after] = [tiny(&case), original(&case)].map(|path| open(&path).unwrap());
        let family = match before.family() {
            "mistral" => "llama",
            "glm4_moe_lite" => "deepseek_v3",
            family => family,
        };
        assert_eq!(after.family(), family);
        // Qwen3.5's heads stay in GGUF's order, so only their logits can be compared.
        let is_reordered = family.starts_with("qwen3_5");
        assert_eq!(values(&before) != values(&after), is_reordered, "{case}");
    }
}

#[test]
fn a_split_set_is_one_model() {
    let (folder, whole) = (TempDir::new().unwrap(), File::read("olmoe"));
    let total = whole.tensors.len();
    // The first part may hold only metadata.
    let paths = [(0, 0..0), (1, 0..9), (2, 9..total)].map(|(index, range)| {
        let metadata = if index == 0 {
            whole.metadata.clone()
        } else {
            Default::default()
        };
        let keys = json!({"split.no": index, "split.count": 3, "split.tensors.count": total});
        let part = File {
            metadata,
            tensors: whole.tensors[range].into(),
        }
        .with(keys);
        part.write(&folder, &format!("m-0000{}-of-00003.gguf", index + 1))
    });
    assert_same(&paths[0], &original("olmoe"));
    assert_refused(&paths[1], "not the first part");

    let renamed = folder.path().join("m.gguf");
    fs::copy(&paths[0], &renamed).unwrap();
    assert_refused(&renamed, "must end in -00001-of-00003.gguf");
    fs::rename(&paths[2], &paths[1]).unwrap();
    assert_refused(&paths[0], "it is not part 2 of 3");
    fs::remove_file(&paths[1]).unwrap();
    assert_refused(&paths[0], "m-00002-of-00003.gguf");
}

#[test]
fn experts_may_be_apart_or_fused() {
    let folder = TempDir::new().unwrap();
    let (mut apart, mut fused) = (File::read("mixtral"), File::read("mixtral"));
    for layer in ["blk.0", "blk.1"] {
        for matrix in ["gate", "up", "down"] {
            let stack = apart.take(&format!("{layer}.ffn_{matrix}_exps.weight"));
            for (index, bytes) in stack.bytes.chunks(stack.bytes.len() / 4).enumerate() {
                let name = format!("{layer}.ffn_{matrix}.{index}.weight");
                let shape = stack.shape[1..].into();
                apart.tensors.push(Tensor {
                    name,
                    shape,
                    kind: stack.kind,
                    bytes: bytes.into(),
                });
            }
        }
        let joins: [(&[&str], _, _, usize); 2] = [
            (
                &["ffn_gate_exps", "ffn_up_exps"],
                "ffn_gate_up_exps",
                vec![4, 192, 64],
                4,
            ),
            (
                &["attn_q", "attn_k", "attn_v"],
                "attn_qkv",
                vec![128, 64],
                1,
            ),
        ];
        for (parts, name, shape, count) in joins {
            let parts: Vec<_> = parts
                .iter()
                .map(|p| fused.take(&format!("{layer}.{p}.weight")))
                .collect();
            let each = |index| {
                parts
                    .iter()
                    .map(move |p| p.bytes.chunks(p.bytes.len() / count).nth(index))
            };
            let bytes = (0..count)
                .flat_map(each)
                .flatten()
                .flatten()
                .copied()
                .collect();
            fused.tensors.push(Tensor {
                name: format!("{layer}.{name}.weight"),
                shape,
                kind: 30,
                bytes,
            });
        }
    }
    assert_same(&apart.write(&folder, "apart.gguf"), &original("mixtral"));
    assert_same(&fused.write(&folder, "no-extension"), &original("mixtral"));
}

#[test]
fn the_vocabulary_is_read_and_gives_stop_tokens() {
    let folder = TempDir::new().unwrap();
    let file = File::read("qwen3").with(json!({
        "tokenizer.ggml.tokens": ["é", "<|im_end|>", "<|call|>", "x"],
        "tokenizer.ggml.token_type": [1, 3, 1, -1],
        "tokenizer.ggml.scores": [0.5, -2.0],
        "tokenizer.ggml.add_bos_token": true,
        "tokenizer.ggml.eos_token_id": 9,
        "tokenizer.ggml.eot_token_id": 4,
        "tokenizer.ggml.eom_token_id": -1,
    }));
    let path = file.write(&folder, "m.gguf");
    assert_eq!(open(&path).unwrap().stop_tokens(), [9, 4, 1]);
    let metadata = Metadata::read(&path).unwrap();
    assert_eq!(metadata.strings("tokenizer.ggml.tokens").unwrap()[0], "é");
    assert_eq!(
        metadata.integers("tokenizer.ggml.token_type").unwrap(),
        [1, 3, 1, -1]
    );
    assert_eq!(
        metadata.floats("tokenizer.ggml.scores").unwrap(),
        [0.5, -2.0]
    );
    assert_eq!(metadata.boolean("tokenizer.ggml.add_bos_token"), Some(true));
    assert_eq!(metadata.string("tokenizer.ggml.tokens"), None);
}

#[test]
fn what_cannot_be_computed_is_refused_by_name() {
    let (folder, whole) = (TempDir::new().unwrap(), File::read("qwen3_moe"));
    let refused = |file: File, words| assert_refused(&file.write(&folder, "m.gguf"), words);
    for (kind, words) in [
        (34, "format TQ1_0"),
        (41, "format Q1_0"),
        (99, "format number 99"),
    ] {
        let mut file = whole.clone();
        file.tensors[3].kind = kind;
        refused(file, words);
    }
    for (members, words) in [
        (
            json!({"qwen3moe.rope.scaling.type": "longrope"}),
            "rope.scaling.type is \"longrope\"",
        ),
        (
            json!({"qwen3moe.rope.dimension_count": 16}),
            "rope.dimension_count is 16",
        ),
        (
            json!({"qwen3moe.expert_gating_func": 2}),
            "expert_gating_func is 2",
        ),
        (
            json!({"qwen3moe.attention.causal": false}),
            "attention.causal is false",
        ),
        (
            json!({"qwen3moe.block_count": 1}),
            "qwen3moe.block_count twice",
        ),
        (json!({"general.alignment": 0}), "alignment"),
    ] {
        refused(whole.clone().with(members), words);
    }
    refused(
        File::default().with(json!({"general.architecture": "bert"})),
        "is \"bert\"",
    );
    let mut file = whole.clone();
    let norm = file.take("blk.1.attn_q_norm.weight");
    refused(file.clone(), "tensor blk.1.attn_q_norm.weight is missing");
    file.tensors.extend([
        Tensor {
            name: "blk.0.attn_q.scale".into(),
            ..norm.clone()
        },
        norm,
    ]);
    refused(file, "tensor blk.0.attn_q.scale");
}

#[test]
fn yarn_has_the_magnitude_that_transformers_gives_it() {
    let folder = TempDir::new().unwrap();
    for (key, value) in [
        ("attn_factor", 0.875),
        ("attn_factor", 1.0),
        ("attention_factor", 1.5),
    ] {
        let yarn = json!({"rope_type": "yarn", "factor": 4, key: value});
        let checkpoint = super::edited("qwen2", json!({"rope_parameters": yarn}));
        let converted = File::read("qwen2").with(json!({
            "qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.factor": 4.0,
            "qwen2.rope.scaling.yarn_attn_factor": value,
        }));
        let magnitude = |path: &std::path::Path| {
            let description = format!("{:?}", open(path).unwrap());
            description.split_once("magnitude").unwrap().1[..12].to_owned()
        };
        assert_eq!(
            magnitude(&converted.write(&folder, "a.gguf")),
            magnitude(checkpoint.path()),
            "{key}"
        );
    }
}

#[test]
fn nvfp4_experts_take_the_scales_beside_them() {
    let (folder, mut file) = (TempDir::new().unwrap(), File::read("qwen3_moe"));
    let stack = file.take("blk.0.ffn_up_exps.weight");
    let [count, rows, columns] = stack.shape[..] else {
        panic!("experts are stacked");
    };
    let stored = crate::Matrix::random(Format::NVFP4, count * rows, columns, 1, 1.0).unwrap();
    let scales: Vec<f32> = (0..count)
        .map(|expert| 0.5f32.powi(expert as i32))
        .collect();
    let beside = |name: &str| Tensor {
        name: format!("blk.0.ffn_up_exps.{name}"),
        shape: vec![count],
        kind: 0,
        bytes: bytemuck::cast_slice(&scales).into(),
    };
    let bytes = stored.read().unwrap().into();
    file.tensors.extend([
        Tensor {
            kind: 40,
            bytes,
            ..stack
        },
        beside("scale"),
        beside("input_scale"),
    ]);
    let model = open(&file.write(&folder, "m.gguf")).unwrap();
    let experts = model.layers().next().unwrap().0.experts();
    for ((expert, stored), scale) in experts.iter().zip(stored.unstack(count)).zip(scales) {
        let expected: Vec<_> = stored
            .to_values()
            .unwrap()
            .iter()
            .map(|it| it * scale)
            .collect();
        assert!(expert.up.weight.to_values().unwrap() == expected);
    }
}
