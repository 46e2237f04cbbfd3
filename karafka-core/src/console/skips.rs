//! The messages that operators' commands have passed over, as far as the list of commands goes back.

use std::ops::Range;

use serde::Serialize;

use crate::fleet::control::{Action, Code, Control, Move};
use crate::fleet::values::Time;
use crate::model::message::{Message, Offset, TopicPartition};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Skip {
    pub(crate) command: String,
    pub(crate) by: String,
    pub(crate) time: Time,
}

/// A command that has passed over some offsets, or gone back over them.
struct Step {
    partition: TopicPartition,
    offsets: Range<Offset>,
    skip: Option<Skip>,
}

/// Newest first.
pub(super) struct Skips(Vec<Step>);

impl Skips {
    pub(super) fn new(control: &Control, consumer_group: &str) -> Self {
        let commands = control.commands.iter().filter(|(_, it)| it.target.consumer_group == consumer_group);
        let steps = commands.filter_map(|(id, command)| {
            let answer = control.answers.get(id).filter(|answer| answer.code == Code::Done)?;
            let skip = Skip { command: command.text.clone(), by: command.origin.by.clone(), time: answer.time };
            let (offsets, skip) = match (&command.order.as_ref()?.action, answer.moved) {
                (Action::Skip { offset }, _) => (*offset..offset.next(), Some(skip)),
                (_, Some(Move { from, to })) if from <= to => (from..to, Some(skip)),
                (_, Some(Move { from, to })) => (to..from, None),
                _ => return None,
            };
            Some((answer.time, Step { partition: command.target.topic_partition()?, offsets, skip }))
        });
        let mut steps = Vec::from_iter(steps);
        steps.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
        Self(steps.into_iter().map(|(_, step)| step).collect())
    }

    pub(super) fn of(&self, message: &Message) -> Option<&Skip> {
        let covers =
            |step: &&Step| step.partition == *message.topic_partition() && step.offsets.contains(&message.offset());
        self.0.iter().find(covers)?.skip.as_ref()
    }
}
