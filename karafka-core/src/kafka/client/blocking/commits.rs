//! A [`Client`]'s calls for storing, committing and reading offsets.

use std::collections::BTreeSet;
use std::time::Instant;

use super::session::Session;
use super::{CALL_TIMEOUT, Client, timed_out};
use crate::kafka::client::Request;
use crate::model::error::CommandError;
use crate::model::message::{Commit, Message, TopicPartition};

impl Client {
    /// Stores a message's offset for the next commit, with optional commit metadata. An offset below the stored one is
    /// ignored, unless a seek came between.
    ///
    /// A message from an earlier assignment is refused even if its partition has come back, since another member may
    /// have committed far past it.
    ///
    /// # Errors
    /// If the partition is not ours, the message is from an earlier assignment and hasn't come
    /// again, or the client is stopped.
    pub fn store_offset(&self, message: &Message, metadata: Option<&str>) -> Result<(), CommandError> {
        self.with(|session| session.store(message, metadata.unwrap_or_default()))?
    }

    /// Stores a message's offset for the next commit. Returns false where [`store_offset`](Self::store_offset) would
    /// fail: if the partition is no longer ours, or the current assignment didn't deliver the message.
    pub fn mark_as_consumed(&self, message: &Message) -> bool {
        self.store_offset(message, None).is_ok()
    }

    /// Stores a message's offset, commits and waits. False if the partition is no longer ours.
    ///
    /// # Errors
    /// If the commit failed for another reason.
    pub fn mark_as_consumed_and_commit(&self, message: &Message) -> Result<bool, CommandError> {
        match self.commit_by(Instant::now() + CALL_TIMEOUT, |session| session.store(message, "").is_ok()) {
            Err(CommandError::Stopped) => Ok(false),
            result => result,
        }
    }

    /// Sends a commit of all that is stored, without waiting. False if the assignment is lost.
    /// If the broker refuses it, that is an error event, and the next commit includes it.
    ///
    /// # Errors
    /// If the client is stopped.
    pub fn commit_offsets(&self) -> Result<bool, CommandError> {
        self.with(|session| {
            let owner = !session.is_lost();
            if owner {
                session.commit();
            }
            owner
        })
    }

    /// Commits all that is stored. True once the broker has it, or if there was nothing to
    /// commit; false if the partitions are no longer ours, as after a reset by another thread.
    ///
    /// True says nothing about offsets that an earlier [`reset`](Self::reset) has dropped.
    ///
    /// # Errors
    /// If the broker refused for another reason or didn't answer, or the client is stopped.
    pub fn commit_offsets_and_wait(&self) -> Result<bool, CommandError> {
        self.commit_by(Instant::now() + CALL_TIMEOUT, |_| true)
    }

    /// `prepare` may call the commit off. No other thread comes between the two.
    pub(super) fn commit_by(
        &self,
        deadline: Instant,
        prepare: impl FnOnce(&mut Session) -> bool,
    ) -> Result<bool, CommandError> {
        let begun = self.with(|session| {
            (!session.is_lost() && prepare(session)).then(|| {
                session.commit();
                (session.serial, session.offsets.owed())
            })
        })?;
        let Some((serial, owed)) = begun else { return Ok(false) };
        let verdict = self.wait_for(deadline, |session| {
            if session.serial == serial { session.offsets.verdict(&owed) } else { Some(Ok(false)) }
        })?;
        match verdict.ok_or_else(|| timed_out("commit"))? {
            Ok(taken) => Ok(taken),
            Err(error) if error.code().means_ownership_in_doubt() => Ok(false),
            Err(error) => Err(error.during("cannot commit").into()),
        }
    }

    /// The group's commits for these partitions, or for the assignment. `None` means none yet.
    ///
    /// # Errors
    /// If the broker refused or didn't answer, or the client is stopped.
    pub fn committed(
        &self,
        partitions: Option<&[TopicPartition]>,
    ) -> Result<Vec<(TopicPartition, Option<Commit>)>, CommandError> {
        let partitions = self.with(|session| partitions.map_or_else(|| session.assignment(), <[_]>::to_vec))?;
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        // librdkafka refuses a list with repeats.
        let distinct = Vec::from_iter(BTreeSet::from_iter(partitions.iter().cloned()));
        let answer = self.ask(Request::Committed(distinct))?;
        partitions.into_iter().map(|partition| Ok((partition.clone(), answer.of(&partition)?))).collect()
    }
}
