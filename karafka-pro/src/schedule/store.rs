//! A schedule's partition as a [`DeferredStore`]. Every record is stored as soon as it is there, so the commit passes
//! it.
//!
//! The store reads the topic itself, and takes the consumer's messages only as news. Before it gives out a record, it
//! has read all that was written before the record's time, so no cancellation is overlooked.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Context, Poll};
use std::time::SystemTime;

use jiff::Timestamp;
use karafka_core::extension::{Deferred, DeferredStore, StoreContext, StoreEvent, StoreLimits, StoreStatus};
use karafka_core::{ErrorEvent, Failure, Message, Now, Offset};

use super::Schedule;
use super::agenda::{Agenda, Gap, Run};
use super::format::{self, Content, Name};
use crate::compacted::{
    CHUNKS_PER_POLL, Millis, OVERHEAD, RECHECK_MILLIS, Reading, Trouble, Unreadable, Writer, is_far,
};

enum Purpose {
    /// To read on to the end, as it is at this time.
    CatchUp(Millis),
    /// To give out the commands at these offsets.
    Recall(BTreeMap<Offset, Run>),
}

/// How much of the topic the agenda knows.
#[derive(Default)]
struct Knowledge {
    read_until: Offset,
    /// The consumer has seen records below this.
    seen_until: Offset,
    /// It has all that was written before this time. `None` until the first read is over.
    as_of: Option<Millis>,
}

pub(super) struct Store {
    context: StoreContext,
    agenda: Agenda,
    known: Knowledge,
    reading: Option<(Purpose, Reading)>,
    unreadable: Unreadable,
    read_trouble: Trouble,
    writer: Writer<Name>,
    stored: VecDeque<Offset>,
    /// Runs whose commands have been read, and those that the framework has.
    ready: VecDeque<(Run, Message)>,
    out: BTreeMap<Offset, Run>,
    /// The size of the last command that was read.
    typical_size: usize,
    /// Nothing is called before this time, and nothing at all without one.
    calls_from: Option<Millis>,
    is_leaving: bool,
}

impl Store {
    pub(super) fn new(context: StoreContext) -> Self {
        let (agenda, known, reading, unreadable, read_trouble, writer, stored, ready, out) = Default::default();
        let (typical_size, calls_from, is_leaving) = (1024, None, false);
        Self {
            context,
            agenda,
            known,
            reading,
            unreadable,
            read_trouble,
            writer,
            stored,
            ready,
            out,
            typical_size,
            calls_from,
            is_leaving,
        }
    }

    fn report(&self, cause: impl Into<Failure>, consequence: &str) {
        let error = ErrorEvent::new(Schedule::ERROR, cause.into()).with_partition(self.context.partition());
        self.context.source().report(error.with_consequence(consequence));
    }

    fn write(&mut self, now: Millis, cx: &mut Context<'_>) {
        self.agenda.writes.extend(self.writer.take_due(now));
        // Until the load is over, a later record may make a write needless.
        while let Some(name) = self.known.as_of.and_then(|_| self.agenda.writes.pop_first()) {
            if let Some(progress) = self.agenda.wanted(&name) {
                let record = format::note(self.context.partition(), &name, progress);
                self.writer.sent(name, vec![self.context.producer().send(record)]);
            }
        }
        while let Some((name, result)) = self.writer.poll(now, cx) {
            match result {
                Ok(_) => self.agenda.written(&name),
                Err(cause) => self.report(cause, "later records of the same key wait; it is sent again"),
            }
        }
    }

    fn read(&mut self, now: Millis, cx: &mut Context<'_>) {
        for _ in 0..CHUNKS_PER_POLL {
            let Some(Poll::Ready(chunk)) = self.reading.as_mut().map(|(_, reading)| reading.poll(cx)) else { return };
            let Some((purpose, reading)) = self.reading.take() else { return };
            match (purpose, chunk) {
                (purpose @ Purpose::CatchUp(_), Ok(Some(chunk))) => {
                    chunk.iter().for_each(|record| self.take_in(record));
                    self.reading = Some((purpose, reading));
                }
                (Purpose::CatchUp(began), Ok(None)) => self.caught_up(began, reading.end()),
                (Purpose::Recall(wanted), Ok(Some(chunk))) => self.recall(wanted, &chunk, reading),
                (Purpose::Recall(wanted), Ok(None)) => wanted.values().for_each(|run| self.forget(run)),
                (purpose, Err(error)) => {
                    self.abandon(purpose);
                    let cause = Failure::from(format!("cannot read the schedule: {error}"));
                    self.read_trouble.failed(cause.clone(), now);
                    self.report(cause, "nothing is sent until it can be read");
                }
            }
            if !self.ready.is_empty() {
                return;
            }
        }
        cx.waker().wake_by_ref();
    }

    fn take_in(&mut self, record: &Message) {
        match format::parse(record) {
            Ok((name, content)) => self.agenda.apply(name, content, record.offset(), self.known.as_of.is_none()),
            Err(cause) => {
                self.unreadable.add(record.offset(), cause);
                if let Some(name) = format::name_of(record).ok().filter(|name| name.version.is_some()) {
                    self.agenda.apply(name, Content::Unreadable, record.offset(), false);
                }
            }
        }
        self.known.read_until = record.offset().next();
    }

    fn caught_up(&mut self, began: Millis, end: Offset) {
        if self.known.as_of.replace(began).is_none() {
            self.agenda.finish_load();
        }
        self.known.read_until = self.known.read_until.max(end);
        self.read_trouble = Trouble::default();
        if let Some(cause) = self.unreadable.take(self.context.partition()) {
            self.report(cause, "they are left where they are, and the others go on");
        }
    }

    fn recall(&mut self, mut wanted: BTreeMap<Offset, Run>, chunk: &[Message], reading: Reading) {
        for record in chunk {
            while let Some(run) =
                wanted.first_entry().filter(|first| *first.key() <= record.offset()).map(|it| it.remove())
            {
                if run.at == record.offset() {
                    self.typical_size = record.size();
                    self.ready.push_back((run.clone(), format::run_of(record, run.time)));
                } else {
                    self.forget(&run);
                }
            }
        }
        match wanted.keys().next() {
            Some(next) if !is_far(chunk, *next) => self.reading = Some((Purpose::Recall(wanted), reading)),
            _ => self.begin_recall(wanted),
        }
    }

    fn forget(&mut self, run: &Run) {
        self.agenda.forget(run);
        let cause = format!("the scheduled record {:?} is gone from offset {}", run.name.id, run.at);
        self.report(cause, "it was replaced, another member has sent it, or its record was deleted");
    }

    fn begin_recall(&mut self, wanted: BTreeMap<Offset, Run>) {
        let reading = Reading::of(&wanted, self.context.logs(), self.context.partition());
        self.reading = reading.map(|reading| (Purpose::Recall(wanted), reading));
    }

    fn abandon(&mut self, purpose: Purpose) {
        if let Purpose::Recall(wanted) = purpose {
            wanted.values().for_each(|run| self.agenda.put_back(run));
        }
    }

    fn next_call(&self) -> Option<Millis> {
        Some(self.agenda.next_due()?.max(self.calls_from?))
    }

    /// Begins the next read, if one is needed. Returns whether it has anything new to do.
    fn plan(&mut self, now: Millis, limits: &StoreLimits<'_>) -> bool {
        self.read_trouble.take_retry(now);
        if self.reading.is_some() || self.read_trouble.retry_at().is_some() || self.is_leaving {
            return false;
        }
        let (is_due, as_of) = (self.next_call().is_some_and(|at| at <= now), self.known.as_of.map(|at| at.min(now)));
        let has_news = self.known.seen_until > self.known.read_until;
        if let Some(as_of) = as_of.filter(|as_of| is_due && self.agenda.next_due() <= Some(*as_of)) {
            self.call(as_of, now, limits);
            // A long backlog must not keep the news waiting.
            self.known.as_of = Some(if has_news { Millis(0) } else { as_of });
        } else if as_of.is_none() || is_due || has_news {
            let (logs, partition) = (self.context.logs(), self.context.partition());
            let from = self.known.read_until;
            let reading = if as_of.is_none() {
                Reading::checked(logs, partition, from)
            } else {
                Reading::from(logs, partition, from)
            };
            self.reading = Some((Purpose::CatchUp(now), reading));
        } else {
            return false;
        }
        true
    }

    fn call(&mut self, until: Millis, now: Millis, limits: &StoreLimits<'_>) {
        let most = limits.available_bytes().div_ceil(self.typical_size + OVERHEAD);
        // One recall stays within a pass, so that it can't put those who have had their turn first.
        let first = self.agenda.call(until, now).or_else(|| {
            self.agenda.begin_sweep(until);
            self.agenda.call(until, now)
        });
        let runs = first.into_iter().chain(std::iter::from_fn(|| self.agenda.call(until, now))).take(most.max(1));
        let wanted = runs.map(|run| (run.at, run)).collect();
        self.begin_recall(wanted);
        while let Some(Gap(id, first, until)) = self.agenda.gaps.pop_front() {
            let [first, until] = [first, until].map(|time| Timestamp::try_from(time.time()).unwrap_or(Timestamp::MAX));
            self.report(format!("the runs of {id:?} from {first} until {until} were missed"), "they are not sent");
        }
    }

    fn next_due(&mut self, now: Millis, limits: &StoreLimits<'_>) -> Option<Deferred> {
        while let Some((run, message)) = self.ready.pop_front() {
            if self.agenda.is_current(&run) && limits.allows(run.at) && limits.available_bytes() > 0 && !self.is_leaving
            {
                let (attempts, uncounted) = run.attempts;
                self.out.insert(run.at, run);
                return Some(Deferred::new(message, attempts, uncounted));
            }
            if limits.available_bytes() == 0 {
                self.agenda.crowd_out(&run)
            } else {
                self.agenda.put_back(&run)
            }
            self.calls_from = self.calls_from.map(|_| Millis(now.0 + RECHECK_MILLIS));
        }
        None
    }
}

impl DeferredStore for Store {
    fn poll(&mut self, limits: &StoreLimits<'_>) -> Option<StoreEvent> {
        let (now, waker) = (Millis::reached(limits.now().wall()), self.context.waker().clone());
        let cx = &mut Context::from_waker(&waker);
        // The wall clock may have been set back.
        let recheck = self.calls_from.filter(|at| at.0 <= now.0 + RECHECK_MILLIS).unwrap_or(Millis(0));
        self.calls_from = Some(recheck).filter(|_| limits.available_bytes() > 0 && !self.is_leaving);
        loop {
            if let Some(offset) = self.stored.pop_front() {
                return Some(StoreEvent::Stored(offset));
            } else if let Some(deferred) = self.next_due(now, limits) {
                return Some(StoreEvent::Due(deferred));
            }
            self.read(now, cx);
            self.write(now, cx);
            let has_writes = self.known.as_of.is_some() && !self.agenda.writes.is_empty();
            if self.ready.is_empty() && !self.plan(now, limits) && !has_writes {
                return None;
            }
        }
    }

    fn intercept(&mut self, message: &Message, _: Now) -> bool {
        let offset = message.offset();
        match self.out.get(&offset) {
            Some(run) if self.agenda.is_current(run) => return false,
            Some(_) => self.out.remove(&offset).iter().for_each(|run| self.agenda.put_back(run)),
            None => {
                self.known.seen_until = self.known.seen_until.max(offset.next());
                self.stored.push_back(offset);
            }
        }
        self.context.waker().wake_by_ref();
        true
    }

    fn defer(&mut self, Deferred { message, attempts, uncounted, .. }: Deferred, due: SystemTime) {
        if let Some(run) = self.out.remove(&message.offset()) {
            self.agenda.back_off(&run, Millis::not_before(due), (attempts, uncounted));
        }
        self.context.waker().wake_by_ref();
    }

    fn finish(&mut self, offset: Offset) {
        self.out.remove(&offset).iter().for_each(|run| self.agenda.finish(run));
        self.context.waker().wake_by_ref();
    }

    /// The log may have been truncated, so it is read anew.
    fn reset(&mut self) {
        *self = Self { is_leaving: self.is_leaving, ..Self::new(self.context.clone()) };
        self.context.waker().wake_by_ref();
    }

    /// Only a replacement moves a scheduled record.
    fn make_due(&mut self, _: Option<Offset>, _: Now) -> Result<bool, Offset> {
        Ok(false)
    }

    fn leave(&mut self) {
        self.is_leaving = true;
        self.reading.take().into_iter().for_each(|(purpose, _)| self.abandon(purpose));
        self.agenda.writes.extend(self.writer.take_failed());
        self.context.waker().wake_by_ref();
    }

    fn status(&self) -> StoreStatus {
        let mut status = StoreStatus::default();
        status.is_loaded = self.known.as_of.is_some();
        let has_writes = status.is_loaded && !self.agenda.writes.is_empty();
        status.is_writing = self.writer.is_writing() || has_writes || !self.stored.is_empty();
        status.messages = self.agenda.len() as u64;
        let being_read = self.reading.iter().filter_map(|(purpose, _)| match purpose {
            Purpose::Recall(wanted) => wanted.values().next().map(|run| run.time),
            Purpose::CatchUp(_) => None,
        });
        status.next_due = self.agenda.next_due().into_iter().chain(being_read).min().map(Millis::time);
        let read = self.read_trouble.retry_at().or(self.next_call()).filter(|_| self.reading.is_none());
        status.poll_at = read.into_iter().chain(self.writer.trouble().retry_at()).min().map(Millis::time);
        status.error = self.read_trouble.error().or(self.writer.trouble().error()).cloned();
        status
    }
}
