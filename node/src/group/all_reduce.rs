//! The reduce of a group whose members all keep the residual stream.
//!
//! Every member sends its partial to all the others and runs the same `reduce`, so a round takes one
//! hop instead of a round trip. The residuals must stay equal bit for bit: a member therefore sums
//! its own partial as rounded for the others, and takes routes from the leader where they differ.

use std::{sync::Arc, time::Duration};

use partita_engine::{Partial, PostReduce, Routes, Rows, reduce};

use super::{Exchanger, WorkLog};
use crate::{
    Result,
    limits::SCATTER_ROWS,
    protocol::{Address, Mail, Message, Precision, Tag, Tensor},
};

/// One member's side of the rounds for one half of a batch.
pub(crate) struct AllReduce<'a> {
    pub exchanger: &'a Exchanger,
    /// In the order of the reduce. The first leads.
    pub members: &'a [Address],
    pub precision: Precision,
    /// The tag of the next round.
    pub tag: Tag,
    /// The compute time that this member has yet to report. Its next mail carries it.
    pub unreported: Duration,
}

/// What [`AllReduce::try_own_routes`] has gathered.
pub(crate) struct RoutedRound {
    pub leaders_routes: Routes,
    /// Those of all members, unless one has chosen other experts than the leader.
    pub partials: Option<Vec<Partial>>,
}

impl AllReduce<'_> {
    fn next_tag(&mut self) -> Tag {
        let tag = self.tag;
        if let Tag::Round { round, .. } = &mut self.tag {
            *round += 1;
        }
        tag
    }

    fn own(&self) -> Address {
        self.exchanger.port.address
    }

    fn own_index(&self) -> usize {
        let mut members = self.members.iter();
        members
            .position(|&member| member == self.own())
            .unwrap_or(0)
    }

    /// Each member begins with the one after it, so that no port gets everything at once.
    fn others(&self) -> impl Iterator<Item = (usize, Address)> {
        let own = self.own_index();
        let indices = (1..self.members.len()).map(move |step| (own + step) % self.members.len());
        indices.map(|index| (index, self.members[index]))
    }

    fn send_to_others(&self, tag: Tag, mail: impl Fn(usize) -> Mail) -> Result<()> {
        self.others().try_for_each(|(index, member)| {
            self.exchanger
                .port
                .send(member, Message::Mail(tag, mail(index)))
        })
    }

    /// Sends each member its `mail`, and gives what each has sent here, this member's own included.
    async fn round<T>(
        &mut self,
        rows: usize,
        log: &mut WorkLog,
        mail: impl Fn(usize, Duration) -> Mail,
        open: impl Fn(usize, Mail) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (tag, time) = (self.next_tag(), std::mem::take(&mut self.unreported));
        self.send_to_others(tag, |index| mail(index, time))?;
        let mut all = Vec::with_capacity(self.members.len());
        for (index, &member) in self.members.iter().enumerate() {
            all.push(match member == self.own() {
                true => open(index, mail(index, time))?,
                false => {
                    self.exchanger
                        .receive_work(member, tag, rows, log, |mail| open(index, mail))
                        .await?
                }
            });
        }
        Ok(all)
    }

    /// The sum of all members' partials and the post-reduce term.
    pub(crate) async fn sum(
        &mut self,
        partial: Partial,
        post_reduce: PostReduce,
        log: &mut WorkLog,
    ) -> Result<Rows> {
        let (count, width) = (partial.count(), partial.width());
        if self.members.len() > 2 && count >= SCATTER_ROWS {
            return self.scatter_and_gather(partial, post_reduce, log).await;
        }
        let partial = Tensor::new(partial, self.precision).rounded();
        let mail = |_, time| Mail::Partial(partial.clone(), time);
        let partials = self
            .round(count, log, mail, |_, mail| mail.into_partial(count, width))
            .await?;
        Ok(reduce(partials, post_reduce)?)
    }

    /// Each member reduces a run of the rows and hands that round. It takes two hops, but a member
    /// sends less than twice its partial, however many others there are.
    async fn scatter_and_gather(
        &mut self,
        partial: Partial,
        post_reduce: PostReduce,
        log: &mut WorkLog,
    ) -> Result<Rows> {
        let (count, width) = (partial.count(), partial.width());
        let (members, precision) = (self.members.len(), self.precision);
        let run = |member: usize| member * count / members..(member + 1) * count / members;
        let own = self.own_index();

        let mail = |member, time| {
            Mail::Partial(
                Tensor::new(partial.slice(run(member)), precision).rounded(),
                time,
            )
        };
        let partials = self
            .round(count, log, mail, |_, mail| {
                mail.into_partial(run(own).len(), width)
            })
            .await?;
        let lengths: Vec<_> = (0..members).map(|member| run(member).len()).collect();
        let own_term = post_reduce.split(&lengths).swap_remove(own);
        let reduced = Tensor::new(reduce(partials, own_term)?, precision).rounded();

        let mail = |_, time| Mail::Rows(reduced.clone(), time);
        let runs = self
            .round(count, log, mail, |member, mail| {
                mail.into_rows(lengths[member], width)
            })
            .await?;
        Ok(Rows::new(
            width,
            runs.into_iter().flat_map(Rows::into_values).collect(),
        )?)
    }

    /// The leader's routes, for which the others wait.
    pub(crate) async fn leaders_routes(&mut self, own: Arc<Routes>) -> Result<Arc<Routes>> {
        let (tag, leader) = (self.next_tag(), self.members[0]);
        if leader == self.own() {
            self.send_to_others(tag, |_| {
                Mail::Routes(Tensor::new(own.clone(), Precision::Full))
            })?;
            return Ok(own);
        }
        let open = |mail: Mail| mail.into_routes(own.count(), own.per_row());
        self.exchanger
            .receive(leader, tag, own.count(), open)
            .await
            .map(Arc::new)
    }

    /// Hands round a partial for this member's own `routes`, which spares the wait for the leader's.
    pub(crate) async fn try_own_routes(
        &mut self,
        partial: Partial,
        routes: &Arc<Routes>,
        log: &mut WorkLog,
    ) -> Result<RoutedRound> {
        let width = partial.width();
        let partial = Tensor::new(partial, self.precision).rounded();
        let mail = |_, time| {
            Mail::Routed(
                partial.clone(),
                Tensor::new(routes.clone(), Precision::Full),
                time,
            )
        };
        let all = self
            .round(routes.count(), log, mail, |_, mail| {
                mail.into_routed(width, routes)
            })
            .await?;
        let (partials, mut routes): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let agree = routes[1..]
            .iter()
            .all(|other| choose_alike(&routes[0], other));
        Ok(RoutedRound {
            leaders_routes: routes.swap_remove(0),
            partials: agree.then_some(partials),
        })
    }
}

/// Whether each row goes to the same experts. Their order and weights may differ by rounding.
fn choose_alike(one: &Routes, other: &Routes) -> bool {
    one.iter().zip(other.iter()).all(|(one, other)| {
        one.iter()
            .all(|route| other.iter().any(|it| it.expert == route.expert))
    })
}
