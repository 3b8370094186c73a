//! What is known of a model before its weights are downloaded.

use super::{server::Fault, *};

fn tiny(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/fixtures/tiny/qwen3_moe")
        .join(file)
}

/// A hub with a tiny model, in whose files `from` is replaced by `to`.
fn hub_with(files: &[&str], from: &str, to: &str) -> Hub {
    let hub = Hub::with(&[]);
    for file in files {
        let mut bytes = fs::read(tiny(file)).unwrap();
        let at = bytes
            .windows(from.len())
            .position(|it| it == from.as_bytes());
        at.inspect(|&at| bytes[at..][..to.len()].copy_from_slice(to.as_bytes()));
        hub.server.state().files.insert(file.to_string(), bytes);
    }
    hub
}

fn ask<T>(hub: &Hub, on_hub: impl FnOnce(&Remote) -> Result<T>) -> Result<T> {
    let name = &ModelName::parse("own/model")?;
    let request = Request {
        name,
        config_only: false,
    };
    find_named(
        &request,
        &hub.settings,
        |_| panic!("nothing is cached"),
        on_hub,
    )
}

const CONTAINERS: [&[&str]; 2] = [&["config.json", "model.safetensors"], &["model.gguf"]];

#[test]
fn an_unsupported_model_is_refused_before_its_weights_arrive() {
    for files in CONTAINERS {
        let hub = hub_with(
            files,
            if files.len() == 1 {
                "qwen3moe"
            } else {
                "qwen3_moe"
            },
            "other",
        );
        let problem = ask(&hub, |remote| fetch_supported(remote, &|_, _, _| {})).unwrap_err();
        assert!(
            problem.to_string().contains("Partita supports only"),
            "{problem}"
        );
        // One request: the config, or the first range of the GGUF file.
        assert_eq!(hub.downloads(), files[..1]);
    }
}

#[test]
fn an_outline_has_the_sizes_of_the_model() {
    let (options, sizes) = (OpenOptions::default(), |model: Model| {
        let workload = partita_engine::Workload::of_model(model.clone().into());
        (
            workload.total_bytes(),
            model.page_bytes(),
            model.vocabulary(),
        )
    });
    for files in CONTAINERS {
        let hub = hub_with(files, "-", "-");
        hub.server.state().faults.push_back(Fault::HangUpAfter(100));
        let outline = ask(&hub, |remote| remote.outline(&options)).unwrap();
        assert_eq!(
            sizes(outline),
            sizes(Model::open(&tiny(files[0]), &options).unwrap())
        );
        assert!(hub.downloads().iter().all(|name| name == files[0]));
        ask(&hub, |remote| fetch_supported(remote, &|_, _, _| {})).unwrap();
    }
}
