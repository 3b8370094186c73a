use std::{sync::Arc, time::Duration};

use partita_engine::{
    Activation, Cost, CpuOptions, Device, Division, Expert, ExpertCut, ExpertLayer, Format,
    GroupedOperationRequirement, Matrix, Model, OpenOptions, Speeds, Workload,
};
use serde_json::json;

use super::*;
use crate::{
    Split,
    protocol::{GpuOffer, LinkSpeed, RankInfo},
    rank::describe,
};

const MIB: u64 = 1 << 20;

/// A round trip in microseconds, and a speed in Gbit/s.
type Link = Option<(u64, f64)>;
const FAST: Link = Some((10, 100.0));
const WIFI: Link = Some((8000, 0.1));

/// Granite's experts in four layers: 384 MiB, never read.
fn experts() -> Workload {
    let matrix = |rows, columns| {
        Matrix::random(Format::BF16, rows, columns, 0, 1.0)
            .unwrap()
            .into()
    };
    let expert = Expert {
        gate: Some(matrix(512, 1024)),
        up: matrix(512, 1024),
        down: matrix(1024, 512),
    };
    Workload::of_layers(vec![
        ExpertLayer::new(Activation::swiglu(), vec![expert; 32])
            .unwrap();
        4
    ])
}

/// A dense model of 16 layers of 96 MiB, with 8 KiB of KV cache for each layer and token.
fn model() -> Workload {
    let config = json!({"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5472,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 1024,
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "hidden_act": "silu", "torch_dtype": "bfloat16"});
    workload_of(&config)
}

fn workload_of(config: &serde_json::Value) -> Workload {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let options = OpenOptions {
        random_weights: true,
        ..Default::default()
    };
    Workload::of_model(Arc::new(Model::open(folder.path(), &options).unwrap()))
}

fn cost(speed: f64) -> Cost {
    Cost {
        fixed: 1e-6,
        per_byte: 1e-10 / speed,
        per_operation: 1e-11 / speed,
    }
}

fn rank(speed: f64, link: Link, memory: u64) -> Candidate {
    let link = link.map(|(micros, gigabits)| LinkSpeed {
        round_trip: Duration::from_micros(micros),
        bytes_per_second: gigabits * 125e6,
    });
    let cpu = Device::cpu(CpuOptions::new(1, false)).unwrap();
    let speed = Speed {
        devices: Speeds {
            in_ram: cost(speed),
            on_gpu: None,
        },
        link,
    };
    Candidate {
        info: RankInfo {
            memory: memory * MIB,
            ..describe(&cpu)
        },
        speed: Some(speed),
        ..Default::default()
    }
}

fn with_gpu(mut rank: Candidate, memory: u64, shares_ram: bool) -> Candidate {
    rank.info.gpu = Some(GpuOffer {
        memory: memory * MIB,
        pool: rank.name.clone(),
        shares_ram,
    });
    rank.speed.as_mut().unwrap().devices.on_gpu = Some(cost(1000.0));
    rank
}

/// The first rank is the coordinator's own unless it has a link.
fn problem(workload: Workload, split: Split, ranks: &[Candidate]) -> Problem {
    let mut ranks = ranks.to_vec();
    ranks
        .iter_mut()
        .enumerate()
        .for_each(|(index, rank)| rank.name = index.to_string());
    let own = ranks[0].speed.unwrap();
    let home = HomeDevices {
        address: if own.link.is_none() { 0 } else { ranks.len() },
        info: ranks[0].info.clone(),
        speeds: Some(own.devices),
    };
    Problem::new(
        workload,
        Preferences {
            split,
            ..Default::default()
        },
        ranks,
        home,
    )
    .unwrap()
}

fn mebibytes(problem: &Problem, plan: &Plan) -> Vec<u64> {
    plan.experts
        .bytes(&problem.workload, problem.ranks.len())
        .iter()
        .map(|bytes| (bytes + MIB / 2) / MIB)
        .collect()
}

fn held(ranks: &[Candidate]) -> Vec<u64> {
    let problem = problem(experts(), Split::Auto, ranks);
    mebibytes(&problem, &problem.solve().unwrap())
}

/// Each stage as its number of layers, its split and its ranks, such as `8 tensor 0+1`.
fn stages_of(problem: &Problem, plan: &Plan) -> Vec<String> {
    problem
        .describe(plan)
        .iter()
        .map(|it| format!("{} {} {}", it.layers, it.split, it.ranks.join("+")))
        .collect()
}

fn stages(split: Split, ranks: &[Candidate]) -> Vec<String> {
    let problem = problem(model(), split, ranks);
    stages_of(&problem, &problem.solve().unwrap())
}

#[test]
fn shares_follow_speed() {
    let held = held(&[rank(1.0, FAST, 999), rank(2.0, FAST, 999)]);
    assert!(
        held[0].abs_diff(128) <= 1 && held[1].abs_diff(256) <= 1,
        "{held:?}"
    );
}

#[test]
fn a_fast_gpu_is_filled_and_the_rest_follows_the_processors() {
    let problem = problem(
        experts(),
        Split::Auto,
        &[
            rank(1.0, FAST, 999),
            with_gpu(rank(1.0, FAST, 999), 300, false),
        ],
    );
    let plan = problem.solve().unwrap();
    let (held, on_gpu) = (mebibytes(&problem, &plan), plan.rooms[1].gpu / MIB);
    assert!(
        on_gpu > 50 && (held[1] - held[0]).abs_diff(on_gpu) <= 6,
        "{held:?} with {on_gpu} on the GPU"
    );
}

#[test]
fn an_integrated_gpu_adds_no_memory() {
    let room = |shares_ram| {
        let mut only = with_gpu(rank(1.0, FAST, 1000), 1000, shares_ram);
        only.info.memory_pool = Some("its RAM".into());
        problem(experts(), Split::Auto, &[only])
            .solve()
            .unwrap()
            .rooms[0]
            .total
            / MIB
    };
    assert_eq!(room(true), 1000);
    assert!(room(false) > 1400);
}

#[test]
fn a_rank_that_would_slow_the_job_gets_nothing_unless_memory_demands() {
    assert_eq!(
        held(&[rank(1.0, None, 999), rank(1.0, WIFI, 999)]),
        [384, 0]
    );
    let tight = held(&[rank(1.0, None, 300), rank(1.0, WIFI, 999)]);
    assert!(
        (285..=300).contains(&tight[0]) && tight[0] + tight[1] == 384,
        "{tight:?}"
    );
}

#[test]
fn given_shares_are_obeyed_even_on_a_slow_link() {
    let given = |share, link| Candidate {
        share: Some(share),
        ..rank(1.0, link, 9999)
    };
    assert_eq!(held(&[given(1.0, None), given(3.0, WIFI)]), [96, 288]);
    assert_eq!(held(&[rank(9.0, None, 999), given(3.0, WIFI)]), [96, 288]);
    assert_eq!(
        stages(Split::Auto, &[given(1.0, None), given(3.0, WIFI)]),
        ["4 layers 0", "12 layers 1"]
    );
}

#[test]
fn slices_win_on_fast_links_and_whole_experts_on_many_slow_ones() {
    let cut = |ranks: &[Candidate]| {
        problem(experts(), Split::Auto, ranks)
            .solve()
            .unwrap()
            .layout
            .stages[0]
            .experts
            .split
    };
    assert_eq!(cut(&vec![rank(1.0, FAST, 999); 2]), ExpertCut::Slices);
    assert_eq!(cut(&vec![rank(1.0, WIFI, 13); 32]), ExpertCut::WholeExperts);
}

#[test]
fn links_decide_between_stages_heads_and_their_mixture() {
    let (own, wired, wireless) = (
        rank(1.0, None, 9999),
        rank(1.0, FAST, 9999),
        rank(1.0, WIFI, 9999),
    );
    assert_eq!(
        stages(Split::Auto, &[own.clone(), wireless.clone()]),
        ["8 layers 0", "8 layers 1"]
    );
    assert_eq!(
        stages(Split::Auto, &[own, wired.clone(), wired.clone()]),
        ["16 tensor 0+1+2"]
    );
    let small = |link| rank(1.0, link, 700);
    assert_eq!(
        stages(Split::Auto, &[small(None), small(WIFI), small(FAST)]),
        ["12 tensor 0+2", "4 layers 1"]
    );
}

#[test]
fn heads_and_experts_each_follow_their_own_device() {
    let problem = problem(
        model(),
        Split::Tensor,
        &[rank(1.0, None, 9999), rank(3.0, FAST, 9999)],
    );
    let stage = problem.solve().unwrap().layout.stages.remove(0);
    assert_eq!(
        [stage.members[0].heads, stage.members[1].heads],
        [4.0, 12.0]
    );
    assert!((stage.experts.shares[0] - 0.25).abs() < 0.01);

    // The second rank's GPU has room for heads, but for few experts.
    let problem = self::problem(
        model(),
        Split::Tensor,
        &[
            rank(1.0, None, 9999),
            with_gpu(rank(1.0, FAST, 9999), 1200, false),
        ],
    );
    let stage = problem.solve().unwrap().layout.stages.remove(0);
    assert!(
        stage.members[1].heads == 15.0 && stage.experts.shares[1] < 0.75,
        "{stage:?}"
    );
}

#[test]
fn a_stage_keeps_within_its_memory_with_its_kv_cache() {
    let problem = problem(
        model(),
        Split::Layers,
        &[rank(1.0, None, 600), rank(1.0, WIFI, 1500)],
    );
    let plan = problem.solve().unwrap();
    assert_eq!(stages_of(&problem, &plan), ["5 layers 0", "11 layers 1"]);
    let cache = plan.capacity.unwrap();
    assert!(
        cache.context >= 2048 && 5 * 96 * MIB + cache.bytes * 5 / 16 <= 600 * MIB,
        "{cache:?}"
    );
}

#[test]
fn attention_that_overflows_a_gpu_gets_a_second_stage_on_the_cpu() {
    let plan = problem(
        model(),
        Split::Auto,
        &[with_gpu(rank(1.0, None, 9999), 900, false)],
    )
    .solve()
    .unwrap();
    let on_gpu = Vec::from_iter(plan.stages.iter().map(|stage| stage.is_on_gpu_of(0)));
    assert_eq!(on_gpu, [true, false]);
}

#[test]
fn stages_on_the_gpus_of_one_machine_take_long_steps() {
    let chunk = |link: Link| {
        let ranks = [None, link].map(|link| with_gpu(rank(1.0, link, 9999), 9999, false));
        let plan = problem(model(), Split::Layers, &ranks).solve().unwrap();
        plan.capacity.unwrap().chunk
    };
    assert_eq!([None, FAST].map(chunk), [2048, 512]);
}

#[test]
fn steps_are_longer_where_many_experts_stream() {
    let config = json!({"model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 1024,
        "num_hidden_layers": 8, "num_experts": 256, "num_experts_per_tok": 4, "vocab_size": 1024,
        "max_position_embeddings": 16384, "torch_dtype": "bfloat16"});
    let chunk = |gpu: u64| {
        let ranks = [with_gpu(rank(1.0, None, 99999), gpu, false)];
        let plan = problem(workload_of(&config), Split::Auto, &ranks).solve();
        plan.unwrap().capacity.unwrap().chunk
    };
    // The experts take 12 GiB.
    assert_eq!([40_000, 11_000, 1800].map(chunk), [2048, 8192 - 64, 4096]);
}

#[test]
fn a_rank_gets_only_what_it_has_kernels_for() {
    let lacking = |change: fn(&mut RankInfo)| {
        let mut ranks = [rank(1.0, None, 9999), rank(1.0, FAST, 9999)];
        change(&mut ranks[1].info);
        stages(Split::Auto, &ranks)
    };
    assert_eq!(lacking(|_| {}), ["16 tensor 0+1"]);
    assert_eq!(lacking(|info| info.mixers.clear()), ["16 experts 0+1"]);
    assert_eq!(
        lacking(|info| info.operations = vec![GroupedOperationRequirement::GatedProduct]),
        ["8 layers 0", "8 layers 1"]
    );
    assert_eq!(lacking(|info| info.formats.clear()), ["16 layers 0"]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_the_shortfall() {
    let refusal = problem(
        experts(),
        Split::Auto,
        &[rank(1.0, None, 100), rank(1.0, FAST, 200)],
    )
    .solve()
    .unwrap_err();
    assert!(refusal.to_string().contains("84.0 MiB short"), "{refusal}");
}

#[test]
fn noise_does_not_change_a_plan_but_a_lasting_difference_does() {
    let folder = tempfile::tempdir().unwrap();
    let start = |speed| {
        let problem = problem(
            experts(),
            Split::Auto,
            &[rank(1.0, FAST, 999), rank(speed, FAST, 999)],
        );
        mebibytes(
            &problem,
            &Remembered::new(folder.path(), &problem)
                .solve(&problem)
                .unwrap(),
        )[0]
    };
    assert_eq!([1.0, 1.1, 2.0, 0.5, 0.9, 2.0, 2.0].map(start), [192; 7]);
    assert!(start(2.0).abs_diff(128) <= 1);
}

#[test]
fn a_plan_that_release_0_1_remembered_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let problem = problem(experts(), Split::Auto, &vec![rank(1.0, FAST, 999); 2]);
    let identity = json!([4, 384 * MIB, [["0", null, true], ["1", null, true]]]);
    let division = json!({"shares": [0.48, 0.52], "split": "slices", "head": null});
    crate::records::Record::new(folder.path(), &identity).write(&division);
    let plan = Remembered::new(folder.path(), &problem)
        .solve(&problem)
        .unwrap();
    assert_eq!(plan.layout.stages[0].experts.shares, [0.48, 0.52]);
}

#[test]
fn survivors_inherit_within_their_memory_and_spares_come_last() {
    let mend = |memory, spare| {
        let mut problem = problem(
            experts(),
            Split::Auto,
            &[
                rank(1.0, None, memory),
                rank(1.0, FAST, 999),
                rank(1.0, FAST, spare),
            ],
        );
        let division = Division {
            shares: vec![1.0, 1.0, 0.0],
            split: ExpertCut::Slices,
            head: None,
        };
        let plan = problem.work_out(Layout::central(0, 0, division)).unwrap();
        problem.ranks[1].absence = Some("gone".into());
        problem.mend(&plan).map(|plan| mebibytes(&problem, &plan))
    };
    assert_eq!(mend(999, 999).unwrap(), [384, 0, 0]);
    let tight = mend(300, 999).unwrap();
    assert!(tight[0] <= 300 && tight[1] == 0 && tight[0] + tight[2] == 384);
    assert!(
        mend(300, 50)
            .unwrap_err()
            .to_string()
            .contains("is absent: gone")
    );
}

#[test]
fn a_group_that_loses_a_member_keeps_its_slices() {
    let mut problem = problem(
        model(),
        Split::Tensor,
        &[
            rank(1.0, None, 9999),
            rank(1.0, FAST, 9999),
            rank(1.0, FAST, 9999),
        ],
    );
    let before = problem.solve().unwrap();
    problem.ranks[1].absence = Some("gone".into());
    let after = problem.mend(&before).unwrap();
    assert_eq!(stages_of(&problem, &after), ["16 tensor 0+2"]);
    for (before, after) in before.experts.units().iter().zip(after.experts.units()) {
        assert!(
            before
                .iter()
                .all(|kept| kept.rank == 1 || after.contains(kept))
        );
    }
}
