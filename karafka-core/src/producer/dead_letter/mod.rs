//! A dead letter's headers. A piped message has the first five. They are a stored format, which later releases must
//! read.

#[cfg(feature = "http")]
mod parse;

#[cfg(feature = "http")]
pub(crate) use parse::DeadLetter;
#[cfg(feature = "cli")]
pub(crate) use parse::ParseError;

use crate::model::message::{Header, Message, Topic, epoch_millis};
use crate::producer::Record;

const HEADERS: [&str; 7] = [
    "source_topic",
    "source_partition",
    "source_offset",
    "source_timestamp",
    "source_consumer_group",
    "source_attempts",
    "source_error",
];

/// The most bytes of an error's text that a dead letter carries.
const LONGEST_ERROR: usize = 1024;
const ELLIPSIS: &str = "…";

/// A copy of `message` for `topic`, with headers that say where it came from and why it left.
pub(crate) fn record(message: &Message, topic: &Topic, consumer_group: &str, attempts: u32, error: &str) -> Record {
    let [.., attempts_header, error_header] = HEADERS;
    let mut record = Record::to(topic).forwarding(message, consumer_group);
    (record.trace_as_is, record.is_dead_letter) = (true, true);
    record.header(attempts_header, attempts.to_string()).header(error_header, truncated(error))
}

impl Record {
    /// Takes a message's key, value and headers, and adds those that say where `consumer_group` read
    /// it: `source_topic`, `source_partition`, `source_offset`, `source_timestamp` and
    /// `source_consumer_group`. Any that it has from being forwarded or dead-lettered before are left out.
    pub fn forwarding(self, message: &Message, consumer_group: &str) -> Self {
        let values = [
            message.topic().to_string(),
            message.partition().to_string(),
            message.offset().to_string(),
            message.timestamp().map_or(-1, epoch_millis).to_string(),
            consumer_group.to_owned(),
        ];
        let record = self.content_of(message).with_headers(user_headers(message));
        HEADERS.into_iter().zip(values).fold(record, |record, (name, value)| record.header(name, value))
    }
}

fn user_headers(message: &Message) -> impl Iterator<Item = Header<'_>> {
    message.headers().filter(|header| HEADERS.iter().all(|name| name.as_bytes() != header.name()))
}

fn truncated(text: &str) -> String {
    if text.len() <= LONGEST_ERROR {
        return text.to_owned();
    }
    let end = (0..=LONGEST_ERROR - ELLIPSIS.len()).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
    format!("{}{ELLIPSIS}", &text[..end])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TopicPartition;

    #[test]
    fn a_second_dead_lettering_replaces_the_source_headers() {
        let message = Message::builder(TopicPartition::new("orders.dlq", 1), 7.into())
            .header("source_topic", "orders")
            .header("source_system", "the user's own")
            .header("source_error", "old")
            .build();
        let record = record(&message, &"graveyard".into(), "shop", 3, "new");
        let headers: Vec<_> =
            record.headers().map(|at| format!("{}={}", at.name().escape_ascii(), at.text().unwrap())).collect();
        let expected = "source_system=the user's own, source_topic=orders.dlq, source_partition=1, source_offset=7, \
            source_timestamp=-1, source_consumer_group=shop, source_attempts=3, source_error=new";
        assert_eq!(headers.join(", "), expected);
    }

    #[test]
    fn a_long_error_is_cut_between_characters() {
        let text = truncated(&"é".repeat(1 << 20));
        assert!((LONGEST_ERROR - 1..=LONGEST_ERROR).contains(&text.len()) && text.ends_with("é…"));
    }
}
