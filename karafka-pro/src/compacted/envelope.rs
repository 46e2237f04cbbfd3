//! A record inside a record. The inner one's headers come first and may have any names, so ours are told by their
//! place.

use std::str::FromStr;

use karafka_core::{Header, Message, MessageBuilder, Record};

/// Adds the first of our headers, which has the inner record's key.
pub(crate) fn with_key(record: Record, name: &str, key: Option<&[u8]>) -> Record {
    match key {
        Some(key) => record.header(name, key),
        None => record.null_header(name),
    }
}

/// Says whether the inner record has a payload. The outer one needs one either way, or it would be a tombstone.
pub(crate) fn payload_kind(payload: Option<&[u8]>) -> &'static str {
    if payload.is_some() { "value" } else { "null" }
}

pub(crate) fn with_header(message: MessageBuilder, header: &Header<'_>) -> MessageBuilder {
    match header.value() {
        Some(value) => message.header(header.name(), value),
        None => message.null_header(header.name()),
    }
}

pub(crate) struct Envelope<'a> {
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) headers: Vec<Header<'a>>,
    ours: Vec<Header<'a>>,
    payload: Option<&'a [u8]>,
}

impl<'a> Envelope<'a> {
    /// `key` names the first of our headers.
    pub(crate) fn open(record: &'a Message, key: &str) -> Option<Self> {
        let mut headers: Vec<_> = record.headers().collect();
        let ours = headers.split_off(headers.iter().rposition(|header| header.name() == key.as_bytes())?);
        Some(Self { key: ours.first()?.value(), headers, ours, payload: record.payload() })
    }

    pub(crate) fn text(&self, name: &str) -> Option<&'a str> {
        self.ours.iter().find(|header| header.name() == name.as_bytes())?.text()
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// The inner record's payload. `kind` names the header that has its [kind](payload_kind).
    pub(crate) fn payload(&self, kind: &str) -> Option<Option<&'a [u8]>> {
        self.text(kind).map(|kind| self.payload.filter(|_| kind != "null"))
    }
}
