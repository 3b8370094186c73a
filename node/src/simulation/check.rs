//! What must hold of every run, whatever its faults.

use std::{error::Error, time::Duration};

use futures::future::{try_join, try_join_all};
use rand::RngExt;
use tokio::time::sleep;

use super::{
    Cluster, Failure, Fault, Scenario,
    host::GLANCE,
    scenario::Chance,
    schedule::{FaultSchedule, Incident},
};
use crate::{
    Completion, Coordinator, Event, Health, RankState, Request, Sampling, Status,
    runtime::{Task, lock},
    testing::tiny_model,
};

/// Sums in another order, now and then rounded the other way in the 16-bit KV cache.
const ROUNDING: f32 = 2e-3;

const NOTICED_WITHIN: Duration = Duration::from_secs(2);

/// After the last fault: the longest back-off, a failed attempt, and a load.
const RECOVERED_WITHIN: Duration = Duration::from_secs(30);

/// Prompts come from a short list, because among millions of tokens some router would be at a tie,
/// which rounding may break either way. The last is long enough to go through in two halves.
const PROMPT_LENGTHS: [u32; 8] = [1, 2, 5, 9, 17, 33, 40, 200];

type Verdict<T> = Result<T, Box<dyn Error>>;

/// A run in which all was well.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The faults and events, a line each, with their times.
    pub story: Vec<String>,
    /// The answers that were given during the faults.
    pub answers: Vec<Completion>,
    /// The largest difference between a token's log-probability and that from one rank.
    pub deviation: f32,
    /// The cluster at the end.
    pub status: Status,
    /// A hash of the time, size and destination of every packet.
    pub fingerprint: [u8; 32],
}

impl Scenario {
    /// Runs the tiny model under faults and requests drawn from the seed. It needs two ranks, and
    /// fails unless:
    ///
    /// - every answer is whole, and one rank gives its tokens the same log-probabilities;
    /// - a rank that is silenced in the middle of an answer is given up within 2 s;
    /// - no rank is given up without a reason;
    /// - while the coordinator pauses or its reads fail, no request fails unless its health says so;
    /// - once the faults end, the cluster recovers, and every rank that holds weights computes.
    pub fn check(&self) -> Result<Report, Failure> {
        self.run(async |cluster| {
            check(&cluster)
                .await
                .map_err(|cause| cluster.0.failure(&cause))
        })?
    }
}

async fn check(cluster: &Cluster) -> Verdict<Report> {
    let scenario = cluster.scenario();
    if scenario.ranks.len() < 2 {
        return Err("a check needs at least two ranks".into());
    }
    let rng = &mut scenario.rng(Chance::Requests);
    let question = |_| Question {
        length: PROMPT_LENGTHS[rng.random_range(0..PROMPT_LENGTHS.len())],
        tokens: rng.random_range(12..24),
        delay: Duration::from_millis(rng.random_range(0..1500)),
    };
    let questions: Vec<_> = (0..1 + scenario.seed % 3).map(question).collect();
    let faults = FaultSchedule::draw(scenario, questions.iter().map(|q| q.tokens as u64).sum());

    let early = |incident: &Incident| Task::spawn(incident.happen(cluster.clone()));
    let mut incidents: Vec<_> = faults.early.iter().map(early).collect();
    let coordinator = cluster.start(tiny_model()).await?;
    if faults.warms_up {
        coordinator
            .score_prompt(Request::new(Question::short(200).prompt()))
            .await?;
    }
    incidents.extend(faults.late.iter().map(|&incident| {
        let (cluster, coordinator) = (cluster.clone(), coordinator.clone());
        Task::spawn(async move {
            incident.wait_for_tokens(&coordinator).await;
            incident.happen(cluster).await;
        })
    }));
    let answers = try_join_all(questions.iter().map(|question| question.ask(&coordinator)));
    let (answers, healing) = try_join(answers, strike(cluster, &coordinator, faults.blow)).await?;
    drop((incidents, healing));

    let mut before = recover(cluster, &coordinator).await?;
    if let Some(rank) =
        (0..scenario.ranks.len()).find(|&rank| !faults.harms(rank) && losses(cluster, rank) > 0)
    {
        return Err(format!("rank {rank} was given up for no reason").into());
    }
    if scenario.rng(Chance::Storm).random_bool(0.25) {
        storm(cluster, &coordinator).await?;
        before = recover(cluster, &coordinator).await?;
    }
    let last = Question::short(40);
    let last_answer = last.ask(&coordinator).await?;
    // Only a score takes every row through the last layer, and so to a rank with one expert of it.
    coordinator.score(last.prompt()).await?;
    let status = coordinator.status();
    check_work(scenario, &before, &status)?;
    coordinator.shutdown().await;

    let (story, fingerprint) = (lock(&cluster.0.story).clone(), &cluster.0.wire.fingerprint);
    let fingerprint = lock(fingerprint).finalize().into();
    let (alone, mut deviation) = (cluster.start_on(tiny_model(), 1, true).await?, 0.0f32);
    for (question, answer) in questions
        .iter()
        .zip(&answers)
        .chain([(&last, &last_answer)])
    {
        deviation = deviation.max(question.compare(answer, &alone).await?);
    }
    Ok(Report {
        story,
        answers,
        deviation,
        status,
        fingerprint,
    })
}

struct Question {
    length: u32,
    tokens: usize,
    delay: Duration,
}

impl Question {
    fn short(length: u32) -> Self {
        Self {
            length,
            tokens: 2,
            delay: Duration::ZERO,
        }
    }

    fn prompt(&self) -> Vec<u32> {
        (0..self.length)
            .map(|position| (position * 37 + 11) % 256)
            .collect()
    }

    async fn ask(&self, coordinator: &Coordinator) -> Verdict<Completion> {
        sleep(self.delay).await;
        let mut sampling = Sampling::default();
        sampling.seed = self.length.into();
        let mut request = Request::new(self.prompt())
            .max_tokens(self.tokens)
            .sampling(sampling);
        (request.logprobs, request.ignore_stop_tokens) = (Some(0), true);
        Ok(coordinator.generate(request).await?.complete().await?)
    }

    /// A token that was lost or doubled would change the log-probabilities of all that follow.
    async fn compare(&self, answer: &Completion, alone: &Coordinator) -> Verdict<f32> {
        if answer.tokens.len() != self.tokens {
            return Err(format!("{} tokens came, not {}", answer.tokens.len(), self.tokens).into());
        }
        let ids = self
            .prompt()
            .into_iter()
            .chain(answer.tokens.iter().map(|token| token.id));
        let expected = alone.score(ids.collect::<Vec<_>>()).await?.logprobs;
        let mut worst = 0.0f32;
        for (token, expected) in answer
            .tokens
            .iter()
            .zip(&expected[self.length as usize - 1..])
        {
            let difference = token.logprob.map(|found| (found - expected).abs());
            let wrong = || format!("one rank has a log-probability of {expected} for {token:?}");
            worst = worst.max(difference.filter(|&d| d <= ROUNDING).ok_or_else(wrong)?);
        }
        Ok(worst)
    }
}

fn losses(cluster: &Cluster, rank: usize) -> usize {
    let (events, name) = (lock(&cluster.0.events), rank.to_string());
    let lost = |event: &Event| matches!(event, Event::RankLost { rank, .. } if *rank == name);
    events.iter().filter(|(_, event)| lost(event)).count()
}

/// Silences a rank and sees it given up. The task heals it later.
async fn strike(cluster: &Cluster, coordinator: &Coordinator, blow: Incident) -> Verdict<Task> {
    let (rank, cluster) = (blow.rank, cluster.clone());
    blow.wait_for_tokens(coordinator).await;
    let victim = coordinator.status().ranks.swap_remove(rank);
    // Without shares, the planner is free to give a slow rank nothing.
    let has_share = cluster.scenario().ranks[rank]
        .share
        .is_some_and(|share| share > 0.0);
    // After another loss, the coordinator may be standing in for the victim's whole stage.
    let is_undisturbed = coordinator.status().failovers == 0;
    if has_share
        && is_undisturbed
        && (victim.shard_bytes + victim.backbone_bytes == 0 || victim.exchanges == 0)
    {
        return Err(format!("rank {rank} has a share, but no work: {victim:?}").into());
    }
    cluster.inject(rank, blow.fault);
    sleep(NOTICED_WITHIN).await;
    if losses(&cluster, rank) == 0 {
        return Err(format!("rank {rank} was not given up in {NOTICED_WITHIN:?}").into());
    }
    Ok(Task::spawn(async move {
        sleep(blow.duration / 4).await;
        cluster.heal(rank);
    }))
}

/// Troubles the coordinator itself. Requests may fail meanwhile, but not while it claims to answer.
async fn storm(cluster: &Cluster, coordinator: &Coordinator) -> Verdict<()> {
    let pauses = 1 + cluster.scenario().seed % 5;
    let weather = async {
        for _ in 0..pauses {
            cluster.pause_coordinator(Duration::from_secs(3)).await;
            sleep(Duration::from_secs(2)).await;
        }
        cluster.fail_reads(true);
        cluster.inject(1, Fault::Crash);
        sleep(NOTICED_WITHIN).await;
        cluster.heal(1);
        sleep(NOTICED_WITHIN).await;
        cluster.fail_reads(false);
    };
    let asking = async {
        loop {
            let failure = Question::short(5)
                .ask(coordinator)
                .await
                .err()
                .map(|cause| cause.to_string());
            if let Some(cause) =
                failure.filter(|_| coordinator.status().health != Health::Unavailable)
            {
                return format!("it claims to answer, but a request failed: {cause}");
            }
            sleep(Duration::from_millis(700)).await;
        }
    };
    tokio::select! {
        biased;
        () = weather => Ok(()),
        lie = asking => Err(lie.into()),
    }
}

/// Heals every rank, and waits until each is back or left out and the weights are at rest.
async fn recover(cluster: &Cluster, coordinator: &Coordinator) -> Verdict<Status> {
    (1..cluster.scenario().ranks.len()).for_each(|rank| cluster.heal(rank));
    let deadline = cluster.now() + RECOVERED_WITHIN;
    // A rank that crashed just now still looks present.
    sleep(NOTICED_WITHIN).await;
    while cluster.now() < deadline {
        let status = coordinator.status();
        let any = |state| status.ranks.iter().any(|rank| rank.state == state);
        let settled = matches!(lock(&cluster.0.events).last(), Some((_, Event::Settled)));
        let whole = status.health == Health::Healthy || any(RankState::LeftOut);
        if settled && whole && !any(RankState::Absent) {
            return Ok(status);
        }
        sleep(GLANCE).await;
    }
    Err(format!("it has not recovered: {:?}", coordinator.status()).into())
}

/// Between the two, a request was answered by a cluster at rest.
fn check_work(scenario: &Scenario, before: &Status, after: &Status) -> Verdict<()> {
    let held: u64 = after.ranks.iter().map(|rank| rank.shard_bytes).sum();
    let model = tiny_model().open()?.workload.total_bytes();
    if held != model || after.covered_exchanges != before.covered_exchanges {
        return Err(format!("the ranks do not hold the model's {model} bytes: {after:?}").into());
    }
    for (rank, (before, after)) in before.ranks.iter().zip(&after.ranks).enumerate() {
        let holds = before.shard_bytes > 0 && after.shard_bytes > 0;
        if scenario.is_remote(rank) && holds && after.exchanges == before.exchanges {
            return Err(format!("rank {rank} holds weights, but computes nothing").into());
        }
    }
    Ok(())
}
