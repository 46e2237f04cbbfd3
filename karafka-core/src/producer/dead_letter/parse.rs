//! Parses a message of a dead letter topic.

use std::str::FromStr;

use super::{HEADERS, user_headers};
use crate::model::message::{ChunkBuilder, Message, Offset, Topic, TopicPartition};

/// Why a message in a dead letter topic can't be read as a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ParseError {
    #[error("it has none of a dead letter's headers")]
    Foreign,
    #[error("it says where it came from but not why, as a piped message does")]
    Piped,
    #[error("its header {0} is missing or damaged")]
    Damaged(&'static str),
}

/// A parsed dead letter. It is a copy, so keeping it doesn't pin the buffer of the fetch.
pub(crate) struct DeadLetter {
    /// The message as it was in the source topic.
    pub(crate) original: Message,
    pub(crate) consumer_group: String,
    /// `attempts` and `error` are only informational, so one of the two headers is enough.
    pub(crate) attempts: Option<u32>,
    pub(crate) error: Option<String>,
    /// The position in the dead letter topic.
    pub(crate) partition: TopicPartition,
    pub(crate) offset: Offset,
}

impl DeadLetter {
    pub(crate) fn read(letter: &Message) -> Result<Self, ParseError> {
        if HEADERS.iter().all(|name| letter.header(name).is_none()) {
            return Err(ParseError::Foreign);
        }
        let [topic, partition, offset, timestamp, group, attempts, error] = HEADERS;
        let topic = field(letter, topic, |name: &String| Topic::from(name).flaw().is_none())?;
        let partition = TopicPartition::new(topic, field(letter, partition, |number: &i32| *number >= 0)?);
        let offset = field(letter, offset, |number: &Offset| *number >= 0)?;
        if letter.header(attempts).or(letter.header(error)).is_none() {
            return Err(ParseError::Piped);
        }
        let timestamp = field(letter, timestamp, |millis: &i64| *millis >= -1)?;
        let mut original = ChunkBuilder::with_capacity(1, letter.size());
        original.push(offset, timestamp, letter.key(), letter.payload());
        user_headers(letter).for_each(|header| original.push_header(header.name(), header.value()));
        Ok(Self {
            original: original.finish(&partition).swap_remove(0),
            consumer_group: field(letter, group, |name: &String| !name.is_empty())?,
            attempts: field(letter, attempts, |_| true).ok(),
            error: letter.header(error).and_then(|header| Some(String::from_utf8_lossy(header.value()?).into_owned())),
            partition: letter.topic_partition().clone(),
            offset: letter.offset(),
        })
    }
}

fn field<T: FromStr>(letter: &Message, name: &'static str, is_valid: fn(&T) -> bool) -> Result<T, ParseError> {
    letter.header(name).and_then(|header| header.text()?.parse().ok()).filter(is_valid).ok_or(ParseError::Damaged(name))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::model::message::MessageBuilder;
    use crate::producer::Record;

    fn sent(original: &Message) -> MessageBuilder {
        stored(&super::super::record(original, &"orders.dlq".into(), "shop", 3, "refused"))
    }

    fn stored(record: &Record) -> MessageBuilder {
        let letter = Message::builder(TopicPartition::new("orders.dlq", 0), 9.into());
        let letter = record.key_bytes().into_iter().fold(letter, MessageBuilder::key);
        record.headers().fold(letter, |letter, header| match header.value() {
            Some(value) => letter.header(header.name(), value),
            None => letter.null_header(header.name()),
        })
    }

    fn original() -> MessageBuilder {
        Message::builder(TopicPartition::new("orders", 2), 41.into())
    }

    #[test]
    fn a_letter_gives_back_its_message_with_nulls_and_repeats() {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(1234);
        let full = original().key("").timestamp(time).header("a", "1").null_header("b").header("a", [0xff]);
        for first in [full.build(), original().build()] {
            let DeadLetter { original, consumer_group, attempts, error, .. } =
                DeadLetter::read(&sent(&first).build()).unwrap();
            assert_eq!((original.position(), original.timestamp()), (first.position(), first.timestamp()));
            assert_eq!((original.key(), original.payload()), (first.key(), None));
            assert!(original.headers().eq(first.headers()));
            assert_eq!((&*consumer_group, attempts, error.as_deref()), ("shop", Some(3), Some("refused")));
        }
    }

    #[test]
    fn a_piped_message_is_no_letter() {
        let piped = Record::to("orders.dlq").forwarding(&sent(&original().build()).build(), "shop");
        assert_eq!(DeadLetter::read(&stored(&piped).build()).err(), Some(ParseError::Piped));
    }

    #[test]
    fn a_damaged_header_is_named() {
        assert_eq!(DeadLetter::read(&original().build()).err(), Some(ParseError::Foreign));
        for (name, value) in [
            ("source_topic", &b"no topic"[..]),
            ("source_partition", b"-1"),
            ("source_offset", b"99999999999999999999"),
            ("source_timestamp", b"noon"),
            ("source_consumer_group", b"\xff"),
        ] {
            let letter = sent(&original().build()).header(name, value).build();
            assert_eq!(DeadLetter::read(&letter).err(), Some(ParseError::Damaged(name)));
        }
    }
}
