//! Ending an answer at a stop string, however its tokens cut it.

use crate::{Error, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub(super) struct Stops {
    stops: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
}

impl Stops {
    pub(super) fn new(mut stops: Vec<String>) -> Result<Self> {
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Error::Request(format!(
                "a request has up to {MAX_STOPS} stop strings, of up to {MAX_STOP_BYTES} bytes each"
            )));
        }
        Ok(Self {
            stops,
            held: String::new(),
        })
    }

    /// The text that is now certain, and whether a stop string follows it. `last` holds none back.
    pub(super) fn push(&mut self, text: &str, last: bool) -> (String, bool) {
        self.held.push_str(text);
        let stop = self
            .stops
            .iter()
            .filter_map(|stop| self.held.find(stop))
            .min();
        let may_begin_stop =
            |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.held[at..]));
        let doubt = self
            .held
            .char_indices()
            .map(|(at, _)| at)
            .find(may_begin_stop);
        let certain = stop.or(doubt.filter(|_| !last)).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), stop.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_is_found_across_tokens_and_a_false_start_is_released() {
        let mut stops = Stops::new(vec!["énd".into(), "".into()]).unwrap();
        assert_eq!(stops.push("the é", false), ("the ".into(), false));
        assert_eq!(stops.push("té é", false), ("été ".into(), false));
        assert_eq!(stops.push("n", false), ("".into(), false));
        assert_eq!(stops.push("d more", false), ("".into(), true));
        assert_eq!(
            Stops::new(vec!["end".into()]).unwrap().push("ten", true),
            ("ten".into(), false)
        );
    }
}
