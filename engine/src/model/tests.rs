use std::path::{Path, PathBuf};

use super::*;

fn tiny() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny")
}

#[test]
fn every_tiny_checkpoint_opens() {
    for folder in tiny().read_dir().unwrap() {
        for random_weights in [false, true] {
            let options = OpenOptions { random_weights, quantize: None };
            let model = Model::open(&folder.as_ref().unwrap().path(), &options).unwrap();
            assert_eq!((model.vocabulary(), model.stop_tokens()), (96, &[2][..]));
            for (layer, _) in model.layers() {
                for linear in layer.experts().iter().flat_map(|expert| expert.linears()) {
                    assert!(linear.weight.to_values().unwrap().iter().all(|x| x.abs() < 9.0));
                }
            }
        }
    }
}
