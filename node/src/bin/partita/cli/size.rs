//! Sizes in flags.

use bytesize::ByteSize;

/// As in a cluster file, a small bare number is refused: nobody means so few bytes.
pub(super) fn size(text: &str) -> Result<ByteSize, String> {
    match text.parse() {
        Ok(ByteSize(1..1000)) if text.parse::<f64>().is_ok() => {
            Err(format!("give the unit, as in {text}GiB"))
        }
        parsed => parsed,
    }
}
