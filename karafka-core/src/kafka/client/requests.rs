//! The requests of a [`ClientCore`](super::ClientCore)'s user that have no answer yet.

use std::collections::BTreeSet;

use super::backend::Request;
use crate::model::protocol::RequestId;

#[derive(Default)]
pub(super) struct Requests {
    /// Those that may not be sent yet.
    pub(super) held: Vec<(RequestId, Request)>,
    sent: BTreeSet<RequestId>,
    /// The one among the `sent` that is a commit.
    commit: Option<RequestId>,
}

impl Requests {
    pub(super) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    pub(super) fn on_sent(&mut self, id: RequestId, request: &Request) {
        self.sent.insert(id);
        self.commit = matches!(request, Request::Commit(_)).then_some(id).or(self.commit);
    }

    /// Returns whether it was the commit.
    pub(super) fn on_answer(&mut self, id: RequestId) -> bool {
        self.sent.remove(&id);
        self.commit.take_if(|commit| *commit == id).is_some()
    }

    /// The backend is gone, so those that were sent will get no answer.
    pub(super) fn take_sent(&mut self) -> BTreeSet<RequestId> {
        self.commit = None;
        std::mem::take(&mut self.sent)
    }
}
