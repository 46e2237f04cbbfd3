//! A deferred message as a record. This is a stored format, which later releases must read.

use std::num::NonZeroU32;

use karafka_core::extension::StoredWait;
use karafka_core::{Message, MessageBuilder, Offset, Record, TopicPartition};
use twox_hash::XxHash3_64;

use crate::compacted::Millis;
use crate::compacted::envelope::{Envelope, payload_kind, with_header, with_key};

const PREFIX: &str = "karafka:deferred:1:";
/// In a postponement's key, in place of a writer.
const WAIT: &str = "wait";
const KEY: &str = "deferred_key";
const TIMESTAMP: &str = "deferred_timestamp";
const PAYLOAD: &str = "deferred_payload";
const WAIT_HEADERS: [&str; 3] = ["deferred_until", "deferred_attempts", "deferred_uncounted"];

/// Names a deferred message. Ids sort by key, and then in the order that the key's messages run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Id {
    pub(super) key: KeyHash,
    pub(super) offset: Offset,
    /// A hash of its content. After a truncation, or in a recreated topic, another message has the same offset.
    pub(super) check: u32,
}

/// The hash of an ordering key. Keys that share one share their order, which is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct KeyHash(pub(super) u64);

impl KeyHash {
    /// A message without a key is a key of its own.
    #[inline]
    pub(super) fn of(key: Option<&[u8]>, offset: Offset) -> Self {
        Self(key.map_or_else(|| XxHash3_64::oneshot_with_seed(1, &offset.get().to_be_bytes()), crate::key::hash))
    }
}

pub(super) fn check_of(message: &Message) -> u32 {
    let timestamp = message.timestamp().map_or(0, |time| Millis::reached(time).0);
    let parts = [message.key(), message.payload()].map(Option::unwrap_or_default);
    parts.into_iter().fold(timestamp, XxHash3_64::oneshot_with_seed) as u32
}

/// When a message runs again, and how often it has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Wait {
    pub(super) due: Millis,
    pub(super) attempts: u32,
    pub(super) uncounted: u32,
}

/// Which of a message's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// A later [`Wait`]. It means nothing without a copy, so one that comes late can't bring a message back.
    Postponement,
    /// The message, as one owner has stored it. It is never written again once it is acknowledged, so compaction can't
    /// put a late record in the place of one that a later owner relies on.
    Copy(NonZeroU32),
}

/// A record's key. Names sort by message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub(super) offset: Offset,
    pub(super) check: u32,
    pub(super) key: KeyHash,
    pub(super) part: Part,
}

impl Id {
    pub(super) fn name(self, part: Part) -> Name {
        Name { offset: self.offset, check: self.check, key: self.key, part }
    }
}

impl Name {
    /// The key hash is left out, since the route's key function may have changed.
    pub(super) fn message(self) -> (Offset, u32) {
        (self.offset, self.check)
    }
}

pub(super) enum Content {
    Copy(Message, Wait),
    Postponement(Wait),
    Tombstone,
}

/// Writes and reads the records of one source partition in one group.
#[derive(Clone)]
pub(super) struct Format {
    pub(super) source: TopicPartition,
    /// The partition of the deferral topic that has the same number.
    pub(super) store: TopicPartition,
    pub(super) group: String,
}

fn with_wait(record: Record, Wait { due, attempts, uncounted }: Wait) -> Record {
    let values = [due.0, attempts.into(), uncounted.into()];
    WAIT_HEADERS.into_iter().zip(values).fold(record, |record, (name, value)| record.header(name, value.to_string()))
}

fn parse_wait<'a>(text: impl Fn(&str) -> Option<&'a str>) -> Option<Wait> {
    let [due, attempts, uncounted] = WAIT_HEADERS.map(text);
    let due = Millis::of(due?.parse().ok()?);
    Some(Wait { due, attempts: attempts?.parse().ok()?, uncounted: uncounted?.parse().ok()? })
}

/// Reads a record of any source partition.
pub(super) fn read_wait(record: &Message, group: &str) -> Option<StoredWait> {
    let topic = str::from_utf8(record.key()?).ok()?.strip_prefix(PREFIX)?.split(':').next()?;
    let (source, store) = (TopicPartition::new(topic, record.partition()), record.topic_partition().clone());
    let format = Format { source, store, group: group.to_owned() };
    let (name, content) = format.parse(record).ok()??;
    let (message, wait) = match content {
        Content::Copy(message, wait) => (Some(message), wait),
        Content::Postponement(wait) => (None, wait),
        Content::Tombstone => return None,
    };
    let mut stored = StoredWait::new(format.source, name.offset, wait.due.time(), wait.attempts);
    stored.message = message;
    Some(stored)
}

impl Format {
    pub(super) fn tombstone(&self, Name { offset, check, key, part }: Name) -> Record {
        let (topic, number, group) = (self.source.topic(), self.source.partition(), &self.group);
        let part = if let Part::Copy(writer) = part { format!("{writer:08x}") } else { WAIT.into() };
        let record = Record::to(self.store.topic()).partition(self.store.partition());
        record.key(format!("{PREFIX}{topic}:{number}:{offset}:{:016x}:{check:08x}:{part}:{group}", key.0))
    }

    pub(super) fn copy(&self, name: Name, message: &Message, wait: Wait) -> Record {
        let record =
            self.tombstone(name).payload(message.payload().unwrap_or_default()).with_headers(message.headers());
        let timestamp = message.timestamp().map_or("-1".into(), |time| Millis::reached(time).0.to_string());
        let record = with_key(record, KEY, message.key()).header(TIMESTAMP, timestamp);
        with_wait(record.header(PAYLOAD, payload_kind(message.payload())), wait)
    }

    pub(super) fn postponement(&self, id: Id, wait: Wait) -> Record {
        with_wait(self.tombstone(id.name(Part::Postponement)).payload(""), wait)
    }

    /// `None` for a record of another group, topic or partition. The error says why the record can't be read.
    pub(super) fn parse(&self, record: &Message) -> Result<Option<(Name, Content)>, &'static str> {
        const DAMAGED: &str = "its headers are damaged";
        let key = record.key().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
        let Some(rest) = key.strip_prefix(PREFIX) else {
            let is_later = key.starts_with("karafka:deferred:");
            return Err(if is_later { "it has a later format version" } else { "it is not a deferred message" });
        };
        let (name, is_ours) = self.parse_key(rest).ok_or("its key is damaged")?;
        let content = match (record.payload(), name.part) {
            _ if !is_ours => return Ok(None),
            (None, _) => Content::Tombstone,
            (Some(_), Part::Postponement) => {
                Content::Postponement(parse_wait(|name| record.header(name)?.text()).ok_or(DAMAGED)?)
            }
            (Some(_), Part::Copy(_)) => {
                let (message, wait) = self.parse_copy(name.offset, record).ok_or(DAMAGED)?;
                if check_of(&message) != name.check {
                    return Err("its content fails its check");
                }
                Content::Copy(message, wait)
            }
        };
        Ok(Some((name, content)))
    }

    fn parse_key(&self, text: &str) -> Option<(Name, bool)> {
        let mut parts = text.splitn(7, ':');
        let [topic, number, offset, key, check, part, group] = [(); 7].map(|()| parts.next());
        let name = Name {
            key: KeyHash(u64::from_str_radix(key?, 16).ok()?),
            offset: Offset::new(offset?.parse().ok().filter(|offset| (0..i64::MAX).contains(offset))?),
            check: u32::from_str_radix(check?, 16).ok()?,
            part: match part? {
                WAIT => Part::Postponement,
                writer => Part::Copy(NonZeroU32::new(u32::from_str_radix(writer, 16).ok()?)?),
            },
        };
        let is_partition = self.source.partition().get() == number?.parse::<i32>().ok()?;
        Some((name, group? == self.group && is_partition && self.source.topic() == topic?))
    }

    fn parse_copy(&self, offset: Offset, record: &Message) -> Option<(Message, Wait)> {
        let envelope = Envelope::open(record, KEY)?;
        let mut message = envelope.headers.iter().fold(Message::builder(self.source.clone(), offset), with_header);
        message = envelope.key.into_iter().fold(message, MessageBuilder::key);
        message = envelope.payload(PAYLOAD)?.into_iter().fold(message, MessageBuilder::payload);
        if envelope.text(TIMESTAMP)? != "-1" {
            message = message.timestamp(Millis::of(envelope.number(TIMESTAMP)?).time());
        }
        Some((message.build(), parse_wait(|name| envelope.text(name))?))
    }
}

#[cfg(test)]
mod tests {
    use karafka_core::Header;

    use super::*;

    const RECORD_KEY: &str = "karafka:deferred:1:orders:3:41:691d4463952c802f:95fd7b3e:00c0ffee:shop:eu";
    const WAIT: Wait = Wait { due: Millis(1_798_208_878_760), attempts: 2, uncounted: 1 };

    fn format() -> Format {
        let (source, store) = (TopicPartition::new("orders", 3), TopicPartition::new("orders.deferred", 3));
        Format { source, store, group: "shop:eu".into() }
    }

    fn stored(record: &Record) -> Message {
        let message = Message::builder(format().store, 0.into()).key(record.key_bytes().unwrap());
        let message = record.payload_bytes().into_iter().fold(message, MessageBuilder::payload);
        record.headers().fold(message, |message, header| with_header(message, &header)).build()
    }

    fn id_of(message: &Message) -> Id {
        Id { key: KeyHash::of(message.key(), message.offset()), offset: message.offset(), check: check_of(message) }
    }

    fn name_of(message: &Message) -> Name {
        id_of(message).name(Part::Copy(NonZeroU32::new(0x00c0_ffee).unwrap()))
    }

    fn read_copy(record: &Record) -> (Name, Message, Wait) {
        let Ok(Some((name, Content::Copy(message, wait)))) = format().parse(&stored(record)) else {
            panic!("it is not read as a copy")
        };
        (name, message, wait)
    }

    fn headers<'a>(headers: impl Iterator<Item = Header<'a>>) -> String {
        let show =
            |header: Header<'_>| format!("{}={}", header.name().escape_ascii(), header.text().unwrap_or("(null)"));
        headers.map(show).collect::<Vec<_>>().join(" ")
    }

    fn order() -> Message {
        let message = Message::builder(format().source, 41.into()).key("ada").payload("one book");
        message.timestamp(Millis(1_798_187_278_760).time()).header("tenant", "north").build()
    }

    #[test]
    fn version_1_is_written_as_documented() {
        let record = format().copy(name_of(&order()), &order(), WAIT);
        assert_eq!(str::from_utf8(record.key_bytes().unwrap()), Ok(RECORD_KEY));
        assert_eq!((record.payload_bytes(), record.chosen_partition()), (Some(&b"one book"[..]), Some(3.into())));
        let expected = "tenant=north deferred_key=ada deferred_timestamp=1798187278760 deferred_payload=value \
            deferred_until=1798208878760 deferred_attempts=2 deferred_uncounted=1";
        assert_eq!(headers(record.headers()), expected);
    }

    #[test]
    fn version_1_is_read_from_its_bytes_whatever_headers_a_later_release_adds() {
        let record = [
            ("tenant", "north"),
            ("deferred_key", "ada"),
            ("deferred_timestamp", "1798187278760"),
            ("deferred_payload", "value"),
            ("deferred_until", "1798208878760"),
            ("deferred_attempts", "2"),
            ("deferred_uncounted", "1"),
            ("deferred_news", "x"),
        ]
        .into_iter()
        .fold(Record::to("any").key(RECORD_KEY).payload("one book"), |record, (name, value)| {
            record.header(name, value)
        });
        let (name, message, wait) = read_copy(&record);
        assert_eq!((name, wait), (name_of(&order()), WAIT));
        assert_eq!((message.position(), message.timestamp()), (order().position(), order().timestamp()));
        assert_eq!((message.key(), message.text().ok()), (Some(&b"ada"[..]), Some("one book")));
        assert_eq!(headers(message.headers()), "tenant=north");
        let tombstone = format().parse(&stored(&Record::to("any").key(RECORD_KEY)));
        assert!(matches!(tombstone, Ok(Some((it, Content::Tombstone))) if it == name));
    }

    #[test]
    fn a_postponement_is_written_as_documented_and_read_back() {
        let record = format().postponement(id_of(&order()), WAIT);
        let key = "karafka:deferred:1:orders:3:41:691d4463952c802f:95fd7b3e:wait:shop:eu";
        assert_eq!((record.key_bytes(), record.payload_bytes()), (Some(key.as_bytes()), Some(&b""[..])));
        assert_eq!(headers(record.headers()), "deferred_until=1798208878760 deferred_attempts=2 deferred_uncounted=1");
        assert!(matches!(format().parse(&stored(&record)), Ok(Some((_, Content::Postponement(WAIT))))));
    }

    #[test]
    fn nulls_and_headers_with_our_names_come_back_as_they_were() {
        let odd = Message::builder(format().source, 7.into()).header(KEY, "mine").null_header(WAIT_HEADERS[0]).build();
        let (_, message, wait) = read_copy(&format().copy(name_of(&odd), &odd, WAIT));
        assert_eq!(wait, WAIT);
        assert_eq!((message.key(), message.payload(), message.timestamp()), (None, None, None));
        assert_eq!(headers(message.headers()), headers(odd.headers()));
    }

    #[test]
    fn other_groups_records_are_passed_over_and_damage_is_named() {
        let good = format().copy(name_of(&order()), &order(), WAIT);
        let other = Format { group: "shop".into(), ..format() };
        assert!(matches!(other.parse(&stored(&good)), Ok(None)));
        for (record, cause) in [
            (good.clone().key("ada"), "it is not a deferred message"),
            (good.clone().key("karafka:deferred:2:x"), "it has a later format version"),
            (good.clone().key("karafka:deferred:1:orders:3"), "its key is damaged"),
            (Record::to("any").key(RECORD_KEY).payload("one book"), "its headers are damaged"),
            (good.payload("two books"), "its content fails its check"),
        ] {
            assert_eq!(format().parse(&stored(&record)).err(), Some(cause));
        }
    }
}
