//! Replays one partition's lines of the journal, and judges what each new owner made of its commit.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    Old,
    New,
}

/// From which release to which a partition went.
pub(crate) type Direction = (Release, Release);
/// The one handover that may forget: a release can't read a format that came after it.
const BACK: Direction = (Release::New, Release::Old);

#[derive(Debug, Default)]
pub(crate) struct Figures {
    pub(crate) handovers: usize,
    /// Handovers at which the next owner was given the text that it should have been.
    pub(crate) texts_kept: usize,
    pub(crate) texts_lost: usize,
    pub(crate) repeats: usize,
}

#[derive(Default)]
pub(crate) struct Replay {
    /// Every offset that any member has handled.
    pub(crate) handled: BTreeSet<i64>,
    /// The offsets that the owner must know to be done.
    known: BTreeSet<i64>,
    owner: Option<Release>,
    /// The handover whose new owner has not yet said what text it was given.
    unseen: Option<Direction>,
    /// The text that the owner was given, and the highest offset that it has marked.
    given: Option<i64>,
    marked: Option<i64>,
    pub(crate) figures: BTreeMap<Direction, Figures>,
}

impl Replay {
    pub(crate) fn step(&mut self, release: Release, step: &str, offset: Option<i64>) -> Result<()> {
        match (step, offset) {
            ("assigned", None) => self.assigned(release),
            ("sees", text) => self.sees(text)?,
            ("handled", Some(offset)) => self.handle(offset)?,
            _ => bail!("there is no such step"),
        }
        Ok(())
    }

    fn assigned(&mut self, release: Release) {
        let Some(direction) = self.owner.replace(release).map(|previous| (previous, release)) else { return };
        self.figures.entry(direction).or_default().handovers += 1;
        if direction == BACK {
            self.known.clear();
        }
        // An owner that made no call passes on only what it was given.
        self.unseen = self.unseen.filter(|earlier| *earlier == BACK).or(Some(direction));
    }

    fn sees(&mut self, text: Option<i64>) -> Result<()> {
        let Some(direction) = self.unseen.take() else { return Ok(()) };
        // After a replay, the previous owner's marks can all be below the text that it was given.
        let is_kept = text == self.marked.or(self.given) || text == self.marked.max(self.given);
        ensure!(is_kept || direction == BACK, "the text should be {:?}", self.marked.or(self.given));
        let figures = self.figures.entry(direction).or_default();
        figures.texts_kept += usize::from(is_kept && text.is_some());
        figures.texts_lost += usize::from(!is_kept);
        (self.given, self.marked) = (text, None);
        Ok(())
    }

    fn handle(&mut self, offset: i64) -> Result<()> {
        ensure!(self.known.insert(offset), "the offset was done, in a commit that this release can read");
        if !self.handled.insert(offset) {
            self.figures.entry(BACK).or_default().repeats += 1;
        }
        self.marked = self.marked.max(Some(offset));
        Ok(())
    }
}
