//! What scripted handlers send on a transactional route, and the check that each message has
//! exactly one committed record to show for it. That goes by the broker's word alone.

use std::collections::{BTreeMap, BTreeSet};

use karafka_core::{Context, Failure, Message, Record, TopicPartition};

use super::plan::TOPIC;
use super::script::Actor;
use crate::history::{Entry, Fact, Guarantee, Violation};
use crate::simulated_cluster::{SimulatedCluster, source_of};

const OUTPUTS: &str = "outputs";

/// A commit waits for a record that its handler didn't wait for.
pub(super) async fn send(actor: &Actor, message: &Message, ctx: &Context) -> Result<(), Failure> {
    let record = Record::to(OUTPUTS).payload(format!("{} {}", message.partition(), message.offset()));
    let delivery = ctx.producer().send(record);
    if actor.roll(3) == 0 {
        delivery.await?;
    }
    Ok(())
}

/// The message that an output or a dead letter stands for.
fn origin(record: &Message) -> Option<(TopicPartition, i64)> {
    source_of(record).or_else(|| {
        let (partition, offset) = record.text().ok()?.split_once(' ')?;
        Some((TopicPartition::new(TOPIC, partition.parse::<i32>().ok()?), offset.parse().ok()?))
    })
}

/// One partition, as far as the history has been read.
#[derive(Default)]
struct Account {
    /// The messages that need a record: all but those that were skipped or have expired.
    owed: BTreeSet<i64>,
    committed: Option<i64>,
    /// Each member's moves.
    targets: BTreeSet<(u32, i64)>,
}

impl Account {
    /// A transaction has these records, and takes the commit to `offset`.
    fn settle(&mut self, member: u32, offset: i64, records: &[i64]) -> Result<(), (Guarantee, String)> {
        let mut from = self.committed.replace(offset);
        // A move is committed alone.
        if records.is_empty() {
            let moved_to = self.targets.range((member, i64::MIN)..=(member, offset)).next_back();
            from = from.filter(|from| *from <= offset).max(moved_to.map(|(_, target)| *target));
        }
        let Some(from) = from.filter(|from| *from <= offset) else {
            return Err((Guarantee::CommitsGoForward, format!("the commit went to {offset} for no reason")));
        };
        if let Some(stray) = records.iter().find(|record| !(from..offset).contains(record)) {
            let what = format!("the transaction from {from} to {offset} has a record for offset {stray}");
            return Err((Guarantee::NoRepeats, what));
        }
        if !records.is_sorted_by(|a, b| a < b) {
            return Err((Guarantee::Order, format!("a transaction has records for the offsets {records:?}")));
        }
        match self.owed.range(from..offset).find(|owed| records.binary_search(owed).is_err()) {
            Some(lost) => Err((Guarantee::NothingLost, format!("offset {lost} is committed without its record"))),
            None => Ok(()),
        }
    }
}

/// In the order of their offers, a partition's transactions must cover its log without a gap or an
/// overlap, but for seeks.
pub(super) fn check(cluster: &SimulatedCluster, entries: &[Entry]) -> Result<(), Violation> {
    let (committed, mut records) = (&cluster.transactions.committed, BTreeMap::new());
    for transaction in committed {
        let mut origins: Vec<_> = transaction.records.iter().filter_map(origin).collect();
        for offer in &transaction.offers {
            let own = origins.extract_if(.., |(partition, _)| *partition == offer.partition);
            records.insert(offer.entry, Vec::from_iter(own.map(|(_, offset)| offset)));
        }
        let partitions: BTreeSet<_> = transaction.offers.iter().map(|offer| &offer.partition).collect();
        if partitions.is_empty() || partitions.len() < transaction.offers.len() || !origins.is_empty() {
            let what = format!("a transaction has offsets for {partitions:?}, and other records for {origins:?}");
            return Err(Violation::new(Guarantee::NoRepeats, what));
        }
    }
    if cluster.produced.len() != records.values().map(Vec::len).sum::<usize>() {
        return Err(Violation::new(Guarantee::NoRepeats, "a record was sent outside any transaction"));
    }
    let mut accounts = BTreeMap::<_, Account>::new();
    for (index, entry) in entries.iter().enumerate() {
        let Some(partition) = &entry.partition else { continue };
        let account = accounts.entry(partition).or_default();
        match entry.fact {
            Fact::Written { offset, .. } => _ = account.owed.insert(offset),
            Fact::Expired { below } => account.owed = account.owed.split_off(&below),
            // A dead letter is the cluster's own fact, and has a record.
            Fact::GivenUp { offset } if entry.member != 0 => _ = account.owed.remove(&offset),
            Fact::Moved { offset } => _ = account.targets.insert((entry.member, offset)),
            Fact::Transacted { offset } => account
                .settle(entry.member, offset, &records[&index])
                .map_err(|(guarantee, what)| Violation::new(guarantee, format!("{partition}: {what}\n{entry}")))?,
            _ => {}
        }
    }
    Ok(())
}
