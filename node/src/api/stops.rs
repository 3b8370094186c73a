//! Ending an answer at a stop string, however its tokens cut it.

use std::{mem::take, ops::Range};

use crate::{Error, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub(super) struct Stops {
    stops: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
    /// Where `held` spells control tokens that the answer's text leaves out.
    hidden: Vec<Range<usize>>,
    keep_special_tokens: bool,
    /// The index of the stop string that has been found.
    found: Option<usize>,
}

impl Stops {
    pub(super) fn new(stops: Vec<String>, keep_special_tokens: bool) -> Result<Self> {
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Error::Request(format!(
                "a request has up to {MAX_STOPS} stop strings, of up to {MAX_STOP_BYTES} bytes each"
            )));
        }
        Ok(Self {
            stops,
            held: String::new(),
            hidden: Vec::new(),
            keep_special_tokens,
            found: None,
        })
    }

    pub(super) fn found(&self) -> Option<usize> {
        self.found
    }

    /// Takes more text, and gives what is now certain to come before any stop string.
    pub(super) fn push(&mut self, text: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let stops = (0..).zip(&self.stops).filter(|(_, stop)| !stop.is_empty());
        let matches = stops.filter_map(|(index, stop)| Some((self.held.find(stop)?, index)));
        if let Some((start, index)) = matches.min() {
            self.found = Some(index);
            self.held.truncate(start);
            return self.flush();
        }
        let may_begin_stop =
            |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.held[at..]));
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        self.release(starts.find(may_begin_stop).unwrap_or(self.held.len()))
    }

    /// Takes a control token. Only a stop string that holds its whole name can match it, so that
    /// `end` does not stop an answer at `<|end|>`.
    pub(super) fn push_control_token(&mut self, name: &str) -> String {
        if self.stops.iter().any(|stop| stop.contains(name)) {
            if !self.keep_special_tokens {
                let start = self.held.len();
                self.hidden.push(start..start + name.len());
            }
            self.push(name)
        } else if self.keep_special_tokens {
            self.flush() + name
        } else {
            String::new()
        }
    }

    /// Gives all that is held back.
    pub(super) fn flush(&mut self) -> String {
        self.release(self.held.len())
    }

    fn release(&mut self, bytes: usize) -> String {
        let shown = |at: &usize| !self.hidden.iter().any(|range| range.contains(at));
        let characters = self.held[..bytes].char_indices();
        let text = characters.filter(|(at, _)| shown(at)).map(|(_, c)| c);
        let text = text.collect();
        self.held.drain(..bytes);
        self.hidden = take(&mut self.hidden)
            .into_iter()
            .filter(|range| range.end > bytes)
            .map(|range| range.start.saturating_sub(bytes)..range.end - bytes)
            .collect();
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stops(stops: &[&str], keep_special_tokens: bool) -> Stops {
        let stops = stops.iter().map(|&stop| stop.into()).collect();
        Stops::new(stops, keep_special_tokens).unwrap()
    }

    #[test]
    fn a_stop_is_found_across_tokens_and_a_false_start_is_released() {
        let mut stops = stops(&["", "énd"], false);
        assert_eq!(stops.push("the é"), "the ");
        assert_eq!(stops.push("té é"), "été ");
        assert_eq!(stops.flush(), "é");
        assert_eq!((stops.push("én"), stops.found()), ("".into(), None));
        assert_eq!((stops.push("d more"), stops.found()), ("".into(), Some(1)));
        assert_eq!(stops.flush(), "");
    }

    #[test]
    fn a_stop_may_hold_a_control_token_that_the_text_leaves_out() {
        let mut stops = stops(&["<|sep|>\n"], false);
        assert_eq!(stops.push_control_token("<|sep|>"), "");
        assert_eq!(stops.push("a"), "a");
        assert_eq!(stops.push_control_token("<|other|>"), "");
        assert_eq!(stops.push_control_token("<|sep|>"), "");
        assert_eq!((stops.push("\nb"), stops.found()), ("".into(), Some(0)));
    }

    #[test]
    fn a_part_of_a_control_tokens_name_is_no_stop() {
        let mut stops = stops(&["end"], true);
        assert_eq!(stops.push("e"), "");
        assert_eq!(stops.push_control_token("<|end|>"), "e<|end|>");
        assert_eq!(stops.found(), None);
    }
}
