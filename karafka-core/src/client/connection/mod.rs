//! One live consumer, as parts that never wait for a broker. The listener and the blocking calls
//! of [`Client`](super::Client) both run on these.

mod closing;
mod discovery;
mod fencing;
mod heartbeats;
mod identity;
mod lease;
mod overtaking;
mod renewal;
mod revocation;
mod subscription;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::diagnosis::{Diagnosis, advise, advise_on_batch};
use super::feeds::{Feeds, RETRY_INTERVAL};
use super::settings::ClientSettings;
use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::message::{Commit, GroupMetadata, LeaderEpoch, SeekTarget, Topic, TopicPartition, epoch_millis};
use crate::native::{Event, NativeConsumer, Pinger};
use crate::oauth;
use crate::protocol::{Drained, Notice, RequestId};
use crate::statistics::Statistics;
use discovery::Discovery;
pub(crate) use fencing::StaleRequests;
use lease::Lease;
use overtaking::Round;
use revocation::Revocation;
use subscription::TOPIC_CHECK_AFTER;

/// How long a query for offsets may take before it fails.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look for what librdkafka sends no event for: the end of an outage, and a KIP-848
/// group that has taken the member in and has no partition for it.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// librdkafka has left the group, because events weren't served for `max.poll.interval.ms`.
const POLL_INTERVAL_EXCEEDED: ErrorCode = ErrorCode::new(-147);

pub(crate) struct Connection {
    // The queues must be dropped before the client.
    feeds: Feeds,
    client: NativeConsumer,
    settings: Arc<ClientSettings>,
    doorbell: Arc<Doorbell>,
    subscription: Vec<Topic>,
    discovery: Option<Discovery>,
    notices: VecDeque<Notice>,
    revocation: Option<Revocation>,
    round: Round,
    /// librdkafka calls the assignment lost, but only topics are, and the member keeps the others.
    shedding: bool,
    commit_in_flight: Option<u64>,
    unanswered: BTreeSet<u64>,
    renewal: Option<renewal::Renewal>,
    /// It is not replaced before this.
    replace_at: Instant,
    stale_requests: StaleRequests,
    lease: Lease,
    /// Set while a KIP-848 member has partitions.
    pinger: Option<Pinger>,
    diagnosis: Diagnosis,
    /// When it last had no event left to serve.
    served_at: Instant,
    check_topics_at: Option<Instant>,
    check_joined_at: Option<Instant>,
    outage: Option<Probe>,
    rejoin: Option<heartbeats::Rejoin>,
    /// The group has dropped this member, and not taken it in again. librdkafka doesn't count the
    /// assignment as lost if that happens during a rebalance.
    evicted: bool,
    /// The member id under which it got the partitions that it has.
    owner_id: String,
    /// Queries for commits that wait for the eviction to end. Until then, others may be committing.
    postponed: Vec<(u64, Vec<TopicPartition>)>,
}

/// The query whose answer shows that a broker can be reached again.
enum Probe {
    Due(Instant),
    Sent,
}

/// The numbers of the connection's own requests; its users count up from 1.
const TOPIC_CHECK: u64 = usize::MAX as u64;
const PROBE: u64 = TOPIC_CHECK - 1;
const REJOIN: u64 = TOPIC_CHECK - 2;
const REWIND: u64 = TOPIC_CHECK - 3;

impl Connection {
    /// A consumer of its subscription group's routes.
    pub(crate) fn open(settings: &Arc<ClientSettings>, doorbell: &Arc<Doorbell>) -> Result<Self, KafkaError> {
        let mut connection = Self::unsubscribed(settings, doorbell)?;
        connection.discovery = Discovery::of(&settings.group);
        // Otherwise the first survey says what to take, which saves the group a rebalance.
        if settings.group.discovery_interval().is_none() {
            connection.subscribe(settings.group.topics().to_vec())?;
        }
        Ok(connection)
    }

    /// A consumer that joins no group, and has the partitions that it is [given](Self::assign). It
    /// may still read and write its group's commits, while that has no members.
    pub(crate) fn unsubscribed(settings: &Arc<ClientSettings>, doorbell: &Arc<Doorbell>) -> Result<Self, KafkaError> {
        let bell = Arc::clone(doorbell);
        let client = NativeConsumer::new(settings.properties.to_config()?, Box::new(move || bell.ring()))?;
        Ok(Self {
            feeds: Feeds::new(Arc::clone(doorbell), settings.traits.incremental),
            client,
            settings: Arc::clone(settings),
            doorbell: Arc::clone(doorbell),
            subscription: Vec::new(),
            discovery: None,
            notices: VecDeque::new(),
            revocation: None,
            round: Round::Settled,
            shedding: false,
            commit_in_flight: None,
            unanswered: BTreeSet::new(),
            renewal: None,
            replace_at: Instant::now(),
            stale_requests: StaleRequests::None,
            lease: Lease::new(settings.traits),
            pinger: None,
            diagnosis: Diagnosis::default(),
            served_at: Instant::now(),
            check_topics_at: None,
            check_joined_at: None,
            outage: None,
            rejoin: None,
            evicted: false,
            owner_id: String::new(),
            postponed: Vec::new(),
        })
    }

    /// Gives an [unsubscribed](Self::unsubscribed) consumer partitions that it doesn't have yet, paused.
    /// Under the eager protocol they replace those that it has.
    pub(crate) fn assign(&mut self, partitions: &[TopicPartition]) -> Result<(), KafkaError> {
        self.feeds.assign(&self.client, partitions)
    }

    /// Whether it has lost every broker, and has had no answer since.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.outage.is_some()
    }

    pub(crate) fn name(&self) -> String {
        self.client.handle().name()
    }

    pub(crate) fn group_metadata(&self) -> Result<GroupMetadata, KafkaError> {
        self.client.group_metadata()
    }

    /// A classic member's id is cleared when it leaves its group, or learns that it was dropped.
    fn has_no_id(&self) -> bool {
        self.client.standing().is_some_and(|(_, has_id)| !has_id)
    }

    /// The next notice. Asking keeps the membership alive.
    pub(crate) fn poll(&mut self) -> Option<Notice> {
        while self.notices.is_empty() {
            let Some(event) = self.client.poll() else {
                self.notice_overtaking(false);
                self.notice_loss();
                self.served_at = Instant::now();
                self.watch_lease(self.served_at);
                self.notices.extend(self.feeds.take_readable().into_iter().map(Notice::Readable));
                break;
            };
            let is_revocation = matches!(event, Event::Revoke(_));
            self.serve(event);
            // What waits behind it may show that the group has gone on already.
            while is_revocation && let Some(event) = self.client.poll() {
                self.serve(event);
            }
        }
        self.notices.pop_front()
    }

    /// The rebalance that an eviction interrupted still ends with an assignment, which proves nothing.
    fn notice_readmission(&mut self) {
        let broker_assigns = self.settings.traits.broker_assigns;
        self.evicted =
            self.evicted && if broker_assigns { self.feeds.partitions().next().is_some() } else { self.has_no_id() };
        for (request, partitions) in std::mem::take(&mut self.postponed) {
            self.find_committed(request, &partitions);
        }
    }

    fn serve(&mut self, event: Event) {
        if let Event::Answer { request, result } = &event {
            self.unanswered.remove(request);
            if result.iter().flatten().any(|(_, found)| found.is_ok()) {
                self.diagnosis.forget();
            }
        }
        match event {
            Event::Assign(_) if self.notice_overtaking(true) => self.decline(true),
            Event::Revoke(_) if self.notice_overtaking(false) => self.decline(false),
            Event::Assign(partitions) => {
                self.round = Round::Settled;
                self.check_joined_at = None;
                self.restart_renewal();
                self.membership_confirmed();
                self.renew_lease(&partitions);
                self.notice_readmission();
                let renewed = self.renew_ownership();
                self.notices.extend((!renewed.is_empty()).then_some(Notice::Assigned(renewed)));
                self.discovery.iter_mut().for_each(|discovery| discovery.forget(&partitions));
                self.take_assignment(partitions);
                // It shows which topics these are, so that a later one of the same name is noticed.
                self.survey_now();
            }
            Event::Revoke(partitions) => self.revoked(partitions),
            Event::Surveyed(result) => self.surveyed(result),
            Event::Answer { request: 0, .. } | Event::Other => {}
            Event::Answer { request: TOPIC_CHECK, result: Ok(answers) } => self.report_missing_topics(answers),
            Event::Answer { request: TOPIC_CHECK, .. } => {
                self.check_topics_at = Some(Instant::now() + TOPIC_CHECK_AFTER)
            }
            Event::Answer { request: REJOIN, result } => {
                self.coordinator_answered(result.err().is_none_or(|error| error.code().is_about_topic()))
            }
            Event::SessionSettings(settings) => self.session_settings_found(settings),
            Event::Answer { request: PROBE, result } => {
                let reached = result.iter().flatten().any(|(_, found)| found.is_ok());
                self.outage = (!reached).then(|| Probe::Due(Instant::now() + PROBE_INTERVAL));
                self.notices.push_back(Notice::Answer { request: RequestId(PROBE), result });
            }
            Event::Answer { request, mut result } => {
                let of_commit = self.commit_in_flight.take_if(|in_flight| *in_flight == request).is_some();
                if of_commit {
                    self.commit_answered(&result);
                }
                self.examine(&mut result, of_commit);
                self.notices.push_back(Notice::Answer { request: RequestId(request), result });
            }
            Event::Error { error, .. } if error.code() == ErrorCode::PARTITION_EOF => {}
            Event::Error { error, partition } => {
                if [ErrorCode::ALL_BROKERS_DOWN, ErrorCode::AUTHENTICATION].contains(&error.code()) {
                    self.outage.get_or_insert(Probe::Due(Instant::now() + PROBE_INTERVAL));
                }
                if error.code() == ErrorCode::ALL_BROKERS_DOWN || error.code().means_no_answer() {
                    self.membership_disturbed();
                }
                self.evicted |= error.code() == POLL_INTERVAL_EXCEEDED;
                // The event of a fatal error carries the code of its cause, like any other.
                let fatal = self.client.handle().fatal_error();
                let fatal = fatal.filter(|fatal| [fatal.code(), ErrorCode::FATAL].contains(&error.code()));
                if !fatal.as_ref().is_some_and(|fatal| self.recover_from_fencing(fatal)) {
                    self.report(fatal.unwrap_or(error), partition);
                }
            }
            Event::Statistics(json) => match Statistics::parse(&json, self.settings.traits.read_committed) {
                Ok(mut statistics) => {
                    // librdkafka also lists each partition whose commit was looked up, such as the pinger's.
                    let assigned: BTreeSet<_> = self.feeds.partitions().collect();
                    statistics.retain(|figures| assigned.contains(figures.partition()));
                    self.notices.push_back(Notice::Statistics(statistics));
                }
                Err(error) => self.report(
                    KafkaError::new(ErrorCode::FAILED, format!("cannot read librdkafka's statistics: {error}")),
                    None,
                ),
            },

            Event::TokenWanted => oauth::refresh(self.settings.tokens.as_ref(), self.client.handle()),
            Event::Stray(partition) => self.feeds.steer(&partition, None, None),
        }
    }

    fn take_assignment(&mut self, partitions: Vec<TopicPartition>) {
        match self.assign(&partitions) {
            Ok(()) => self.notices.push_back(Notice::Assigned(partitions)),
            Err(error) => self.report(error.during("cannot take the assignment").into_fatal(), None),
        }
    }

    fn report(&mut self, error: KafkaError, partition: Option<TopicPartition>) {
        if !self.foretells_deletion(&error, partition.as_ref()) {
            let error = self.diagnosis.explain(error, &self.settings.properties);
            self.notices.push_back(Notice::Error { error, partition });
            self.doorbell.ring();
        }
    }

    /// One to name in a question that is only about whether a broker answers.
    fn any_partition(&self) -> Option<TopicPartition> {
        let first_topic = || self.subscription.first().map(|topic| TopicPartition::new(topic, 0));
        self.feeds.partitions().next().cloned().or_else(first_topic)
    }

    fn probe(&mut self, now: Instant) {
        let any = self.any_partition();
        let sent = self.client.find_offsets(PROBE, any.iter().map(|partition| (partition, -1)), false, QUERY_TIMEOUT);
        self.outage = Some(if sent.is_ok() { Probe::Sent } else { Probe::Due(now + PROBE_INTERVAL) });
    }

    /// Lets a partition flow: from `from`, or else right after the last message delivered.
    /// A position with a leader epoch is validated first.
    pub(crate) fn fetch(&mut self, partition: &TopicPartition, from: Option<&Commit>) {
        self.feeds.steer(partition, Some(true), from);
    }

    /// Stops fetching a partition, and discards what was prefetched.
    pub(crate) fn pause(&mut self, partition: &TopicPartition) {
        self.feeds.steer(partition, Some(false), None);
    }

    /// Moves a partition, and leaves it flowing or paused.
    pub(crate) fn seek(&mut self, partition: &TopicPartition, to: &Commit) {
        self.feeds.steer(partition, None, Some(to));
    }

    /// The latest leader epoch under which a partition was read.
    pub(crate) fn epoch(&self, partition: &TopicPartition) -> Option<LeaderEpoch> {
        self.feeds.epoch(partition)
    }

    pub(crate) fn drain(&mut self, partition: &TopicPartition, max_messages: usize, max_bytes: usize) -> Drained {
        let (mut drain, errors) = self.feeds.drain(partition, max_messages, max_bytes);
        let of_batch = |error: KafkaError| if error.code().means_bad_batch() { advise_on_batch(error) } else { error };
        drain.failure = drain.failure.map(|error| advise(of_batch(error), &self.settings.properties));
        errors.into_iter().for_each(|error| self.report(of_batch(error), Some(partition.clone())));
        if drain.out_of_range {
            self.survey_before_offsets();
        }
        drain
    }

    /// Carries out the fetches, pauses and seeks asked for. Returns when to call it again at the latest.
    pub(crate) fn sync(&mut self, now: Instant) -> Option<Instant> {
        if self.check_topics_at.take_if(|at| *at <= now).is_some() {
            self.check_topics();
        }
        if self.check_joined_at.take_if(|at| *at <= now).is_some() {
            self.check_joined(now);
        }
        if matches!(self.outage, Some(Probe::Due(at)) if at <= now) {
            self.probe(now);
        }
        self.rejoin_if_due(now);
        self.watch_revocation(now);
        self.survey_if_due(now);
        self.prepare_renewal();
        self.feeds.end_rests(now);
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
        let sent = if !self.assignment_lost() {
            self.client.commit(request, commits)
        } else if self.discovery.is_some() && !self.evicted && self.client.has_events() {
            Err(KafkaError::new(ErrorCode::REBALANCE_IN_PROGRESS, "it is not known yet which partitions are lost"))
        } else {
            Err(KafkaError::new(ErrorCode::ASSIGNMENT_LOST, "the assignment is lost"))
        };
        if sent.is_ok() {
            self.commit_in_flight = Some(request);
            self.commit_sent(Instant::now());
        }
        self.answer_if_unsent(request, sent);
    }

    pub(crate) fn find_committed(&mut self, request: u64, partitions: &[TopicPartition]) {
        if self.evicted {
            self.unanswered.insert(request);
            return self.postponed.push((request, partitions.to_vec()));
        }
        let sent = self.client.find_committed(request, self.settings.group.consumer_group(), partitions, QUERY_TIMEOUT);
        self.answer_if_unsent(request, sent);
    }

    /// Finds the offsets of starts, ends and times. A partition may appear once.
    pub(crate) fn find_offsets(&mut self, request: u64, targets: &[(TopicPartition, SeekTarget)]) {
        if self.discovery.as_mut().is_some_and(|discovery| discovery.keeps_back(request, targets)) {
            self.unanswered.insert(request);
            return;
        }
        let timestamp = |target: &SeekTarget| match *target {
            SeekTarget::Start => -2,
            SeekTarget::Time(time) => epoch_millis(time),
            SeekTarget::End | SeekTarget::Offset(_) => -1,
        };
        let timestamps = targets.iter().map(|(partition, target)| (partition, timestamp(target)));
        let sent = self.client.find_offsets(request, timestamps, self.settings.traits.read_committed, QUERY_TIMEOUT);
        self.answer_if_unsent(request, sent);
    }

    /// Lists a topic's partitions. The answer has an entry without an offset for each.
    pub(crate) fn find_partitions(&mut self, request: u64, topic: &Topic) {
        let sent = self.client.find_partitions(request, topic, QUERY_TIMEOUT);
        self.answer_if_unsent(request, sent);
    }

    fn answer_if_unsent(&mut self, request: u64, sent: Result<(), KafkaError>) {
        match sent {
            Ok(()) => _ = self.unanswered.insert(request),
            Err(error) => {
                self.unanswered.remove(&request);
                self.notices.push_back(Notice::Answer { request: RequestId(request), result: Err(error) });
                self.doorbell.ring();
            }
        }
    }
}
