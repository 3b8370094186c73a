//! Every tiny checkpoint against transformers, on a GPU that holds only some of it.

use futures::StreamExt;
use partita::*;

use crate::{library::answer, reference::*, tiny::has_adapter};

/// How the checkpoints were placed: with resident weights, streamed ones, and work for the CPU.
async fn check_all(settings: Builder, gpu_memory: impl Fn(u64) -> u64) -> Vec<[bool; 3]> {
    let mut placements = Vec::new();
    for folder in fixture("tiny")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let size = folder.join("model.safetensors").metadata().unwrap().len();
        let settings = settings.clone().device(DeviceChoice::Gpu(None)).context(96);
        let settings = settings
            .gpu_memory(gpu_memory(size))
            .model(folder.to_str().unwrap());
        let context = format!("{} with {settings:?}", folder.display());
        let expected: Expected = read(&folder.join("expected.json"));
        let coordinator = settings.start().await.expect(&context);
        coordinator.record(Recording::Totals).await.unwrap();
        let score = coordinator.score(expected.ids).await.expect(&context);
        assert_within_rounding(&score.logprobs, &expected.logprobs, &context);
        assert_every_rank_computed(&coordinator, &context);

        let placement = coordinator.explain().await.unwrap().placement;
        let any = |wanted: &dyn Fn(&Tally) -> bool| placement.iter().any(|row| wanted(&row.tally));
        let on_gpu = |dataflow| any(&|it| (it.device, it.dataflow) == (Processor::Gpu, dataflow));
        let resident = on_gpu(DataflowPolicy::WeightStationary);
        let streamed = on_gpu(DataflowPolicy::OutputStationary);
        placements.push([resident, streamed, any(&|it| it.device == Processor::Cpu)]);
    }
    placements
}

#[track_caller]
fn assert_several(placements: Vec<[bool; 3]>, wanted: [bool; 3]) {
    assert!(
        placements.iter().filter(|&&it| it == wanted).count() >= 4,
        "{placements:?}"
    );
}

/// Room for the decoder, its steps and the streaming, and for about half of the experts.
fn half(checkpoint: u64) -> u64 {
    (360 << 10) + checkpoint
}

#[tokio::test]
async fn decode_shares_each_layer_between_the_devices() {
    if has_adapter() {
        let placements =
            check_all(Coordinator::builder().chunk(1), |size| size + (100 << 10)).await;
        assert_several(placements, [true, false, true]);
    }
}

#[tokio::test]
async fn prefill_streams_what_is_not_resident() {
    if has_adapter() {
        let settings = Coordinator::builder().experts(ExpertsOn::Gpu);
        assert_several(check_all(settings, half).await, [true, true, false]);
    }
}

#[tokio::test]
async fn ranks_spill_too_and_the_decoder_gives_way() {
    if has_adapter() {
        let placements = check_all(Coordinator::builder().ranks(2).chunk(9), |size| size).await;
        assert_several(placements, [true, false, true]);
    }
}

#[tokio::test]
async fn a_gpu_with_no_room_is_no_obstacle() {
    if has_adapter() {
        assert_several(
            check_all(Coordinator::builder(), |_| 100).await,
            [false, false, true],
        );
    }
}

#[tokio::test]
async fn a_full_gpu_has_room_to_stream_what_it_inherits() {
    if !has_adapter() {
        return;
    }
    let folder = fixture("tiny/granitemoe");
    let expected: Expected = read(&folder.join("expected.json"));
    let settings = Coordinator::builder()
        .model(folder.to_str().unwrap())
        .context(96)
        .chunk(24);
    let settings = settings
        .device(DeviceChoice::Gpu(None))
        .experts(ExpertsOn::Gpu);
    // The first rank's share would just fit, and then it fits with the buffers for streaming.
    for kibibytes in [1130, 1400] {
        let settings = settings
            .clone()
            .ranks(2)
            .gpu_memory(kibibytes << 10)
            .lose_rank(1, 1);
        let (coordinator, context) = (settings.start().await.unwrap(), format!("{kibibytes} KiB"));
        let mut events = coordinator.events();
        let request = Request::new(vec![1, 2]).max_tokens(2);
        answer(&coordinator, request).await;
        assert!(coordinator.status().ranks[1].exchanges > 0, "{context}");
        while events.next().await.unwrap() != Event::Settled {}

        let score = coordinator
            .score(expected.ids.clone())
            .await
            .expect(&context);
        assert_within_rounding(&score.logprobs, &expected.logprobs, &context);
        assert_eq!(
            coordinator.status().ranks[0].state,
            RankState::Present,
            "{context}"
        );
    }
}

#[tokio::test]
async fn the_experts_that_a_job_uses_move_to_the_gpu() {
    if !has_adapter() {
        return;
    }
    let folder = fixture("tiny/granitemoe");
    let expected: Expected = read(&folder.join("expected.json"));
    // With a second rank every layer visits the host anyway, so that even tiny experts gain by moving.
    let mut ranks = ["gpu", "cpu"].map(RankSpec::inside);
    ranks[0].options.device = Some(DeviceChoice::Gpu(None));
    ranks[0].options.gpu_memory = Some(330 << 10);
    ranks[1].options.device = Some(DeviceChoice::Cpu);
    (ranks[0].share, ranks[1].share) = (Some(1.0), Some(1.0));
    let settings = Coordinator::builder().model(folder.to_str().unwrap());
    // A start that knew the experts' use from an earlier run would have nothing to move.
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("residents");
    let _ = std::fs::remove_dir_all(&cache);
    let mut cluster = Cluster::new(ranks);
    cluster.cache = Some(cache);
    let settings = settings.cluster(cluster).split(Split::Experts);
    let settings = settings.context(96).chunk(8);
    let coordinator = settings.start().await.unwrap();
    // One token, over and over, takes the same few experts.
    let first = coordinator.status().epoch;
    let following = async {
        while coordinator.status().epoch == first {
            coordinator.score(vec![7; 90]).await.unwrap();
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(120), following)
        .await
        .expect("no expert moved");
    let score = coordinator.score(expected.ids).await.unwrap();
    assert_within_rounding(&score.logprobs, &expected.logprobs, "while experts move");
    assert_eq!(coordinator.status().health, Health::Healthy);
}
