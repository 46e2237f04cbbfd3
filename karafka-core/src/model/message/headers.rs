//! A message's headers. In the buffer, each name and each value is prefixed with its length.

use super::chunk::{NULL, length_of};

/// One header. Neither the name nor the value need be UTF-8. `Debug` leaves out the value, which may be a credential.
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Header {{ name: {:?}, size: {:?} }}", String::from_utf8_lossy(name), value.map(<[u8]>::len))]
pub struct Header<'a> {
    name: &'a [u8],
    value: Option<&'a [u8]>,
}

impl<'a> Header<'a> {
    pub(crate) fn new(name: &'a [u8], value: Option<&'a [u8]>) -> Self {
        Self { name, value }
    }

    /// The name.
    pub fn name(&self) -> &'a [u8] {
        self.name
    }

    /// The value. Null is `None`, which differs from an empty value.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.value
    }

    /// The value, if it is UTF-8 text.
    pub fn text(&self) -> Option<&'a str> {
        std::str::from_utf8(self.value?).ok()
    }
}

/// The headers of a [`Message`](super::Message), in order.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}", Vec::from_iter(self.clone()))]
pub struct Headers<'a> {
    rest: &'a [u8],
}

impl<'a> Headers<'a> {
    #[inline]
    pub(super) fn new(encoded: &'a [u8]) -> Self {
        Self { rest: encoded }
    }

    fn field(&mut self) -> Option<Option<&'a [u8]>> {
        let (length, rest) = self.rest.split_first_chunk()?;
        let (field, rest) = match u32::from_ne_bytes(*length) {
            NULL => (None, rest),
            length => rest.split_at_checked(length as usize).map(|(field, rest)| (Some(field), rest))?,
        };
        self.rest = rest;
        Some(field)
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        Some(Header { name: self.field()??, value: self.field()? })
    }
}

/// Appends a header and returns the bytes that it took.
pub(super) fn encode(name: &[u8], value: Option<&[u8]>, buffer: &mut Vec<u8>) -> usize {
    let before = buffer.len();
    for field in [Some(name), value] {
        buffer.extend_from_slice(&length_of(field).to_ne_bytes());
        buffer.extend_from_slice(field.unwrap_or_default());
    }
    buffer.len() - before
}
