//! A client for a group's commits, which may also hold a place in that group.

use std::time::Duration;

use tokio::sync::watch;

use super::queries::Found;
use super::worker::JoinState;
use super::{Reader, ReaderBuilder};
use crate::kafka::client::Request;
use crate::model::error::{BuildError, ErrorCode, KafkaError};
use crate::model::message::{Commit, Topic, TopicPartition};

/// How long a member that was killed keeps its place. Brokers refuse less than 6 s by default.
const SESSION: Duration = Duration::from_secs(10);

/// Reads and writes a group's commits. It ends when it loses its membership, so that it can't commit from a later one.
pub(crate) struct GroupClient {
    reader: Reader,
    join_state: watch::Receiver<JoinState>,
    time_limit: Duration,
}

impl ReaderBuilder {
    /// With a `topic` it joins the group and subscribes to that, under the cooperative protocol.
    pub(crate) fn for_group(mut self, group: String, topic: Option<Topic>) -> Result<GroupClient, BuildError> {
        if topic.is_some() {
            self = self.kafka("session.timeout.ms", SESSION.as_millis()).kafka("heartbeat.interval.ms", 500);
            self = self.kafka("max.poll.interval.ms", 60_000);
        }
        let time_limit = self.timeout.saturating_add(SESSION);
        let (reader, join_state) = self.start(group, topic)?;
        Ok(GroupClient { reader, join_state, time_limit })
    }
}

impl GroupClient {
    pub(crate) async fn committed(&self, partitions: &[TopicPartition]) -> Result<Found, KafkaError> {
        self.reader.ask(Request::Committed(partitions.to_vec())).await
    }

    /// The group takes it from a member, or while it has none.
    pub(crate) async fn commit(&mut self, commits: Vec<(TopicPartition, Commit)>) -> Result<(), KafkaError> {
        self.reader.ask(Request::Commit(commits)).await.map(drop)
    }

    /// What a member was given when it joined. That waits out the session of one that was killed.
    pub(crate) async fn first_assignment(&self) -> Result<Vec<TopicPartition>, KafkaError> {
        let mut join_state = self.join_state.clone();
        let settled = join_state.wait_for(|join_state| !matches!(join_state, JoinState::Joining(_)));
        // However the wait ends, the state says why.
        drop(tokio::time::timeout(self.time_limit, settled).await);
        match &*self.join_state.borrow() {
            JoinState::Joined(partitions) => Ok(partitions.clone()),
            JoinState::Joining(Some(client_error)) => Err(client_error.clone()),
            JoinState::Joining(None) | JoinState::Lost => {
                Err(KafkaError::new(ErrorCode::TIMED_OUT, format!("it gave no place within {:?}", self.time_limit)))
            }
        }
    }

    pub(crate) fn has_lost_its_place(&self) -> bool {
        matches!(*self.join_state.borrow(), JoinState::Lost)
    }

    /// Completes once this has been dropped, and has told the group or given up on that.
    pub(crate) fn departure(&self) -> impl Future<Output = ()> + use<> {
        let mut join_state = self.join_state.clone();
        async move { while join_state.changed().await.is_ok() {} }
    }
}
