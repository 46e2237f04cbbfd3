use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::model::message::TopicPartition;

#[derive(Clone, Debug)]
enum Step {
    /// So many messages, after going back so many for a batch that comes twice.
    Fetch(usize, usize),
    Lend(usize),
    /// From a message on, at most so many, and so many bytes.
    LendRun(usize, usize, usize),
    /// From a message on, so many, with a step.
    TakeBack(usize, usize, usize),
    Finish(usize, usize, usize),
    Compact,
    Rewind,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (1..12_usize, 0..3_usize).prop_map(|(count, back)| Step::Fetch(count, back)),
        2 => any::<usize>().prop_map(Step::Lend),
        2 => (any::<usize>(), 0..9_usize, 0..2000_usize).prop_map(|(at, count, size)| Step::LendRun(at, count, size)),
        2 => (any::<usize>(), 1..9_usize, 1..3_usize).prop_map(|(at, count, step)| Step::TakeBack(at, count, step)),
        4 => (any::<usize>(), 1..6_usize, 1..3_usize).prop_map(|(at, count, step)| Step::Finish(at, count, step)),
        1 => Just(Step::Compact),
        1 => Just(Step::Rewind),
    ]
}

fn few_holes() -> impl Strategy<Value = BTreeSet<i64>> {
    prop::collection::btree_set(0..70_i64, 0..6).prop_map(|holes| (0..70).filter(|at| !holes.contains(at)).collect())
}

fn message(offset: i64) -> Message {
    Message::builder(TopicPartition::new("orders", 0), offset.into()).payload(vec![offset as u8; 200]).build()
}

proptest! {
    #[test]
    fn it_agrees_with_a_naive_model(
        log in prop_oneof![prop::collection::btree_set(0..120_i64, 1..60), few_holes()],
        steps in prop::collection::vec(step(), 0..200),
    ) {
        let log: Vec<_> = log.into_iter().collect();
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        let (mut held, mut lent, mut done) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for step in steps {
            let pick = |index: usize| held.iter().nth(index % held.len().max(1)).copied();
            let several = |index, count, step| -> Vec<i64> {
                held.range(pick(index).unwrap_or(0)..).step_by(step).take(count).copied().collect()
            };
            let offsets = |numbers: &[i64]| Vec::from_iter(numbers.iter().copied().map(Offset::new));
            match step {
                Step::Fetch(count, back) => {
                    let first = log.partition_point(|offset| *offset < ledger.frontier().get()).saturating_sub(back);
                    let fetched = log.iter().skip(first).take(count).copied();
                    let new: Vec<_> = fetched.clone().filter(|at| !held.contains(at) && !done.contains(at)).collect();
                    let taken = ledger.push(fetched.map(message).collect(), now);
                    prop_assert_eq!(&taken.iter().map(|message| message.offset().get()).collect::<Vec<_>>(), &new);
                    held.extend(new);
                }
                Step::Lend(index) => {
                    pick(index).into_iter().for_each(|at| ledger.lend(ledger.find(at.into()).unwrap()));
                    lent.extend(pick(index));
                }
                Step::LendRun(index, count, room) => {
                    let first = pick(index).unwrap_or(0);
                    let could = (first..).take_while(|at| held.contains(at) && !lent.contains(at));
                    let could: Vec<_> = could.take(count.min(room / 200)).collect();
                    let (messages, size) = ledger.lend_run(first.into(), count, room);
                    let taken: Vec<_> = messages.iter().map(|message| message.offset().get()).collect();
                    prop_assert!(could.starts_with(&taken) && taken.is_empty() == could.is_empty());
                    prop_assert_eq!(size, 200 * taken.len());
                    lent.extend(taken);
                }
                Step::TakeBack(index, count, step) => {
                    let back = several(index, count, step);
                    ledger.take_back(&offsets(&back));
                    lent.retain(|at| !back.contains(at));
                }
                Step::Finish(index, count, step) => {
                    let finished = several(index, count, step);
                    ledger.finish(&offsets(&finished));
                    held.retain(|at| !finished.contains(at));
                    done.extend(finished);
                }
                Step::Compact => ledger.compact(),
                Step::Rewind => {
                    let mut ahead = OffsetSet::default();
                    ahead.extend(ledger.done_ranges(ledger.done_until()));
                    ledger = Ledger::new(ledger.done_until(), ahead);
                    held.clear();
                }
            }
            lent.retain(|at| held.contains(at));
            let until = ledger.done_until().get();
            prop_assert!(log.iter().all(|offset| *offset >= until || done.contains(offset)));
            prop_assert!(held.first().is_none_or(|first| *first == until));
            prop_assert!(!done.contains(&until));
            prop_assert_eq!(ledger.len(), held.len());
            prop_assert_eq!(ledger.bytes() == 0, held.is_empty());
            prop_assert!(ledger.bytes() >= held.len() * 200);
            for offset in 0..120 {
                let first_byte = ledger.get(offset.into()).map(|message| message.payload().unwrap()[0]);
                prop_assert_eq!(first_byte, held.contains(&offset).then_some(offset as u8));
                let is_running = ledger.find(offset.into()).is_some_and(|place| ledger.is_running(place));
                prop_assert_eq!(is_running, lent.contains(&offset));
            }
        }
    }
}

#[test]
fn compaction_frees_what_is_done_around_a_stuck_message() {
    let mut ledger = Ledger::default();
    ledger.push((0..100).map(message).collect(), Instant::now());
    ledger.finish(&Vec::from_iter((1..100).map(Offset::new)));
    ledger.compact();
    assert_eq!((ledger.done_until().get(), ledger.bytes()), (0, SEGMENT_OVERHEAD + message(0).weight()));
}
