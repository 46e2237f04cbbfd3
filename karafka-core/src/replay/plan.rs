//! Chooses the dead letters that a replay will take. Planning commits nothing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::scan::Ranges;
use super::{DlqRoute, Observer, Pauses, Progress, ReplayError, Scan, watermarks};
use crate::kafka::reader::{GroupClient, Reader};
use crate::model::message::{Message, TopicPartition};
use crate::processing::engine::OffsetSet;
use crate::producer::dead_letter::DeadLetter;

/// How many of a route's unreadable messages get a warning each.
const MAX_WARNINGS: u64 = 10;

pub(crate) struct Request<'a> {
    /// Is given each message of the dead letter topic, and the dead letter that it holds.
    pub(crate) filter: &'a (dyn Fn(&Message, &DeadLetter) -> bool + Sync),
    /// It must give one answer for a key throughout, or the key's later letters could pass its earlier ones.
    pub(crate) pauses: Pauses<'a>,
    /// Also choose dead letters that were replayed before.
    pub(crate) again: bool,
    pub(crate) limit: u64,
}

/// What the plan found between a route's stored progress and the topic's end, and what the run has done with it.
#[derive(Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) to_replay: u64,
    /// Left for a later replay, by the filter, the limit or a pause.
    pub(crate) left_out: u64,
    pub(crate) of_other_routes: u64,
    pub(crate) unreadable: u64,
    pub(crate) replayed: u64,
    pub(crate) requeued: u64,
}

pub(crate) struct Plan {
    pub(crate) route: DlqRoute,
    pub(crate) counts: Counts,
    /// Already counts every message that isn't this route's dead letter as done. The run commits that.
    pub(super) progress: Progress,
    chosen: BTreeMap<TopicPartition, OffsetSet>,
    /// The first pause that has kept a dead letter from being chosen.
    pause: Option<String>,
}

impl Plan {
    /// `client` is for the route's progress group. To run the plan, it must hold the [lock](Progress::lock).
    pub(crate) async fn make(
        client: GroupClient,
        route: DlqRoute,
        request: Request<'_>,
        reader: &mut Reader,
        observer: &mut dyn Observer,
    ) -> Result<Self, ReplayError> {
        let logs = watermarks(reader, &route.queue).await?;
        let progress = Progress::load(client, &route, &logs, observer).await?;
        let mut plan = Self { route, progress, counts: Counts::default(), chosen: BTreeMap::new(), pause: None };
        for (partition, log) in logs {
            let mut next = if request.again { log.start } else { plan.progress.first_pending(&partition) };
            let mut scan = Scan::new(reader, [(partition.clone(), next..log.end)].into());
            while let Some(message) = scan.next(observer).await? {
                observer.scanned(&message);
                // Compaction and transaction markers leave offsets without a message.
                plan.progress.finish(&partition, next..message.offset());
                next = message.offset().next();
                plan.classify(&message, &request, observer);
            }
            plan.progress.finish(&partition, next..log.end);
            if plan.chosen.get(&partition).is_some_and(|chosen| !plan.progress.has_room_for(&partition, chosen)) {
                observer.warn(format!(
                    "the letters chosen in {partition} are too scattered to be recorded in full, so a later run will \
                     repeat some; choose fewer, or all"
                ));
            }
        }
        plan.pause.iter().for_each(|pause| observer.warn(format!("{pause} is paused, and what is paused is left out")));
        Ok(plan)
    }

    /// Fails if a pause is why these plans have nothing to replay.
    pub(crate) fn check_pauses(plans: &[Self]) -> Result<(), ReplayError> {
        let pause = plans.iter().find_map(|plan| plan.pause.clone());
        pause
            .filter(|_| plans.iter().all(|plan| plan.counts.to_replay == 0))
            .map(ReplayError::Paused)
            .map_or(Ok(()), Err)
    }

    fn classify(&mut self, message: &Message, request: &Request<'_>, observer: &mut dyn Observer) {
        let (partition, offset) = (message.topic_partition(), message.offset());
        let was_done = self.progress.is_done(partition, offset);
        match DeadLetter::read(message) {
            Ok(letter) if self.route.sent(&letter) => {
                let is_wanted = (request.again || !was_done) && (request.filter)(message, &letter);
                let pause = is_wanted.then(|| (request.pauses)(&self.route, &letter.original)).flatten();
                let is_wanted = is_wanted && pause.is_none();
                self.pause = self.pause.take().or(pause);
                if is_wanted {
                    self.progress.forget(partition, offset);
                }
                if is_wanted && self.counts.to_replay < request.limit {
                    self.counts.to_replay += 1;
                    self.chosen.entry(partition.clone()).or_default().insert(offset..offset.next());
                } else if is_wanted || !was_done {
                    self.counts.left_out += 1;
                }
                return;
            }
            _ if was_done => {}
            Ok(_) => self.counts.of_other_routes += 1,
            Err(error) => {
                self.counts.unreadable += 1;
                if self.counts.unreadable <= MAX_WARNINGS {
                    observer.warn(format!("offset {offset} of {partition} cannot be replayed: {error}"));
                }
            }
        }
        self.progress.finish(partition, offset..offset.next());
    }

    /// From each partition's first chosen dead letter to its last.
    pub(super) fn ranges(&self) -> Ranges {
        let span = |chosen: &OffsetSet| chosen.ranges().reduce(|first, last| first.start..last.end);
        self.chosen.iter().filter_map(|(partition, chosen)| Some((partition.clone(), span(chosen)?))).collect()
    }

    /// The dead letter in `message`, if it was chosen.
    pub(super) fn pick(&self, message: &Message) -> Option<DeadLetter> {
        self.chosen.get(message.topic_partition()).filter(|chosen| chosen.contains(message.offset()))?;
        DeadLetter::read(message).ok()
    }
}
