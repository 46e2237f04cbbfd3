//! The keys by which messages keep their order.

use std::borrow::Cow;
use std::sync::Arc;

use karafka_core::{Failure, Message};

/// What a key function returns: some bytes, which it may borrow from the message, or none.
///
/// Make one with `into()` from bytes, text, an integer, or an `Option` of those. An integer is its decimal text, so `7`
/// and `"7"` are one key. An empty key is a key like any other, and is not [`Key::NONE`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key<'a>(Option<Cow<'a, [u8]>>);

impl<'a> Key<'a> {
    /// No key: the message keeps order with no other.
    pub const NONE: Self = Self(None);

    /// The bytes, if there is a key.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.0.as_deref()
    }

    pub(crate) fn into_bytes(self) -> Option<Cow<'a, [u8]>> {
        self.0
    }
}

/// Leaves out the bytes, which may be personal.
impl std::fmt::Debug for Key<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Key").field("size", &self.as_bytes().map(<[u8]>::len)).finish()
    }
}

impl<'a> From<&'a [u8]> for Key<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Some(bytes.into()))
    }
}

impl<'a> From<&'a str> for Key<'a> {
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

impl<'a> From<&'a String> for Key<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

impl<'a> From<Cow<'a, str>> for Key<'a> {
    fn from(text: Cow<'a, str>) -> Self {
        match text {
            Cow::Borrowed(text) => text.into(),
            Cow::Owned(text) => text.into(),
        }
    }
}

impl From<Vec<u8>> for Key<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Some(bytes.into()))
    }
}

impl From<String> for Key<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl<'a, T: Into<Key<'a>>> From<Option<T>> for Key<'a> {
    fn from(key: Option<T>) -> Self {
        key.map_or(Self::NONE, Into::into)
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Key<'_> {
            fn from(number: $integer) -> Self {
                number.to_string().into()
            }
        }
    )*};
}

from_integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

pub(crate) type KeyFunction = Arc<dyn for<'a> Fn(&'a Message) -> Result<Key<'a>, Failure> + Send + Sync>;

pub(crate) fn record_key(message: &Message) -> Result<Key<'_>, Failure> {
    Ok(message.key().into())
}

/// XXH3, which is the same on every machine and in every release. It must not be the producer's murmur2: all the keys
/// of one partition have the same murmur2 hash modulo the number of partitions.
#[inline]
pub(crate) fn hash(key: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(key)
}
