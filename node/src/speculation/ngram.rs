//! Drafts from the sequence itself: what followed when its last tokens occurred before.

use std::{collections::HashMap, iter::successors};

use super::{Context, Drafter, FinalRows, Guess, Order, acceptance::Acceptance};
use crate::Result;

/// Matches are told apart by their length: each class's shortest, and what is first assumed of it.
const CLASSES: [(usize, f64); 6] = [
    (1, 0.15),
    (2, 0.3),
    (3, 0.45),
    (4, 0.6),
    (8, 0.75),
    (16, 0.9),
];

/// A match of this length is followed until it breaks, without looking for a better one.
const LONG_MATCH: usize = 16;

/// How many earlier places of the last token are compared.
const CANDIDATES: usize = 64;

/// After an edit, a copy usually goes on within this many tokens of where it broke off. A match
/// there counts as if it were longer by `RESUMED_BONUS`.
const EDIT_TOKENS: usize = 24;
const RESUMED_BONUS: usize = 2;

/// A guess that is less likely than this repays no row.
const LEAST_CHANCE: f64 = 0.2;

#[derive(Default)]
pub(crate) struct Ngrams(HashMap<u64, Index>);

/// The places of one sequence's tokens, and its present match.
struct Index {
    /// The last place of each token.
    latest: HashMap<u32, u32>,
    /// For each place, the one before it that has the same token.
    earlier: Vec<Option<u32>>,
    found: Option<Match>,
    /// Where the last long match broke off.
    break_point: Option<usize>,
    /// For each of [`CLASSES`]. Every token shows whether the match was right, drafted or not.
    acceptance: [Acceptance; CLASSES.len()],
}

/// The `length` tokens before `next` are the same as the sequence's last.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    length: usize,
}

fn class_of(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}

impl Index {
    fn of_prompt(tokens: &[u32]) -> Self {
        let mut index = Self {
            latest: HashMap::new(),
            earlier: Vec::new(),
            found: None,
            break_point: None,
            acceptance: CLASSES.map(|(_, prior)| Acceptance::assuming(prior)),
        };
        tokens.iter().for_each(|&token| index.insert(token));
        index.found = index.search(tokens);
        index
    }

    fn insert(&mut self, token: u32) {
        let place = self.earlier.len() as u32;
        self.earlier.push(self.latest.insert(token, place));
    }

    /// Takes in the last of `tokens`.
    fn push(&mut self, tokens: &[u32]) {
        let token = tokens[tokens.len() - 1];
        self.insert(token);
        if let Some(Match { next, length }) = self.found.take() {
            self.acceptance[class_of(length)].count(tokens[next] == token);
            if tokens[next] == token {
                self.found = Some(Match {
                    next: next + 1,
                    length: length + 1,
                });
            } else if length >= LONG_MATCH / 2 {
                self.break_point = Some(next);
            }
        }
        let length = self.found.map_or(0, |it| it.length);
        if length < LONG_MATCH {
            let longer = self.search(tokens).filter(|it| it.length > length);
            self.found = longer.or(self.found);
        }
    }

    /// The longest match, and the latest of equally long ones.
    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let places = successors(*self.earlier.last()?, |&place| self.earlier[place as usize]);
        let matches = places.take(CANDIDATES).map(|place| {
            let next = place as usize + 1;
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
            let equal = pairs.take(LONG_MATCH).take_while(|(a, b)| a == b).count();
            let resumes = |point: usize| (point..point + EDIT_TOKENS).contains(&next);
            let bonus = RESUMED_BONUS * usize::from(self.break_point.is_some_and(resumes));
            Match {
                next,
                length: equal + bonus,
            }
        });
        matches.max_by_key(|it| (it.length, it.next))
    }

    fn guesses(&self, tokens: &[u32], depth: usize) -> Vec<Guess> {
        let Some(Match { next, length }) = self.found else {
            return Vec::new();
        };
        // A match that reaches the end of the text is one period of a repetition.
        let copied = tokens[next..].iter().cycle().zip(length..).take(depth);
        let guesses = copied.map(|(&token, length)| Guess {
            token,
            chance: self.acceptance[class_of(length)].chance(),
        });
        guesses.take_while(|it| it.chance >= LEAST_CHANCE).collect()
    }
}

impl Ngrams {
    fn guesses(&self, context: Context, depth: usize) -> Vec<Guess> {
        let index = self.0.get(&context.id);
        index.map_or_else(Vec::new, |it| it.guesses(context.tokens, depth))
    }
}

impl Drafter for Ngrams {
    fn follow(&mut self, Context { id, tokens, .. }: Context, _: Option<&FinalRows>) -> Result<()> {
        let index = self.0.entry(id).or_insert_with(|| Index::of_prompt(tokens));
        (index.earlier.len()..tokens.len()).for_each(|last| index.push(&tokens[..=last]));
        Ok(())
    }

    fn retain(&mut self, running: &[u64]) {
        self.0.retain(|id, _| running.contains(id));
    }

    fn forecast(&self, context: Context, depth: usize) -> Vec<f64> {
        Vec::from_iter(self.guesses(context, depth).iter().map(|it| it.chance))
    }

    fn draft(&mut self, orders: &[Order]) -> Result<Vec<Vec<Guess>>> {
        let draft = |order: &Order| self.guesses(order.context, order.depth);
        Ok(orders.iter().map(draft).collect())
    }
}
