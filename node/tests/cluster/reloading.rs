//! Changing the cluster file under a running job.

use partita::Health;

use crate::support::*;

#[tokio::test]
async fn ranks_are_added_removed_and_given_other_shares_during_an_answer() {
    let (site, settings) = (Site::new(), "split = 'layers'\ntimeout = 20");
    let (first, second) = (site.name("a"), site.name("b"));
    site.write(&[settings, HERE]);
    let coordinator = site.builder().start().await.unwrap();
    let answer = LongAnswer::begin(&coordinator).await;
    let reload = async |tables: &[&str]| {
        site.write(tables);
        coordinator.reload(site.cluster()).await
    };

    reload(&[settings, HERE, &site.process("a")]).await.unwrap();
    until_it_computes(&coordinator, &first).await;
    reload(&[settings, HERE, &site.process("b")]).await.unwrap();
    until_it_computes(&coordinator, &second).await;
    eventually("the first has gone", || {
        pid(&first).is_none() && named(&coordinator, &first).is_none()
    })
    .await;

    let process = pid(&second);
    let refusal = reload(&[settings, &format!("{HERE}threads = 2")]).await;
    assert_says(
        &refusal.unwrap_err().to_string(),
        "the coordinator's own rank",
    );
    let spare = site.process("b").replace("share = 1", "share = 0");
    reload(&[settings, HERE, &spare]).await.unwrap();
    eventually("it stands by", || {
        coordinator.status().health == Health::Healthy && rank(&coordinator, 1).shard_bytes == 0
    })
    .await;
    assert_eq!(pid(&second), process);
    answer.assert_undisturbed(4).await;
}

#[tokio::test]
async fn a_hangup_has_the_file_read_again_and_a_bad_one_changes_nothing() {
    let site = Site::new();
    site.write(&[HERE]);
    let mut server = site.spawn(&mut site.serve(), "log");
    let address = site.word_after("log", "listening on ").await;
    let status = || {
        let mut command = site.command(BINARY);
        json(
            &command
                .args(["status", "--json", "--server", &address])
                .output()
                .unwrap(),
        )
    };

    site.write(&[HERE, &site.process("a"), "treads = 1"]);
    signal(server.0.id(), "HUP");
    site.word_after("log", "did you mean `threads`?").await;
    assert_says(&site.read("log"), "the cluster stays as it is");
    assert_eq!(status()["ranks"].as_array().unwrap().len(), 1);

    site.write(&[HERE, &site.process("a")]);
    signal(server.0.id(), "HUP");
    site.word_after("log", &format!("rank {} holds", site.name("a")))
        .await;
    let status = status();
    let figures = [
        &status["ranks"][1]["round_trip_seconds"],
        &status["ranks"][1]["link_bytes_per_second"],
        &status["ranks"][1]["memory_bytes"],
        &status["prediction"]["decode_seconds"],
        &status["prediction"]["alone_decode_seconds"],
    ];
    assert!(figures.iter().all(|it| it.as_f64() > Some(0.0)), "{status}");

    // A started rank hands over its work too.
    signal(pid(&site.name("a")).unwrap(), "TERM");
    site.word_after("log", "has left").await;
    signal(server.0.id(), "TERM");
    assert!(server.ended().await);
}
