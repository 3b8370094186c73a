//! The families with indexers and hyper-connections, over ranks.

use futures::future::join_all;
use partita::*;

use crate::{
    library::{answer, assert_judged_alike, prompt, request},
    reference::*,
    tiny::has_adapter,
};

pub(crate) const CASES: [&str; 4] = ["glm_moe_dsa", "glm5_next", "qwen4_exp", "deepseek_v4"];

fn on_the_cpu(case: &str) -> Builder {
    let folder = fixture("sparse").join(case);
    let builder = Coordinator::builder().model(folder.to_str().unwrap());
    builder.device(DeviceChoice::Cpu)
}

async fn check(case: &str, settings: Builder) -> Coordinator {
    let expected: Expected = read(&fixture("sparse").join(case).join("expected.json"));
    let context = format!("{settings:?}");
    let coordinator = settings.start().await.expect(&context);
    let score = coordinator.score(expected.ids).await.expect(&context);
    assert_within_rounding(&score.logprobs, &expected.logprobs, &context);
    assert_every_rank_computed(&coordinator, &context);
    coordinator
}

#[tokio::test]
async fn every_split_agrees_with_transformers() {
    let splits = [
        (Split::Layers, 2, 7),
        (Split::Tensor, 3, 512),
        (Split::Experts, 2, 1),
    ];
    for case in CASES {
        for (split, ranks, chunk) in splits {
            check(
                case,
                on_the_cpu(case).split(split).ranks(ranks).chunk(chunk),
            )
            .await;
        }
    }
}

#[tokio::test]
async fn a_gpu_holds_a_stage_within_its_memory() {
    for case in CASES.into_iter().filter(|_| has_adapter()) {
        let ranks = [DeviceChoice::Cpu, DeviceChoice::Gpu(None)].map(|device| {
            let mut rank = RankSpec::inside(device.to_string());
            (rank.options.device, rank.share) = (Some(device), Some(1.0));
            rank
        });
        let builder = on_the_cpu(case)
            .cluster(Cluster::new(ranks))
            .split(Split::Layers);
        check(case, builder.context(128).chunk(32).gpu_memory(3 << 20)).await;
    }
}

#[tokio::test]
async fn answers_hold_among_others_after_a_prefix_hit_and_after_a_loss() {
    for case in CASES {
        let judge = on_the_cpu(case).start().await.unwrap();
        let builder = on_the_cpu(case).ranks(2).split(Split::Layers);
        let coordinator = builder.clone().start().await.unwrap();
        let prompts = [prompt(110, 1), prompt(67, 2), prompt(5, 3)];
        let together = prompts
            .iter()
            .map(|ids| answer(&coordinator, request(ids.clone(), 40)));
        for (ids, answer) in prompts.iter().zip(join_all(together).await) {
            assert_judged_alike(&judge, ids.clone(), &answer).await;
        }
        let ids = [prompt(98, 1), prompt(3, 4)].concat();
        let again = answer(&coordinator, request(ids.clone(), 40)).await;
        assert_eq!(again.finish.cached_tokens, 96, "{case}");
        assert_judged_alike(&judge, ids.clone(), &again).await;
        assert_every_rank_computed(&coordinator, case);

        let coordinator = builder.lose_rank(1, 10).start().await.unwrap();
        let interrupted = answer(&coordinator, request(ids.clone(), 40)).await;
        let lost = &coordinator.status().ranks[1];
        assert!(
            lost.exchanges > 0 && lost.state != RankState::Present,
            "{case}: {lost:?}"
        );
        assert_judged_alike(&judge, ids, &interrupted).await;
    }
}
