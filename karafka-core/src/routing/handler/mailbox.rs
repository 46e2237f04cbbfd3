//! How jobs and the app's handle reach a listener.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

use super::{AssignmentId, Job, JobOutcome};
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::model::message::{Offset, SeekTarget, TopicPartition};
use crate::model::reply::Replier;
use crate::producer::{Producer, Uncommitted};
use crate::routing::steering::Steering;
use crate::telemetry::events::OffsetQuery;
use crate::telemetry::status::GroupStatus;

pub(crate) enum Note {
    JobEnded {
        job: Arc<Job>,
        outcome: JobOutcome,
    },
    /// The job keeps only its messages up to the one at this index.
    Shed {
        job: Arc<Job>,
        index: usize,
    },
    /// A mark through the context of a job that has ended.
    LateMark {
        job: Arc<Job>,
        offset: Offset,
        text: Option<Arc<str>>,
    },
    /// With manual offsets, a send that nobody awaits has failed while its lane had no job running.
    SendFailed {
        job: Arc<Job>,
        failure: Failure,
    },
    FromJob {
        job: Arc<Job>,
        command: Command,
        reply: Option<Replier>,
    },
    FromOperator {
        partition: TopicPartition,
        command: Command,
        reply: Replier,
    },
    DeadLetterSent {
        assignment: AssignmentId,
        offset: Offset,
        ticket: u64,
        result: Result<(), KafkaError>,
    },
    StartFound {
        assignment: AssignmentId,
        ticket: u64,
        result: Result<Option<SeekTarget>, Failure>,
    },
    /// A job is about to call its handler. If the reply is dropped, it doesn't.
    TxnWanted {
        job: Arc<Job>,
        reply: TxnReply,
    },
    TxnBegun {
        txn: TxnId,
        /// Only if it is for jobs.
        producer: Option<Producer>,
    },
    /// The transaction has committed or aborted as it was told, or has failed. The outer error is a panic.
    TxnEnded {
        txn: TxnId,
        result: Result<Result<(), Uncommitted>, Failure>,
    },
    /// A consumer, or a call that was cancelled, has panicked in its drop.
    DropPanicked {
        partition: TopicPartition,
        panic: Failure,
    },
    /// A store of deferred messages wants to be polled.
    Wake(AssignmentId),
    /// The tokio runtime has shut down, so no job can run.
    RuntimeGone,
    Query(OffsetQuery),
    Status(Replier<GroupStatus>),
    #[cfg_attr(not(feature = "fleet"), expect(dead_code))]
    Steer(Arc<Steering>),
    Quiet,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TxnId(pub(crate) u64);

/// Gives a job the producer that sends into its transaction, or says why that could not begin.
pub(crate) type TxnReply = oneshot::Sender<Result<Producer, Uncommitted>>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Command {
    Commit,
    Pause(Duration),
    Resume,
    Seek(SeekTarget),
    RetryNow,
    /// Also for the messages that wait on purpose.
    RetryWaitingNow,
    Skip(Offset),
    DeadLetter(Offset),
}

#[derive(Clone)]
pub(crate) struct Mailbox {
    notes: Sender<Note>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Mailbox {
    pub(crate) fn new(wake: Arc<dyn Fn() + Send + Sync>) -> (Self, Receiver<Note>) {
        let (notes, receiver) = crossbeam_channel::unbounded();
        (Self { notes, wake }, receiver)
    }

    /// If the listener has ended, the note is dropped, and whoever awaits its reply gets "stopped".
    pub(crate) fn post(&self, note: Note) {
        if self.notes.send(note).is_ok() {
            (self.wake)();
        }
    }
}
