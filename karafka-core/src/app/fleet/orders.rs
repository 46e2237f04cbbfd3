//! Carries out the one-time commands that are addressed to this process.

use std::sync::Arc;
use std::time::Duration;

use super::Member;
use crate::app::Handle;
use crate::fleet::control::{Action, Answer, Code, Command, Move, Order, Target};
use crate::fleet::record::{Change, Kind};
use crate::fleet::values::{Id, Time};
use crate::model::error::CommandError;
use crate::model::message::{Offset, TopicPartition};
use crate::processing::operator::PartitionHandle;
use crate::telemetry::events::one_line;
use crate::telemetry::status::{PartitionState, PartitionStatus};

/// An answer is written again after this long, so many times. The command itself is never repeated.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const WRITES: usize = 30;

/// One of this process's partitions.
struct Owned<'a> {
    app: &'a Handle,
    consumer_group: &'a str,
    partition: TopicPartition,
}

impl Owned<'_> {
    fn handle(&self) -> PartitionHandle {
        self.app.partition(self.partition.topic(), self.partition.partition()).in_group(self.consumer_group)
    }

    async fn status(&self) -> Result<PartitionStatus, Answer> {
        let is_it = |it: &PartitionStatus| it.partition == self.partition && it.consumer_group == self.consumer_group;
        let status = self.app.status().await;
        match (status.partitions.into_iter().find(is_it), status.unresponsive.first()) {
            (Some(found), _) => Ok(found),
            (None, Some(name)) => {
                Err(Answer::new(Code::Timeout, format!("the listener of {name} has not answered, so nothing was done")))
            }
            (None, None) => Err(CommandError::NotOwner(self.partition.clone()).into()),
        }
    }

    async fn resume(&self) -> Result<Answer, Answer> {
        let partition = &self.partition;
        if self.status().await?.state != PartitionState::Paused {
            self.handle().resume().await?;
            return Ok(Answer::new(Code::Unchanged, format!("{partition} is not paused")));
        }
        self.handle().resume().await?;
        Ok(match self.status().await? {
            PartitionStatus { state: PartitionState::Paused, blocker: Some(blocker), .. } => Answer::new(
                Code::Refused,
                format!(
                    "{partition} is still paused, at offset {}; if that message's key is paused, resume the key",
                    blocker.offset
                ),
            ),
            _ => Answer::new(Code::Done, format!("{partition} goes on")),
        })
    }

    /// A partition goes on working until the seek arrives, so only a move back makes the plan void.
    async fn seek(&self, to: Offset, planned_from: Option<Offset>) -> Result<Answer, Answer> {
        let (partition, PartitionStatus { done_until, end, remaining, .. }) = (&self.partition, self.status().await?);
        let Some(from) = done_until else {
            if planned_from > Some(Offset::default()) {
                return Err(Answer::new(
                    Code::Refused,
                    format!("{partition} is finding its position anew; look again"),
                ));
            }
            self.handle().seek(to).await?;
            return Ok(Answer::new(Code::Done, format!("{partition} has moved to offset {to}")));
        };
        if let Some(planned) = planned_from {
            if from < planned {
                let why = format!("{partition} has gone back from offset {planned} to {from} meanwhile; look again");
                return Err(Answer::new(Code::Refused, why));
            } else if planned <= to && to < from {
                return Ok(Answer::new(
                    Code::Unchanged,
                    format!("{partition} has passed offset {to} already, and is at {from}"),
                ));
            }
        }
        self.handle().seek(to).await?;
        let moved = Move { from, to };
        let text = format!("{partition} has moved {}", moved.in_words(moved.skips(end, remaining)));
        Ok(Answer { moved: Some(moved), ..Answer::new(Code::Done, text) })
    }

    async fn execute(&self, action: &Action) -> Result<Answer, Answer> {
        let (handle, partition) = (self.handle(), &self.partition);
        let (reply, text) = match *action {
            Action::Resume => return self.resume().await,
            Action::Seek { to, from } => return self.seek(to, from).await,
            Action::Retry { waiting: false } => (handle.retry_now(), format!("the backoffs of {partition} have ended")),
            Action::Retry { waiting: true } => {
                (handle.retry_waiting_now(), format!("all waits of {partition} have ended"))
            }
            Action::Skip { offset } => (handle.skip(offset), format!("offset {offset} of {partition} is skipped")),
            Action::DeadLetter { offset } => {
                (handle.dead_letter(offset), format!("offset {offset} of {partition} is in the dead letter queue"))
            }
            Action::StopReplay { .. } | Action::Unknown => return Ok(unknown()),
        };
        Ok(reply.await.map(|()| Answer::new(Code::Done, text))?)
    }
}

fn unknown() -> Answer {
    Answer::new(Code::Refused, format!("karafka {} doesn't know this command", env!("CARGO_PKG_VERSION")))
}

impl Member {
    pub(crate) async fn execute(&self, app: &Handle, target: &Target, order: &Order) -> Answer {
        let answer = match (&order.action, target.topic_partition()) {
            _ if Time::now() > order.expires => {
                Answer::new(Code::Expired, format!("it expired at {} before it reached {}", order.expires, self.id))
            }
            (Action::StopReplay { replay }, _) => self.replays.stop(replay),
            (action, Some(partition)) => {
                let owned = Owned { app, consumer_group: &target.consumer_group, partition };
                owned.execute(action).await.unwrap_or_else(|refusal| refusal)
            }
            (_, None) => unknown(),
        };
        self.report_soon();
        answer
    }

    pub(super) async fn answer(self: Arc<Self>, app: Handle, id: Id, command: Command) {
        let Some(order) = &command.order else { return };
        let answer = self.execute(&app, &command.target, order).await;
        let line = format!("{} for {}, asked by {}: {answer}", command.text, command.target, command.origin.by);
        tracing::info!(target: "karafka", "an operator's command: {}", one_line(&line));
        for _ in 0..WRITES {
            if self.log.write(vec![Change::put(Kind::Answer, &id, &answer)]).await.is_ok() {
                return;
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}
