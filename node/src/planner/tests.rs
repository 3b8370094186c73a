use std::time::Duration;

use partita_engine::{Activation, Cost, Expert, ExpertLayer, Format, Matrix};

use super::*;

/// Granite's shape in four layers: 384 MiB, never read.
fn workload() -> Workload {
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

const MIB: u64 = 1 << 20;

/// `link` is a round trip in microseconds and a speed in Gbit/s.
fn rank(speed: f64, link: Option<(u64, f64)>, memory: u64) -> Candidate {
    let cost = Cost {
        fixed: 1e-6,
        per_byte: 1e-10 / speed,
        per_operation: 1e-11 / speed,
    };
    let link = link.map(|(micros, gigabits)| LinkSpeed {
        round_trip: Duration::from_micros(micros),
        bytes_per_second: gigabits * 125e6,
    });
    let devices = Speeds {
        in_ram: cost,
        on_gpu: None,
    };
    Candidate {
        memory: memory * MIB,
        speed: Some(Speed { devices, link }),
        ..Default::default()
    }
}

const FAST: Option<(u64, f64)> = Some((10, 100.0));
const WIFI: Option<(u64, f64)> = Some((8000, 0.1));

fn held(ranks: &[Candidate]) -> Vec<u64> {
    let workload = &workload();
    let (_, plan) = Planner { workload, ranks }.choose(None).unwrap();
    plan.bytes(workload, ranks.len())
        .iter()
        .map(|bytes| (bytes + MIB / 2) / MIB)
        .collect()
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
    let mut small_gpu = Candidate {
        gpu_room: 184 * MIB,
        ..rank(1.0, FAST, 999)
    };
    let fast = rank(1000.0, FAST, 0)
        .speed
        .map(|speed| speed.devices.in_ram);
    small_gpu
        .speed
        .iter_mut()
        .for_each(|speed| speed.devices.on_gpu = fast);
    let held = held(&[small_gpu, rank(1.0, FAST, 999)]);
    assert!(
        held[0].abs_diff(284) <= 3 && held[1].abs_diff(100) <= 3,
        "{held:?}"
    );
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
        ..rank(1.0, link, 999)
    };
    assert_eq!(held(&[given(1.0, None), given(3.0, WIFI)]), [96, 288]);
    assert_eq!(held(&[rank(9.0, None, 999), given(3.0, WIFI)]), [96, 288]);
}

#[test]
fn slices_win_on_fast_links_and_whole_experts_on_many_slow_ones() {
    let split = |ranks: &[Candidate]| {
        Planner {
            workload: &workload(),
            ranks,
        }
        .choose(None)
        .unwrap()
        .0
        .split
    };
    assert_eq!(split(&vec![rank(1.0, FAST, 999); 2]), ExpertCut::Slices);
    assert_eq!(
        split(&vec![rank(1.0, WIFI, 13); 32]),
        ExpertCut::WholeExperts
    );
}

#[test]
fn the_last_plan_stays_until_a_new_one_is_a_tenth_faster() {
    let equal = Division {
        shares: vec![0.5, 0.5],
        split: ExpertCut::Slices,
        head: None,
    };
    let keeps = |speed| {
        let ranks = &[rank(1.0, FAST, 999), rank(speed, FAST, 999)];
        Planner {
            workload: &workload(),
            ranks,
        }
        .choose(Some(equal.clone()))
        .unwrap()
        .0 == equal
    };
    assert!(keeps(1.1));
    assert!(!keeps(1.5));
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_the_shortfall() {
    let ranks = &[rank(1.0, None, 100), rank(1.0, FAST, 200)];
    let refusal = Planner {
        workload: &workload(),
        ranks,
    }
    .choose(None)
    .unwrap_err();
    assert!(refusal.to_string().contains("84.0 MiB short"), "{refusal}");
}

#[test]
fn survivors_inherit_within_their_memory_and_spares_come_last() {
    let workload = &workload();
    let division = Division {
        shares: vec![1.0, 1.0, 0.0],
        split: ExpertCut::Slices,
        head: None,
    };
    let plan = ExpertPlan::new(workload, &division).unwrap();
    let lost = Candidate {
        absence: Some("gone".into()),
        ..Default::default()
    };
    let cover = |memory, spare| {
        let ranks = &[
            rank(1.0, None, memory),
            lost.clone(),
            rank(1.0, FAST, spare),
        ];
        Planner { workload, ranks }
            .cover(&division, &plan)
            .map(|plan| plan.bytes(workload, 3))
    };
    assert_eq!(cover(999, 999).unwrap(), [384 * MIB, 0, 0]);
    let tight = cover(300, 999).unwrap();
    assert!(tight[0] <= 300 * MIB && tight[1] == 0 && tight[0] + tight[2] == 384 * MIB);
    assert!(
        cover(300, 50)
            .unwrap_err()
            .to_string()
            .contains("is absent: gone")
    );
}
