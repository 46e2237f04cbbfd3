//! What the client's state machines have decided, until the [`ClientCore`](super::ClientCore) passes it on.

use std::collections::VecDeque;

use super::REQUEST_TIMEOUT;
use super::backend::{Command, Request};
use crate::model::protocol::{Notice, RequestId};

// The client's own requests. Its users number theirs upwards from 1.
/// Asks whether a subscribed topic exists.
pub(super) const TOPIC_CHECK: RequestId = RequestId(usize::MAX as u64);
/// Asks whether any broker answers again.
pub(super) const OUTAGE_PROBE: RequestId = RequestId(TOPIC_CHECK.0 - 1);
/// Asks whether the coordinator answers again.
pub(super) const REJOIN_PING: RequestId = RequestId(TOPIC_CHECK.0 - 2);
/// Commits offset 0 for a topic that turns out to be recreated as the client closes.
pub(super) const FINAL_REWIND: RequestId = RequestId(TOPIC_CHECK.0 - 3);

#[derive(Debug, Default)]
pub(super) struct Outputs {
    /// For the backend.
    pub(super) commands: VecDeque<Command>,
    /// For the client's user.
    pub(super) notices: VecDeque<Notice>,
}

impl Outputs {
    pub(super) fn command(&mut self, command: Command) {
        self.commands.push_back(command);
    }

    pub(super) fn send(&mut self, id: RequestId, request: Request) {
        self.command(Command::Send { id, request, timeout: REQUEST_TIMEOUT });
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }
}
