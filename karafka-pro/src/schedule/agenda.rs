//! What one partition of a schedule has to send, and to erase. It does no I/O, and keeps no payload.
//!
//! An id's last command decides. It is erased only after all earlier ones, or a crash would bring one of those back.
//! A line's next record goes out only once the topic knows that the last was sent, so a repeat never follows a later
//! one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use karafka_core::Offset;

use super::format::{Content, Id, Line, Name, Progress, When};
use super::{Cron, Missed};
use crate::compacted::{Millis, Sweep};

/// Under [`Missed::Skip`], a run that is this late was missed.
const TOO_LATE_MILLIS: u64 = 60_000;

/// An id's last command.
struct Command {
    version: u64,
    at: Offset,
    /// `None` if it cancels, or has nothing more to send.
    plan: Option<Plan>,
    /// It is then erased only once it is replaced.
    is_unreadable: bool,
    backoff: Option<Box<Backoff>>,
}

#[derive(Clone)]
struct Plan {
    line: Line,
    due: Millis,
    /// With the time when the command was written.
    recurs: Option<Box<(Cron, Millis)>>,
}

/// One sending of a command's record.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) name: Name,
    pub(super) at: Offset,
    pub(super) time: Millis,
    pub(super) attempts: Attempts,
    line: Line,
    rule: Option<u64>,
}

/// The failures that count, and those that don't.
pub(super) type Attempts = (u32, u32);

/// The wait of a failing command that the framework has given back, to make room for others.
#[derive(Clone, Copy)]
struct Backoff {
    until: Millis,
    attempts: Attempts,
}

/// Runs that will not be sent: from the first until the last time.
pub(super) struct Gap(pub(super) Id, pub(super) Millis, pub(super) Millis);

#[derive(Default)]
pub(super) struct Agenda {
    commands: BTreeMap<Id, Command>,
    progress: BTreeMap<Id, Progress>,
    /// Commands that a later one has replaced, until their tombstones are acknowledged.
    replaced: BTreeSet<Name>,
    lines: BTreeMap<(Line, Millis, Offset), Id>,
    /// When each line that isn't busy has its next run.
    heads: BTreeSet<(Millis, Line)>,
    sweep: Sweep<Line>,
    /// The lines that have a run under way, and those of them that only wait for a write.
    busy: BTreeSet<Line>,
    awaited: BTreeSet<(Name, Line)>,
    /// The records that may have to be written.
    pub(super) writes: BTreeSet<Name>,
    pub(super) gaps: VecDeque<Gap>,
}

fn progress_name(id: &Id) -> Name {
    Name { id: id.clone(), version: None }
}

impl Agenda {
    pub(super) fn len(&self) -> usize {
        self.lines.len()
    }

    pub(super) fn next_due(&self) -> Option<Millis> {
        self.heads.first().map(|(due, _)| *due)
    }

    fn first_of(&self, line: Line) -> Option<(Millis, Offset, &Id)> {
        let first = self.lines.range((line, Millis(0), Offset::new(0))..).next().filter(|(place, _)| place.0 == line);
        first.map(|(&(_, due, at), id)| (due, at, id))
    }

    fn head(&self, line: Line) -> Option<(Millis, Line)> {
        let (due, _, id) = self.first_of(line)?;
        Some((
            self.commands.get(id).and_then(|it| it.backoff.as_ref()).map_or(due, |backoff| backoff.until.max(due)),
            line,
        ))
    }

    fn change_line(&mut self, line: Line, change: impl FnOnce(&mut Self)) {
        self.head(line).into_iter().for_each(|head| _ = self.heads.remove(&head));
        change(self);
        self.heads.extend(self.head(line).filter(|_| !self.busy.contains(&line)));
    }

    /// Replaces the plan of an id's last command, and returns the old one.
    fn set_plan(&mut self, id: &Id, plan: Option<Plan>) -> Option<Plan> {
        let command = self.commands.get_mut(id)?;
        let (at, new) = (command.at, plan.as_ref().map(|plan| (plan.line, plan.due)));
        let old = std::mem::replace(&mut command.plan, plan);
        if let Some(Plan { line, due, .. }) = old {
            self.change_line(line, |agenda| _ = agenda.lines.remove(&(line, due, at)));
        }
        if let Some((line, due)) = new {
            self.change_line(line, |agenda| _ = agenda.lines.insert((line, due, at), id.clone()));
        }
        old
    }

    /// Brings an id's next run, its progress and its writes in line with its last command.
    fn review(&mut self, id: &Id) {
        let mut plan = self.set_plan(id, None);
        let mut progress = None;
        if let Some((cron, written)) = plan.as_ref().and_then(|plan| plan.recurs.as_deref()) {
            let known = self.progress.get(id).copied().filter(|progress| progress.rule == cron.rule());
            let known = known.unwrap_or(Progress { until: *written, rule: cron.rule() });
            let next = cron.after(known.until);
            (plan, progress) = (plan.zip(next).map(|(plan, due)| Plan { due, ..plan }), next.map(|_| known));
        }
        if plan.is_none() {
            self.writes.extend(self.commands.get(id).map(|it| Name { id: id.clone(), version: Some(it.version) }));
        }
        self.set_plan(id, plan);
        // A dispatcher that can read the command needs its progress.
        if !self.commands.get(id).is_some_and(|command| command.is_unreadable) {
            self.set_progress(id, progress);
        }
    }

    fn set_progress(&mut self, id: &Id, progress: Option<Progress>) {
        let old = match progress {
            Some(progress) => self.progress.insert(id.clone(), progress),
            None => self.progress.remove(id),
        };
        self.writes.extend((old != progress).then(|| progress_name(id)));
    }

    /// Takes in a record of the topic. Only a load takes in progress: later, that is the echo of our own writes.
    pub(super) fn apply(&mut self, name: Name, content: Content, at: Offset, is_loading: bool) {
        let (id, is_unreadable) = (&name.id.clone(), matches!(content, Content::Unreadable));
        let (version, plan) = match (name.version, content) {
            (None, content) if is_loading => {
                self.progress.remove(id);
                self.writes.remove(&name);
                if let Content::Progress(progress) = content {
                    self.progress.insert(id.clone(), progress);
                }
                // Otherwise its command may be yet to come.
                if self.commands.contains_key(id) {
                    self.review(id);
                }
                return;
            }
            (None, _) | (_, Content::Progress(_)) => return,
            (Some(_), Content::Tombstone) => return self.written(&name),
            (Some(version), Content::Cancel | Content::Unreadable) => (version, None),
            (Some(version), Content::Send { when: When::At(due), line, .. }) => {
                (version, Some(Plan { line, due, recurs: None }))
            }
            (Some(version), Content::Send { when: When::Every(cron), line, written }) => {
                (version, Some(Plan { line, due: written, recurs: Some((cron, written).into()) }))
            }
        };
        self.set_plan(id, None);
        // A producer that isn't idempotent may have written one command twice.
        self.replaced.remove(&name);
        let old = self
            .commands
            .insert(id.clone(), Command { version, at, plan: None, is_unreadable, backoff: None })
            .map(|old| old.version);
        if let Some(old) = old.filter(|old| *old != version).map(|old| Name { id: id.clone(), version: Some(old) }) {
            self.replaced.insert(old.clone());
            self.writes.insert(old);
        }
        self.set_plan(id, plan);
        self.review(id);
    }

    /// Erases the progress that no command has claimed.
    pub(super) fn finish_load(&mut self) {
        let orphans = Vec::from_iter(self.progress.keys().filter(|id| !self.commands.contains_key(*id)).cloned());
        orphans.iter().for_each(|id| self.set_progress(id, None));
    }

    fn last(&self, name: &Name) -> Option<&Command> {
        self.commands.get(&name.id).filter(|command| Some(command.version) == name.version)
    }

    /// What to write for a name now, if anything: a progress, or else a tombstone.
    pub(super) fn wanted(&self, name: &Name) -> Option<Option<Progress>> {
        if name.version.is_none() {
            return Some(self.progress.get(&name.id).copied());
        }
        let is_alone = || self.replaced.range(progress_name(&name.id)..).next().is_none_or(|other| other.id != name.id);
        let is_spent =
            self.last(name).is_some_and(|command| command.plan.is_none() && !command.is_unreadable && is_alone());
        (is_spent || self.replaced.contains(name)).then_some(None)
    }

    /// The topic has the last record that was written for a name.
    pub(super) fn written(&mut self, name: &Name) {
        self.writes.remove(name);
        if self.last(name).is_some() {
            self.set_plan(&name.id, None);
            self.commands.remove(&name.id);
            self.set_progress(&name.id, None);
        } else if self.replaced.remove(name) {
            self.review(&name.id);
        }
        let lines = self.awaited.range((name.clone(), Line(0))..=(name.clone(), Line(u64::MAX)));
        for awaited in Vec::from_iter(lines.cloned()) {
            self.awaited.remove(&awaited);
            self.release(awaited.1);
        }
    }

    fn release(&mut self, line: Line) {
        self.change_line(line, |agenda| _ = agenda.busy.remove(&line));
    }

    /// Begins a pass over the lines that are due by `until`.
    pub(super) fn begin_sweep(&mut self, until: Millis) {
        self.sweep = Sweep::of(&self.heads, until, |line| self.first_of(line).map_or(Offset::new(0), |(_, at, _)| at));
    }

    /// The pass's next run. Its line is busy until it is [finished](Self::finish) or [put back](Self::put_back).
    pub(super) fn call(&mut self, until: Millis, now: Millis) -> Option<Run> {
        loop {
            let (_, line) = self.sweep.next(&self.heads, until)?;
            let (time, at, id) = self.first_of(line).map(|(due, at, id)| (due, at, id.clone()))?;
            let command = self.commands.get(&id)?;
            let cron = command.plan.as_ref()?.recurs.as_deref().map(|(cron, _)| cron);
            if let Some((until, rule)) = cron.and_then(|cron| Some((missed_until(cron, time, now)?, cron.rule()))) {
                self.set_progress(&id, Some(Progress { until, rule }));
                self.review(&id);
                self.gaps.push_back(Gap(id, time, until));
                self.keep_turn(line);
                continue;
            }
            let attempts = command.backoff.as_ref().map(|backoff| backoff.attempts).unwrap_or_default();
            let run = Run {
                name: Name { id, version: Some(command.version) },
                at,
                time,
                attempts,
                line,
                rule: cron.map(Cron::rule),
            };
            self.change_line(line, |agenda| _ = agenda.busy.insert(line));
            return Some(run);
        }
    }

    /// Whether its command has been neither replaced nor cancelled.
    pub(super) fn is_current(&self, run: &Run) -> bool {
        self.last(&run.name).is_some_and(|command| command.plan.is_some())
    }

    pub(super) fn put_back(&mut self, run: &Run) {
        self.release(run.line);
    }

    /// Puts back a run that finds no room. It keeps its turn, or larger ones could take the room each time.
    pub(super) fn crowd_out(&mut self, run: &Run) {
        self.release(run.line);
        self.keep_turn(run.line);
    }

    fn keep_turn(&mut self, line: Line) {
        if let Some((at, head)) = self.first_of(line).map(|(_, at, _)| at).zip(self.head(line)) {
            self.sweep.add(at, head);
        }
    }

    /// Puts a failing run back, behind all that are due before `until`.
    pub(super) fn back_off(&mut self, run: &Run, until: Millis, attempts: Attempts) {
        self.set_backoff(run, Some(Backoff { until, attempts }));
        self.release(run.line);
    }

    /// The run's line must be busy, so that it has no head.
    fn set_backoff(&mut self, run: &Run, backoff: Option<Backoff>) {
        if let Some(command) = self.commands.get_mut(&run.name.id).filter(|command| command.at == run.at) {
            command.backoff = backoff.map(Box::new);
        }
    }

    /// Its command is no longer in the topic.
    pub(super) fn forget(&mut self, run: &Run) {
        self.written(&run.name);
        self.release(run.line);
    }

    pub(super) fn finish(&mut self, run: &Run) {
        let id = &run.name.id;
        self.set_backoff(run, None);
        // A command that has replaced it meanwhile may have the same times.
        let progress = self.progress.get(id).filter(|it| Some(it.rule) == run.rule && it.until < run.time).copied();
        if let Some(progress) = progress {
            self.set_progress(id, Some(Progress { until: run.time, ..progress }));
            self.awaited.insert((progress_name(id), run.line));
        } else if run.rule.is_none() && self.is_current(run) {
            self.set_plan(id, None);
            self.awaited.insert((run.name.clone(), run.line));
        } else {
            return self.release(run.line);
        }
        self.review(id);
    }
}

/// If the run at `due` is not to be sent, the time up to which none is.
fn missed_until(cron: &Cron, due: Millis, now: Millis) -> Option<Millis> {
    let latest = cron.latest(now).unwrap_or(due).max(due);
    match cron.missed {
        Missed::All => None,
        Missed::Skip if now.0 - latest.0 >= TOO_LATE_MILLIS => Some(latest),
        Missed::Latest | Missed::Skip => (latest > due).then(|| Millis(latest.0 - 1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(version: u64) -> Name {
        Name { id: "reminder".into(), version: Some(version) }
    }

    fn after(commands: impl IntoIterator<Item = Content>) -> Agenda {
        let mut agenda = Agenda::default();
        for (version, content) in (0..).zip(commands) {
            agenda.apply(name(version), content, Offset::new(version.cast_signed()), false);
        }
        agenda
    }

    fn send_at(time: u64) -> Content {
        Content::Send { when: When::At(Millis(time)), line: Line(1), written: Millis(0) }
    }

    fn call(agenda: &mut Agenda, until: u64, now: u64) -> Option<Run> {
        agenda.begin_sweep(Millis(until));
        agenda.call(Millis(until), Millis(now))
    }

    #[test]
    fn a_backoff_outlasts_an_earlier_command_that_joins_its_line() {
        let mut agenda = after([send_at(5)]);
        let failing = call(&mut agenda, 5, 5).unwrap();
        agenda.back_off(&failing, Millis(90), (3, 1));
        agenda.apply(Name { id: "other".into(), version: Some(1) }, send_at(2), Offset::new(1), false);
        let earlier = call(&mut agenda, 6, 6).unwrap();
        agenda.finish(&earlier);
        agenda.written(&earlier.name);
        assert_eq!((earlier.attempts, agenda.next_due()), ((0, 0), Some(Millis(90))));
        assert_eq!(call(&mut agenda, 90, 90).unwrap().attempts, (3, 1));
    }

    fn erasable(agenda: &Agenda) -> Vec<u64> {
        (0..3).filter(|version| agenda.wanted(&name(*version)).is_some()).collect()
    }

    #[test]
    fn the_last_command_is_erased_only_after_those_that_it_replaced() {
        let mut sent = after([send_at(5), send_at(7)]);
        let run = call(&mut sent, 7, 7).unwrap();
        sent.finish(&run);
        for mut agenda in [sent, after([send_at(5), Content::Cancel])] {
            assert_eq!(erasable(&agenda), [0]);
            agenda.writes.clear();
            agenda.written(&name(0));
            assert_eq!((erasable(&agenda), agenda.writes.pop_first()), (vec![1], Some(name(1))));
        }
    }

    #[test]
    fn an_unreadable_command_replaces_the_one_before_and_stays_until_it_is_replaced() {
        let mut agenda = after([send_at(5), Content::Unreadable]);
        agenda.written(&name(0));
        assert_eq!((agenda.next_due(), erasable(&agenda)), (None, vec![]));
        agenda.apply(name(2), Content::Cancel, Offset::new(2), false);
        assert_eq!(erasable(&agenda), [1]);
    }

    #[test]
    fn an_unreadable_command_keeps_its_progress() {
        let (mut agenda, note) = (Agenda::default(), progress_name(&name(0).id));
        agenda.apply(name(0), Content::Unreadable, Offset::new(0), true);
        agenda.apply(note.clone(), Content::Progress(Progress { until: Millis(5), rule: 1 }), Offset::new(1), true);
        agenda.finish_load();
        assert!(!agenda.writes.contains(&note) && agenda.wanted(&note).flatten().is_some());
    }

    #[test]
    fn a_run_is_missed_by_the_clock_and_not_by_how_far_the_topic_is_read() {
        let hourly = When::Every(Cron::new("0 * * * *", "UTC").unwrap().missed(Missed::Skip));
        let mut agenda = after([Content::Send { when: hourly, line: Line(1), written: Millis(0) }]);
        assert!(call(&mut agenda, 3_600_000, 5_000_000).is_none());
        assert_eq!((agenda.gaps.len(), agenda.next_due()), (1, Some(Millis(7_200_000))));
    }
}
