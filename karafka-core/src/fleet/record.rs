//! A record of the fleet's topic: its key, and the partition that it goes to. This is a stored format.

use serde::Serialize;

use crate::model::message::{Partition, Topic};
use crate::producer::Record;

const FAMILY: &str = "karafka:fleet:";
const VERSION: &str = "1:";

/// Small, and read by every process.
pub(crate) const CONTROL: Partition = Partition::new(0);
/// Large, and read only while somebody is looking.
pub(crate) const REPORTS: Partition = Partition::new(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Pause,
    Limits,
    Command,
    Answer,
    Member,
    Report,
    History,
}

const KINDS: [(Kind, &str, Partition); 7] = [
    (Kind::Pause, "pause", CONTROL),
    (Kind::Limits, "limits", CONTROL),
    (Kind::Command, "command", CONTROL),
    (Kind::Answer, "answer", CONTROL),
    (Kind::Member, "member", CONTROL),
    (Kind::Report, "report", REPORTS),
    (Kind::History, "history", REPORTS),
];

/// Why a record was passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Foreign,
    /// It has another version, or a kind that this release doesn't know.
    Later,
    Damaged,
}

/// The kind of a record, and its id.
pub(crate) fn parse_key(key: Option<&[u8]>) -> Result<(Kind, &str), Unreadable> {
    let versioned = key.and_then(|key| str::from_utf8(key).ok()?.strip_prefix(FAMILY)).ok_or(Unreadable::Foreign)?;
    let (name, id) =
        versioned.strip_prefix(VERSION).ok_or(Unreadable::Later)?.split_once(':').ok_or(Unreadable::Damaged)?;
    KINDS.iter().find(|known| known.1 == name).map(|known| (known.0, id)).ok_or(Unreadable::Later)
}

/// A record to write.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) partition: Partition,
    pub(crate) key: String,
    /// JSON, or `None` for a tombstone.
    pub(crate) value: Option<Vec<u8>>,
}

impl Change {
    pub(crate) fn erase(kind: Kind, id: &str) -> Self {
        let (_, name, partition) = KINDS[kind as usize];
        Self { partition, key: format!("{FAMILY}{VERSION}{name}:{id}"), value: None }
    }

    pub(crate) fn put(kind: Kind, id: &str, value: &impl Serialize) -> Self {
        let value = serde_json::to_vec(value).expect("the fleet's types have only strings for keys");
        Self { value: Some(value), ..Self::erase(kind, id) }
    }

    pub(crate) fn is_report(&self) -> bool {
        self.partition == REPORTS
    }

    pub(crate) fn size(&self) -> usize {
        self.value.as_ref().map_or(0, Vec::len)
    }

    pub(super) fn into_record(self, topic: &Topic) -> Record {
        self.value.into_iter().fold(Record::to(topic).partition(self.partition).key(self.key), Record::payload)
    }
}

/// What the records of one partition add up to.
pub(crate) trait State: Default {
    /// `value` is `None` for a tombstone.
    fn apply(&mut self, kind: Kind, id: &str, value: Option<&[u8]>) -> Result<(), Unreadable>;
}

/// Puts a record's value into a map, or takes it out for a tombstone.
pub(super) fn update<K: Ord, V: serde::de::DeserializeOwned>(
    map: &mut std::collections::BTreeMap<K, V>,
    id: impl Into<K>,
    value: Option<&[u8]>,
) -> Result<(), Unreadable> {
    match value {
        Some(json) => map.insert(id.into(), serde_json::from_slice(json).map_err(|_| Unreadable::Damaged)?),
        None => map.remove(&id.into()),
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_reads_back_and_other_keys_say_what_they_are() {
        for (kind, ..) in KINDS {
            assert_eq!(parse_key(Some(Change::erase(kind, "a:b").key.as_bytes())), Ok((kind, "a:b")));
        }
        assert_eq!(Change::erase(Kind::Limits, "orders:shop").key, "karafka:fleet:1:limits:orders:shop");
        for (key, why) in [
            (&b"order-1"[..], Unreadable::Foreign),
            (b"\xff", Unreadable::Foreign),
            (b"karafka:fleet:2:pause:a", Unreadable::Later),
            (b"karafka:fleet:1:quota:a", Unreadable::Later),
            (b"karafka:fleet:1:pause", Unreadable::Damaged),
        ] {
            assert_eq!(parse_key(Some(key)), Err(why));
        }
        assert_eq!(parse_key(None), Err(Unreadable::Foreign));
    }
}
