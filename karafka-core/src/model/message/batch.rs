//! The messages of one job.

use std::ops::Deref;

use super::Message;

/// Messages of one partition, in offset order. The framework never hands out an empty batch.
///
/// It dereferences to a slice, and `for message in &batch` visits each message.
#[derive(Clone, Debug)]
pub struct Batch {
    messages: Vec<Message>,
}

impl From<Vec<Message>> for Batch {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages }
    }
}

impl FromIterator<Message> for Batch {
    fn from_iter<I: IntoIterator<Item = Message>>(messages: I) -> Self {
        Vec::from_iter(messages).into()
    }
}

impl AsRef<[Message]> for Batch {
    fn as_ref(&self) -> &[Message] {
        &self.messages
    }
}

impl Deref for Batch {
    type Target = [Message];

    #[inline]
    fn deref(&self) -> &[Message] {
        &self.messages
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = &'a Message;
    type IntoIter = std::slice::Iter<'a, Message>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.messages.iter()
    }
}

impl IntoIterator for Batch {
    type Item = Message;
    type IntoIter = std::vec::IntoIter<Message>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.messages.into_iter()
    }
}
