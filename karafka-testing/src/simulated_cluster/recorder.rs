//! Writes a member's events into the history.

use std::collections::HashMap;

use karafka_core::extension::Observe;
use karafka_core::{ErrorKind, Event, LaneId, PauseReason, PositionCause, Source, TopicPartition};
use parking_lot::Mutex;

use crate::history::{Fact, HistoryWriter};

/// Who says what the handlers did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Witness {
    /// The handlers themselves, which the framework can't influence.
    Handlers,
    /// The framework's events, for handlers that aren't ours.
    Events,
}

pub(crate) struct Recorder {
    writer: HistoryWriter,
    member: u32,
    witness: Witness,
    jobs: Mutex<Jobs>,
}

#[derive(Default)]
struct Jobs {
    count: u64,
    /// Each lane's running job, with its offsets and how many of them are done.
    running: HashMap<(TopicPartition, LaneId), (u64, Vec<i64>, usize)>,
}

impl Recorder {
    pub(crate) fn new(writer: HistoryWriter, member: u32, witness: Witness) -> Self {
        Self { writer, member, witness, jobs: Mutex::default() }
    }

    fn job_event(&self, event: &Event<'_>) {
        let Jobs { count, running } = &mut *self.jobs.lock();
        let write = |partition, fact| self.writer.write(self.member, partition, fact);
        match *event {
            Event::JobStarted { partition, lane, messages, .. } => {
                *count += 1;
                let offsets: Vec<_> = messages.iter().map(|message| message.offset().get()).collect();
                running.insert((partition.clone(), lane), (*count, offsets.clone(), 0));
                write(partition, Fact::Started { job: *count, offsets });
            }
            Event::Handled { partition, lane, offsets, unmarked, .. } => {
                // Events don't say when these are marked, so they count as done, but may come again.
                if unmarked {
                    write(partition, Fact::Hindered);
                }
                let offsets: Vec<_> = offsets.iter().map(|offset| offset.get()).collect();
                if let Some((job, own, done)) = running.get_mut(&(partition.clone(), lane)) {
                    *done += offsets.iter().filter(|offset| own.binary_search(offset).is_ok()).count();
                    return write(partition, Fact::Done { job: *job, offsets });
                }
                // A hook has marked what a job left unfinished.
                *count += 1;
                write(partition, Fact::Started { job: *count, offsets: Vec::new() });
                write(partition, Fact::Done { job: *count, offsets });
                write(partition, Fact::Ended { job: *count });
            }
            Event::JobEnded { partition, lane, handled, failure, .. } => {
                let Some((job, offsets, done)) = running.remove(&(partition.clone(), lane)) else { return };
                if let Some(offsets @ [_, ..]) = offsets.get(done..handled) {
                    write(partition, Fact::Uncommitted { job, offsets: offsets.to_vec() });
                }
                offsets
                    .iter()
                    .skip(handled)
                    .filter(|_| failure.is_some())
                    .for_each(|&offset| write(partition, Fact::Failed { offset }));
                write(partition, Fact::Ended { job });
            }
            _ => {}
        }
    }
}

impl Observe for Recorder {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        let write = |partition, fact| self.writer.write(self.member, partition, fact);
        match *event {
            Event::Positioned { partition, offset, cause, .. } => match cause {
                PositionCause::Seek => write(partition, Fact::Moved { offset: offset.get() }),
                PositionCause::Rewind => write(partition, Fact::Rewound { offset: offset.get() }),
                PositionCause::InitialOffset | PositionCause::StartFrom if self.witness == Witness::Events => {
                    write(partition, Fact::Moved { offset: offset.get() });
                }
                _ => self.writer.note(self.member, Some(partition), format!("goes on from {offset} ({cause:?})")),
            },
            Event::Assigned { partitions, .. } => {
                partitions.iter().for_each(|partition| write(partition, Fact::Assigned))
            }
            Event::Revoked { partitions, lost, .. } => {
                partitions
                    .iter()
                    .for_each(|partition| write(partition, if lost { Fact::Lost } else { Fact::Released }));
            }
            Event::Skipped { partition, offset, .. } => write(partition, Fact::GivenUp { offset: offset.get() }),
            Event::Paused { partition, reason: PauseReason::User, .. } => write(partition, Fact::Hindered),
            Event::PhaseChanged { phase, .. } => self.writer.note(self.member, None, format!("is {phase:?}")),
            Event::Error(error) => {
                let last_commit = error.kind() == ErrorKind::COMMIT && error.offset().is_some();
                if let Some(partition) =
                    error.partition().filter(|_| last_commit || error.kind() == ErrorKind::ABANDONED)
                {
                    write(partition, Fact::Hindered);
                }
                self.writer.note(self.member, error.partition(), format!("[{}] {error}", error.kind()));
            }
            _ if self.witness == Witness::Events => self.job_event(event),
            _ => {}
        }
    }
}
