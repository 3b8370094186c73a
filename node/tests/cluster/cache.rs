//! Ranks keep their weights on disk.

use std::{fs, path::PathBuf};

use crate::support::*;

/// Scores over one child with these `settings`. Gives the bytes that it was sent, those that it
/// holds, and the log.
fn start(site: &Site, settings: &str, share: u32) -> (u64, u64, String) {
    site.write(&[
        &format!("[[rank]]\nshare = {share}"),
        &(site.process("a") + settings),
    ]);
    let output = site.run(&SCORE);
    let child = &assert_scored_together(&output, 2)["ranks"][1];
    (
        child["shipped_bytes"].as_u64().unwrap(),
        child["shard_bytes"].as_u64().unwrap(),
        log(&output),
    )
}

/// Each entry's size and path, the largest first.
fn entries(site: &Site) -> Vec<(u64, PathBuf)> {
    let files = fs::read_dir(site.path("cache/weights"))
        .unwrap()
        .map(Result::unwrap);
    let files = files.filter(|file| file.file_name().len() == 64);
    let mut entries: Vec<_> = files
        .map(|f| (f.metadata().unwrap().len(), f.path()))
        .collect();
    entries.sort_by(|a, b| b.cmp(a));
    entries
}

#[test]
fn a_second_start_ships_nothing_and_a_damaged_entry_is_fetched_again() {
    let site = Site::new();
    let (shipped, held, _) = start(&site, "", 1);
    assert_eq!(shipped, held);
    assert_eq!(start(&site, "", 1), (0, held, String::new()));

    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[1000] ^= 1,
        |bytes| bytes.truncate(1000),
        |bytes| bytes[14] = b'2',
    ];
    for damage in damages {
        let (size, path) = &entries(&site)[0];
        let mut bytes = fs::read(path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        let (shipped, _, log) = start(&site, "", 1);
        assert_eq!(shipped, size - 16);
        assert_says(&log, "fetched again");
    }
    assert_eq!(start(&site, "", 1).0, 0);
}

#[test]
fn a_small_cache_keeps_what_fits_and_gives_way_to_newer_weights() {
    let (site, small) = (Site::new(), "cache_size = '128 KiB'");
    let within_limit = || entries(&site).iter().map(|entry| entry.0).sum::<u64>() <= 128 << 10;
    let (_, held, log) = start(&site, small, 1);
    assert_eq!(log.matches("it is full").count(), 1, "{log}");
    assert!(within_limit());
    assert!((1..held).contains(&start(&site, small, 1).0));

    fs::write(site.path("cache/weights/notes.txt"), "not the cache's").unwrap();
    assert!(start(&site, small, 3).0 > 0);
    assert_eq!(start(&site, small, 3).0, 0);
    assert!(within_limit() && site.path("cache/weights/notes.txt").exists());
}

#[test]
fn an_unwritable_cache_only_warns() {
    let site = Site::new();
    let (shipped, held, log) = start(&site, "cache = 'cluster.toml/under-a-file'", 1);
    assert_eq!(shipped, held);
    assert_says(
        &log,
        &format!("[{}] weights will be sent again", site.name("a")),
    );
}

#[test]
fn processes_share_a_cache() {
    let site = Site::new();
    site.write(&[&site.process("a"), &site.process("b")]);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_scored_together(&site.run(&SCORE), 2));
        }
    });
    let ranks = &assert_scored_together(&site.run(&SCORE), 2)["ranks"];
    assert_eq!(
        [&ranks[0]["shipped_bytes"], &ranks[1]["shipped_bytes"]],
        [0, 0]
    );
}
