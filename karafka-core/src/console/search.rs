//! Finds a route's messages in its source, deferral and dead letter topics, and says what became of each.
//!
//! A message moves from the source to the deferral topic, and from either to the dead letter topic, and each step is
//! stored before the one behind it is erased or committed. So the commits are read first, then the deferral topic, and
//! then the dead letters, and a message that moves meanwhile is never taken for handled.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use memchr::memmem;
use serde::Serialize;
use tokio::sync::watch;

use super::lags::topics_of;
use super::letters::{LetterFacts, Queue};
use super::messages::{Decoder, EXCERPT, Shown, WHOLE};
use super::scan::{Progress, Scan, offsets_at, size_of};
use super::skips::{Skip, Skips};
use super::{FleetConsole, Result, RouteName, bad_request, for_one_request, kafka};
use crate::admin::PartitionLag;
use crate::app::App;
use crate::fleet::values::{Bytes, Time};
use crate::kafka::reader::Reader;
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset, Partition, Topic, TopicPartition, repack};
use crate::model::subscription::SubscriptionGroup;
use crate::replay::{DlqRoute, Ranges, watermarks};
use crate::routing::RouteSpec;
use crate::routing::extension::{Deferral, StoredWait};

/// How many messages a list has unless the operator says otherwise, and the most that they may ask for.
pub(crate) const DEFAULT_LIMIT: usize = 50;
pub(crate) const GREATEST_LIMIT: usize = 200;

/// A message is found if it meets every condition that is given.
#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub(crate) route: RouteName,
    pub(crate) partition: Option<Partition>,
    pub(crate) offset: Option<Offset>,
    pub(crate) key: Option<Bytes>,
    /// `NAME`, or `NAME=VALUE`.
    pub(crate) header: Option<String>,
    /// In its key, a header's value or its payload, as it is or as the registry decodes it.
    pub(crate) text: Option<String>,
    pub(crate) since: Option<SystemTime>,
    pub(crate) until: Option<SystemTime>,
    pub(crate) limit: usize,
    pub(crate) depth: u64,
}

impl Query {
    async fn matches(&self, message: &Message, decoder: &mut Decoder) -> bool {
        let has_header = |wanted: &String| {
            let (name, value) =
                wanted.split_once('=').map_or((&**wanted, None), |(name, value)| (name, Some(value.as_bytes())));
            message
                .headers()
                .any(|it| it.name() == name.as_bytes() && value.is_none_or(|value| it.value() == Some(value)))
        };
        let meets_the_rest = self.partition.is_none_or(|partition| message.partition() == partition)
            && self.offset.is_none_or(|offset| message.offset() == offset)
            && self.key.as_ref().is_none_or(|key| message.key() == Some(key))
            && self.since.is_none_or(|since| message.timestamp() >= Some(since))
            && self.until.is_none_or(|until| message.timestamp().is_some_and(|time| time < until))
            && self.header.as_ref().is_none_or(has_header);
        let Some(text) = self.text.as_ref().filter(|_| meets_the_rest) else { return meets_the_rest };
        let has_text = |part: Option<&[u8]>| part.is_some_and(|part| memmem::find(part, text.as_bytes()).is_some());
        has_text(message.key())
            || has_text(message.payload())
            || message.headers().any(|header| has_text(header.value()))
            || decoder.decode(message).await.is_some_and(|decoded| decoded.to_string().contains(text))
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "fate", rename_all = "snake_case")]
pub(crate) enum Fate {
    /// No commit covers it yet.
    Waiting,
    /// A commit covers it, and it is neither deferred nor a dead letter. Its route may also have filtered or skipped it.
    Handled,
    /// An operator's command has passed over it. With parallel work, a seek also passes over some that are done.
    Skipped {
        skip: Skip,
    },
    /// If `until` has passed, it is due, or waits behind an earlier message of its key.
    Deferred {
        until: Time,
        attempts: u32,
    },
    DeadLettered {
        letter: LetterFacts,
    },
    Replayed {
        letter: LetterFacts,
    },
    /// The search has not read all that would tell.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Found {
    #[serde(flatten)]
    pub(crate) message: Arc<Shown>,
    #[serde(flatten)]
    pub(crate) fate: Fate,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Findings {
    #[serde(flatten)]
    pub(crate) progress: Progress,
    /// The newest first.
    pub(crate) messages: Vec<Found>,
    /// Older ones match too.
    pub(crate) has_more: bool,
}

type Place = (TopicPartition, Offset);

fn place_of(message: &Message) -> Place {
    (message.topic_partition().clone(), message.offset())
}

struct Match {
    message: Message,
    shown: Option<Arc<Shown>>,
    letter: Option<LetterFacts>,
}

/// The newest matches. A message has the same time and place in all three topics, so one that is pushed out never
/// comes back, and nothing need be remembered of it.
#[derive(Default)]
struct Matches {
    kept: BTreeMap<Place, Match>,
    by_age: BTreeSet<(Option<SystemTime>, Place)>,
    /// The live records of the deferral topic about those, by their keys, each with its offset there.
    waits: HashMap<Vec<u8>, (Offset, StoredWait)>,
    has_more: bool,
}

impl Matches {
    fn add(&mut self, message: &Message, limit: usize) -> Option<&mut Match> {
        let place = place_of(message);
        if !self.kept.contains_key(&place) {
            // A copy, or each would keep a whole fetch in memory.
            let copy = repack([message].into_iter()).pop()?;
            self.kept.insert(place.clone(), Match { message: copy, shown: None, letter: None });
            self.by_age.insert((message.timestamp(), place.clone()));
        }
        if self.kept.len() > limit {
            self.by_age.pop_first().and_then(|(_, oldest)| self.kept.remove(&oldest));
            self.has_more = true;
        }
        if self.waits.len() > 8 * limit {
            self.waits.retain(|_, (_, wait)| self.kept.contains_key(&(wait.partition.clone(), wait.offset)));
        }
        self.kept.get_mut(&place)
    }

    /// A message's latest wait, if the deferral topic has a copy of it.
    fn wait_of(&self, (partition, offset): &Place) -> Option<&StoredWait> {
        let waits = self.waits.values().filter(|(_, wait)| (&wait.partition, wait.offset) == (partition, *offset));
        waits.clone().find(|(_, wait)| wait.message.is_some())?;
        waits.max_by_key(|(written_at, _)| *written_at).map(|(_, wait)| wait)
    }
}

/// What a partition's commit says is done.
struct Committed {
    lag: PartitionLag,
    /// If the commit names the keys that wait by their first messages: those of them that have been read.
    waiting_keys: HashMap<Vec<u8>, Offset>,
    firsts_read: HashSet<Offset>,
}

impl Committed {
    fn read(&mut self, message: &Message, route: &RouteSpec) {
        let offset = message.offset();
        if self.lag.progress.waiting.as_ref().is_some_and(|waiting| waiting.firsts.binary_search(&offset).is_ok()) {
            self.firsts_read.insert(offset);
            self.waiting_keys.extend(route.ordering_key(message).map(|key| (key.into_owned(), offset)));
        }
    }

    /// `None` if that depends on messages that have not been read.
    fn covers(&self, message: &Message, route: &RouteSpec) -> Option<bool> {
        let (offset, progress) = (message.offset(), &self.lag.progress);
        if self.lag.committed > Some(offset) || progress.done.iter().any(|done| done.contains(&offset)) {
            return Some(true);
        }
        let Some(waiting) = progress.waiting.as_ref().filter(|waiting| offset < waiting.until) else {
            return Some(false);
        };
        let first = route.ordering_key(message).and_then(|key| self.waiting_keys.get(&*key).copied());
        if waiting.firsts.contains(&offset) || first.is_some_and(|first| first <= offset) {
            return Some(false);
        }
        waiting
            .firsts
            .iter()
            .take_while(|first| **first < offset)
            .all(|first| self.firsts_read.contains(first))
            .then_some(true)
    }
}

struct Search<'a> {
    app: &'a App,
    route: &'a RouteSpec,
    group: &'a SubscriptionGroup,
    query: &'a Query,
    updates: &'a watch::Sender<Findings>,
    scan: Scan,
    decoder: Decoder,
    commits: BTreeMap<TopicPartition, Committed>,
    matches: Matches,
    skips: Skips,
    /// Whether all of the deferral and the dead letter topic has been read.
    knows_detours: bool,
}

impl Search<'_> {
    async fn run(&mut self) -> Result<()> {
        let admin = self.app.admin_of(self.group);
        let mut topics = topics_of(self.route, &admin).await.map_err(kafka)?;
        topics.retain(|topic| [topic, &self.route.topic].contains(&&self.query.route.topic));
        for lag in admin.lag(self.group.consumer_group(), topics).await.map_err(kafka)? {
            if self.query.partition.is_none_or(|wanted| lag.partition.partition() == wanted) {
                let (waiting_keys, firsts_read) = Default::default();
                self.commits.insert(lag.partition.clone(), Committed { lag, waiting_keys, firsts_read });
            }
        }
        if let Some(partition) = self.query.partition.filter(|_| self.commits.is_empty()) {
            return Err(bad_request(format!("there is no partition {}/{partition}", self.query.route.topic)));
        }
        self.knows_detours = self.read_detours().await.unwrap_or_else(|error| {
            self.scan.note(error.text);
            false
        });
        self.read_source().await?;
        self.scan.finish();
        self.update().await;
        Ok(())
    }

    /// Returns whether it has read all.
    async fn read_detours(&mut self) -> Result<bool> {
        let deferral = self.route.deferral.as_deref().and_then(|deferral| Some((deferral, deferral.topic()?)));
        let queue = DlqRoute::new((self.group, self.route));
        if deferral.is_none() && queue.is_none() {
            return Ok(true);
        }
        let (mut reader, mut is_whole) = (for_one_request(self.app.dead_letter_reader()).build().map_err(kafka)?, true);
        if let Some((deferral, topic)) = deferral {
            if let Err(error) = self.read_deferred(&mut reader, deferral, topic).await {
                self.scan.cut(error.text);
            }
            is_whole &= self.scan.is_whole();
        }
        if let Some(route) = queue {
            self.read_letters(&mut reader, route).await?;
            is_whole &= self.scan.is_whole();
        }
        Ok(is_whole)
    }

    async fn is_match(&mut self, message: &Message) -> bool {
        self.commits.contains_key(message.topic_partition()) && self.query.matches(message, &mut self.decoder).await
    }

    async fn read_deferred(&mut self, reader: &mut Reader, deferral: &dyn Deferral, topic: &Topic) -> Result<()> {
        let logs = watermarks(reader, topic).await.map_err(kafka)?;
        self.scan.begin(reader, topic, logs);
        while let Some(records) = self.scan.next(reader).await {
            for record in &records {
                let Some(key) = record.key() else { continue };
                if record.payload().is_none() {
                    self.matches.waits.remove(key);
                    continue;
                }
                let read = Failure::catch(|| deferral.read(record, self.group.consumer_group()));
                let Some(mut wait) = read.map_err(kafka)? else { continue };
                if let Some(message) = &mut wait.message {
                    if !self.is_match(message).await {
                        continue;
                    }
                    let Some(kept) = self.matches.add(message, self.query.limit) else { continue };
                    *message = kept.message.clone();
                }
                if self.matches.kept.contains_key(&(wait.partition.clone(), wait.offset)) {
                    self.matches.waits.insert(key.to_vec(), (record.offset(), wait));
                }
            }
            self.update_if_due().await;
        }
        Ok(())
    }

    async fn read_letters(&mut self, reader: &mut Reader, route: DlqRoute) -> Result<()> {
        let queue = Queue::open(self.app, route, reader, &mut self.scan).await?;
        self.scan.begin(reader, &queue.route.queue, queue.logs.clone());
        while let Some(messages) = self.scan.next(reader).await {
            for message in &messages {
                let Some((letter, facts)) = queue.read(message) else { continue };
                if self.is_match(&letter.original).await
                    && let Some(kept) = self.matches.add(&letter.original, self.query.limit)
                    // A letter that fails again in a replay is written anew.
                    && kept.letter.as_ref().is_none_or(|earlier| earlier.time <= facts.time)
                {
                    kept.letter = Some(facts);
                }
            }
            self.update_if_due().await;
        }
        Ok(())
    }

    async fn source_ranges(&mut self, reader: &Reader) -> Result<Ranges> {
        let mut ranges =
            Ranges::from_iter(self.commits.iter().map(|(partition, it)| (partition.clone(), it.lag.start..it.lag.end)));
        let logs = ranges.clone();
        if let Some(offset) = self.query.offset {
            ranges.values_mut().for_each(|range| *range = offset.max(range.start)..offset.next().min(range.end));
        }
        if let Some(since) = self.query.since
            && let Some(firsts) = offsets_at(reader, &logs, since).await?
        {
            ranges.iter_mut().for_each(|(partition, range)| range.start = range.start.max(firsts[partition]));
        }
        // A message may have an earlier time than those before it, so this is done only where the depth would run out.
        if let Some(until) = self.query.until.filter(|_| size_of(&ranges) > self.scan.depth())
            && let Some(lasts) = offsets_at(reader, &logs, until).await?
        {
            ranges.iter_mut().for_each(|(partition, range)| range.end = range.end.min(lasts[partition]));
            self.scan
                .note(format!("each partition was read only up to its first message from {} on", Time::from(until)));
        }
        ranges.retain(|_, range| !range.is_empty());
        Ok(ranges)
    }

    async fn read_source(&mut self) -> Result<()> {
        let mut reader = for_one_request(self.app.reader_of(self.group)).build().map_err(kafka)?;
        let ranges = self.source_ranges(&reader).await?;
        self.scan.begin(&mut reader, &self.query.route.topic, ranges);
        while let Some(messages) = self.scan.next(&mut reader).await {
            if let Some(committed) = messages.first().and_then(|first| self.commits.get_mut(first.topic_partition())) {
                messages.iter().for_each(|message| committed.read(message, self.route));
            }
            for message in &messages {
                if self.query.matches(message, &mut self.decoder).await {
                    self.matches.add(message, self.query.limit);
                }
            }
            self.update_if_due().await;
        }
        Ok(())
    }

    fn fate(&self, place: &Place, Match { message, letter, .. }: &Match) -> Fate {
        let is_covered = || self.commits.get(&place.0)?.covers(message, self.route);
        match (self.matches.wait_of(place), letter.clone()) {
            (Some(wait), _) => Fate::Deferred { until: wait.due.into(), attempts: wait.attempts },
            (None, Some(letter)) if letter.replayed == Some(true) => Fate::Replayed { letter },
            (None, Some(letter)) => Fate::DeadLettered { letter },
            (None, None) => match (is_covered(), self.skips.of(message).cloned()) {
                (Some(false), _) => Fate::Waiting,
                (_, Some(skip)) => Fate::Skipped { skip },
                (Some(true), None) if self.knows_detours => Fate::Handled,
                _ => Fate::Unknown,
            },
        }
    }

    async fn update_if_due(&mut self) {
        if self.scan.is_update_due() {
            self.update().await;
        }
    }

    async fn update(&mut self) {
        let most_bytes = if self.query.offset.is_some() && self.query.partition.is_some() { WHOLE } else { EXCERPT };
        for kept in self.matches.kept.values_mut() {
            if kept.shown.is_none() {
                kept.shown = Some(Arc::new(self.decoder.show(&kept.message, most_bytes).await));
            }
        }
        self.decoder.warning.take().into_iter().for_each(|warning| self.scan.note(warning));
        let found = |(_, place): &(_, Place)| {
            let kept = self.matches.kept.get(place)?;
            Some(Found { message: kept.shown.clone()?, fate: self.fate(place, kept) })
        };
        let messages = self.matches.by_age.iter().rev().filter_map(found).collect();
        self.updates.send_replace(Findings {
            progress: self.scan.progress.clone(),
            messages,
            has_more: self.matches.has_more,
        });
    }
}

impl FleetConsole {
    /// Sends what it has found so far every now and then, and last when it is done. Dropping the future cancels it.
    pub(crate) async fn find(&self, query: &Query, updates: &watch::Sender<Findings>) -> Result<()> {
        if query.since.zip(query.until).is_some_and(|(since, until)| since >= until) {
            return Err(bad_request("`since` must be earlier than `until`"));
        }
        let app = &*self.app()?;
        let ((group, route), decoder) = (query.route.in_app(app)?, Decoder::of(app).map_err(kafka)?);
        let (scan, commits, matches) = (Scan::new(query.depth), BTreeMap::new(), Matches::default());
        let skips = Skips::new(&self.loaded_control().await.borrow().state, group.consumer_group());
        Search { app, route, group, query, updates, scan, decoder, commits, matches, skips, knows_detours: false }
            .run()
            .await
    }
}
