//! A deferred message as a record. This is a stored format, which later releases must read.

use karafka_core::extension::Deferred;
use karafka_core::{Message, MessageBuilder, Offset, Record, TopicPartition};
use twox_hash::XxHash3_64;

use crate::compacted::Millis;
use crate::compacted::envelope::{Envelope, payload_kind, with_header, with_key};

const PREFIX: &str = "karafka:deferred:1:";
const KEY: &str = "deferred_key";
const HEADERS: [&str; 5] =
    ["deferred_timestamp", "deferred_payload", "deferred_until", "deferred_attempts", "deferred_uncounted"];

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

/// What a record of the deferral topic means to one source partition.
pub(super) enum Parsed {
    Copy(Id, Deferred, Millis),
    Tombstone(Id),
    /// It belongs to another group, topic or partition.
    Others,
}

/// Writes and reads the records of one source partition in one group.
#[derive(Clone)]
pub(super) struct Format {
    pub(super) source: TopicPartition,
    /// The partition of the deferral topic that has the same number.
    pub(super) store: TopicPartition,
    pub(super) group: String,
}

impl Format {
    pub(super) fn tombstone(&self, Id { key, offset, check }: Id) -> Record {
        let (topic, number, group) = (self.source.topic(), self.source.partition(), &self.group);
        let record = Record::to(self.store.topic()).partition(self.store.partition());
        record.key(format!("{PREFIX}{topic}:{number}:{offset}:{:016x}:{check:08x}:{group}", key.0))
    }

    pub(super) fn copy(&self, id: Id, Deferred { message, attempts, uncounted, .. }: &Deferred, due: Millis) -> Record {
        let record = self.tombstone(id).payload(message.payload().unwrap_or_default()).with_headers(message.headers());
        let record = with_key(record, KEY, message.key());
        let values = [
            message.timestamp().map_or("-1".into(), |time| Millis::reached(time).0.to_string()),
            payload_kind(message.payload()).into(),
            due.0.to_string(),
            attempts.to_string(),
            uncounted.to_string(),
        ];
        HEADERS.into_iter().zip(values).fold(record, |record, (name, value)| record.header(name, value))
    }

    /// The error says why the record can't be read.
    pub(super) fn parse(&self, record: &Message) -> Result<Parsed, &'static str> {
        let key = record.key().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
        let Some(rest) = key.strip_prefix(PREFIX) else {
            let is_later = key.starts_with("karafka:deferred:");
            return Err(if is_later { "it has a later format version" } else { "it is not a deferred message" });
        };
        let (id, is_ours) = self.parse_key(rest).ok_or("its key is damaged")?;
        match record.payload() {
            _ if !is_ours => Ok(Parsed::Others),
            None => Ok(Parsed::Tombstone(id)),
            Some(_) => {
                let (deferred, due) = self.parse_copy(id.offset, record).ok_or("its headers are damaged")?;
                let is_intact = check_of(&deferred.message) == id.check;
                is_intact.then_some(Parsed::Copy(id, deferred, due)).ok_or("its content fails its check")
            }
        }
    }

    fn parse_key(&self, text: &str) -> Option<(Id, bool)> {
        let mut parts = text.splitn(6, ':');
        let [topic, number, offset, key, check, group] = [(); 6].map(|()| parts.next());
        let id = Id {
            key: KeyHash(u64::from_str_radix(key?, 16).ok()?),
            offset: Offset::new(offset?.parse().ok().filter(|offset| (0..i64::MAX).contains(offset))?),
            check: u32::from_str_radix(check?, 16).ok()?,
        };
        let is_partition = self.source.partition().get() == number?.parse::<i32>().ok()?;
        Some((id, group? == self.group && is_partition && self.source.topic() == topic?))
    }

    fn parse_copy(&self, offset: Offset, record: &Message) -> Option<(Deferred, Millis)> {
        let (envelope, [timestamp, kind, due, attempts, uncounted]) = (Envelope::open(record, KEY)?, HEADERS);
        let mut message = envelope.headers.iter().fold(Message::builder(self.source.clone(), offset), with_header);
        message = envelope.key.into_iter().fold(message, MessageBuilder::key);
        message = envelope.payload(kind)?.into_iter().fold(message, MessageBuilder::payload);
        if envelope.text(timestamp)? != "-1" {
            message = message.timestamp(Millis::of(envelope.number(timestamp)?).time());
        }
        let deferred = Deferred::new(message.build(), envelope.number(attempts)?, envelope.number(uncounted)?);
        Some((deferred, Millis::of(envelope.number(due)?)))
    }
}

#[cfg(test)]
mod tests {
    use karafka_core::Header;

    use super::*;

    const RECORD_KEY: &str = "karafka:deferred:1:orders:3:41:691d4463952c802f:95fd7b3e:shop:eu";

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
        let record = format().copy(id_of(&order()), &Deferred::new(order(), 2, 1), Millis(1_798_208_878_760));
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
        let Ok(Parsed::Copy(id, Deferred { message, attempts, uncounted, .. }, due)) = format().parse(&stored(&record))
        else {
            panic!("it is not read as a copy")
        };
        assert_eq!((id, attempts, uncounted, due), (id_of(&order()), 2, 1, Millis(1_798_208_878_760)));
        assert_eq!((message.position(), message.timestamp()), (order().position(), order().timestamp()));
        assert_eq!((message.key(), message.text().ok()), (Some(&b"ada"[..]), Some("one book")));
        assert_eq!(headers(message.headers()), "tenant=north");
        assert!(
            matches!(format().parse(&stored(&Record::to("any").key(RECORD_KEY))), Ok(Parsed::Tombstone(it)) if it == id)
        );
    }

    #[test]
    fn nulls_and_headers_with_our_names_come_back_as_they_were() {
        let odd = Message::builder(format().source, 7.into()).header(KEY, "mine").null_header(HEADERS[2]).build();
        let record = format().copy(id_of(&odd), &Deferred::new(odd.clone(), 0, 0), Millis(5));
        let Ok(Parsed::Copy(_, Deferred { message, .. }, Millis(5))) = format().parse(&stored(&record)) else {
            panic!("it is not read as a copy")
        };
        assert_eq!((message.key(), message.payload(), message.timestamp()), (None, None, None));
        assert_eq!(headers(message.headers()), headers(odd.headers()));
    }

    #[test]
    fn other_groups_records_are_passed_over_and_damage_is_named() {
        let good = format().copy(id_of(&order()), &Deferred::new(order(), 0, 0), Millis(5));
        let other = Format { group: "shop".into(), ..format() };
        assert!(matches!(other.parse(&stored(&good)), Ok(Parsed::Others)));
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
