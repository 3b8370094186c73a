//! A running sequence's share of the cache.

use std::ops::Range;

use partita_engine::{PAGE_TOKENS, Span};

use super::{
    cache::{Cache, Hit},
    pool::{PrefixKey, Worth},
    state::State,
    window::Window,
};

#[derive(Default)]
pub(super) struct Allocation {
    pages: Vec<u32>,
    window: Option<Window>,
    state: Option<State>,
    /// The sequence's length when it started.
    prompt: usize,
    /// See [`Hit::resume_points`]. `None` if the sequence leaves nothing for others.
    points: Option<Vec<usize>>,
}

impl Allocation {
    /// For a sequence of `length` tokens whose first pages have these `keys`, unless it shares
    /// nothing. It takes what `hit` has found and new pages, or nothing at all, leaving `spare` free.
    pub(super) fn start(
        length: usize,
        keys: Option<&[PrefixKey]>,
        hit: Hit,
        cache: &mut Cache,
        spare: usize,
    ) -> Option<Self> {
        let cached = &keys.unwrap_or_default()[..hit.resumable / PAGE_TOKENS];
        let first = cache.first_in_window(hit.resumable);
        let mut new = Self {
            pages: Vec::from_iter(cached.iter().map_while(|key| cache.pages.reuse(key))),
            window: (cache.window).map(|_| Window::reusing(cached, first, &mut cache.window_pages)),
            state: None,
            prompt: length,
            points: keys.map(|_| hit.resume_points(length)),
        };
        // A whole window is taken at once, so that prompts do not start only to be preempted.
        let window_end = length.min(cache.window.unwrap_or(0)).max(hit.resumable + 1);
        let mut fits = length.div_ceil(PAGE_TOKENS) - cached.len() + spare <= cache.pages.free()
            && new.grow_window(window_end, cache, spare) == window_end;
        if fits && cache.is_recurrent {
            new.state = State::start(cached, &mut cache.states);
            fits = new.state.is_some();
        }
        if fits && new.grow(length, hit.resumable, cache) {
            return Some(new);
        }
        new.vacate(cache);
        None
    }

    /// Takes a page for each of `length` tokens that has none, and a window page for the one after
    /// those `computed`. Says `false` if they run out.
    pub(super) fn grow(&mut self, length: usize, computed: usize, cache: &mut Cache) -> bool {
        let missing = length
            .div_ceil(PAGE_TOKENS)
            .saturating_sub(self.pages.len());
        self.pages
            .extend((0..missing).map_while(|_| cache.pages.allocate()));
        self.pages.len() * PAGE_TOKENS >= length
            && self.grow_window(computed + 1, cache, 0) > computed
    }

    fn grow_window(&mut self, end: usize, cache: &mut Cache, spare: usize) -> usize {
        let window = self.window.as_mut();
        window.map_or(end, |it| it.grow(end, &mut cache.window_pages, spare))
    }

    /// Takes window pages for a span at `positions`, leaving `spare` free. Gives the position at
    /// which the span must end: where those run out, or at a snapshot.
    pub(super) fn reserve(
        &mut self,
        positions: Range<usize>,
        cache: &mut Cache,
        spare: usize,
    ) -> usize {
        let end = self.next_snapshot(positions.start).unwrap_or(usize::MAX);
        self.grow_window(end.min(positions.end), cache, spare)
    }

    /// Takes pages for `positions` that may hold guesses, which preempt nobody: it leaves `spare`
    /// free. Gives the position up to which a span can hold them.
    pub(super) fn reserve_guesses(
        &mut self,
        positions: Range<usize>,
        cache: &mut Cache,
        spare: usize,
    ) -> usize {
        if (self.state.as_ref()).is_some_and(|it| it.resume.is_none() && cache.states.free() == 0) {
            return positions.start;
        }
        while self.pages.len() * PAGE_TOKENS < positions.end && cache.pages.free() > spare {
            self.pages.extend(cache.pages.allocate());
        }
        let end = positions.end.min(self.pages.len() * PAGE_TOKENS);
        end.min(self.next_snapshot(positions.start).unwrap_or(end))
    }

    /// Prepares for a span with guesses. Says `false` if a recurrent state could not be taken back.
    pub(super) fn keep_state(&mut self, cache: &mut Cache) -> bool {
        (self.state.as_mut()).is_none_or(|state| state.keep(&mut cache.states))
    }

    /// Lets the next span go on from the recurrent state that the one at `positions` leaves.
    pub(super) fn commit_state(&mut self, positions: Range<usize>, cache: &mut Cache) {
        let saves = self.next_snapshot(positions.start) == Some(positions.end);
        if let Some(state) = &mut self.state {
            state.resume = None;
            if saves {
                state.save(positions.end, &mut cache.states);
            }
        }
    }

    pub(super) fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// The first position after `start` where the recurrent state is kept: a resume point of the
    /// prompt, or the end of a page of the answer.
    fn next_snapshot(&self, start: usize) -> Option<usize> {
        let points = self.points.as_ref().filter(|_| self.state.is_some())?;
        let in_prompt = points.iter().copied().find(|&point| point > start);
        Some(in_prompt.unwrap_or(self.prompt.max(start + 1).next_multiple_of(PAGE_TOKENS)))
    }

    /// Whether it will leave a resume point past `computed` at which `wants` holds.
    pub(super) fn will_keep(&self, computed: usize, wants: impl Fn(usize) -> bool) -> bool {
        let mut points = self.points.iter().flatten();
        points.any(|&point| point > computed && wants(point))
    }

    /// A span of `tokens` from position `start` on, which were reserved. It has no outputs.
    /// If it `has_guesses`, the recurrent state moves on only at [`Allocation::commit_state`].
    pub(super) fn span(
        &mut self,
        tokens: Vec<u32>,
        start: usize,
        has_guesses: bool,
        cache: &mut Cache,
    ) -> Span {
        let end = start + tokens.len();
        let places = end.div_ceil(PAGE_TOKENS);
        let span = Span {
            tokens,
            start,
            pages: self.pages[..places].to_vec(),
            window_pages: self
                .window
                .as_ref()
                .map_or_else(Vec::new, |it| it.table(places)),
            state: self.state.as_ref().map_or(0, |it| it.slot),
            resume: self.state.as_ref().and_then(|it| it.resume),
            ..Span::default()
        };
        if !has_guesses {
            self.commit_state(start..end, cache);
        }
        span
    }

    /// Takes note that `positions` are computed: offers what they have filled, under the `keys` of
    /// the sequence's pages, and gives up what it no longer reads.
    pub(super) fn advance(
        &mut self,
        positions: Range<usize>,
        keys: &[PrefixKey],
        cache: &mut Cache,
    ) {
        if self.points.is_some() {
            let filled = positions.start / PAGE_TOKENS..positions.end / PAGE_TOKENS;
            for (place, &key) in filled.clone().zip(&keys[filled]) {
                cache.pages.publish(self.pages[place], key);
                if let Some(window) = &self.window {
                    cache.window_pages.publish(window.page(place), key);
                }
            }
        }
        if let Some(state) = &mut self.state {
            state.publish(positions.end, self.prompt, keys, &mut cache.states);
        }
        if let Some(window) = &mut self.window {
            let read_at = |&point: &usize| cache.first_in_window(point)..point / PAGE_TOKENS;
            let wanted = Vec::from_iter(self.points.iter().flatten().map(read_at));
            let worth = |place| match wanted.iter().any(|it| it.contains(&place)) {
                true => Worth::Much,
                false => Worth::Little,
            };
            window.slide(
                cache.first_in_window(positions.end),
                &mut cache.window_pages,
                worth,
            );
        }
    }

    pub(super) fn vacate(self, cache: &mut Cache) {
        cache.pages.release_all(self.pages.into_iter());
        if let Some(window) = self.window {
            window.vacate(&mut cache.window_pages);
        }
        if let Some(state) = self.state {
            state.vacate(&mut cache.states);
        }
    }
}
