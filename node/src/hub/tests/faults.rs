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

#[test]
fn a_busy_server_is_given_the_time_that_it_asks_for() {
    let began = std::time::Instant::now();
    assert_eq!(starts(&failing([Fault::Busy(1)])), [0, 0]);
    assert!(began.elapsed() >= Duration::from_secs(1));
    let problem = failing([Fault::Busy(86_400)]).problem("own/model");
    assert!(problem.contains("wait 86400 s"), "{problem}");
}

#[test]
fn an_expired_token_does_not_keep_a_public_model_out() {
    let mut hub = failing([]);
    hub.settings.token = Some("expired".into());
    assert_eq!(starts(&hub), [0]);
}

#[test]
fn a_large_file_is_asked_for_in_ranges() {
    let (hub, large) = (failing([]), WEIGHTS.repeat(9000));
    hub.put(WEIGHTS, &large);
    let folder = hub.fetch("own/model").unwrap();
    assert!(fs::read_to_string(folder.join(WEIGHTS)).unwrap() == large);
    assert_eq!(hub.downloads(), ["config.json", WEIGHTS, WEIGHTS, WEIGHTS]);
}

#[test]
#[cfg(unix)]
fn two_writers_that_both_hold_the_lock_leave_a_whole_file() {
    let hub = failing([Fault::HangUpAfter(10)]);
    let second = std::sync::Once::new();
    let overtake = |name: &str, done, _| {
        if name == WEIGHTS && done == 10 {
            second.call_once(|| {
                // With its file gone, the lock keeps nobody out.
                fs::remove_dir_all(hub.settings.cache.join(".locks")).unwrap();
                hub.fetch("own/model").unwrap();
            });
        }
    };
    hub.fetch_with("own/model", false, &overtake).unwrap();
    assert_eq!(starts(&hub), [0, 10, 10]);
}
