//! A fleet's partitions: who owns each, which are in trouble, and the few of them that one page shows.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use serde::Serialize;

use super::view::Account;
use crate::admin::PartitionLag;
use crate::fleet::control::{Control, Target};
use crate::fleet::report::{PartitionReport, Presence, RouteReport};
use crate::fleet::values::{Id, ProcessId, RouteId, Time};
use crate::model::message::{Partition, Topic};
use crate::telemetry::status::PAUSED_KEY;

/// The states that only the whole fleet can have.
pub(crate) const NO_OWNER: &str = "no_owner";
pub(crate) const TWO_OWNERS: &str = "two_owners";
/// librdkafka's limit for a topic, and ours for all that the reports count together. More means that one is damaged.
pub(super) const MOST_PARTITIONS: usize = 100_000;
const MOST_CARDS: usize = 3;

/// How much a partition needs an operator. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Trouble {
    /// It won't go on by itself.
    Bad,
    Warn,
    Paused,
    None,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct PartitionView {
    #[serde(flatten)]
    pub(crate) route: RouteId,
    pub(crate) topic: Topic,
    /// Without an owner, it has the figures of the last one, or else the brokers'.
    #[serde(flatten)]
    pub(crate) report: PartitionReport,
    pub(crate) lag: Option<u64>,
    pub(crate) owners: Vec<ProcessId>,
    /// The process that had it when it went silent.
    pub(crate) last_owner: Option<ProcessId>,
    pub(crate) dead_letter_queue: Option<Topic>,
    /// The stored pause that covers it.
    pub(crate) pause: Option<Id>,
    pub(crate) trouble: Trouble,
    /// When its trouble began, as far as that is known.
    #[serde(skip)]
    since: Time,
}

/// One process's word that it has a partition.
struct Claim<'a> {
    account: &'a Account<'a>,
    report: &'a PartitionReport,
}

impl PartitionView {
    /// `claims` are oldest first.
    fn new(route: &RouteReport, (topic, number): (&Topic, Partition), claims: &[Claim<'_>], now: Time) -> Self {
        let live = claims.iter().filter(|claim| claim.account.presence == Presence::Reporting);
        // A report from before the partition's latest owner got it says nothing about now.
        let taken = live.clone().map(|claim| claim.report.owned_since).max().unwrap_or_default();
        let owners = Vec::from_iter(live.filter(|claim| claim.account.process.reported >= taken).rev());
        let last = owners.first().copied().or(claims.last());
        let mut report =
            last.map_or_else(|| PartitionReport { partition: number, ..Default::default() }, |it| it.report.clone());
        let mut since = report.blocker.as_ref().map(|blocker| blocker.since);
        if owners.is_empty() {
            (report.state, report.running_jobs, report.lag_time, report.paused) = (NO_OWNER.into(), 0, None, None);
            (report.blocker, report.error, report.held_bytes) = (None, None, 0);
            since = Some(last.map(|claim| claim.account.process.reported).unwrap_or_default());
        } else if owners.len() > 1 {
            (report.state, since) = (TWO_OWNERS.into(), Some(taken));
        }
        let trouble = match &*report.state {
            NO_OWNER | TWO_OWNERS | "hung" | "stuck" | "stalled" => Trouble::Bad,
            "retrying" | "waiting_for_memory" => Trouble::Warn,
            _ if report.error.is_some() => Trouble::Warn,
            "paused" => Trouble::Paused,
            _ if report.blocker.as_ref().is_some_and(|it| it.error.as_deref() == Some(PAUSED_KEY)) => Trouble::Paused,
            _ => Trouble::None,
        };
        Self {
            route: route.id.clone(),
            topic: topic.clone(),
            lag: report.end.zip(report.committed).map(|(end, committed)| end.since(committed)),
            owners: owners.iter().map(|claim| claim.account.process.id.clone()).collect(),
            last_owner: last.filter(|_| owners.is_empty()).map(|claim| claim.account.process.id.clone()),
            dead_letter_queue: route.dead_letter_queue.clone(),
            pause: None,
            trouble,
            since: since.unwrap_or(now),
            report,
        }
    }

    pub(crate) fn name(&self) -> String {
        format!("{}/{}", self.topic, self.report.partition)
    }

    pub(super) fn is(&self, target: &Target) -> bool {
        (&self.topic, Some(self.report.partition)) == (&target.topic, target.partition)
            && self.route.consumer_group == target.consumer_group
    }

    /// Whether its backlog waits for an operator.
    pub(super) fn is_held_up(&self) -> bool {
        matches!(self.trouble, Trouble::Bad | Trouble::Paused) && self.report.state != TWO_OWNERS
    }

    pub(crate) fn error(&self) -> Option<&str> {
        self.report.blocker.as_ref().and_then(|blocker| blocker.error.as_deref()).or(self.report.error.as_deref())
    }

    /// Trouble first, and the longest first. The others go between working and idle all the time, which mustn't move them.
    pub(crate) fn urgency(&self) -> (Trouble, Time) {
        (self.trouble, if self.trouble < Trouble::Paused { self.since } else { Time::NEVER })
    }
}

/// A route's partitions, by topic and number. With `lags`, which may be empty, those that nobody owns are among them,
/// up to `room`.
pub(super) fn partitions_of(
    route: &RouteReport,
    accounts: &[Account<'_>],
    lags: Option<&[PartitionLag]>,
    room: usize,
    control: &Control,
    now: Time,
) -> Vec<PartitionView> {
    let mut claims = BTreeMap::<_, Vec<_>>::new();
    for account in accounts {
        for (topic, report) in
            account.route.topics.iter().flat_map(|(name, it)| it.partitions.iter().map(move |it| (name, it)))
        {
            claims.entry((topic, report.partition)).or_default().push(Claim { account, report });
        }
    }
    // The newest report knows best which topics there still are.
    let counts = route.topics.iter().map(|(topic, it)| (topic, 0..it.partition_count));
    let counted =
        counts.flat_map(|(topic, numbers)| numbers.map(move |number| (topic, Partition::new(number)))).take(room);
    let lags = lags
        .map(|lags| BTreeMap::from_iter(lags.iter().map(|it| ((it.partition.topic(), it.partition.partition()), it))));
    let expected =
        std::collections::BTreeSet::from_iter(lags.iter().flat_map(|lags| counted.clone().chain(lags.keys().copied())));
    expected.iter().for_each(|name| _ = claims.entry(*name).or_default());

    let pauses = control.pauses_in_force(now).filter(|(_, it)| it.target.consumer_group == route.id.consumer_group);
    let pauses = Vec::from_iter(pauses.filter(|(_, pause)| pause.target.key.is_none()));
    let view = |(name, claims): ((&Topic, Partition), Vec<Claim<'_>>)| {
        let mut view = PartitionView::new(route, name, &claims, now);
        if view.owners.is_empty() {
            expected.get(&name)?;
            if let Some(lag) = lags.as_ref().and_then(|lags| lags.get(&name)) {
                (view.report.committed, view.report.end, view.lag) = (lag.committed, Some(lag.end), lag.lag);
                view.report.remaining = lag.remaining.or(Some(lag.end.since(lag.start)));
            }
        }
        let covers =
            |it: &Target| [name.0, &route.id.route].contains(&&it.topic) && it.partition.is_none_or(|it| it == name.1);
        let covering = pauses.iter().filter(|(_, pause)| covers(&pause.target));
        view.pause = covering.max_by_key(|(_, pause)| pause.end()).map(|(id, _)| (*id).clone());
        Some(view)
    };
    claims.into_iter().filter_map(view).collect()
}

type Order = fn(&PartitionView, &PartitionView) -> Ordering;

pub(crate) const ORDERS: [(&str, Order); 13] = [
    ("state", |one, other| one.urgency().cmp(&other.urgency())),
    ("partition", |one, other| (&one.topic, one.report.partition).cmp(&(&other.topic, other.report.partition))),
    ("consumer_group", |one, other| one.route.consumer_group.cmp(&other.route.consumer_group)),
    ("owners", |one, other| one.owners.cmp(&other.owners)),
    ("remaining", |one, other| one.report.remaining.cmp(&other.report.remaining)),
    ("lag", |one, other| one.lag.cmp(&other.lag)),
    ("lag_seconds", |one, other| one.report.lag_time.cmp(&other.report.lag_time)),
    ("waiting", |one, other| one.report.waiting.cmp(&other.report.waiting)),
    ("deferred", |one, other| one.report.deferred.cmp(&other.report.deferred)),
    ("committed", |one, other| one.report.committed.cmp(&other.report.committed)),
    ("end", |one, other| one.report.end.cmp(&other.report.end)),
    ("running_jobs", |one, other| one.report.running_jobs.cmp(&other.report.running_jobs)),
    ("held_bytes", |one, other| one.report.held_bytes.cmp(&other.report.held_bytes)),
];

pub(crate) struct Choice {
    /// Every word must match. One like `orders/1` means that partition, and not `orders/10` too.
    pub(crate) filter: String,
    pub(crate) state: Option<String>,
    pub(crate) order: Order,
    pub(crate) is_descending: bool,
    pub(crate) limit: usize,
    /// Without this, a filter would give away the keys and the errors that the answer hides.
    pub(crate) may_read_texts: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct StateCount<'a> {
    state: &'a str,
    partitions: usize,
    troubled: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct SharedError<'a> {
    error: &'a str,
    partitions: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct Chosen<'a> {
    partitions: Vec<&'a PartitionView>,
    /// How many match, and how many of those are in trouble.
    matching: usize,
    matching_troubled: usize,
    /// The most urgent of those.
    trouble: Vec<&'a PartitionView>,
    /// An error that so many of them have that it points at what they share.
    shared_error: Option<SharedError<'a>>,
    /// The rest is of all partitions.
    states: Vec<StateCount<'a>>,
    furthest_behind: Option<&'a PartitionView>,
}

impl Choice {
    pub(crate) fn apply<'a>(&self, all: &'a [PartitionView]) -> Chosen<'a> {
        let filter = self.filter.to_lowercase();
        let is_name =
            |word: &str| all.iter().any(|partition| word.contains('/') && partition.name().eq_ignore_ascii_case(word));
        let words = Vec::from_iter(filter.split_whitespace().take(10).map(|word| (word, is_name(word))));
        let matches = |partition: &&PartitionView| {
            let (name, text) = (|| partition.name(), std::cell::LazyCell::new(|| self.text_of(partition)));
            self.state.as_ref().is_none_or(|state| *state == partition.report.state)
                && words.iter().all(
                    |(word, is_name)| if *is_name { name().eq_ignore_ascii_case(word) } else { text.contains(word) },
                )
        };
        let mut partitions = Vec::from_iter(all.iter().filter(matches));
        let mut trouble = Vec::from_iter(partitions.iter().copied().filter(|it| it.trouble != Trouble::None));
        let (matching, matching_troubled) = (partitions.len(), trouble.len());
        trouble.sort_by_key(|partition| partition.urgency());
        partitions
            .sort_by(|one, other| if self.is_descending { (self.order)(other, one) } else { (self.order)(one, other) });
        partitions.truncate(self.limit);

        let mut errors = BTreeMap::<_, usize>::new();
        let failing = trouble.iter().filter(|it| self.may_read_texts && it.trouble != Trouble::Paused);
        failing.filter_map(|it| it.error()).for_each(|error| *errors.entry(error).or_default() += 1);
        let shared =
            errors.into_iter().min_by_key(|(_, count)| Reverse(*count)).filter(|(_, count)| *count > MOST_CARDS);
        trouble.truncate(MOST_CARDS);

        let mut states = BTreeMap::new();
        for PartitionView { report: PartitionReport { state, .. }, trouble, .. } in all {
            let count = states.entry(state).or_insert(StateCount { state, partitions: 0, troubled: 0 });
            count.partitions += 1;
            count.troubled += usize::from(*trouble != Trouble::None);
        }
        let behind = all.iter().filter(|it| it.report.lag_time.is_some_and(|age| !age.is_zero()));
        Chosen {
            partitions,
            matching,
            matching_troubled,
            trouble,
            shared_error: shared.map(|(error, partitions)| SharedError { error, partitions }),
            states: states.into_values().collect(),
            furthest_behind: behind.max_by_key(|partition| partition.report.lag_time),
        }
    }

    fn text_of(&self, partition: &PartitionView) -> String {
        let (name, state) = (partition.name(), partition.report.state.replace('_', " "));
        let key = partition.report.blocker.as_ref().and_then(|blocker| blocker.key.as_deref());
        let texts = [key, partition.error()].into_iter().flatten().filter(|_| self.may_read_texts);
        let owners = partition.owners.iter().chain(&partition.last_owner).map(|owner| owner.as_str());
        let public = [&name, &state, &partition.route.consumer_group, partition.route.route.as_str()];
        Vec::from_iter(public.into_iter().chain(owners).chain(texts)).join(" ").to_lowercase()
    }
}
