use std::collections::HashMap;

use super::*;

#[test]
fn an_existing_path_is_returned_as_it_is() {
    assert_eq!(
        resolve("src", false, &|_, _, _| {}).unwrap(),
        Path::new("src")
    );
}

#[test]
fn a_missing_path_is_not_a_name() {
    for text in [
        "",
        "model",
        "./a",
        "../a",
        "/a/b",
        "~/a",
        "a/b/",
        "a/b/c",
        "a/b.gguf",
        "C:\\a\\b",
        "a/..",
        "a/b?c",
        "src/model",
    ] {
        let problem = ModelName::parse(text).unwrap_err().to_string();
        assert!(
            problem.starts_with("there is no file or folder"),
            "{text}: {problem}"
        );
    }
}

#[test]
fn names_are_read_as_people_paste_them() {
    for text in [
        "a/b-3.1",
        " a/b-3.1\n",
        "hf://a/b-3.1",
        "https://huggingface.co/a/b-3.1/",
    ] {
        assert_eq!(ModelName::parse(text).unwrap().to_string(), "a/b-3.1");
    }
    assert_eq!(
        ModelName::parse("hf://src/model").unwrap().repo,
        "src/model"
    );
    assert_eq!(
        ModelName::parse("a/b:c.gguf")
            .unwrap()
            .quantisation
            .unwrap(),
        "c.gguf"
    );
}

#[test]
fn settings_follow_the_standard_variables() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "from-file\n").unwrap();
    let read = |pairs: &[(&str, &str)]| {
        let variables: HashMap<_, _> = pairs.iter().copied().collect();
        let variable = |name: &str| variables.get(name).map(Into::into);
        Settings::from_variables(variable, Some(home.path().into())).unwrap()
    };
    let plain = read(&[("HF_HOME", ""), ("HF_HUB_OFFLINE", "0")]);
    assert_eq!(plain.cache, home.path().join(".cache/huggingface/hub"));
    assert_eq!((plain.token, plain.offline), (None, false));
    assert_eq!(
        read(&[("XDG_CACHE_HOME", "/x")]).cache,
        Path::new("/x/huggingface/hub")
    );

    let moved = read(&[("HF_HOME", "~"), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!(moved.cache, home.path().join("hub"));
    assert_eq!(
        (moved.token.as_deref(), moved.offline),
        (Some("from-file"), true)
    );

    let explicit = read(&[
        ("HF_HOME", "~"),
        ("HF_HUB_CACHE", "/c"),
        ("HF_TOKEN", "typed"),
    ]);
    assert_eq!(
        (&*explicit.cache, explicit.token.as_deref()),
        (Path::new("/c"), Some("typed"))
    );
    assert_eq!(
        read(&[("HF_ENDPOINT", "http://mirror/")]).endpoint,
        "http://mirror"
    );
}

#[test]
fn the_proxy_of_the_scheme_comes_before_that_for_all() {
    let choose = |pairs: &[(&str, &str)]| {
        let variables: HashMap<_, _> = pairs.iter().copied().collect();
        proxy::choose("https://hub.example", |name| {
            variables.get(name).map(|it| it.to_string())
        })
    };
    let socks = ("ALL_PROXY", "socks5://socks.example:1080");
    let https = ("HTTPS_PROXY", "http://me:p%40ss@web.example:3128");
    let proxy = choose(&[socks, https, ("NO_PROXY", "other, near.example")])
        .unwrap()
        .unwrap();
    assert_eq!((proxy.host(), proxy.port()), ("web.example", 3128));
    assert_eq!(proxy.password(), Some("p@ss"));
    assert!(proxy.is_no_proxy(&"https://cdn.near.example/".parse().unwrap()));
    assert!(!proxy.is_no_proxy(&"https://hub.example/".parse().unwrap()));
    assert_eq!(choose(&[socks]).unwrap().unwrap().host(), "socks.example");
    assert!(choose(&[]).unwrap().is_none());
    let problem = HubError::from(choose(&[("https_proxy", "ftp://x")]).unwrap_err());
    assert!(problem.to_string().starts_with("https_proxy is not"));
}
