//! A reader's thread. It owns the client, and fetches ahead of the caller as far as there is room.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::cursors::{Cursor, Cursors, ReadId};
use super::queries::{Queries, Replier, Requester, Settled, is_final};
use super::{Fetched, ReadError};
use crate::kafka::client::{CLOSE_TIMEOUT, ClientCore, Librdkafka, Request};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Message, OVERHEAD, Offset, SeekTarget, TopicPartition};
use crate::model::protocol::{Action, Divergence, Notice};
use crate::model::wakeup::Wakeup;

/// How often the worker looks at deadlines, and whether the reader has been dropped.
const TICK: Duration = Duration::from_millis(100);
const DRAIN_BYTES: usize = 1 << 20;

pub(super) enum Instruction {
    Read(TopicPartition, Cursor),
    Stop(TopicPartition),
    Ask(Request, Replier),
}

pub(super) struct Output {
    pub(super) content: Result<Fetched, ReadError>,
    /// `None` if the output concerns no single partition.
    pub(super) read_id: Option<ReadId>,
    pub(super) weight: usize,
}

/// The client's membership. A client that subscribes to nothing never joins.
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only a replay joins a group"))]
pub(super) enum JoinState {
    /// With the client's last error.
    Joining(Option<KafkaError>),
    /// With its first assignment.
    Joined(Vec<TopicPartition>),
    Lost,
}

pub(super) struct Worker {
    pub(super) client: ClientCore<Librdkafka>,
    pub(super) instructions: Receiver<Instruction>,
    pub(super) outputs: UnboundedSender<Output>,
    pub(super) held: Arc<AtomicUsize>,
    /// The weight of outputs that may wait for the caller.
    pub(super) room: usize,
    pub(super) wakeup: Arc<Wakeup>,
    pub(super) cursors: Cursors,
    pub(super) queries: Queries,
    pub(super) join_state: watch::Sender<JoinState>,
}

/// Partitions with something to drain, each once, in the order that they said so.
#[derive(Default)]
struct Readable {
    line: VecDeque<TopicPartition>,
    members: BTreeSet<TopicPartition>,
}

impl Readable {
    fn push(&mut self, partition: TopicPartition) {
        if self.members.insert(partition.clone()) {
            self.line.push_back(partition);
        }
    }

    fn pop(&mut self) -> Option<TopicPartition> {
        self.line.pop_front().inspect(|partition| drop(self.members.take(partition)))
    }
}

impl Worker {
    pub(super) fn run(mut self) {
        let (mut assigned, mut readable, mut connected_at) = (BTreeSet::new(), Readable::default(), Instant::now());
        loop {
            let (seen, now) = (self.wakeup.count(), Instant::now());
            if !self.take_instructions(&mut assigned, now) {
                break;
            }
            self.serve_notices(&mut readable, now);
            if matches!(*self.join_state.borrow(), JoinState::Lost) {
                break;
            }
            for late in self.queries.serve(&mut self.client, now) {
                self.settle(late);
            }
            // A partition that has been moved must not be drained at its old place.
            self.steer(now);
            self.drain_each(&mut readable, now);
            self.report_silence(&mut connected_at, now);
            self.steer(now);
            self.client.sync(now);
            self.wakeup.wait(seen, self.client.deadline(now).map_or(now + TICK, |at| at.min(now + TICK)));
        }
        self.client.close(&self.wakeup, Instant::now() + CLOSE_TIMEOUT, drop);
    }

    /// Returns whether the reader is still there.
    fn take_instructions(&mut self, assigned: &mut BTreeSet<TopicPartition>, now: Instant) -> bool {
        let mut new = BTreeSet::new();
        loop {
            match self.instructions.try_recv() {
                Ok(Instruction::Read(partition, cursor)) => {
                    let flaw = flaw(&partition, cursor.offsets.start);
                    self.cursors.insert(partition.clone(), cursor);
                    match flaw {
                        Some(flaw) => self.fail(&partition, KafkaError::new(ErrorCode::INVALID_ARGUMENT, flaw)),
                        None => {
                            self.queries.verify(&partition, now);
                            new.extend((!assigned.contains(&partition)).then_some(partition));
                        }
                    }
                }
                Ok(Instruction::Stop(partition)) => drop(self.cursors.remove(&partition)),
                Ok(Instruction::Ask(question, reply)) => self.queries.ask(question, Requester::Caller(reply), now),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return false,
            }
        }
        if !new.is_empty() {
            let new: Vec<_> = new.into_iter().collect();
            match self.client.assign(&new) {
                Ok(()) => assigned.extend(new),
                Err(error) => new.iter().for_each(|partition| self.fail(partition, error.clone())),
            }
        }
        true
    }

    fn serve_notices(&mut self, readable: &mut Readable, now: Instant) {
        while let Some(notice) = self.client.poll(now) {
            match notice {
                Notice::Readable(partition) => readable.push(partition),
                Notice::Answer { request, result } => {
                    self.queries.answered(request, result, now).into_iter().for_each(|answer| self.settle(answer));
                }
                Notice::Error { error, .. } if error.is_fatal() => {
                    self.cursors.partitions().iter().for_each(|partition| self.fail(partition, error.clone()));
                    self.queries.note_error(error);
                }
                Notice::Error { error, partition: Some(partition) } => self.fail(&partition, error),
                Notice::Error { error, partition: None } => {
                    self.while_joining(JoinState::Joining(Some(error.clone())));
                    self.queries.note_error(error);
                }
                Notice::Assigned(partitions) => self.while_joining(JoinState::Joined(partitions)),
                Notice::Revoked { lost: true, .. } => drop(self.join_state.send_replace(JoinState::Lost)),
                Notice::Revoked { .. } => _ = self.client.execute(Action::Release, now),
                _ => {}
            }
        }
    }

    fn while_joining(&self, join_state: JoinState) {
        if matches!(*self.join_state.borrow(), JoinState::Joining(_)) {
            self.join_state.send_replace(join_state);
        }
    }

    fn steer(&mut self, now: Instant) {
        self.cursors
            .take_pauses()
            .into_iter()
            .for_each(|partition| self.client.set_fetch(partition, Some(false), None));
        for (partition, from) in Vec::from_iter(std::iter::from_fn(|| self.cursors.grant_turn(now))) {
            self.client.set_fetch(partition, Some(true), Some(Commit::new(from)));
            if self.cursors.has_line() {
                self.client.on_turn(now);
            }
        }
    }

    fn drain_each(&mut self, readable: &mut Readable, now: Instant) {
        // Those that find no room keep their place at the front.
        for _ in 0..readable.line.len() {
            if self.held.load(SeqCst) >= self.room {
                return readable.line.iter().for_each(|partition| self.cursors.fell_behind(partition, now));
            }
            let Some(partition) = readable.pop().filter(|partition| self.cursors.is_fetched(partition)) else {
                continue;
            };
            let drained = self.client.drain(&partition, usize::MAX, DRAIN_BYTES.min(self.room), now);
            let (left, out_of_range, divergence) = (drained.left, drained.out_of_range, drained.divergence);
            // An error among these messages may stand for a batch that was skipped, so it comes first.
            self.serve_notices(readable, now);
            if let Some((read_id, fetched)) = self.cursors.advance(&partition, drained, now) {
                self.queries.heard();
                self.send(Some(read_id), Ok(fetched));
            }
            if let Some(Divergence::At { offset, .. }) = divergence {
                let text = format!(
                    "its log was truncated to offset {offset}, or the topic was recreated; what was read from there on is gone"
                );
                self.fail(&partition, KafkaError::new(ErrorCode::OFFSET_OUT_OF_RANGE, text));
            } else if let Some(wanted) = self.cursors.next_offset(&partition).filter(|_| out_of_range) {
                self.cursors.rest(&partition);
                let start = Request::Offsets(vec![(partition.clone(), SeekTarget::Start)]);
                self.queries.ask(start, Requester::Cursor(partition, wanted), now);
                self.wakeup.wake();
            } else if left > 0 {
                self.cursors.fell_behind(&partition, now);
                readable.push(partition);
                self.wakeup.wake();
            }
        }
    }

    fn settle(&mut self, (requester, result): Settled) {
        match requester {
            // The call may have been cancelled.
            Requester::Caller(reply) => drop(reply.send(result)),
            Requester::Cursor(partition, wanted) if self.cursors.next_offset(&partition) == Some(wanted) => {
                match result.map(|mut starts| starts.remove(&partition).flatten()) {
                    Ok(start) => self.go_on_from(start.map(|start| start.offset()).unwrap_or_default(), partition),
                    Err(error) => self.fail(&partition, error),
                }
            }
            Requester::Cursor(..) => {}
            // An outage shows as the partitions' silence.
            Requester::Topic(_) if result.as_ref().is_err_and(|error| !is_final(error.code())) => {}
            Requester::Topic(topic) => {
                for partition in self.cursors.partitions().iter().filter(|partition| *partition.topic() == topic) {
                    match &result {
                        Ok(found) if found.contains_key(partition) => {}
                        Ok(found) => {
                            let text = format!("there is no such partition; the topic has {}", found.len());
                            self.fail(partition, KafkaError::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, text));
                        }
                        Err(error) => self.fail(partition, error.clone()),
                    }
                }
            }
        }
    }

    /// A cursor was out of range, and the log now begins at `start`.
    fn go_on_from(&mut self, start: Offset, partition: TopicPartition) {
        let Some(Cursor { read_id, offsets }) = self.cursors.remove(&partition) else { return };
        if start <= offsets.start {
            let text = format!("offset {} is beyond its end; the topic may have been recreated", offsets.start);
            let error = KafkaError::new(ErrorCode::OFFSET_OUT_OF_RANGE, text);
            return self.send(Some(read_id), Err(ReadError::Partition { partition, error }));
        }
        let removed = offsets.start..start.min(offsets.end);
        self.send(Some(read_id), Err(ReadError::Removed { partition: partition.clone(), offsets: removed }));
        if start < offsets.end {
            self.cursors.insert(partition, Cursor { read_id, offsets: start..offsets.end });
        } else {
            self.send(Some(read_id), Ok(Fetched { partition, messages: Vec::new(), end: None, is_last: true }));
        }
    }

    fn report_silence(&mut self, connected_at: &mut Instant, now: Instant) {
        if !self.client.is_cut_off() || self.cursors.is_empty() {
            *connected_at = now;
        }
        // A caller who isn't waiting would only find stale errors later.
        if self.held.load(SeqCst) > 0 {
            return;
        }
        let time_limit = self.queries.time_limit();
        let what = match &self.cursors.end_silent_turns(|heard_at| now - heard_at >= time_limit)[..] {
            [] if now - *connected_at < time_limit => return,
            [] => "nothing".to_owned(),
            [only] => format!("nothing of {only}"),
            [first, others @ ..] => format!("nothing of {first} and {} more", others.len()),
        };
        *connected_at = now;
        self.send(None, Err(ReadError::Kafka(self.queries.silence(what))));
    }

    fn fail(&mut self, partition: &TopicPartition, error: KafkaError) {
        if let Some(Cursor { read_id, .. }) = self.cursors.remove(partition) {
            self.send(Some(read_id), Err(ReadError::Partition { partition: partition.clone(), error }));
        }
    }

    fn send(&self, read_id: Option<ReadId>, content: Result<Fetched, ReadError>) {
        let weight = OVERHEAD + content.iter().flat_map(Fetched::messages).map(Message::weight).sum::<usize>();
        self.held.fetch_add(weight, SeqCst);
        // The reader may have been dropped.
        let _ = self.outputs.send(Output { content, read_id, weight });
    }
}

fn flaw(partition: &TopicPartition, from: Offset) -> Option<String> {
    let negative = |what: &str, number: i64| (number < 0).then(|| format!("there is no {what} {number}"));
    let numbers = negative("partition", partition.partition().get().into()).or_else(|| negative("offset", from.get()));
    partition.topic().flaw().or(numbers)
}
