//! Finds out which of a route's letters a replay will take, without changing anything.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Sender;
use super::criteria::Criteria;
use super::progress::Progress;
use super::scan::{self, Ranges, Scan};
use crate::cli::console::Console;
use crate::cli::fault::Fault;
use crate::dead_letter::DeadLetter;
use crate::engine::OffsetSet;
use crate::message::{Message, TopicPartition};
use crate::reader::{GroupClient, Reader};

/// How many unreadable messages are named, for each route.
const MOST_NAMED: u64 = 10;

pub(super) struct Wish<'a> {
    pub(super) criteria: &'a Criteria,
    pub(super) again: bool,
    pub(super) limit: u64,
}

/// What lies between a route's stored progress and the topic's end.
#[derive(Default, Serialize)]
pub(super) struct Counts {
    pub(super) to_replay: u64,
    /// Left for a later run, by the conditions or the limit.
    pub(super) left_out: u64,
    pub(super) of_other_routes: u64,
    pub(super) unreadable: u64,
}

pub(super) struct Plan {
    pub(super) sender: Sender,
    /// It already counts as done whatever is not a letter of this route, but that isn't stored yet.
    pub(super) progress: Progress,
    pub(super) counts: Counts,
    chosen: BTreeMap<TopicPartition, OffsetSet>,
}

impl Plan {
    pub(super) async fn make(
        client: GroupClient,
        sender: Sender,
        wish: Wish<'_>,
        reader: &mut Reader,
        console: &mut Console<'_>,
    ) -> Result<Self, Fault> {
        let logs = scan::logs(reader, &sender.queue).await?;
        let progress = Progress::load(client, &sender, &logs, console).await?;
        let mut plan = Self { sender, progress, counts: Counts::default(), chosen: BTreeMap::new() };
        for (partition, log) in logs {
            let mut next = if wish.again { log.start } else { plan.progress.first_left(&partition) };
            let mut scan = Scan::new(reader, [(partition.clone(), next..log.end)].into());
            while let Some(message) = scan.next(console).await? {
                plan.progress.finish(&partition, next..message.offset());
                next = message.offset().next();
                plan.consider(&message, &wish, console);
            }
            plan.progress.finish(&partition, next..log.end);
            if plan.chosen.get(&partition).is_some_and(|chosen| !plan.progress.has_room_for(&partition, chosen)) {
                console.note(format_args!(
                    "warning: the letters chosen in {partition} are too scattered to be recorded in full, so a later \
                     run will repeat some; choose fewer, or all"
                ));
            }
        }
        Ok(plan)
    }

    fn consider(&mut self, message: &Message, wish: &Wish<'_>, console: &mut Console<'_>) {
        let (partition, offset) = (message.topic_partition(), message.offset());
        let was_done = self.progress.is_done(partition, offset);
        match DeadLetter::read(message) {
            Ok(letter) if self.sender.sent(&letter) => {
                let is_wanted = (wish.again || !was_done) && wish.criteria.admit(message, Some(&letter));
                if is_wanted {
                    self.progress.forget(partition, offset);
                }
                if is_wanted && self.counts.to_replay < wish.limit {
                    self.counts.to_replay += 1;
                    self.chosen.entry(partition.clone()).or_default().insert(offset..offset.next());
                } else if is_wanted || !was_done {
                    self.counts.left_out += 1;
                }
                return;
            }
            _ if was_done => {}
            Ok(_) => self.counts.of_other_routes += 1,
            Err(flaw) => {
                self.counts.unreadable += 1;
                if self.counts.unreadable <= MOST_NAMED {
                    console.note(format_args!("warning: offset {offset} of {partition} cannot be replayed: {flaw}"));
                }
            }
        }
        self.progress.finish(partition, offset..offset.next());
    }

    /// From each partition's first chosen letter to its last.
    pub(super) fn ranges(&self) -> Ranges {
        let span = |chosen: &OffsetSet| chosen.ranges().reduce(|first, last| first.start..last.end);
        self.chosen.iter().filter_map(|(partition, chosen)| Some((partition.clone(), span(chosen)?))).collect()
    }

    /// Takes the test for whether a message is one of the chosen letters.
    pub(super) fn take_choice(&mut self) -> impl Fn(&Message) -> Option<DeadLetter> + use<> {
        let chosen = std::mem::take(&mut self.chosen);
        move |message| {
            chosen.get(message.topic_partition()).filter(|chosen| chosen.contains(message.offset()))?;
            DeadLetter::read(message).ok()
        }
    }
}
