//! Which ranks could work together as a stage.

use partita_engine::Model;

use super::{
    Problem,
    shares::{Group, Sharer},
};
use crate::{Split, protocol::Address};

/// Every member sends to every other, so the search tries no larger groups.
const MAX_TENSOR_GROUP: usize = 16;

/// Ranks whose round trip is shorter than this are tried as a group.
const NEAR_SECONDS: f64 = 1e-3;

impl Problem {
    /// The ways to put ranks into stages that the user's wishes allow.
    pub(super) fn arrangements(&self, model: &Model, sharer: &Sharer) -> Vec<Vec<Group>> {
        let all_spare = self
            .present()
            .all(|rank| self.ranks[rank].share == Some(0.0));
        let takes_part = |&rank: &Address| all_spare || self.ranks[rank].share != Some(0.0);
        let ranks: Vec<_> = self.present().filter(takes_part).collect();
        let (split, stages) = (self.preferences.split, self.preferences.stages);
        let groups = |ranks: &[Address], stages: usize, tensor: bool| {
            self.groups(
                model,
                in_order(ranks, stages.min(self.layer_count())),
                tensor,
            )
        };
        let mut found = Vec::new();
        match (split, stages) {
            (Split::Layers, None) => found.extend(groups(&ranks, ranks.len(), false)),
            (Split::Layers | Split::Experts, stages) => {
                found.extend(groups(&ranks, stages.unwrap_or(1), false))
            }
            (Split::Tensor, stages) => found.extend(groups(&ranks, stages.unwrap_or(1), true)),
            (Split::Auto, Some(stages)) => found.extend(
                [false, true]
                    .into_iter()
                    .filter_map(|tensor| groups(&ranks, stages, tensor)),
            ),
            (Split::Auto, None) => {
                let (given, mut open): (Vec<_>, Vec<_>) = ranks
                    .iter()
                    .partition(|&&rank| self.ranks[rank].share.is_some());
                open.sort_by(|&a, &b| sharer.seconds_alone(a).total_cmp(&sharer.seconds_alone(b)));
                for count in fewer_and_fewer(open.len()) {
                    let mut chosen = [&given[..], &open[..count]].concat();
                    chosen.sort_unstable();
                    found.extend(groups(&chosen, chosen.len(), false));
                    let sizes = fewer_and_fewer(chosen.len().min(MAX_TENSOR_GROUP))
                        .filter(|&size| size > 1);
                    found.extend(
                        sizes.filter_map(|size| groups(&chosen, chosen.len().div_ceil(size), true)),
                    );
                    let near = self.near_each_other(&chosen);
                    found.extend(
                        [false, true]
                            .into_iter()
                            .filter_map(|tensor| self.groups(model, near.clone(), tensor)),
                    );
                }
            }
        }
        let mut distinct: Vec<Vec<Group>> = Vec::new();
        for groups in found {
            if !distinct.contains(&groups) {
                distinct.push(groups);
            }
        }
        distinct
    }

    /// A group for each of `teams`, with heads on all its ranks if it is a `tensor` group. A team
    /// that cannot run a stage joins the one before, and a rank that cannot help stands by.
    fn groups(&self, model: &Model, teams: Vec<Vec<Address>>, tensor: bool) -> Option<Vec<Group>> {
        let (mut groups, mut strays) = (Vec::<Group>::new(), Vec::new());
        for mut team in teams {
            if team.len() > 1 {
                let able: Vec<_> = team
                    .iter()
                    .copied()
                    .filter(|&rank| self.check_experts([rank], true).is_ok())
                    .collect();
                team = if able.is_empty() {
                    team[..1].to_vec()
                } else {
                    able
                };
            }
            // The coordinator leads its group, since the rows begin and end there.
            team.sort_by_key(|&rank| (self.check_heads(rank).is_err(), rank != self.home.address));
            let able = team
                .iter()
                .take_while(|&&rank| self.check_heads(rank).is_ok())
                .count();
            if able == 0
                || self
                    .check_experts(team.iter().copied(), team.len() > 1)
                    .is_err()
            {
                strays.extend(team);
                continue;
            }
            // A mixer that cannot be cut lies whole on one member, another in each layer. That spreads
            // the KV cache but saves no time, so it is done only on request.
            let most = match model.head_units() {
                1 if self.preferences.split == Split::Tensor => self.layer_count(),
                units => units,
            };
            let members = if tensor { able.min(most) } else { 1 };
            groups.push(Group {
                ranks: team,
                members,
            });
        }
        let last = groups.last_mut()?;
        if self.check_experts(last.ranks.iter().copied(), true).is_ok() {
            last.ranks.extend(
                strays
                    .into_iter()
                    .filter(|&rank| self.check_experts([rank], true).is_ok()),
            );
        }
        (groups.len() <= self.layer_count()).then_some(groups)
    }

    /// Teams of ranks with quick links among them, such as the wired machines of a home.
    fn near_each_other(&self, ranks: &[Address]) -> Vec<Vec<Address>> {
        let mut teams: Vec<Vec<Address>> = Vec::new();
        for &rank in ranks {
            let is_near = |&other: &Address| 2.0 * self.hop(rank, other, 0.0) < NEAR_SECONDS;
            match teams
                .iter_mut()
                .find(|team| team.len() < MAX_TENSOR_GROUP && team.iter().all(is_near))
            {
                Some(team) => team.push(rank),
                None => teams.push(vec![rank]),
            }
        }
        teams
    }
}

/// `count`, then those of ..., 16, 12, 8, 6, 4, 3, 2, 1 that are fewer. The steps are the same for
/// every count, so that a larger cluster tries what a smaller one would.
pub(super) fn fewer_and_fewer(count: usize) -> impl Iterator<Item = usize> {
    let is_step = |it: &usize| matches!(it >> it.trailing_zeros(), 1 | 3);
    [count].into_iter().chain((1..count).rev().filter(is_step))
}

/// `ranks` as up to `teams` runs of nearly equal length.
fn in_order(ranks: &[Address], teams: usize) -> Vec<Vec<Address>> {
    let teams = teams.min(ranks.len());
    let start = |team: usize| (team * ranks.len()).div_ceil(teams);
    (0..teams)
        .map(|team| ranks[start(team)..start(team + 1)].to_vec())
        .collect()
}

#[cfg(test)]
#[test]
fn a_larger_cluster_tries_the_sizes_of_a_smaller_one() {
    let sizes = |count| Vec::from_iter(fewer_and_fewer(count));
    assert_eq!(sizes(21), [21, 16, 12, 8, 6, 4, 3, 2, 1]);
    assert!(sizes(32).ends_with(&sizes(16)));
    assert_eq!(sizes(0), [0]);
}
