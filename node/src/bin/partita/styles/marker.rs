//! Finding markers in text that is still arriving.
//!
//! A marker is literal text, but for two things: white space within it or before it stands for any
//! white space or none, and `*` for an id. White space at its end is only
//! written, never read.

/// The longest white space, and the longest id. Without a bound a weak model that is held to a
/// grammar could fill the context with them.
pub(crate) const MAX_GAP: usize = 40;

/// The text so far cannot tell what comes next.
pub(super) struct NeedMore;

pub(super) type Step<T = ()> = Result<T, NeedMore>;

/// The text that has not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub rest: &'a str,
    /// Whether no more will come.
    pub last: bool,
}

impl Input<'_> {
    pub(super) fn peek(&self) -> Step<char> {
        self.rest.chars().next().ok_or(NeedMore)
    }

    pub(super) fn character(&mut self) -> Step<char> {
        let next = self.peek()?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    pub(super) fn skip_gap(&mut self) {
        self.rest = &self.rest[run(self.rest.as_bytes(), is_space)..];
    }

    pub(super) fn skip_line_break(&mut self) {
        self.rest = self.rest.strip_prefix('\n').unwrap_or(self.rest);
    }

    /// Reads the longest of these markers that comes next, and says which it was.
    pub(super) fn take(&mut self, markers: &[&'static str]) -> Step<Option<&'static str>> {
        let mut longest = None;
        for &marker in markers {
            match length_of(marker, self.rest.as_bytes()) {
                Err(NeedMore) if !self.last => return Err(NeedMore),
                Ok(Some(length)) => longest = longest.max(Some((length, marker))),
                _ => {}
            }
        }
        Ok(longest.map(|(length, marker)| {
            self.rest = &self.rest[length..];
            marker
        }))
    }

    /// As [`take`](Self::take), with any white space before a marker that is not empty.
    pub(super) fn take_after_gap(
        &mut self,
        markers: &[&'static str],
    ) -> Step<Option<&'static str>> {
        let mut ahead = *self;
        ahead.skip_gap();
        let marker = ahead.take(markers)?;
        if marker.is_some_and(|marker| !marker.is_empty()) {
            *self = ahead;
        }
        Ok(marker)
    }

    /// Whether one of these markers comes next, after any white space. Reads nothing.
    pub(super) fn sees(mut self, markers: &[&'static str]) -> Step<bool> {
        Ok(self.take_after_gap(markers)?.is_some())
    }
}

/// How much of the start of `text` is this marker, if it is.
fn length_of(marker: &str, text: &[u8]) -> Step<Option<usize>> {
    let mut at = 0;
    for wanted in marker.trim_end().bytes() {
        let length = match wanted {
            b' ' | b'\n' => run(&text[at..], is_space),
            b'*' => run(&text[at..], is_in_id),
            _ if *text.get(at).ok_or(NeedMore)? == wanted => 1,
            _ => return Ok(None),
        };
        at += length;
    }
    Ok(Some(at))
}

fn run(text: &[u8], belongs: fn(&u8) -> bool) -> usize {
    let bounded = text.iter().take(MAX_GAP);
    bounded.take_while(|byte| belongs(byte)).count()
}

fn is_in_id(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-".contains(byte)
}

fn is_space(byte: &u8) -> bool {
    b" \n\r\t".contains(byte)
}
