//! A schedule's records. This is a stored format, which later releases must read.
//!
//! Each command has a key of its own. If an id were the key, the dispatcher's tombstone could erase a replacement
//! that it hasn't read yet.

use std::sync::Arc;

use karafka_core::{Message, Record, Topic, TopicPartition};

use super::{Cron, Missed};
use crate::compacted::Millis;
use crate::compacted::envelope::{Envelope, payload_kind, with_header, with_key};

const PREFIX: &str = "karafka:schedule:1:";
const PROGRESS: &str = "progress";
const KEY: &str = "schedule_key";
const TOPIC: &str = "schedule_topic";
const PAYLOAD: &str = "schedule_payload";
const PARTITION: &str = "schedule_partition";
const AFFINITY: &str = "schedule_affinity";
const TIMESTAMP: &str = "schedule_timestamp";
const AT: &str = "schedule_at";
const CRON: &str = "schedule_cron";
const ZONE: &str = "schedule_zone";
const MISSED: &str = "schedule_missed";
const CANCEL: &str = "schedule_cancel";
const POLICIES: [(Missed, &str); 3] = [(Missed::Latest, "latest"), (Missed::All, "all"), (Missed::Skip, "skip")];

pub(super) type Id = Arc<str>;

/// What a record's key says.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Name {
    pub(super) id: Id,
    /// A command's random number. The record of the id's [`Progress`] has none.
    pub(super) version: Option<u64>,
}

#[derive(Clone)]
pub(super) enum When {
    At(Millis),
    Every(Cron),
}

/// Records that share one are sent one at a time, in the order of their times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Line(pub(super) u64);

/// How far a recurring record has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    /// No run up to this time is owed.
    pub(super) until: Millis,
    /// The [rule](Cron::rule) that it was made under.
    pub(super) rule: u64,
}

pub(super) enum Content {
    Send {
        when: When,
        line: Line,
        written: Millis,
    },
    Cancel,
    /// A command that only another dispatcher may be able to read. It still replaces the earlier ones.
    Unreadable,
    Progress(Progress),
    Tombstone,
}

fn key_of(Name { id, version }: &Name) -> String {
    format!("{PREFIX}{}:{id}", version.map_or(PROGRESS.into(), |version| format!("{version:016x}")))
}

/// Without a record, it cancels.
pub(super) fn command(schedule: &Topic, id: &str, send: Option<(&When, &Record)>) -> Record {
    let key = key_of(&Name { id: id.into(), version: Some(fastrand::u64(..)) });
    let command = Record::to(schedule).key(key).strict_affinity(crate::key::hash(id.as_bytes()) as u32);
    let Some((when, record)) = send else { return command.payload("").header(CANCEL, "") };
    let mut ours = vec![(TOPIC, record.topic().to_string()), (PAYLOAD, payload_kind(record.payload_bytes()).into())];
    ours.extend(record.chosen_partition().map(|partition| (PARTITION, partition.to_string())));
    ours.extend(record.chosen_affinity().map(|affinity| (AFFINITY, affinity.to_string())));
    ours.extend(record.chosen_timestamp().map(|time| (TIMESTAMP, Millis::reached(time).0.to_string())));
    match when {
        When::At(time) => ours.push((AT, time.0.to_string())),
        When::Every(cron) => {
            ours.extend([CRON, ZONE].into_iter().zip(cron.texts().map(str::to_owned)));
            ours.extend(POLICIES.iter().filter(|it| it.0 == cron.missed).map(|it| (MISSED, it.1.to_owned())));
        }
    }
    let command = command.payload(record.payload_bytes().unwrap_or_default()).with_headers(record.headers());
    ours.into_iter()
        .fold(with_key(command, KEY, record.key_bytes()), |command, (name, value)| command.header(name, value))
}

/// The dispatcher's own record. Without `progress`, it is a tombstone.
pub(super) fn note(partition: &TopicPartition, name: &Name, progress: Option<Progress>) -> Record {
    let record = Record::to(partition.topic()).partition(partition.partition()).key(key_of(name));
    progress.into_iter().fold(record, |record, it| record.payload(format!("{}:{:016x}", it.until.0, it.rule)))
}

pub(super) fn name_of(record: &Message) -> Result<Name, &'static str> {
    let key = record.key().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
    let Some(rest) = key.strip_prefix(PREFIX) else {
        let is_later = key.starts_with("karafka:schedule:");
        return Err(if is_later { "it has a later format version" } else { "it is not a schedule's record" });
    };
    let name = rest.split_once(':').and_then(|(version, id)| {
        let version = if version == PROGRESS { None } else { Some(u64::from_str_radix(version, 16).ok()?) };
        Some(Name { id: id.into(), version })
    });
    name.ok_or("its key is damaged")
}

/// The error says why the record can't be read.
pub(super) fn parse(record: &Message) -> Result<(Name, Content), &'static str> {
    let name = name_of(record)?;
    let content = match (record.payload(), Envelope::open(record, KEY)) {
        (None, _) => Content::Tombstone,
        (Some(payload), _) if name.version.is_none() => {
            Content::Progress(progress_of(payload).ok_or("its value is damaged")?)
        }
        (_, None) if record.header(CANCEL).is_some() => Content::Cancel,
        (_, envelope) => {
            let (inner, envelope) = envelope.and_then(|it| Some((inner(&it)?, it))).ok_or("its headers are damaged")?;
            let when = when_of(&envelope).ok_or("its time is damaged, or its time zone is unknown here")?;
            let key = inner.key_bytes().unwrap_or(name.id.as_bytes());
            let line = Line(crate::key::hash(&[inner.topic().as_str().as_bytes(), key].join(&b':')));
            Content::Send { when, line, written: record.timestamp().map(Millis::reached).ok_or("it has no timestamp")? }
        }
    };
    Ok((name, content))
}

fn progress_of(payload: &[u8]) -> Option<Progress> {
    let (until, rule) = str::from_utf8(payload).ok()?.split_once(':')?;
    Some(Progress { until: Millis::of(until.parse().ok()?), rule: u64::from_str_radix(rule, 16).ok()? })
}

fn when_of(envelope: &Envelope<'_>) -> Option<When> {
    let Some(expression) = envelope.text(CRON) else { return envelope.number(AT).map(Millis::of).map(When::At) };
    let (missed, _) = POLICIES.into_iter().find(|(_, name)| envelope.text(MISSED) == Some(name))?;
    Some(When::Every(Cron::new(expression, envelope.text(ZONE)?).ok()?.missed(missed)))
}

fn inner(envelope: &Envelope<'_>) -> Option<Record> {
    let mut record = Record::to(envelope.text(TOPIC)?).with_headers(envelope.headers.iter().copied());
    record = envelope.key.into_iter().fold(record, Record::key);
    record = envelope.payload(PAYLOAD)?.into_iter().fold(record, Record::payload);
    record = envelope.number::<i32>(PARTITION).into_iter().fold(record, Record::partition);
    record = envelope.number(AFFINITY).into_iter().fold(record, Record::strict_affinity);
    Some(envelope.number(TIMESTAMP).map(|time| Millis::of(time).time()).into_iter().fold(record, Record::timestamp))
}

/// A command as the dispatcher's handler gets it: with the time of this run, which a recurring one doesn't have.
pub(super) fn run_of(command: &Message, time: Millis) -> Message {
    let message = Message::builder(command.topic_partition().clone(), command.offset()).timestamp(time.time());
    let message = message.key(command.key().unwrap_or_default()).payload(command.payload().unwrap_or_default());
    command
        .headers()
        .fold(message, |message, header| with_header(message, &header))
        .header(AT, time.0.to_string())
        .build()
}

/// What to send for a [run](run_of).
pub(super) fn outgoing(run: &Message) -> Option<Record> {
    let envelope = Envelope::open(run, KEY)?;
    Some(inner(&envelope)?.header("schedule_id", &*name_of(run).ok()?.id).header(AT, envelope.text(AT)?))
}

#[cfg(test)]
mod tests {
    use karafka_core::MessageBuilder;

    use super::*;

    const COMMAND: &str = "karafka:schedule:1:00000000000000ff:remind:41";

    fn stored(record: &Record) -> Message {
        let message = Message::builder(TopicPartition::new("s", 0), 9.into()).key(record.key_bytes().unwrap());
        let message =
            record.payload_bytes().into_iter().fold(message, MessageBuilder::payload).timestamp(Millis(7).time());
        record.headers().fold(message, |message, header| with_header(message, &header)).build()
    }

    fn literal(key: &str, payload: &str, headers: &str) -> Record {
        let headers = headers.split(';').filter_map(|header| header.split_once('='));
        headers.fold(Record::to("s").key(key).payload(payload), |record, (name, value)| record.header(name, value))
    }

    #[test]
    fn version_1_is_written_as_documented_and_read_from_those_bytes() {
        let record = Record::to("mail").key("ada").payload("hello").header("tenant", "north");
        let nightly = Cron::new("0 3 * * *", "UTC").unwrap().missed(Missed::All);
        let common = "tenant=north;schedule_key=ada;schedule_topic=mail;schedule_payload=value";
        for (when, headers) in [
            (When::At(Millis(5000)), "schedule_at=5000"),
            (When::Every(nightly), "schedule_cron=0 3 * * *;schedule_zone=UTC;schedule_missed=all"),
        ] {
            let bytes = literal(COMMAND, "hello", &format!("{common};{headers}"));
            let written = command(&"s".into(), "remind:41", Some((&when, &record)));
            assert!(written.headers().eq(bytes.headers()) && written.payload_bytes() == bytes.payload_bytes());
            assert_eq!(written.chosen_affinity(), Some(3_037_223_616));
            assert_eq!(name_of(&stored(&written)).unwrap().id, "remind:41".into());

            let (name, content) = parse(&stored(&bytes)).unwrap();
            assert_eq!((key_of(&name), name.version), (COMMAND.to_owned(), Some(255)));
            assert!(matches!(content, Content::Send { written: Millis(7), .. }));
            let sent = record.clone().header("schedule_id", "remind:41").header("schedule_at", "5000");
            assert!(outgoing(&run_of(&stored(&bytes), Millis(5000))) == Some(sent));
        }
        assert!(matches!(parse(&stored(&literal(COMMAND, "", "schedule_cancel="))), Ok((_, Content::Cancel))));

        let (name, progress) = (Name { id: "x".into(), version: None }, Progress { until: Millis(5000), rule: 10 });
        let bytes = literal("karafka:schedule:1:progress:x", "5000:000000000000000a", "").partition(0);
        assert!(note(&TopicPartition::new("s", 0), &name, Some(progress)) == bytes);
        assert!(matches!(parse(&stored(&bytes)), Ok((_, Content::Progress(read))) if read == progress));
        assert_eq!(Cron::new("0 3 * * *", "UTC").unwrap().rule(), 13_296_943_547_456_519_051);
    }

    #[test]
    fn nulls_and_choices_are_kept() {
        let record = Record::to("mail").partition(2).timestamp(Millis(3).time()).null_header(KEY);
        let written = stored(&command(&"s".into(), "x", Some((&When::At(Millis(5)), &record))));
        assert!(outgoing(&written) == Some(record.header("schedule_id", "x").header("schedule_at", "5")));
    }
}
