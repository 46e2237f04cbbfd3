//! Works out where a seek lands and what it passes over, before anything moves.

use std::time::SystemTime;

use serde::Serialize;

use super::commands::{Outcome, Request, not_owner};
use super::scan::{logs_of, offsets_at};
use super::{FleetConsole, Result, for_one_request, id_of, kafka};
use crate::fleet::control::{Action, Answer, Code, Move};
use crate::fleet::values::Time;
use crate::model::error::CommandError;
use crate::model::message::{Offset, SeekTarget};

#[derive(Debug, Serialize)]
pub(crate) struct SeekPlan {
    /// The first offset that isn't done, as its owner last reported. `None` while that is still finding its position.
    pub(crate) from: Option<Offset>,
    pub(crate) to: Offset,
    /// The log's bounds.
    pub(crate) start: Offset,
    pub(crate) end: Offset,
    /// At most, since compaction and transactions leave some offsets without a message.
    pub(crate) skips: u64,
    pub(crate) repeats: u64,
    /// All that in words.
    pub(crate) effect: String,
}

pub(crate) fn seek_text(target: SeekTarget) -> String {
    match target {
        SeekTarget::Offset(offset) => format!("seek to offset {offset}"),
        SeekTarget::Time(time) => format!("seek to {}", Time::from(time)),
        SeekTarget::Start => "seek to the start".into(),
        SeekTarget::End => "seek to the end".into(),
    }
}

impl FleetConsole {
    pub(crate) async fn plan_seek(&self, request: &Request, target: SeekTarget) -> Result<SeekPlan> {
        let (app, view, refused) = (self.app()?, self.view().await, |why| Answer::new(Code::Refused, why));
        let owned = view.partitions.iter().find(|it| it.is(&request.target) && !it.owners.is_empty());
        let (owned, partition) =
            owned.zip(request.target.topic_partition()).ok_or_else(|| not_owner(&view, &request.target))?;

        let route = app.routes().find(|route| id_of(*route) == request.route);
        let reader = route.map_or_else(|| app.reader(), |(group, _)| app.reader_of(group));
        let reader = for_one_request(reader).build().map_err(kafka)?;
        let logs = logs_of(&reader, std::slice::from_ref(&partition)).await?;
        let (start, end) = logs.values().next().map(|log| (log.start, log.end)).unwrap_or_default();
        let (to, remark) = match target {
            SeekTarget::Offset(wanted) if (start..=end).contains(&wanted) => (wanted, ""),
            SeekTarget::Offset(wanted) => return Err(CommandError::OutOfRange { partition, wanted, start, end }.into()),
            SeekTarget::Start => (start, ""),
            SeekTarget::End => (end, ""),
            SeekTarget::Time(time) => {
                match offsets_at(&reader, &logs, time).await?.and_then(|it| it.into_values().next()) {
                    None => {
                        let why = format!(
                            "the broker finds no message of {partition} by its time, as the embedded one can't"
                        );
                        return Err(refused(why + "; seek to an offset"));
                    }
                    Some(to) if to >= end && time > SystemTime::now() => {
                        let why = format!("{} is in the future, and no message is that late", Time::from(time));
                        return Err(refused(why + "; check the date, or seek to the end"));
                    }
                    Some(to) if to >= end => (to, ". No message is that late, so that is the end of the log"),
                    Some(to) if to == start => (to, ". No message is older, so that is the start of the log"),
                    Some(to) => (to, ""),
                }
            }
        };
        let Some(from) = owned.report.done_until else {
            let effect = format!("{partition} has no position yet, and moves to offset {to}{remark}");
            return Ok(SeekPlan { from: None, to, start, end, skips: 0, repeats: 0, effect });
        };
        let moved = Move { from, to };
        let skips = moved.skips(owned.report.end, owned.report.remaining);
        let goes_on = to < from && !owned.is_held_up();
        let more = if goes_on { ". It goes on working until you confirm, and repeats that work too" } else { "" };
        let effect = format!("{partition} moves {}{remark}{more}", moved.in_words(skips));
        Ok(SeekPlan { from: Some(from), to, start, end, skips, repeats: from.since(to), effect })
    }

    /// `from` is that of a plan that the operator has seen.
    pub(crate) async fn seek(&self, request: Request, target: SeekTarget, from: Option<Offset>) -> Result<Outcome> {
        let to = match self.plan_seek(&request, target).await {
            Ok(plan) => plan.to,
            Err(refusal) => return self.conclude(request, refusal).await,
        };
        // A partition that has passed this end meanwhile is not taken back to it.
        let from = from.or((target == SeekTarget::End).then_some(Offset::default()));
        self.order(request, Action::Seek { to, from }).await
    }
}
