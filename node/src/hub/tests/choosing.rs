use super::*;

const GGUFS: [&str; 9] = [
    "config.json",
    "m-BF16.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "Q8_0/m q.q8_0-00001-of-00002.gguf",
    "Q8_0/m q.q8_0-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "small-Q2_K.gguf",
    "large-Q2_K.gguf",
];

fn sharded() -> Hub {
    let hub = Hub::with(&[
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "a.safetensors",
        "b.safetensors",
        "consolidated.safetensors",
        "README.md",
    ]);
    hub.put(
        INDEX,
        r#"{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}"#,
    );
    hub
}

#[test]
fn only_what_the_model_needs_is_fetched() {
    let hub = sharded();
    hub.fetch_with("own/model", true, &|_, _, _| {}).unwrap();
    assert_eq!(hub.downloads(), ["config.json"]);

    let folder = hub.fetch("own/model").unwrap();
    let rest = [
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        INDEX,
    ];
    assert_eq!(
        hub.downloads(),
        [&rest[..], &["a.safetensors", "b.safetensors"]].concat()
    );
    let commit = hub.server.state().commit();
    assert_eq!(folder, hub.repository().join("snapshots").join(&commit));
    assert_eq!(
        fs::read_to_string(hub.repository().join("refs/main")).unwrap(),
        commit
    );
    assert_eq!(
        fs::read(folder.join("b.safetensors")).unwrap(),
        content("b.safetensors")
    );
    assert!(hub.blob("b.safetensors").is_file());
}

#[test]
fn a_cached_model_makes_no_request_even_without_its_listing() {
    let hub = sharded();
    let folder = hub.fetch("own/model").unwrap();
    hub.downloads();
    assert_eq!(hub.fetch("own/model").unwrap(), folder);
    fs::remove_dir_all(hub.repository().join("trees")).unwrap();
    assert_eq!(hub.fetch("own/model").unwrap(), folder);
    assert_eq!(hub.server.state().requests, []);

    for lost in ["b.safetensors", "tokenizer.json"] {
        let _ = fs::remove_dir_all(hub.repository().join("trees"));
        fs::remove_file(folder.join(lost).canonicalize().unwrap()).unwrap();
        hub.fetch("own/model").unwrap();
        assert_eq!(fs::read(folder.join(lost)).unwrap(), content(lost));
    }
}

#[test]
fn a_quantisation_picks_its_files() {
    let hub = Hub::with(&GGUFS);
    for (asked, file) in [
        ("q4_k_m", 2),
        ("UD-Q4_K_M", 3),
        ("Q8_0", 4),
        ("small-Q2_K.gguf", 7),
    ] {
        let path = hub.fetch(&format!("own/model:{asked}")).unwrap();
        assert!(path.ends_with(GGUFS[file]), "{asked}: {path:?}");
        assert_eq!(fs::read(path).unwrap(), content(GGUFS[file]));
        assert_eq!(hub.downloads().len(), if asked == "Q8_0" { 2 } else { 1 });
    }
    assert!(
        Hub::with(&["one.gguf"])
            .fetch("own/model")
            .unwrap()
            .ends_with("one.gguf")
    );
}

#[test]
fn a_wrong_choice_lists_the_right_ones() {
    let hub = Hub::with(&GGUFS);
    for model in ["own/model", "own/model:F16"] {
        assert!(
            hub.problem(model)
                .ends_with("from BF16, Q2_K, Q4_K_M, Q8_0, UD-Q4_K_M")
        );
    }
    assert!(
        hub.problem("own/model:Q2_K")
            .ends_with("large-Q2_K.gguf, small-Q2_K.gguf")
    );
    assert_eq!(hub.downloads(), [""; 0]);
    assert!(sharded().problem("own/model:Q4_0").contains("no GGUF file"));
    assert!(
        Hub::with(&["pytorch_model.bin"])
            .problem("own/model")
            .contains("neither")
    );
}

#[test]
fn a_new_commit_keeps_what_the_old_one_brought() {
    let hub = Hub::with(&GGUFS);
    hub.fetch("own/model:Q4_K_M").unwrap();
    hub.put("README.md", "news");
    hub.fetch("own/model:BF16").unwrap();
    hub.downloads();
    hub.fetch("own/model:Q4_K_M").unwrap();
    assert_eq!(hub.server.state().requests, []);
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let hub = Hub::with(&["config.json", "../../../up.gguf", "../../../up.safetensors"]);
    assert!(hub.problem("own/model:up").contains("no GGUF file"));
    hub.put(INDEX, r#"{"weight_map": {"x": "../../../up.safetensors"}}"#);
    assert!(hub.problem("own/model").contains("outside it"));
    assert_eq!(hub.downloads(), ["config.json", INDEX]);
}
