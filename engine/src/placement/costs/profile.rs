//! One device's measured costs, and what running has taught since.

use serde::{Deserialize, Serialize};

use super::FamilyDemand;
use crate::{cost::Cost, placement::ProviderOperationFamily, weights::Format};

/// How far one timing moves a correction towards itself, and the most that it may be taken to
/// differ, so that one stall does not overturn a decision.
const LEARNING_RATE: f64 = 0.3;
const LARGEST_SURPRISE: f64 = 2.0;

/// A kind of call that was never timed may be faster than predicted by this part. Otherwise a
/// device that was measured badly would never get the work that corrects it.
const EXPLORATION: f64 = 0.5;

/// Keeps profiles between runs. Both calls block; neither may fail the job.
pub trait ProfileStore: Send + Sync {
    /// The profile of the device with this identity, if it is there, undamaged and up to date.
    fn read(&self, identity: &str) -> Option<Profile>;

    /// Keeps `profile`.
    fn write(&self, identity: &str, profile: &Profile);
}

/// What a device can do, and at what cost. Empty until it is measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    measurements: Vec<Measurement>,
    corrections: Vec<Correction>,
}

/// The cost of one family of operations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The family.
    pub family: ProviderOperationFamily,
    /// Of the weights, or `None` for work on rows alone.
    pub format: Option<Format>,
    /// What it takes, host to host.
    #[serde(flatten)]
    pub cost: Cost,
}

/// The ratio of seen to predicted time, for one kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Correction {
    kind: Kind,
    factor: f64,
    /// Timings that went into it.
    seen: u32,
    /// A process's first such call may have compiled kernels or touched fresh memory.
    #[serde(skip)]
    warm: bool,
}

/// A family, a format, and the logarithm of the number of rows.
type Kind = (ProviderOperationFamily, Option<Format>, u32);

impl FamilyDemand {
    fn kind(&self, rows: usize) -> Kind {
        (self.family, self.format, rows.max(1).ilog2())
    }
}

impl Profile {
    /// What has been measured, by family and format.
    pub(in crate::placement) fn measurements(&self) -> &[Measurement] {
        &self.measurements
    }

    pub(in crate::placement) fn is_sound(&self) -> bool {
        self.measurements
            .iter()
            .all(|measured| measured.cost.is_sound())
            && self
                .corrections
                .iter()
                .all(|it| it.factor.is_normal() && it.factor > 0.0)
    }

    pub(in crate::placement) fn has(
        &self,
        family: ProviderOperationFamily,
        format: Option<Format>,
    ) -> bool {
        self.measurements
            .iter()
            .any(|it| (it.family, it.format) == (family, format))
    }

    /// Takes in a measurement, and forgets what was learnt about the one that it replaces.
    pub(in crate::placement) fn insert(&mut self, new: Measurement) {
        let key = |it: &Measurement| (it.family, it.format);
        self.corrections
            .retain(|it| (it.kind.0, it.kind.1) != key(&new));
        self.measurements.retain(|it| key(it) != key(&new));
        self.measurements.push(new);
        self.measurements.sort_by_key(key);
    }

    /// A format that was not measured borrows from the one nearest in size.
    pub(in crate::placement) fn cost(
        &self,
        family: ProviderOperationFamily,
        format: Option<Format>,
    ) -> Option<Cost> {
        let size = |format: Option<Format>| format.map_or(0, |format| format.bytes(256));
        let kin =
            |it: &&Measurement| it.family == family && it.format.is_some() == format.is_some();
        let distance =
            |it: &&Measurement| (it.format != format, size(it.format).abs_diff(size(format)));
        self.measurements
            .iter()
            .filter(kin)
            .min_by_key(distance)
            .map(|it| it.cost)
    }

    /// The seconds that `demands` take beyond a call's fixed cost, uncorrected.
    pub(in crate::placement) fn variable(&self, demands: &[FamilyDemand]) -> Option<f64> {
        let seconds = |it: &FamilyDemand| {
            let cost = self.cost(it.family, it.format)?;
            Some(cost.time(it.demand) - cost.fixed)
        };
        demands.iter().map(seconds).sum()
    }

    /// The seconds of one call on `rows` rows. The first of its `demands` names its kind.
    pub(in crate::placement) fn predict(
        &self,
        demands: &[FamilyDemand],
        rows: usize,
    ) -> Option<f64> {
        let first = demands.first()?;
        let seconds = self.cost(first.family, first.format)?.fixed + self.variable(demands)?;
        Some(
            self.correction(first, rows)
                .map_or(seconds, |it| seconds * it.factor),
        )
    }

    /// As [`Profile::predict`], but lower by up to [`EXPLORATION`] while such calls have few timings.
    pub(in crate::placement) fn predict_optimistically(
        &self,
        demands: &[FamilyDemand],
        rows: usize,
    ) -> Option<f64> {
        let seen = self
            .correction(demands.first()?, rows)
            .map_or(0.0, |it| f64::from(it.seen));
        Some(self.predict(demands, rows)? / (1.0 + EXPLORATION * (1.0 - LEARNING_RATE).powf(seen)))
    }

    fn correction(&self, kind: &FamilyDemand, rows: usize) -> Option<&Correction> {
        self.corrections
            .iter()
            .find(|it| it.kind == kind.kind(rows))
    }

    /// Learns from a call that took `surprise` times its prediction.
    pub(in crate::placement) fn observe(
        &mut self,
        kind: &FamilyDemand,
        rows: usize,
        surprise: f64,
    ) {
        let kind = kind.kind(rows);
        match self.corrections.iter_mut().find(|it| it.kind == kind) {
            Some(it) if it.warm && surprise.is_normal() => {
                it.seen = it.seen.saturating_add(1);
                it.factor *= surprise
                    .clamp(LARGEST_SURPRISE.recip(), LARGEST_SURPRISE)
                    .powf(LEARNING_RATE);
            }
            Some(it) => it.warm = true,
            None => self.corrections.push(Correction {
                kind,
                factor: 1.0,
                seen: 0,
                warm: true,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use ProviderOperationFamily::{MatrixMultiply, Upload};

    use super::*;

    fn profile() -> Profile {
        let mut profile = Profile::default();
        for (format, per_byte) in [
            (Format::BF16, 1.0),
            (Format::Q4_0, 2.0),
            (Format::Q4_K, 3.0),
        ] {
            let cost = Cost {
                fixed: 0.5,
                per_byte,
                per_operation: 0.0,
            };
            profile.insert(Measurement {
                family: MatrixMultiply,
                format: Some(format),
                cost,
            });
        }
        profile
    }

    fn demand(format: Format) -> FamilyDemand {
        FamilyDemand::products(
            format,
            crate::Demand {
                bytes: 1.0,
                operations: 0.0,
            },
        )
    }

    #[test]
    fn a_format_has_its_own_cost_or_the_nearest_one() {
        let predict = |format| profile().predict(&[demand(format)], 1);
        assert_eq!(
            [Format::F32, Format::Q4_0, Format::Q4_K].map(predict),
            [1.5, 2.5, 3.5].map(Some)
        );
        assert_eq!(
            profile().predict(&[demand(Format::BF16), FamilyDemand::on_rows(Upload, 1)], 1),
            None
        );
    }

    #[test]
    fn timings_correct_their_own_kind_but_a_first_call_or_one_stall_hardly_does() {
        let (mut profile, demands) = (profile(), [demand(Format::BF16)]);
        let mut take = |seconds: f64| {
            let surprise = seconds / profile.predict(&demands, 40).unwrap();
            profile.observe(&demands[0], 40, surprise);
            profile.predict(&demands, 40).unwrap()
        };
        assert_eq!(take(900.0), 1.5);
        assert!(take(900.0) < 1.25 * 1.5);
        let settled = (0..30).map(|_| take(6.0)).fold(0.0, |_, last| last);
        assert!((settled - 6.0).abs() < 0.01, "{settled}");
        assert_eq!(profile.predict(&demands, 1), Some(1.5));
        assert!(
            profile.predict_optimistically(&demands, 40) > Some(5.9)
                && profile.predict_optimistically(&demands, 1) == Some(1.0)
        );
    }
}
