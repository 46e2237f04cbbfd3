//! The messages of one job.

use derive_more::{AsRef, Deref, From, IntoIterator};

use super::Message;

/// Messages of one partition, in offset order. The framework never hands out an empty batch.
///
/// It dereferences to a slice, and `for message in &batch` visits each message.
#[derive(Clone, Debug, AsRef, Deref, From, IntoIterator)]
pub struct Batch {
    #[as_ref([Message])]
    #[deref(forward)]
    #[into_iterator(owned, ref)]
    messages: Vec<Message>,
}

impl FromIterator<Message> for Batch {
    fn from_iter<I: IntoIterator<Item = Message>>(messages: I) -> Self {
        Vec::from_iter(messages).into()
    }
}
