//! A route's dead letters: choosing some, listing the newest, and counting them by their errors.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use tokio::sync::watch;

use super::messages::{Decoder, EXCERPT, Shown, WHOLE};
use super::scan::{Progress, Scan};
use super::{FleetConsole, Result, RouteName, for_one_request, kafka};
use crate::app::App;
use crate::fleet::control::{Answer, Code};
use crate::fleet::values::{Bytes, Time, shortened};
use crate::kafka::reader::Reader;
use crate::model::message::{Message, Offset, Partition, Topic};
use crate::producer::dead_letter::DeadLetter;
use crate::replay::{self, DlqRoute, Observer, Ranges, watermarks};

/// Beyond this many kinds of error, the rest are counted together, and this many of the commonest are shown.
const MOST_GROUPS: usize = 1000;
const GROUPS_SHOWN: usize = 20;

/// A dead letter is chosen if it meets every condition that is given, and any one value of a list.
#[derive(Clone, Debug, Default)]
pub(crate) struct LetterFilter {
    /// These three are of the source.
    pub(crate) topic: Option<Topic>,
    pub(crate) partitions: Vec<i32>,
    pub(crate) offsets: Vec<(i64, i64)>,
    /// These two are of the time at which it was dead-lettered.
    pub(crate) since: Option<SystemTime>,
    pub(crate) until: Option<SystemTime>,
    pub(crate) keys: Vec<Bytes>,
    /// A part of the error.
    pub(crate) error: Option<String>,
    /// The error's [pattern](pattern_of).
    pub(crate) pattern: Option<String>,
    /// Places in the dead letter topic.
    pub(crate) letters: Vec<(Partition, Offset)>,
}

fn any_or_none<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(matches)
}

impl LetterFilter {
    /// `letter` is `message` parsed as a dead letter. If that failed, no condition on its source or error holds.
    pub(crate) fn matches(&self, message: &Message, letter: Option<&DeadLetter>) -> bool {
        let (sent, original) = (message.timestamp(), letter.map(|letter| &letter.original));
        let error = letter.and_then(|letter| letter.error.as_deref());
        self.topic.as_ref().is_none_or(|wanted| original.is_some_and(|at| at.topic() == wanted))
            && any_or_none(&self.partitions, |wanted| original.is_some_and(|at| at.partition() == *wanted))
            && any_or_none(&self.offsets, |(from, to)| {
                original.is_some_and(|at| (*from..=*to).contains(&at.offset().get()))
            })
            && any_or_none(&self.keys, |wanted| message.key() == Some(wanted))
            && any_or_none(&self.letters, |place| *place == (message.partition(), message.offset()))
            && self.since.is_none_or(|since| sent.is_some_and(|sent| sent >= since))
            && self.until.is_none_or(|until| sent.is_some_and(|sent| sent < until))
            && self.error.as_ref().is_none_or(|part| error.is_some_and(|error| error.contains(part)))
            && self.pattern.as_ref().is_none_or(|pattern| letter.is_some() && pattern_of(error) == *pattern)
    }

    /// On a route with a pattern, the name of one of its topics means that topic's letters.
    pub(super) fn narrow_to(&mut self, name: &RouteName, route: &DlqRoute) {
        self.topic = Some(name.topic.clone()).filter(|topic| *topic != route.spec.topic);
    }

    /// Its conditions, each to follow the word "letters".
    pub(super) fn in_words(&self) -> impl Iterator<Item = String> {
        let list = |name: &str, items: Vec<String>| (!items.is_empty()).then(|| format!("{name} {}", items.join(", ")));
        let conditions = [
            self.topic.as_ref().map(|topic| format!("of {topic}")),
            list("of partition", self.partitions.iter().map(ToString::to_string).collect()),
            list("with key", self.keys.iter().map(ToString::to_string).collect()),
            self.error.as_ref().map(|error| format!("with {error:?} in the error")),
            self.pattern.as_ref().map(|pattern| format!("with an error like {pattern:?}")),
            self.since.map(|since| format!("since {}", Time::from(since))),
            self.until.map(|until| format!("before {}", Time::from(until))),
            list("at", self.letters.iter().map(|(partition, offset)| format!("{partition}:{offset}")).collect()),
        ];
        conditions.into_iter().flatten().map(|condition| shortened(&condition, 200))
    }
}

/// An error with `#` for each word that has a digit, so that errors which differ only in their ids are one. Three digits
/// from 400 to 599 are kept after the word `status` or `HTTP`, where they say what went wrong.
fn pattern_of(error: Option<&str>) -> String {
    let is_in_word = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_');
    let (mut pattern, mut previous) = (String::new(), "");
    for piece in
        error.filter(|error| !error.trim().is_empty()).unwrap_or("(no error)").split_inclusive(|c| !is_in_word(c))
    {
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        let is_status = ["status", "http"].iter().any(|it| previous.eq_ignore_ascii_case(it))
            && word.parse().is_ok_and(|code: u16| (400..600).contains(&code));
        let is_id = word.contains(|c: char| c.is_ascii_digit()) && !is_status;
        pattern.extend([if is_id { "#" } else { word }, &piece[word.len()..]]);
        previous = if word.is_empty() { previous } else { word };
    }
    shortened(pattern.trim(), 200)
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ErrorGroup {
    pattern: String,
    letters: u64,
    pending: u64,
    last: Option<Time>,
}

/// What a dead letter adds to its message.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LetterFacts {
    /// Its place in the dead letter topic.
    pub(crate) partition: Partition,
    pub(crate) offset: Offset,
    pub(crate) time: Option<Time>,
    pub(crate) attempts: Option<u32>,
    pub(crate) error: Option<String>,
    /// `None` if the replay's progress can't be read.
    pub(crate) replayed: Option<bool>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ListedLetter {
    #[serde(flatten)]
    facts: LetterFacts,
    message: Arc<Shown>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Listing {
    #[serde(flatten)]
    pub(crate) progress: Progress,
    /// When it began. A replay of what it has counted leaves out later letters.
    time: Time,
    /// Whether it covers the whole topic. If not, a replay of all that match would take others than it has counted.
    is_whole: bool,
    matching: u64,
    pending: u64,
    /// The commonest first.
    groups: Vec<ErrorGroup>,
    /// The newest first.
    letters: Vec<ListedLetter>,
}

pub(crate) struct ListRequest {
    pub(crate) route: RouteName,
    pub(crate) filter: LetterFilter,
    pub(crate) only_pending: bool,
    pub(crate) limit: usize,
    pub(crate) depth: u64,
}

impl Observer for Scan {
    fn warn(&mut self, warning: String) {
        self.note(warning);
    }

    fn progress(&mut self, _: std::fmt::Arguments<'_>) {}
}

/// A route's dead letter topic, as it is when this is made.
pub(super) struct Queue {
    pub(super) route: DlqRoute,
    pub(super) logs: Ranges,
    progress: Option<replay::Progress>,
}

impl Queue {
    pub(super) async fn open(app: &App, route: DlqRoute, reader: &Reader, scan: &mut Scan) -> Result<Self> {
        let logs = watermarks(reader, &route.queue).await.map_err(kafka)?;
        let client =
            for_one_request(app.dead_letter_reader()).for_group(route.progress_group(), None).map_err(kafka)?;
        // A principal that may read the topic but not the progress group still gets the letters.
        let progress = replay::Progress::load(client, &route, &logs, scan)
            .await
            .map_err(|error| scan.note(error.to_string()))
            .ok();
        Ok(Self { route, logs, progress })
    }

    /// `None` for a message that is not this route's dead letter.
    pub(super) fn read(&self, message: &Message) -> Option<(DeadLetter, LetterFacts)> {
        let letter = DeadLetter::read(message).ok().filter(|letter| self.route.sent(letter))?;
        let facts = LetterFacts {
            partition: message.partition(),
            offset: message.offset(),
            time: message.timestamp().map(Time::from),
            attempts: letter.attempts,
            error: letter.error.clone(),
            replayed: self
                .progress
                .as_ref()
                .map(|progress| progress.is_done(message.topic_partition(), message.offset())),
        };
        Some((letter, facts))
    }
}

pub(super) fn dlq_route(app: &App, name: &RouteName) -> Result<DlqRoute> {
    DlqRoute::new(name.in_app(app)?)
        .ok_or_else(|| Answer::new(Code::Refused, format!("the route for {name} has no dead letter queue")))
}

struct Kept {
    facts: LetterFacts,
    message: Message,
    /// Most are pushed out before anybody sees them, so they are decoded only then.
    shown: Option<Arc<Shown>>,
}

#[derive(Default)]
struct Tally {
    listing: Listing,
    groups: BTreeMap<String, ErrorGroup>,
    newest: BTreeMap<(Option<Time>, Partition, Offset), Kept>,
}

impl Tally {
    fn add(&mut self, letter: DeadLetter, facts: LetterFacts, limit: usize) {
        let (pattern, pending) = (pattern_of(facts.error.as_deref()), u64::from(facts.replayed != Some(true)));
        self.listing.matching += 1;
        self.listing.pending += pending;
        if self.groups.len() < MOST_GROUPS || self.groups.contains_key(&pattern) {
            let new = |pattern: &String| ErrorGroup { pattern: pattern.clone(), letters: 0, pending: 0, last: None };
            let group = self.groups.entry(pattern).or_insert_with_key(new);
            (group.letters, group.pending, group.last) =
                (group.letters + 1, group.pending + pending, group.last.max(facts.time));
        }
        self.newest
            .insert((facts.time, facts.partition, facts.offset), Kept { facts, message: letter.original, shown: None });
        if self.newest.len() > limit {
            self.newest.pop_first();
        }
    }

    async fn listing(&mut self, scan: &mut Scan, decoder: &mut Decoder, most_bytes: usize) -> Listing {
        let mut letters = Vec::new();
        for Kept { facts, message, shown } in self.newest.values_mut().rev() {
            if shown.is_none() {
                *shown = Some(Arc::new(decoder.show(message, most_bytes).await));
            }
            letters.extend(shown.clone().map(|message| ListedLetter { facts: facts.clone(), message }));
        }
        decoder.warning.take().into_iter().for_each(|warning| scan.note(warning));
        let mut groups = Vec::from_iter(self.groups.values());
        groups.sort_by_key(|group| Reverse((group.pending, group.letters)));
        let groups = groups.into_iter().take(GROUPS_SHOWN).cloned().collect();
        Listing { progress: scan.progress.clone(), is_whole: scan.is_whole(), groups, letters, ..self.listing.clone() }
    }
}

impl FleetConsole {
    /// Sends what it has found so far every now and then, and last when it is done. Dropping the future cancels it.
    pub(crate) async fn list_letters(&self, mut request: ListRequest, updates: &watch::Sender<Listing>) -> Result<()> {
        let (app, mut scan, mut tally) = (self.app()?, Scan::new(request.depth), Tally::default());
        let (route, mut decoder) = (dlq_route(&app, &request.route)?, Decoder::of(&app).map_err(kafka)?);
        let mut reader = for_one_request(app.dead_letter_reader()).build().map_err(kafka)?;
        tally.listing.time = Time::now();
        request.filter.narrow_to(&request.route, &route);
        let queue = Queue::open(&app, route, &reader, &mut scan).await?;
        let (mut ranges, mut most_bytes) = (queue.logs.clone(), EXCERPT);
        if let [(number, offset)] = request.filter.letters[..] {
            ranges.retain(|partition, log| partition.partition() == number && log.contains(&offset));
            ranges.values_mut().for_each(|range| *range = offset..offset.next());
            most_bytes = WHOLE;
        }
        scan.begin(&mut reader, &queue.route.queue, ranges);
        while let Some(messages) = scan.next(&mut reader).await {
            for (message, (letter, facts)) in
                messages.iter().filter_map(|message| Some((message, queue.read(message)?)))
            {
                if request.filter.matches(message, Some(&letter))
                    && !(request.only_pending && facts.replayed == Some(true))
                {
                    tally.add(letter, facts, request.limit);
                }
            }
            if scan.is_update_due() {
                updates.send_replace(tally.listing(&mut scan, &mut decoder, most_bytes).await);
            }
        }
        scan.finish();
        updates.send_replace(tally.listing(&mut scan, &mut decoder, most_bytes).await);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_only_in_their_ids_have_one_pattern() {
        for (error, pattern) in [
            ("no customer c-17 for order 4711", "no customer # for order #"),
            ("id=9f3a1c07-22b1-4c: bad (1.5 s)", "id=#: bad (#.# s)"),
            ("order 503 got status: 503, then HTTP 404", "order # got status: 503, then HTTP 404"),
            ("naïve déjà-vu", "naïve déjà-vu"),
        ] {
            assert_eq!(pattern_of(Some(error)), pattern);
        }
    }
}
