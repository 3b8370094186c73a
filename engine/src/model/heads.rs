//! Which heads of a mixer go to which member of a group.

use std::ops::Range;

use crate::error::{Result, ensure};

/// Its multiples spread more evenly over the unit interval than any other number's.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

/// One member's share of the heads, as an interval within 0 to 1.
pub(super) struct HeadShare {
    start: f64,
    end: f64,
}

impl HeadShare {
    pub(super) fn new(shares: &[f64], member: usize) -> Result<Self> {
        let before = |member: usize| shares[..member].iter().sum::<f64>();
        let (members, total) = (shares.len(), before(shares.len()));
        ensure(
            shares.iter().all(|&share| share > 0.0) && total.is_finite(),
            format_args!("shares of heads must be positive and finite: {shares:?}"),
        )?;
        ensure(
            member < members,
            format_args!("a group of {members} has no member {member}"),
        )?;
        Ok(Self {
            start: before(member) / total,
            end: before(member + 1) / total,
        })
    }

    /// The member's run of a mixer's `units`, which may be empty.
    ///
    /// Each layer rounds at another threshold, so that over the layers every member gets its share.
    pub(super) fn units(&self, units: usize, layer: usize) -> Range<usize> {
        let threshold = (0.5 + layer as f64 * GOLDEN_RATIO).fract();
        let round = |part: f64| units.min((part * units as f64 + threshold) as usize);
        round(self.start)..round(self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_each_layer_once_and_follow_the_shares_over_the_layers() {
        const LAYERS: usize = 48;
        let shares = [1.0, 2.5, 0.2, 4.0, 1.0, 1.0, 0.3];
        for units in [1, 2, 5, 16, 64] {
            let mut held = [0; 7];
            for layer in 0..LAYERS {
                let mut end = 0;
                for (member, held) in held.iter_mut().enumerate() {
                    let run = HeadShare::new(&shares, member).unwrap().units(units, layer);
                    assert_eq!(run.start, end);
                    (end, *held) = (run.end, *held + run.len());
                }
                assert_eq!(end, units);
            }
            for (held, share) in held.into_iter().zip(shares) {
                let fair = share / 10.0 * (units * LAYERS) as f64;
                assert!((held as f64 - fair).abs() < 2.0, "{held} for {fair}");
            }
        }
    }

    #[test]
    fn equal_shares_that_divide_the_units_never_vary() {
        let middle = HeadShare::new(&[0.1; 3], 1).unwrap();
        assert!((0..crate::limits::MAX_LAYERS).all(|layer| middle.units(6, layer) == (2..4)));
    }

    #[test]
    fn impossible_shares_are_refused() {
        for shares in [&[][..], &[0.0], &[1.0, -1.0], &[f64::NAN], &[f64::INFINITY]] {
            assert!(HeadShare::new(shares, 0).is_err());
        }
        assert!(HeadShare::new(&[1.0], 1).is_err());
    }
}
