//! Two workers in one process, driven by hand.

use std::sync::Arc;

use partita_engine::{
    Backbone, Batch, CacheSize, CpuOptions, DecoderSite, Device, Division, ExpertCut, ExpertPlan,
    Matrix, Model, Offload, Placer, Rows, Span, Workload,
};

use super::Worker;
use crate::{
    mesh::{Mesh, Port},
    protocol::{Forward, Holder, Mail, Message, Output, Precision, StageSpec, Tag, Tensor},
    rank::{Admission, Notice, Rank, ShardHandle, describe},
    runtime::Threads,
};

/// One stage of the tiny model, with its heads and experts on every worker.
struct Group {
    model: Arc<Model>,
    port: Port,
    workers: Vec<Worker>,
    shards: Vec<ShardHandle>,
}

impl Group {
    /// `alter` is applied to the layers of every member but the leader.
    async fn start(members: usize, alter: fn(Backbone) -> Backbone) -> Self {
        let model = Arc::new(Model::tiny(64, 0).unwrap());
        let (workload, shares) = (Workload::of_model(model.clone()), vec![1.0; members]);
        let division = Division {
            shares: shares.clone(),
            split: ExpertCut::WholeExperts,
            head: Some(0),
        };
        let plan = ExpertPlan::new(&workload, &division).unwrap();
        let port = Port::new(Mesh::new(0), 0);
        let admission = Admission::of_coordinator(port.clone(), Default::default());
        let (mut workers, mut shards) = (Vec::new(), Vec::new());
        for member in 0..members {
            let device = Device::cpu(CpuOptions::new(1, false)).unwrap();
            let (info, executor) = (describe(&device), Threads::start(false, false).unwrap());
            let rank = Rank::new(
                Placer::new(device, Default::default()),
                executor.clone(),
                info,
            );
            let own_port = if member == 0 {
                port.clone()
            } else {
                Port::new(port.mesh.clone(), member)
            };
            let worker = workers.push_mut(Worker::start(rank, own_port, 0, None));
            let handle = Arc::new(admission.local(worker.loader.clone()));

            let mut feed_forwards = Vec::new();
            for (unit, (layer, _)) in workload.layers().iter().enumerate() {
                let weights = workload
                    .weights(unit, &plan.units()[unit][member].part)
                    .unwrap();
                let shard = shards.push_mut(
                    handle
                        .load(weights, None, Offload::default(), &*executor)
                        .await
                        .unwrap()
                        .unwrap(),
                );
                feed_forwards.push(vec![Holder {
                    rank: member,
                    shards: vec![shard.id],
                    experts: vec![true; layer.experts().len()],
                }]);
            }
            let layers = (0..model.layer_count())
                .map(|layer| model.backbone(layer, &shares, member).unwrap());
            let layers = layers
                .map(|layer| if member > 0 { alter(layer) } else { layer })
                .collect();
            let backbone = shards
                .push_mut(
                    handle
                        .load_backbone(layers, Vec::new(), DecoderSite::Cpu, &*executor)
                        .await
                        .unwrap()
                        .unwrap(),
                )
                .id;
            let members = (0..members).collect();
            let spec = StageSpec {
                index: 0,
                backbone,
                members,
                feed_forwards,
                head: None,
                returns_final_rows: false,
                next: Vec::new(),
                cache: CacheSize {
                    pages: 4,
                    window_pages: 0,
                    states: 1,
                },
                exact: true,
                exchanges: true,
            };
            port.send(member, Message::Install(vec![spec])).unwrap();
        }
        Self {
            model,
            port,
            workers,
            shards,
        }
    }

    fn forward(&self, tokens: u32) -> Forward {
        let span = Span {
            tokens: (0..tokens).collect(),
            start: 0,
            pages: vec![0, 1],
            state: 0,
            outputs: tokens as usize,
            ..Span::default()
        };
        let batch = Batch { spans: vec![span] };
        let rows = Tensor::new(self.model.embed(&batch).unwrap(), Precision::Full);
        Forward {
            stage: 0,
            number: 0,
            batch,
            rows,
            work: Vec::new(),
        }
    }

    async fn final_rows(&self, tokens: u32) -> Arc<Rows> {
        for member in 0..self.workers.len() {
            self.port
                .send(member, Message::Forward(self.forward(tokens)))
                .unwrap();
        }
        let open = |mail| match mail {
            Mail::Output(Output { hidden, .. }, _) => hidden.unwrap().decode(),
            other => panic!("{other:?}"),
        };
        self.port.receive(0, Tag::Output(0), open).await.unwrap()
    }
}

/// The worst that a device could do at a near tie: it prefers the experts that the leader shuns.
fn with_contrary_router(layer: Backbone) -> Backbone {
    let mut matrices = layer.matrices();
    let router = matrices.pop().unwrap();
    let negated: Vec<_> = router
        .to_values()
        .unwrap()
        .iter()
        .map(|value| -value)
        .collect();
    matrices.push(
        Matrix::from_values(router.format(), router.rows(), router.columns(), &negated).unwrap(),
    );
    layer.with_matrices(matrices).unwrap()
}

#[tokio::test]
async fn members_that_route_otherwise_follow_their_leader() {
    for tokens in [1, 5, 40] {
        let alone = Group::start(1, |layer| layer)
            .await
            .final_rows(tokens)
            .await;
        for members in [2, 3] {
            let together = Group::start(members, with_contrary_router)
                .await
                .final_rows(tokens)
                .await;
            let differences = alone
                .values()
                .iter()
                .zip(together.values())
                .map(|(a, b)| (a - b).abs());
            assert!(
                differences.fold(0.0, f32::max) < 2e-3,
                "{tokens} tokens on {members} members"
            );
        }
    }
}

#[tokio::test]
async fn a_bad_batch_is_refused_with_its_fault() {
    type Spoil = fn(&mut Forward);
    let cases: [(Spoil, &str); 10] = [
        (|it| it.batch.spans[0].pages[0] = 4, "4 pages"),
        (|it| it.batch.spans[0].state = 1, "1 states"),
        (|it| it.batch.spans[0].resume = Some(1), "1 states"),
        (|it| it.batch.spans[0].window_pages = vec![0, 1], "4 pages"),
        (|it| it.batch.spans[0].outputs = 9, "its rows"),
        (
            |it| it.batch.spans[0].start = usize::MAX - 2,
            "page table is shorter",
        ),
        (|it| it.batch.spans[0].tokens.push(1), "5 rows of"),
        (
            |it| it.rows = Tensor::new(Rows::zeros(5, 3), Precision::Full),
            "5 rows of 3",
        ),
        (|it| it.stage = 1, "a stage that is not here"),
        (|it| it.number = u64::MAX, "where 0 is due"),
    ];
    for (spoil, complaint) in cases {
        let mut group = Group::start(1, |layer| layer).await;
        let mut forward = group.forward(5);
        spoil(&mut forward);
        group.port.send(0, Message::Forward(forward)).unwrap();
        let Some(Notice::StageFailed(_, cause)) = group.workers[0].notices.recv().await else {
            panic!()
        };
        assert!(
            cause.to_string().contains(complaint),
            "`{complaint}` is not in: {cause}"
        );
    }
}

#[tokio::test]
async fn a_batch_for_weights_that_are_gone_is_nobodys_fault() {
    let mut group = Group::start(1, |layer| layer).await;
    group.shards.clear();
    group
        .port
        .send(0, Message::Forward(group.forward(5)))
        .unwrap();
    tokio::task::yield_now().await;
    assert!(group.workers[0].notices.try_recv().is_err());
}
