use std::{sync::Mutex, thread};

use super::{server::Fault, *};

const WEIGHTS: &str = "model.safetensors";

fn failing(faults: impl IntoIterator<Item = Fault>) -> Hub {
    let hub = Hub::with(&["config.json", WEIGHTS]);
    hub.server.state().faults.extend(faults);
    hub
}

/// Fetches the model, checks its weights, and gives the byte that each request for them began at.
fn starts(hub: &Hub) -> Vec<usize> {
    let folder = hub.fetch("own/model").unwrap();
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), content(WEIGHTS));
    let requests = std::mem::take(&mut hub.server.state().requests);
    requests
        .iter()
        .filter(|(path, _)| path.ends_with(WEIGHTS))
        .map(|(_, start)| *start)
        .collect()
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gains() {
    let hub = failing([Fault::HangUpAfter(10); 6]);
    assert_eq!(starts(&hub), [0, 10, 20, 30, 40, 50, 60]);
}

#[test]
fn a_silent_or_busy_server_is_asked_again() {
    let mut hub = failing([Fault::Stall, Fault::Status(503)]);
    hub.settings.timeout = Duration::from_secs(1);
    assert_eq!(starts(&hub), [0, 0, 0]);
}

#[test]
fn a_server_without_ranges_starts_again() {
    assert_eq!(
        starts(&failing([Fault::HangUpAfter(10), Fault::IgnoreRange])),
        [0, 10]
    );
}

#[test]
fn the_next_run_completes_a_download_that_was_given_up() {
    let mut hub = failing(
        [Fault::HangUpAfter(10)]
            .into_iter()
            .chain([Fault::Status(500); 4]),
    );
    assert!(hub.problem("own/model").contains("500"));
    hub.downloads();

    hub.settings.offline = true;
    assert!(hub.problem("own/model").contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.server.state().requests, []);

    hub.settings.offline = false;
    assert_eq!(starts(&hub), [10]);
}

#[test]
fn a_damaged_file_never_enters_the_cache() {
    for (fault, expected) in [(Fault::FlipByte, "checksum"), (Fault::AddByte, "longer")] {
        let hub = failing([fault]);
        assert!(hub.problem("own/model").contains(expected));
        assert!(!hub.blob(WEIGHTS).exists());
        assert_eq!(starts(&hub), [0, 0]);
    }
}

#[test]
fn a_file_that_was_cut_short_in_the_cache_is_fetched_again() {
    let hub = failing([]);
    starts(&hub);
    fs::write(hub.blob(WEIGHTS), "short").unwrap();
    assert_eq!(starts(&hub), [0]);
}

#[test]
fn fetches_at_the_same_time_share_one_download() {
    let hub = failing([Fault::HangUpAfter(10)]);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| hub.fetch("own/model").unwrap());
        }
    });
    assert_eq!(starts(&hub), [0, 10]);
}

#[test]
fn a_private_model_needs_the_token() {
    let mut hub = failing([]);
    assert!(hub.problem("own/other").contains("404"));
    hub.server.state().token = Some("secret");
    assert!(hub.problem("own/model").contains("HF_TOKEN"));
    hub.settings.token = Some("secret".into());
    assert_eq!(starts(&hub), [0]);
}

#[test]
fn progress_runs_from_nothing_to_all() {
    let seen = Mutex::new(Vec::new());
    let note = |name: &str, done, total| {
        seen.lock()
            .unwrap()
            .extend((name == WEIGHTS).then_some((done, total)));
    };
    failing([Fault::HangUpAfter(10)])
        .fetch_with("own/model", false, &note)
        .unwrap();
    let (seen, size) = (seen.into_inner().unwrap(), content(WEIGHTS).len() as u64);
    assert!(seen.is_sorted() && seen.contains(&(10, size)), "{seen:?}");
    assert_eq!((seen[0], seen[seen.len() - 1]), ((0, size), (size, size)));
}
