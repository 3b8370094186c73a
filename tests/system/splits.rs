//! Every tiny checkpoint against transformers, as pipeline stages and with heads on the ranks.

use partita::{
    Builder, Cluster, Coordinator, DeviceChoice, RankSpec, Recording, Request, Sampling, Split,
    testing::tiny_model,
};

use crate::{
    library::answer,
    reference::*,
    tiny::{check_all, has_adapter},
};

/// Ranks in this process, which need no network and so start at once.
fn inside(devices: &[DeviceChoice], split: Split) -> Builder {
    let rank = |(index, &device): (usize, &DeviceChoice)| {
        let mut rank = RankSpec::inside(index.to_string());
        (rank.options.device, rank.share) = (Some(device), Some(1.0));
        rank
    };
    let mut cluster = Cluster::new(devices.iter().enumerate().map(rank));
    cluster.cache = Some(env!("CARGO_TARGET_TMPDIR").into());
    Coordinator::builder().cluster(cluster).split(split)
}

/// Each case is a number of ranks and a chunk.
async fn check_on_the_cpu(split: Split, cases: [(usize, usize); 3]) {
    let cpu = Coordinator::builder()
        .device(DeviceChoice::Cpu)
        .split(split);
    for (ranks, chunk) in cases {
        check_all("", cpu.clone().ranks(ranks).chunk(chunk)).await;
    }
    check_all("model.gguf", cpu.ranks(5).stages(2).chunk(20)).await;
}

#[tokio::test]
async fn layers_on_the_cpu() {
    check_on_the_cpu(Split::Layers, [(2, 1), (3, 7), (7, 512)]).await;
}

#[tokio::test]
async fn heads_on_the_cpu() {
    check_on_the_cpu(Split::Tensor, [(2, 1), (3, 7), (7, 512)]).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn everything_else_on_the_cpu() {
    for split in [Split::Layers, Split::Tensor] {
        check_on_the_cpu(split, [(2, 512), (3, 1), (7, 1)]).await;
    }
}

#[tokio::test]
async fn cpu_and_gpu_mixed() {
    let (cpu, gpu) = (DeviceChoice::Cpu, DeviceChoice::Gpu(None));
    if has_adapter() {
        check_all("", inside(&[gpu, cpu], Split::Layers)).await;
        check_all("", inside(&[cpu, gpu], Split::Tensor).chunk(9)).await;
    }
}

#[tokio::test]
#[ignore = "compiles every kernel for hundreds of devices, which takes a software adapter minutes"]
async fn everything_else_on_the_gpu() {
    let (cpu, gpu) = (DeviceChoice::Cpu, DeviceChoice::Gpu(None));
    for split in [Split::Layers, Split::Tensor]
        .into_iter()
        .filter(|_| has_adapter())
    {
        check_all("", inside(&[gpu; 2], split).chunk(1)).await;
        check_all("model.gguf", inside(&[gpu, cpu, gpu], split)).await;
        check_all(
            "",
            inside(&[cpu, gpu, gpu, cpu, gpu, cpu, gpu], split).stages(2),
        )
        .await;
    }
}

/// Prefix hits, preemption and both halves of a long prompt, under each split.
#[tokio::test]
async fn many_requests_in_a_small_cache_answer_as_one_rank_does() {
    let alone = tiny_model().start().await.unwrap();
    for (split, stages) in [
        (Split::Layers, 3),
        (Split::Tensor, 1),
        (Split::Tensor, 2),
        (Split::Experts, 2),
    ] {
        // With drafts, one answer might end before the others need its pages.
        let builder = tiny_model()
            .speculate(partita::Speculate::Off)
            .ranks(4)
            .split(split)
            .stages(stages)
            .kv_memory(160 << 10);
        let coordinator = builder.start().await.unwrap();
        let context = coordinator.model().unwrap().context;
        coordinator.record(Recording::Timeline).await.unwrap();
        let ask = async |index: u32| {
            let prompt: Vec<u32> = (0..200)
                .map(|at| if at < 64 { at } else { (at * index) % 256 })
                .collect();
            let mut request = Request::new(prompt.clone())
                .max_tokens(60)
                .sampling(Sampling::greedy());
            (request.logprobs, request.ignore_stop_tokens) = (Some(0), true);
            let answer = answer(&coordinator, request).await;
            let (ids, found): (Vec<_>, Vec<_>) = answer
                .tokens
                .iter()
                .map(|it| (it.id, it.logprob.unwrap()))
                .unzip();
            let expected = alone.score([prompt, ids].concat()).await.unwrap().logprobs;
            assert_within_rounding(
                &found,
                &expected[199..],
                &format!("{split} in {stages} stages"),
            );
            answer.finish.cached_tokens
        };
        let cached = futures::future::join_all((1..5).map(ask)).await;
        assert!(
            cached.contains(&64) && coordinator.status().pauses > 0,
            "{cached:?} in {context}"
        );
        assert_every_rank_computed(&coordinator, "many requests");
        let timelines = coordinator.explain().await.unwrap().timelines;
        assert!(timelines.len() == 4 && timelines.iter().all(|it| !it.laps.is_empty()));
    }
}

#[tokio::test]
async fn the_same_plan_gives_the_same_bits() {
    let model = fixture("tiny/granitemoe");
    for split in [Split::Layers, Split::Tensor] {
        let mut scores = Vec::new();
        for _ in 0..3 {
            let builder = Coordinator::builder()
                .model(model.to_str().unwrap())
                .ranks(3)
                .split(split)
                .chunk(20);
            scores.push(
                builder
                    .start()
                    .await
                    .unwrap()
                    .score(Vec::from_iter(0..50))
                    .await
                    .unwrap(),
            );
        }
        assert!(scores.windows(2).all(|pair| pair[0] == pair[1]), "{split}");
    }
}
