//! Every tiny checkpoint against transformers, over ranks.

use partita::{Builder, Cluster, Coordinator, DeviceChoice, RankSpec, Split};

use crate::reference::*;

pub(crate) async fn check_all(file: &str, settings: Builder) {
    let mut checked = 0;
    for folder in fixture("tiny")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let model = folder.join(file);
        if !model.exists() {
            continue;
        }
        let context = format!("{} with {settings:?}", model.display());
        let expected: Expected = read(&folder.join("expected.json"));
        let coordinator = settings
            .clone()
            .model(model.to_str().unwrap())
            .start()
            .await
            .unwrap();
        let score = coordinator.score(expected.ids).await.unwrap();
        assert_within_rounding(&score.logprobs, &expected.logprobs, &context);
        assert_every_rank_computed(&coordinator, &context);
        checked += 1;
    }
    assert!(checked >= 10);
}

async fn check_matrix(device: DeviceChoice, file: &str, ranks: &[usize], chunks: &[usize]) {
    for (&ranks, &chunk) in ranks
        .iter()
        .flat_map(|r| chunks.iter().map(move |c| (r, c)))
    {
        check_all(
            file,
            Coordinator::builder()
                .device(device)
                .ranks(ranks)
                .chunk(chunk),
        )
        .await;
    }
}

pub(crate) fn has_adapter() -> bool {
    let found = !partita::adapters().is_empty();
    assert!(
        found || std::env::var_os("PARTITA_REQUIRE_GPU").is_none(),
        "no GPU adapter was found"
    );
    if !found {
        eprintln!("skipped: no GPU adapter was found");
    }
    found
}

#[tokio::test]
async fn safetensors_on_the_cpu() {
    check_matrix(DeviceChoice::Cpu, "", &[1, 2, 3, 7], &[512, 7, 1]).await;
}

#[tokio::test]
async fn gguf_on_the_cpu() {
    check_matrix(DeviceChoice::Cpu, "model.gguf", &[1, 3, 7], &[512, 1]).await;
}

#[tokio::test]
async fn unequal_shares() {
    check_all("", Coordinator::builder().shares([0.4, 3.0, 1.1])).await;
}

#[tokio::test]
async fn safetensors_on_the_gpu() {
    if has_adapter() {
        check_matrix(DeviceChoice::Gpu(None), "", &[1, 3], &[512, 1]).await;
    }
}

#[tokio::test]
async fn cpu_and_gpu_ranks_mixed() {
    let (cpu, gpu) = (DeviceChoice::Cpu, DeviceChoice::Gpu(None));
    for devices in [[cpu, gpu], [gpu, cpu]]
        .into_iter()
        .filter(|_| has_adapter())
    {
        let ranks = devices.map(|device| {
            let mut rank = RankSpec::inside(device.to_string());
            (rank.options.device, rank.share) = (Some(device), Some(1.0));
            rank
        });
        let builder = Coordinator::builder().cluster(Cluster::new(ranks));
        check_all("", builder.split(Split::Experts)).await;
    }
}

#[tokio::test]
#[ignore = "compiles every kernel for hundreds of devices, which takes a software adapter minutes"]
async fn everything_else_on_the_gpu() {
    if has_adapter() {
        check_matrix(DeviceChoice::Gpu(None), "", &[7], &[512, 1]).await;
        check_matrix(DeviceChoice::Gpu(None), "model.gguf", &[1, 3, 7], &[512, 1]).await;
    }
}
