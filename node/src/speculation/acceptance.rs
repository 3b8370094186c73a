//! How often guesses of one kind have been right.

/// What is assumed at first counts as this many guesses.
const PRIOR_GUESSES: f64 = 2.5;

/// What earlier guesses still count for after each new one, so that a change of text shows soon.
const KEPT: f64 = 0.98;

#[derive(Clone, Copy)]
pub(super) struct Acceptance {
    prior: f64,
    right: f64,
    guesses: f64,
}

impl Acceptance {
    pub(super) const fn assuming(prior: f64) -> Self {
        Self {
            prior,
            right: 0.0,
            guesses: 0.0,
        }
    }

    /// That the next guess is right.
    pub(super) fn chance(self) -> f64 {
        (self.right + self.prior * PRIOR_GUESSES) / (self.guesses + PRIOR_GUESSES)
    }

    pub(super) fn count(&mut self, is_right: bool) {
        self.fade();
        self.right += f64::from(is_right);
        self.guesses += 1.0;
    }

    /// Moves a little towards the prior, so that a source which was given up is tried again.
    pub(super) fn fade(&mut self) {
        self.right *= KEPT;
        self.guesses *= KEPT;
    }
}
