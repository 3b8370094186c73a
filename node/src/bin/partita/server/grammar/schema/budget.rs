//! The limits on a request's schemas. docs/tools.md lists them.

use llguidance::{derivre::RegexBuilder, regex_to_lark};

use super::Result;

/// Subschemas, properties and enum values in a request, once `allOf` and the like are multiplied
/// out. 500 large tools have about 30,000.
const MAX_PARTS: usize = 200_000;
/// A name or a constant counts as one more part for each so many bytes.
const BYTES_PER_PART: usize = 32;
/// Levels in one definition.
const MAX_DEPTH: usize = 100;
/// Levels in all of a schema's definitions, which bounds llguidance's recursion along `$ref`s.
pub(in crate::server::grammar) const MAX_LEVELS: usize = 4096;
/// Properties of an object, branches of a union or members of a tuple. Their cost is quadratic.
pub(super) const MAX_WIDTH: usize = 1024;
/// Schemas that apply to one value.
pub(super) const MAX_CONJUNCTS: usize = 256;
/// A length or a number of items. No answer is longer.
pub(super) const MAX_COUNT: u64 = 1 << 24;

/// zod's longest, for an IPv6 address, has about 700.
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_PATTERN_BYTES_IN_ALL: usize = 512 << 10;
/// Folding the case of a wide class takes milliseconds.
const CASE_FOLDING_FACTOR: usize = 64;
/// Half of what llguidance spends on a grammar's lexer, in its units.
const MAX_PATTERN_COST: u64 = 500_000;

/// What one request's schemas have used so far.
#[derive(Default)]
pub(in crate::server::grammar) struct Budget {
    parts: usize,
    pattern_bytes: usize,
    patterns: RegexBuilder,
}

impl Budget {
    pub(in crate::server::grammar) fn spend(&mut self, parts: usize) -> Result<()> {
        self.parts = self.parts.saturating_add(parts);
        match self.parts <= MAX_PARTS {
            true => Ok(()),
            false => Err(format!(
                "the schemas have over {MAX_PARTS} parts, once allOf, anyOf and $ref are multiplied out"
            )),
        }
    }

    pub(in crate::server::grammar) fn spend_on_text(&mut self, text: &str) -> Result<()> {
        self.spend(1 + text.len() / BYTES_PER_PART)
    }

    /// Checks that llguidance can take this pattern, and parse it so many times.
    pub(super) fn admit_pattern(&mut self, pattern: &str, copies: usize) -> Result<()> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(format!("a pattern has over {MAX_PATTERN_BYTES} bytes"));
        }
        let factor = match folds_case(pattern) {
            true => CASE_FOLDING_FACTOR,
            false => 1,
        };
        self.pattern_bytes += pattern.len() * factor * copies;
        if self.pattern_bytes > MAX_PATTERN_BYTES_IN_ALL {
            return Err(format!(
                "the patterns have over {MAX_PATTERN_BYTES_IN_ALL} bytes in all"
            ));
        }
        self.check_pattern_cost()?;
        if let Err(cause) = (self.patterns).mk_regex_for_serach(&regex_to_lark(pattern, "dw")) {
            let cause = cause.to_string();
            let reason = cause.lines().last().unwrap_or_default();
            return Err(format!("the pattern {pattern}: {reason}"));
        }
        self.check_pattern_cost()
    }

    fn check_pattern_cost(&self) -> Result<()> {
        match self.patterns.exprset().cost() <= MAX_PATTERN_COST {
            true => Ok(()),
            false => Err("the patterns are too complex".into()),
        }
    }
}

pub(super) fn check_depth(depth: usize) -> Result<()> {
    match depth <= MAX_DEPTH {
        true => Ok(()),
        false => Err(format!("a schema nests over {MAX_DEPTH} deep")),
    }
}

fn folds_case(pattern: &str) -> bool {
    pattern.split("(?").skip(1).any(|group| {
        let mut flags = group.chars().take_while(char::is_ascii_alphabetic);
        flags.any(|flag| flag == 'i')
    })
}
