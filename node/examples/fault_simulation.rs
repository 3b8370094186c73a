//! A rank is killed in the middle of an answer, as a test of your own would have it.
//!
//! ```sh
//! cargo run --example fault_simulation --features simulation
//! ```

use std::time::Duration;

use futures::StreamExt;
use partita::{
    Health, Request,
    simulation::{Cluster, Failure, Fault, Scenario},
    testing::tiny_model,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut scenario = Scenario::new(3);
    scenario.network.loss = 0.02;
    scenario.run(survives_a_crash)??;
    Ok(survives_what_seeds_bring()?)
}

async fn survives_a_crash(cluster: Cluster) -> partita::Result<()> {
    let coordinator = cluster.start(tiny_model()).await?;
    let mut request = Request::new("Once upon a time").max_tokens(20);
    request.ignore_stop_tokens = true;
    let mut answer = coordinator.generate(request).await?;

    let beginning = answer.by_ref().take(5).count().await;
    cluster.inject(2, Fault::Crash);
    let rest = answer.complete().await?;
    assert_eq!(beginning + rest.tokens.len(), 20);
    assert_eq!(coordinator.status().health, Health::Degraded);

    cluster.heal(2);
    // This is simulated time, which passes in a moment.
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert_eq!(coordinator.status().health, Health::Healthy);

    for (time, event) in cluster.events() {
        println!("{:6.2} s  {event}", time.as_secs_f64());
    }
    Ok(())
}

fn survives_what_seeds_bring() -> Result<(), Failure> {
    for seed in 0..3 {
        let report = Scenario::from_seed(seed).check()?;
        println!("\nseed {seed}\n{}", report.story.join("\n"));
    }
    Ok(())
}
