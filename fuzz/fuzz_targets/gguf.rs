//! Any bytes as the header of a GGUF file give a model and a tokenizer, or errors.

#![no_main]

use std::{fs, sync::LazyLock};

use partita_engine::{Chat, Message, Model, OpenOptions, Tokenizer};
use tempfile::NamedTempFile;

/// Zeros follow the input, so that it need not hold the weights which it describes.
const FILE_BYTES: u64 = 1 << 20;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FILE.path(), bytes).unwrap();
    if bytes.len().is_multiple_of(2) {
        FILE.as_file().set_len(FILE_BYTES).unwrap();
    }
    let _ = Model::open(FILE.path(), &OpenOptions::default());
    if let Ok(Some(tokenizer)) = Tokenizer::open(FILE.path()) {
        tokenizer.decode(&tokenizer.encode("Hi é 12\n").unwrap_or_default());
        let _ = tokenizer.encode_chat(&Chat::new([Message::user("Hi")]));
    }
});
