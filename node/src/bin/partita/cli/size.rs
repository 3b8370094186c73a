//! Sizes in flags.

use bytesize::ByteSize;

/// As in a cluster file, a small bare number is refused: nobody means so few bytes.
pub(super) fn size(text: &str) -> Result<ByteSize, String> {
    match text.parse::<f64>() {
        Ok(bare) if bare > 0.0 && bare < 1000.0 => Err(format!("give the unit, as in {text}GiB")),
        _ => text.parse(),
    }
}
