//! One live consumer, as parts that never wait for a broker. The listener and the blocking calls
//! of [`Client`](super::Client) both run on these.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::diagnosis::{advise, log_line};
use super::feeds::{Feeds, RETRY_INTERVAL};
use super::settings::ClientSettings;
use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::insights::Statistics;
use crate::message::{Commit, Offset, SeekTarget, TopicPartition, epoch_millis};
use crate::native::{Event, NativeConsumer, PerPartition};
use crate::oauth;
use crate::protocol::{Drained, Notice, RequestId};

/// How long a query for offsets may take before it fails.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// When to ask whether the topics of an empty assignment exist. A KIP-848 group doesn't say.
const TOPIC_CHECK_AFTER: Duration = Duration::from_secs(2);

/// The group's demand for partitions, not answered yet.
struct Revocation {
    partitions: Vec<TopicPartition>,
    lost: bool,
}

pub(crate) struct Connection {
    // The queues must be dropped before the client.
    feeds: Feeds,
    client: NativeConsumer,
    settings: Arc<ClientSettings>,
    doorbell: Arc<Doorbell>,
    notices: VecDeque<Notice>,
    revocation: Option<Revocation>,
    commit_in_flight: Option<u64>,
    check_topics_at: Option<Instant>,
}

/// The request number of the topic check; users of the connection count up from 1.
const TOPIC_CHECK: u64 = usize::MAX as u64;

impl Connection {
    pub(crate) fn open(settings: &Arc<ClientSettings>, doorbell: &Arc<Doorbell>) -> Result<Self, KafkaError> {
        let bell = Arc::clone(doorbell);
        let client = NativeConsumer::new(settings.properties.to_config()?, Box::new(move || bell.ring()))?;
        client.subscribe(settings.group.topics())?;
        Ok(Self {
            feeds: Feeds::new(Arc::clone(doorbell), settings.traits.incremental),
            client,
            settings: Arc::clone(settings),
            doorbell: Arc::clone(doorbell),
            notices: VecDeque::new(),
            revocation: None,
            commit_in_flight: None,
            check_topics_at: settings.traits.broker_assigns.then(|| Instant::now() + TOPIC_CHECK_AFTER),
        })
    }

    pub(crate) fn name(&self) -> String {
        self.client.handle().name()
    }

    pub(crate) fn assignment_lost(&self) -> bool {
        self.client.assignment_lost()
    }

    pub(crate) fn group_metadata(&self) -> Result<Vec<u8>, KafkaError> {
        self.client.group_metadata()
    }

    /// The next notice. Asking keeps the membership alive.
    pub(crate) fn poll(&mut self) -> Option<Notice> {
        while self.notices.is_empty() {
            let Some(event) = self.client.poll() else {
                self.notice_loss();
                self.notices.extend(self.feeds.take_readable().into_iter().map(Notice::Readable));
                break;
            };
            self.serve(event);
        }
        self.notices.pop_front()
    }

    /// librdkafka sends no second event when partitions that it has asked back are lost.
    fn notice_loss(&mut self) {
        if let Some(revocation) =
            self.revocation.as_mut().filter(|revocation| !revocation.lost && self.client.assignment_lost())
        {
            revocation.lost = true;
            self.notices.push_back(Notice::Revoked { partitions: revocation.partitions.clone(), lost: true });
        }
    }

    fn serve(&mut self, event: Event) {
        match event {
            Event::Assign(partitions) => {
                match self.feeds.assign(&self.client, &partitions, self.settings.placeholder) {
                    Ok(()) => self.notices.push_back(Notice::Assigned(partitions)),
                    Err(error) => self.report(error.during("cannot take the assignment").into_fatal(), None),
                }
            }
            Event::Revoke(partitions) => {
                let lost = self.client.assignment_lost();
                self.revocation = Some(Revocation { partitions: partitions.clone(), lost });
                self.notices.push_back(Notice::Revoked { partitions, lost });
            }
            Event::Answer { request: 0, .. } | Event::Other => {}
            Event::Answer { request: TOPIC_CHECK, result } => self.report_missing_topics(result.unwrap_or_default()),
            Event::Answer { request, result } => {
                self.commit_in_flight.take_if(|in_flight| *in_flight == request);
                self.notices.push_back(Notice::Answer { request: RequestId(request), result });
            }
            Event::Error { error, .. } if error.code() == ErrorCode::PARTITION_EOF => {}
            Event::Error { error, partition } => {
                let fatal = (error.code() == ErrorCode::FATAL).then(|| self.client.handle().fatal_error()).flatten();
                self.report(fatal.unwrap_or(error), partition);
            }
            Event::Statistics(json) => match Statistics::parse(&json, self.settings.traits.read_committed) {
                Ok(statistics) => self.notices.push_back(Notice::Statistics(statistics)),
                Err(error) => self.report(
                    KafkaError::new(ErrorCode::FAILED, format!("cannot read librdkafka's statistics: {error}")),
                    None,
                ),
            },
            Event::Log { level, facility, line } => log_line(level, &facility, &line),
            Event::TokenWanted => oauth::refresh(self.settings.tokens.as_ref(), self.client.handle()),
            Event::Stray(partition) => self.feeds.steer(&partition, None, None),
        }
    }

    fn report(&mut self, error: KafkaError, partition: Option<TopicPartition>) {
        self.notices.push_back(Notice::Error { error: advise(error, &self.settings.properties), partition });
        self.doorbell.ring();
    }

    fn check_topics(&mut self) {
        for topic in self.settings.group.topics() {
            if self.feeds.partitions().all(|partition| partition.topic() != topic) {
                // Only a reminder hangs on this query, so its own failure is of no interest.
                let _ = self.client.find_offsets(
                    TOPIC_CHECK,
                    [(&TopicPartition::new(topic, 0), -1)],
                    false,
                    TOPIC_CHECK_AFTER,
                );
            }
        }
    }

    fn report_missing_topics(&mut self, answers: PerPartition<Option<Commit>>) {
        for (partition, result) in answers {
            if let Err(error) = result {
                let error = error.during(format_args!("subscribed topic not available: {}", partition.topic()));
                self.report(error, None);
            }
        }
    }

    /// Answers the revocation.
    pub(crate) fn release(&mut self) {
        if let Some(Revocation { partitions, .. }) = self.revocation.take()
            && let Err(error) = self.feeds.unassign(&self.client, &partitions)
        {
            self.report(error.during("cannot give partitions back").into_fatal(), None);
        }
    }

    /// Lets a partition flow: from `from`, or else right after the last message delivered.
    pub(crate) fn fetch(&mut self, partition: &TopicPartition, from: Option<Offset>) {
        self.feeds.steer(partition, Some(true), from);
    }

    /// Stops fetching a partition, and discards what was prefetched.
    pub(crate) fn pause(&mut self, partition: &TopicPartition) {
        self.feeds.steer(partition, Some(false), None);
    }

    /// Moves a partition, and leaves it flowing or paused.
    pub(crate) fn seek(&mut self, partition: &TopicPartition, offset: Offset) {
        self.feeds.steer(partition, None, Some(offset));
    }

    pub(crate) fn drain(&mut self, partition: &TopicPartition, max_messages: usize, max_bytes: usize) -> Drained {
        let (drain, errors) = self.feeds.drain(partition, max_messages, max_bytes);
        for error in errors {
            self.report(error, Some(partition.clone()));
        }
        drain
    }

    /// Carries out the fetches, pauses and seeks asked for. Returns when to call it again at the latest.
    pub(crate) fn sync(&mut self, now: Instant) -> Option<Instant> {
        if self.check_topics_at.take_if(|at| *at <= now).is_some() {
            self.check_topics();
        }
        if self.feeds.is_stale() {
            let undisturbed = self.revocation.is_none() && self.commit_in_flight.is_none() && !self.client.has_events();
            if let Err(error) = self.feeds.sync(&self.client, undisturbed, now) {
                self.report(error.during("cannot pause, resume or seek"), None);
            }
        }
        self.feeds.is_stale().then(|| now + RETRY_INTERVAL)
    }

    /// Commits. The caller vouches for owning the partitions, and keeps one commit in flight at
    /// most, since two can land in the wrong order.
    pub(crate) fn commit(&mut self, request: u64, commits: &[(TopicPartition, Commit)]) {
        // librdkafka would send it, with the generation of a membership that it has since renewed.
        let sent = if self.client.assignment_lost() {
            Err(KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the assignment is lost"))
        } else {
            self.client.commit(request, commits)
        };
        if sent.is_ok() {
            self.commit_in_flight = Some(request);
        }
        self.answer_if_unsent(request, sent);
    }

    pub(crate) fn find_committed(&mut self, request: u64, partitions: &[TopicPartition]) {
        let sent = self.client.find_committed(request, self.settings.group.consumer_group(), partitions, QUERY_TIMEOUT);
        self.answer_if_unsent(request, sent);
    }

    /// Finds the offsets of starts, ends and times. A partition may appear once.
    pub(crate) fn find_offsets(&mut self, request: u64, targets: &[(TopicPartition, SeekTarget)]) {
        let timestamp = |target: &SeekTarget| match *target {
            SeekTarget::Start => -2,
            SeekTarget::Time(time) => epoch_millis(time),
            SeekTarget::End | SeekTarget::Offset(_) => -1,
        };
        let timestamps = targets.iter().map(|(partition, target)| (partition, timestamp(target)));
        let sent = self.client.find_offsets(request, timestamps, self.settings.traits.read_committed, QUERY_TIMEOUT);
        self.answer_if_unsent(request, sent);
    }

    fn answer_if_unsent(&mut self, request: u64, sent: Result<(), KafkaError>) {
        if let Err(error) = sent {
            self.notices.push_back(Notice::Answer { request: RequestId(request), result: Err(error) });
            self.doorbell.ring();
        }
    }

    /// Leaves the group and frees the client. It returns by `deadline`, and says whether the
    /// group was told.
    pub(crate) fn close(mut self, deadline: Instant) -> bool {
        self.release();
        let traits = self.settings.traits;
        // An unsubscribe leaves the group, and a static member means to keep its place.
        if traits.incremental && !traits.static_member && self.client.unsubscribe().is_ok() {
            self.serve_until(deadline, |connection| {
                connection.feeds.partitions().next().is_none() || connection.client.handle().fatal_error().is_some()
            });
        }
        let left =
            self.client.begin_close().is_ok() && self.serve_until(deadline, |connection| connection.client.is_closed());
        let (alive, ended) = crossbeam_channel::bounded::<()>(0);
        // If no thread can be had, the client is dropped here, without a deadline.
        let _ = std::thread::Builder::new().name("karafka-close".into()).spawn(move || drop((self, alive)));
        let _ = ended.recv_deadline(deadline);
        left
    }

    fn serve_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) -> bool {
        loop {
            let seen = self.doorbell.rings();
            while self.poll().is_some() {
                self.release();
            }
            let now = Instant::now();
            if done(self) || now >= deadline {
                return done(self);
            }
            self.doorbell.wait(seen, deadline.min(now + Duration::from_millis(20)));
        }
    }
}
