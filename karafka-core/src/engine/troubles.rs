//! The messages that have failed, or are suspected of it, with their attempts and their timers.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use super::failure_policy::Attempts;
use crate::failure::Failure;
use crate::message::{LaneId, Offset};
use crate::reply::Replier;

/// What a failing message counts for in the memory budget, besides itself.
pub(super) const TROUBLE_WEIGHT: usize = 384;
/// The bytes kept of an error: a little more than a dead letter carries, so that it shows the cut.
const LONG_ERROR: usize = 1028;
/// With this many failing messages, only the first keeps that much.
const MANY: usize = 64;
const SHORT_ERROR: usize = 96;

/// A message's way to the dead letter topic.
#[derive(Debug)]
pub(super) struct Letter {
    /// Set while a send is unanswered.
    pub(super) ticket: Option<u64>,
    /// The operator who asked for it.
    pub(super) reply: Option<Replier>,
}

#[derive(Debug)]
pub(super) struct Trouble {
    pub(super) attempts: Attempts,
    /// Set while a batch is narrowed down: the most messages in a job that starts here.
    pub(super) narrowed_to: Option<usize>,
    pub(super) letter: Option<Letter>,
    /// The start of the last error's text. The error itself may hold any amount of memory.
    pub(super) error: Option<Box<str>>,
    /// What to do, if retries alone won't get it through.
    pub(super) remedy: Option<Cow<'static, str>>,
    pub(super) lane: LaneId,
    pub(super) since: Instant,
    hold: Option<Instant>,
}

impl Trouble {
    pub(super) fn is_held(&self) -> bool {
        self.hold.is_some() || self.letter.is_some()
    }

    pub(super) fn held_until(&self) -> Option<Instant> {
        self.hold
    }
}

#[derive(Debug, Default)]
pub(super) struct Troubles {
    troubles: BTreeMap<Offset, Trouble>,
    timers: BTreeSet<(Instant, Offset)>,
}

impl Troubles {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.troubles.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.troubles.len()
    }

    /// Keeps as much of the error as a dead letter needs, until the message is made to [wait](Self::hold).
    pub(super) fn set_error(&mut self, offset: Offset, error: &Failure) {
        self.troubles
            .entry(offset)
            .and_modify(|trouble| trouble.error = Some(start_of(&error.to_string(), LONG_ERROR)));
    }

    #[inline]
    pub(super) fn get(&self, offset: Offset) -> Option<&Trouble> {
        if self.is_empty() { None } else { self.troubles.get(&offset) }
    }

    pub(super) fn get_mut(&mut self, offset: Offset) -> Option<&mut Trouble> {
        self.troubles.get_mut(&offset)
    }

    pub(super) fn entry(&mut self, offset: Offset, lane: LaneId, now: Instant) -> &mut Trouble {
        let trouble = self.troubles.entry(offset).or_insert(Trouble {
            attempts: Attempts::default(),
            narrowed_to: None,
            letter: None,
            error: None,
            remedy: None,
            lane,
            since: now,
            hold: None,
        });
        trouble.lane = lane;
        trouble
    }

    /// What it returns still says whether it was held, since its lane must then be released.
    pub(super) fn remove(&mut self, offset: Offset) -> Option<Trouble> {
        let trouble = self.troubles.remove(&offset)?;
        if let Some(until) = trouble.hold {
            self.timers.remove(&(until, offset));
        }
        Some(trouble)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Offset, &Trouble)> {
        self.troubles.iter().map(|(offset, trouble)| (*offset, trouble))
    }

    pub(super) fn within(&self, range: Range<Offset>) -> Vec<Offset> {
        if range.is_empty() { Vec::new() } else { self.troubles.range(range).map(|(offset, _)| *offset).collect() }
    }

    /// Sets or ends a message's wait.
    pub(super) fn hold(&mut self, offset: Offset, until: Option<Instant>) {
        let is_crowded = self.troubles.len() > MANY && self.troubles.keys().next() != Some(&offset);
        let Some(trouble) = self.troubles.get_mut(&offset) else { return };
        if is_crowded && until.is_some() {
            trouble.error = trouble.error.take().map(|error| start_of(&error, SHORT_ERROR));
        }
        if let Some(old) = std::mem::replace(&mut trouble.hold, until) {
            self.timers.remove(&(old, offset));
        }
        self.timers.extend(until.map(|until| (until, offset)));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Ends the first wait, if it is over by `now`, or whenever it would be if `now` is `None`.
    pub(super) fn expire(&mut self, now: Option<Instant>) -> Option<Offset> {
        let (_, offset) = *self.timers.first().filter(|(at, _)| now.is_none_or(|now| *at <= now))?;
        self.hold(offset, None);
        Some(offset)
    }
}

fn start_of(text: &str, bytes: usize) -> Box<str> {
    match (0..=bytes).rfind(|end| text.is_char_boundary(*end)).filter(|end| *end < text.len()) {
        Some(end) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
