//! One partition's [`DeferredStore`]: the index, and the reads and writes that keep the topic in step with it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::{Context, Poll};
use std::time::SystemTime;

use karafka_core::extension::{Deferred, DeferredStore, StoreContext, StoreEvent, StoreLimits, StoreStatus};
use karafka_core::{ErrorEvent, Failure, Message, Now, Offset, Topic, TopicPartition};

use super::Defer;
use super::format::{Content, Format, Id, KeyHash, Name, Wait, check_of};
use super::index::{Call, Index, Wanted};
use super::takeover::{Found, Takeover};
use crate::compacted::{
    CHUNKS_PER_POLL, Millis, OVERHEAD, RECHECK_MILLIS, Reading, Trouble, Unreadable, Writer, is_far,
};

/// Why the topic is being read.
enum Purpose {
    /// To learn what earlier owners have deferred.
    Load(Unreadable),
    /// To give back the messages at these offsets of it.
    Recall(BTreeMap<Offset, Id>),
    /// These messages were not where the index said. An earlier owner that hadn't noticed its loss may have written
    /// them again, so the whole partition is searched. Each has its copies so far.
    Search(BTreeMap<(Offset, u32), (Id, BTreeMap<Name, Offset>)>),
}

pub(super) struct Store {
    context: StoreContext,
    format: Format,
    index: Index,
    takeover: Takeover,
    purpose: Option<Purpose>,
    reading: Option<Reading>,
    read_trouble: Trouble,
    writer: Writer<Id>,
    /// Messages that have been called and read, in their order.
    ready: VecDeque<(Id, Message)>,
    /// The size of the last message that was read.
    typical_size: usize,
    /// As of the last poll.
    now: Millis,
    has_room: bool,
}

impl Store {
    pub(super) fn new(topic: &Topic, context: StoreContext) -> Self {
        let source = context.partition().clone();
        let (store, group) = (TopicPartition::new(topic, source.partition()), context.consumer_group().to_owned());
        Self {
            reading: Some(Reading::checked(context.logs(), &store, Offset::new(0))),
            purpose: Some(Purpose::Load(Unreadable::default())),
            format: Format { source, store, group },
            index: Index::new(context.writer()),
            takeover: Takeover::new(&context),
            context,
            read_trouble: Trouble::default(),
            writer: Writer::default(),
            ready: VecDeque::new(),
            typical_size: 1024,
            now: Millis(0),
            has_room: true,
        }
    }

    fn key_of(&self, message: &Message) -> KeyHash {
        KeyHash::of(self.context.ordering_key(message).as_deref(), message.offset())
    }

    fn report(&self, cause: Failure, offset: Option<Offset>, consequence: &str) {
        let error = ErrorEvent::new(Defer::ERROR, cause).with_partition(&self.format.source);
        let error = offset.into_iter().fold(error, ErrorEvent::with_offset);
        self.context.source().report(error.with_consequence(consequence));
    }

    fn write(&mut self, cx: &mut Context<'_>) {
        self.index.writes.extend(self.writer.take_due(self.now));
        while let Some(id) = self.index.writes.pop_front() {
            let records = match self.index.wanted(id) {
                Some(Wanted::Copy(name, message, wait)) => vec![self.format.copy(name, message, wait)],
                Some(Wanted::Postponement(wait)) => vec![self.format.postponement(id, wait)],
                Some(Wanted::Tombstones(names)) => names.into_iter().map(|it| self.format.tombstone(it)).collect(),
                None => continue,
            };
            self.writer.sent(id, records.into_iter().map(|record| self.context.producer().send(record)).collect());
        }
        while let Some((id, result)) = self.writer.poll(self.now, cx) {
            match result {
                Ok(at) => self.index.written(id, at, self.now),
                Err(cause) => self.report(
                    cause,
                    Some(id.offset),
                    "no commit passes a message that isn't stored; it is sent again",
                ),
            }
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) {
        if self.read_trouble.take_retry(self.now) {
            self.begin_reading();
        }
        for _ in 0..CHUNKS_PER_POLL {
            let Some(Poll::Ready(chunk)) = self.reading.as_mut().map(|reading| reading.poll(cx)) else { return };
            match chunk {
                Ok(Some(chunk)) => self.take_chunk(&chunk),
                Ok(None) => self.end_reading(),
                Err(error) => {
                    let cause = Failure::from(format!("cannot read deferred messages: {error}"));
                    self.reading = None;
                    self.read_trouble.failed(cause.clone(), self.now);
                    self.report(cause, None, "nothing that may be waiting is passed over; it is tried again");
                }
            }
            if !self.ready.is_empty() {
                return;
            }
        }
        cx.waker().wake_by_ref();
    }

    /// After a failure, a load or a search starts from the beginning. Each message's last record decides, as before.
    fn begin_reading(&mut self) {
        let (logs, partition) = (self.context.logs(), &self.format.store);
        self.reading = match &mut self.purpose {
            Some(Purpose::Recall(wanted)) => Reading::of(wanted, logs, partition),
            Some(Purpose::Load(unreadable)) => {
                (*unreadable, self.takeover) = (Unreadable::default(), Takeover::new(&self.context));
                Some(Reading::checked(logs, partition, Offset::new(0)))
            }
            Some(Purpose::Search(missing)) => {
                missing.values_mut().for_each(|(_, copies)| copies.clear());
                Some(Reading::checked(logs, partition, Offset::new(0)))
            }
            None => None,
        };
        if self.reading.is_none() {
            (self.purpose, self.read_trouble) = Default::default();
        }
    }

    fn take_chunk(&mut self, chunk: &[Message]) {
        let Some(mut purpose) = self.purpose.take() else { return };
        let mut is_missing = false;
        for record in chunk {
            let at = record.offset();
            if let Purpose::Recall(wanted) = &purpose {
                let first = wanted.first_key_value().map(|(first, _)| *first);
                is_missing |= first.is_some_and(|first| first < at);
                if first != Some(at) {
                    continue;
                }
            }
            match (&mut purpose, self.format.parse(record)) {
                (Purpose::Recall(wanted), Ok(Some((name, Content::Copy(message, _))))) => {
                    let Some(id) = wanted.get(&at).copied().filter(|id| (id.offset, id.check) == name.message()) else {
                        is_missing = true;
                        continue;
                    };
                    wanted.remove(&at);
                    self.typical_size = message.size();
                    self.ready.push_back((id, message));
                }
                (Purpose::Recall(_), _) => is_missing = true,
                (Purpose::Load(_), Ok(Some((name, content)))) => {
                    let found = match content {
                        Content::Copy(message, wait) => Some(Found { at, wait, key: self.key_of(&message) }),
                        Content::Postponement(wait) => Some(Found { at, wait, key: name.key }),
                        Content::Tombstone => None,
                    };
                    self.takeover.read(name, found);
                }
                (Purpose::Load(unreadable), Err(cause)) => unreadable.add(at, cause),
                (Purpose::Search(missing), Ok(Some((name, content)))) => {
                    match (missing.get_mut(&name.message()), content) {
                        (Some((_, copies)), Content::Copy(..)) => _ = copies.insert(name, at),
                        (Some((_, copies)), Content::Tombstone) => _ = copies.remove(&name),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        let next = if let Purpose::Recall(wanted) = &purpose { Some(wanted.keys().next().copied()) } else { None };
        (self.purpose, self.read_trouble) = (Some(purpose), Trouble::default());
        match next {
            _ if is_missing => self.end_reading(),
            Some(next) if next.is_none_or(|next| is_far(chunk, next)) => self.begin_reading(),
            _ => {}
        }
    }

    fn end_reading(&mut self) {
        let store = self.format.store.clone();
        match self.purpose.take() {
            Some(Purpose::Load(mut unreadable)) => {
                self.takeover.reached_end(self.reading.as_ref().map_or(Offset::new(0), Reading::end));
                if let Some(cause) = unreadable.take(&store) {
                    self.report(cause, None, "they are left where they are, and the others go on");
                }
            }
            Some(Purpose::Recall(wanted)) if !wanted.is_empty() => {
                wanted.values().for_each(|id| self.index.cancel_call(*id, self.now));
                let missing = wanted.into_values().map(|id| ((id.offset, id.check), (id, BTreeMap::new())));
                self.purpose = Some(Purpose::Search(missing.collect()));
            }
            Some(Purpose::Search(missing)) => {
                let found = missing.into_values().map(|(id, copies)| (id, copies.into_values().max()));
                let gone = found.filter(|(id, at)| self.index.relocate(*id, *at, self.now) && at.is_none());
                let gone: BTreeSet<_> = gone.map(|(id, _)| id.offset).collect();
                if let Some(first) = gone.first() {
                    let cause = format!("{} deferred messages are gone from {store}, this one first", gone.len());
                    self.report(
                        cause.into(),
                        Some(*first),
                        "another member has handled them, or their records were deleted",
                    );
                }
            }
            _ => {}
        }
        self.begin_reading();
    }

    /// Calls as many due messages as there is room for. Returns whether there were any.
    fn call(&mut self, limits: &StoreLimits<'_>) -> bool {
        let (mut wanted, mut bytes, mut has_swept) = (BTreeMap::new(), 0, false);
        while self.purpose.is_none() && bytes < limits.available_bytes() {
            let run = self.index.call(self.now, Millis(self.now.0 + RECHECK_MILLIS), |offset| limits.allows(offset));
            // One recall stays within a pass, so that it can't put those who have had their turn first.
            if run.is_empty()
                && (bytes > 0 || std::mem::replace(&mut has_swept, true) || !self.index.begin_sweep(self.now))
            {
                break;
            }
            for (id, call) in run {
                bytes += self.typical_size + OVERHEAD;
                match call {
                    Call::Here(message) => self.ready.push_back((id, message)),
                    // Two messages seem to be at one offset only if the topic was recreated.
                    Call::At(at) => {
                        wanted.insert(at, id).into_iter().for_each(|other| self.index.cancel_call(other, self.now))
                    }
                }
            }
        }
        if !wanted.is_empty() {
            self.purpose = Some(Purpose::Recall(wanted));
            self.begin_reading();
        }
        bytes > 0
    }

    fn next_due(&mut self, limits: &StoreLimits<'_>) -> Option<Deferred> {
        while let Some((id, message)) = self.ready.pop_front() {
            if limits.available_bytes() == 0 && !self.index.holds_commit(id) {
                self.index.crowd_out(id, self.now);
                self.cancel_calls();
                break;
            }
            let is_allowed = self.index.holds_commit(id) || limits.allows(id.offset);
            if is_allowed && self.index.is_next(id) {
                let wait = self.index.hand_out(id, self.now)?;
                return Some(Deferred::new(message, wait.attempts, wait.uncounted));
            }
            self.index.cancel_call(id, Millis(self.now.0 + RECHECK_MILLIS));
        }
        None
    }

    /// The messages that have been called and not given back wait again.
    fn cancel_calls(&mut self) {
        self.ready.drain(..).for_each(|(id, _)| self.index.crowd_out(id, self.now));
        if let Some(Purpose::Recall(wanted)) = self.purpose.take_if(|purpose| matches!(purpose, Purpose::Recall(_))) {
            wanted.into_values().for_each(|id| self.index.crowd_out(id, self.now));
            self.begin_reading();
        }
    }
}

impl DeferredStore for Store {
    fn poll(&mut self, limits: &StoreLimits<'_>) -> Option<StoreEvent> {
        (self.now, self.has_room) = (Millis::reached(limits.now().wall()), limits.available_bytes() > 0);
        let waker = self.context.waker().clone();
        let cx = &mut Context::from_waker(&waker);
        loop {
            if let Some(offset) = self.index.stored.pop_front() {
                return Some(StoreEvent::Stored(offset));
            } else if let Some(deferred) = self.next_due(limits) {
                return Some(StoreEvent::Due(deferred));
            }
            self.write(cx);
            self.read(cx);
            while let Err(cause) = self.takeover.advance((&mut self.index, &self.format, &self.context), limits, cx) {
                self.report(cause, None, "no job starts until an earlier owner's late records are erased");
            }
            let has_called = self.takeover.is_done() && self.call(limits);
            if !has_called && self.ready.is_empty() && self.index.stored.is_empty() && self.index.writes.is_empty() {
                return None;
            }
        }
    }

    fn intercept(&mut self, message: &Message, now: Now) -> bool {
        if self.index.len() == 0 {
            return false;
        }
        let (offset, now) = (message.offset(), Millis::reached(now.wall()));
        let is_taken = match self.index.id_of_out(offset) {
            Some(id) => self.index.take_back(id, now),
            None => {
                let key = self.key_of(message);
                self.index.has_any_until(key, offset)
                    && self.index.take(Id { key, offset, check: check_of(message) }, message, now)
            }
        };
        if is_taken {
            self.context.waker().wake_by_ref();
        }
        is_taken
    }

    fn defer(&mut self, Deferred { message, attempts, uncounted, .. }: Deferred, due: SystemTime) {
        let (offset, wait) = (message.offset(), Wait { due: Millis::not_before(due), attempts, uncounted });
        let new = || Id { key: self.key_of(&message), offset, check: check_of(&message) };
        let id = self.index.id_of_out(offset).unwrap_or_else(new);
        self.index.defer(id, message, wait, self.now);
        self.context.waker().wake_by_ref();
    }

    fn finish(&mut self, offset: Offset) {
        self.index.finish(offset, self.now);
        self.context.waker().wake_by_ref();
    }

    fn reset(&mut self) {
        self.cancel_calls();
        self.index.reset(self.now);
        self.context.waker().wake_by_ref();
    }

    fn make_due(&mut self, offset: Option<Offset>, now: Now) -> Result<bool, Offset> {
        self.context.waker().wake_by_ref();
        self.index.make_due(offset, Millis::reached(now.wall()))
    }

    fn leave(&mut self) {
        self.cancel_calls();
        if self.purpose.take_if(|purpose| matches!(purpose, Purpose::Search(_))).is_some() {
            self.begin_reading();
        }
        self.index.leave();
        self.index.writes.extend(self.writer.take_failed());
        self.context.waker().wake_by_ref();
    }

    fn status(&self) -> StoreStatus {
        let mut status = StoreStatus::default();
        (status.is_loaded, status.fence) = (self.takeover.is_done(), self.takeover.fence());
        status.is_writing = self.writer.is_writing() || !self.index.writes.is_empty() || !self.index.stored.is_empty();
        status.messages = self.index.len() as u64;
        let being_read = self.purpose.as_ref().filter(|_| status.is_loaded).map(|_| self.now);
        status.next_due = self.index.next_review().into_iter().chain(being_read).min().map(Millis::time);
        let review = self.index.next_call().filter(|_| status.is_loaded && self.purpose.is_none() && self.has_room);
        let troubles = [&self.read_trouble, self.takeover.trouble(), self.writer.trouble()];
        status.poll_at = troubles.iter().filter_map(|it| it.retry_at()).chain(review).min().map(Millis::time);
        status.error = troubles.into_iter().find_map(Trouble::error).cloned();
        status
    }
}
