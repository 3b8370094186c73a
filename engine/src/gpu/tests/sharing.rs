//! Layers that are split between the GPU and RAM, against the naive operation.

use serde_json::json;

use super::*;
use crate::grouped::naive;

/// Experts of unequal widths, with biases, whose down matrices are in a format of their own.
fn ragged(format: Format, down: Format) -> ExpertLayer {
    let unit = |format: Format| format.block_values().max(20);
    let hidden = 2 * unit(format);
    let expert = |index: u64| {
        let width = unit(down) * (1 + index as usize % 3);
        let biased = |seed, rows| Linear {
            bias: Some(values(seed, rows, 0.3)),
            ..linear(format, seed, rows, hidden)
        };
        let (gate, up) = (Some(biased(3 * index, width)), biased(3 * index + 1, width));
        Expert {
            gate,
            up,
            down: linear(down, 3 * index + 2, hidden, width),
        }
    };
    ExpertLayer::new(Activation::swiglu(), (0..5).map(expert).collect()).unwrap()
}

/// The layer's output with `offload` in RAM, what it should be, and who computed what.
fn run(
    placer: &Placer,
    layer: &ExpertLayer,
    offload: &Offload,
    count: usize,
) -> (Rows, Rows, Vec<Tally>) {
    run_routed(placer, layer, offload, count, |index| {
        [0, 3, 4, 1, 3, 0, 4][index % 7]
    })
}

fn run_routed(
    placer: &Placer,
    layer: &ExpertLayer,
    offload: &Offload,
    count: usize,
    expert: impl Fn(usize) -> u32,
) -> (Rows, Rows, Vec<Tally>) {
    let rows = Rows::new(layer.hidden(), values(99, count * layer.hidden(), 1.0)).unwrap();
    let route = |index| Route {
        expert: expert(index),
        weight: 0.5,
    };
    let routes = Routes::new(2, (0..2 * count).map(route).collect()).unwrap();
    let shard = placer
        .load_shard(&layer.shard(&layer.pieces()).unwrap(), offload)
        .unwrap();
    placer.record(Recording::Totals);
    let partial = shard.partial(&rows, &routes).unwrap();
    let found = reduce([partial], layer.post_reduce(&routes).unwrap()).unwrap();
    let expected = naive::whole(layer, &rows, &routes)
        .into_iter()
        .map(|it| it as f32)
        .collect();
    (
        found,
        Rows::new(layer.hidden(), expected).unwrap(),
        placer.trace().tallies,
    )
}

fn placer(memory: u64, experts: ExpertsOn) -> Option<Placer> {
    let gpu = Some(Device(Arc::new(open(Some(memory), |abilities| abilities)?)));
    Some(Placer::new(
        cpu(),
        PlacerOptions {
            gpu,
            experts,
            profiles: None,
        },
    ))
}

#[test]
fn every_format_streams_from_the_cpus_layout() {
    let Some(placer) = placer(24 << 20, ExpertsOn::Gpu) else {
        return;
    };
    let mixed = (Format::Q4_K, Format::Q6_K);
    for (format, down) in Format::ALL.iter().map(|&it| (it, it)).chain([mixed]) {
        let (found, expected, tallies) = run(&placer, &ragged(format, down), &Offload::of(0..5), 3);
        assert_close(&found, &expected, &format!("{format} and {down}"));
        let forced = (Processor::Gpu, DecisionReason::FusionOverride);
        assert!(
            tallies
                .iter()
                .all(|tally| (tally.device, tally.reason) == forced)
        );
        assert_eq!(tallies[0].family, ProviderOperationFamily::Upload);
    }
}

#[test]
fn many_rows_stay_while_several_banks_pass() {
    let Some(placer) = placer(1 << 20, ExpertsOn::Auto) else {
        return;
    };
    let layer = ragged(Format::F16, Format::BF16);
    let (found, expected, tallies) = run(&placer, &layer, &Offload::of([0, 2, 3, 4]), 300);
    assert_close(&found, &expected, "streamed beside a resident expert");
    let placed = |tally: &Tally| (tally.device, tally.dataflow, tally.reason);
    let streamed = (
        Processor::Gpu,
        DataflowPolicy::OutputStationary,
        DecisionReason::Threshold,
    );
    assert!(
        tallies.iter().all(|tally| placed(tally) == streamed),
        "{tallies:?}"
    );
}

#[test]
fn few_rows_meet_each_expert_where_it_lies() {
    let Some(placer) = placer(1 << 20, ExpertsOn::Auto) else {
        return;
    };
    let (found, expected, tallies) = run(
        &placer,
        &ragged(Format::F32, Format::F32),
        &Offload::of([3]),
        2,
    );
    assert_close(&found, &expected, "split");
    let placed: Vec<_> = tallies
        .iter()
        .map(|tally| (tally.device, tally.reason))
        .collect();
    use {DecisionReason::*, Processor::*};
    assert_eq!(
        placed,
        [
            (Cpu, SmallBatchGuard),
            (Cpu, SmallBatchGuard),
            (Gpu, Residency)
        ]
    );
}

#[test]
fn a_decoder_adds_both_devices_shares() {
    crate::conformance::checkpoints::split_layers_agree_with_transformers(&test_devices());
}

/// A machine on which adding takes the CPU a second, and the GPU no time.
struct SlowToAdd;

impl ProfileStore for SlowToAdd {
    fn read(&self, identity: &str) -> Option<Profile> {
        let fixed = if identity == cpu().name() { 1.0 } else { 1e-9 };
        let measurements = ["Elementwise", "Upload", "Download"].map(
            |family| json!({ "family": family, "fixed": fixed, "per_byte": 0, "per_operation": 0 }),
        );
        serde_json::from_value(json!({ "measurements": measurements, "corrections": [] })).ok()
    }

    fn write(&self, _: &str, _: &Profile) {}
}

#[test]
fn a_large_addition_stays_on_the_cpu_until_a_profile_says_otherwise() {
    use {DecisionReason::*, Processor::*};
    let layer = ragged(Format::F32, Format::F32);
    // Anything but an addition would go to the GPU at this size.
    let count = OpComplexity::Medium.threshold() / layer.hidden();
    let slow: Arc<dyn ProfileStore> = Arc::new(SlowToAdd);
    for (profiles, placed) in [(None, (Cpu, Threshold)), (Some(slow), (Gpu, ProfileModel))] {
        let Some(gpu) = open(Some(2 << 20), |abilities| abilities) else {
            return;
        };
        let gpu = Some(Device(Arc::new(gpu)));
        let placer = Placer::new(
            cpu(),
            PlacerOptions {
                gpu,
                profiles,
                ..Default::default()
            },
        );
        let rarely_in_ram = |index| {
            if index % 1000 == 0 {
                3
            } else {
                index as u32 % 2
            }
        };
        let (found, expected, tallies) =
            run_routed(&placer, &layer, &Offload::of([3]), count, rarely_in_ram);
        assert_close(&found, &expected, "merged");
        let adding = tallies
            .iter()
            .find(|it| it.family == ProviderOperationFamily::Elementwise);
        assert_eq!(adding.map(|it| (it.device, it.reason)), Some(placed));
    }
}

#[test]
fn only_integrated_and_software_adapters_share_the_ram() {
    assert!(!Placer::new(cpu(), PlacerOptions::default()).gpu_shares_ram());
    let Some(placer) = placer(1 << 20, ExpertsOn::Auto) else {
        return;
    };
    let kind = crate::gpu::driver::all_adapters()[0].get_info().device_type;
    let shares = [wgpu::DeviceType::IntegratedGpu, wgpu::DeviceType::Cpu].contains(&kind);
    assert_eq!(placer.gpu_shares_ram(), shares);
}

#[test]
fn what_was_meant_for_a_full_gpu_stays_in_ram() {
    let Some(placer) = placer(1 << 10, ExpertsOn::Gpu) else {
        return;
    };
    let (found, expected, tallies) = run(
        &placer,
        &ragged(Format::F32, Format::F32),
        &Offload::default(),
        40,
    );
    assert_close(&found, &expected, "in RAM");
    assert!(
        tallies
            .iter()
            .all(|tally| tally.reason == DecisionReason::Disabled),
        "{tallies:?}"
    );
}
