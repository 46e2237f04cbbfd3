//! What a handler does that must wait for its earlier sends.

use std::sync::Arc;

use crate::model::error::KafkaError;
use crate::model::message::Offset;
use crate::model::reply::Replier;
use crate::routing::handler::{Command, Job, Note};

pub(in crate::routing::handler) enum Effect {
    /// The job's first so many messages are handled.
    Handled(usize),
    Mark(Offset, Option<Arc<str>>),
    /// A commit, or a seek, which moves the commit too.
    Command(Command, Replier),
    /// The job keeps only its messages up to the one at this index. The engine takes that only
    /// once those before it are handled.
    Shed(usize),
}

impl Effect {
    pub(in crate::routing::handler) fn apply(self, job: &Arc<Job>) {
        let mailbox = &job.scope.services.mailbox;
        match self {
            Self::Handled(count) => job.set_handled(count),
            // If it is too late for the mark by now, its message comes again.
            Self::Mark(offset, text) => _ = job.accept_mark(offset, text),
            Self::Command(command, reply) => {
                mailbox.post(Note::FromJob { job: Arc::clone(job), command, reply: Some(reply) });
            }
            Self::Shed(index) => mailbox.post(Note::Shed { job: Arc::clone(job), index }),
        }
    }

    pub(super) fn refuse(self, cause: &KafkaError) {
        if let Self::Command(_, reply) = self {
            reply.send(Err(cause.clone().during("an earlier send has failed").into()));
        }
    }
}
