//! Filters over each way of scheduling, with checks of what they promise about handler calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_core::{Message, Offset, Route};
use karafka_pro::prelude::*;
use karafka_testing::{Entry, Fact, Simulation, Variant};

use super::{keys, lanes};

/// A job is recalled for an expiry after 10 ms at the soonest, and timers are late by 1 ms.
const LATEST_RECALL: Duration = Duration::from_millis(12);

type Install = fn(Route, u64) -> Route;
type Describe = fn(Variant) -> Variant;

pub(super) fn simulation() -> Simulation {
    let filters: [(&str, Install, Describe); 6] = [
        ("a throttle", throttle, |variant| variant.promising(|entries, dice| within_rate(entries, rate(dice), true))),
        ("a route's throttle", throttle_route, |variant| {
            variant.promising(|entries, dice| within_rate(entries, rate(dice), false))
        }),
        ("a delay", |route, dice| route.delay(delay(dice)), |variant| variant.promising(never_early)),
        ("an expiry", expire, |variant| variant.dropping(|_| true).promising(never_stale)),
        ("a fickle filter", fickle, |variant| variant.dropping(is_spam)),
        (
            "all filters",
            |route, dice| fickle(expire(throttle_route(throttle(route, dice), dice).delay(delay(dice)), dice), dice),
            |variant| {
                let variant = variant.dropping(|_| true).promising(never_early).promising(never_stale);
                variant.promising(|entries, dice| within_rate(entries, rate(dice), false))
            },
        ),
    ];
    let schedulers: [(&str, Install, Describe); 3] = [
        ("one lane", |route, _| route, Variant::in_partition_order),
        (
            "virtual partitions",
            |route, dice| route.virtual_partitions(lanes(VirtualPartitions::by_key(), dice)),
            |same| same,
        ),
        ("parallel keys", |route, dice| route.parallel_keys(keys(ParallelKeys::by_key(), dice)), |same| same),
    ];
    Simulation::scripted(filters.into_iter().flat_map(|(filter, add, promises)| {
        schedulers.map(|(scheduler, schedule, order)| {
            let name = format!("{filter} over {scheduler}");
            order(promises(Variant::new(name, move |route, dice| add(schedule(route, dice), dice))))
        })
    }))
}

/// Schedulers pick their settings from the low bits, and each filter from a byte of its own above.
fn pick<T: Copy, const N: usize>(dice: u64, byte: u32, choices: [T; N]) -> T {
    choices[usize::from((dice >> (32 + 8 * byte)) as u8) % N]
}

fn rate(dice: u64) -> (usize, Duration) {
    let (count, millis) = pick(dice, 0, [(1, 20), (5, 100), (40, 1000), (150, 4000)]);
    (count, Duration::from_millis(millis))
}

fn delay(dice: u64) -> Duration {
    Duration::from_millis(pick(dice, 1, [30, 700, 5000]))
}

fn expiry(dice: u64) -> Duration {
    delay(dice) + Duration::from_millis(pick(dice, 2, [50, 1000, 20_000]))
}

pub(super) fn throttle(route: Route, dice: u64) -> Route {
    route.throttle(rate(dice).0, rate(dice).1)
}

fn throttle_route(route: Route, dice: u64) -> Route {
    route.throttle_route(rate(dice).0, rate(dice).1)
}

pub(super) fn expire(route: Route, dice: u64) -> Route {
    route.expire_after(expiry(dice))
}

pub(super) fn fickle(route: Route, dice: u64) -> Route {
    route.filter(move |_| Fickle { longest_hold: pick(dice, 3, [5, 300, 3000]), met: BTreeSet::new(), due: None })
}

/// Single messages, and runs longer than most jobs.
fn is_spam(offset: Offset) -> bool {
    offset.get() % 5 == 3 || offset.get() % 200 >= 140
}

/// Drops, holds and seeks by offset. In one assignment, it holds or seeks for a message only once.
struct Fickle {
    longest_hold: u64,
    met: BTreeSet<Offset>,
    /// Until when it goes on holding the last message, a little at a time.
    due: Option<Instant>,
}

impl Filter for Fickle {
    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        let (offset, now) = (message.offset().get(), cx.now().instant());
        let wait = Duration::from_millis(offset.unsigned_abs() * 7919 % self.longest_hold);
        match offset % 47 {
            _ if is_spam(message.offset()) && offset % 10 != 3 => Verdict::Drop,
            _ if self.due.is_some_and(|due| due > now) => Verdict::Hold(Duration::ZERO),
            _ if !self.met.insert(message.offset()) => Verdict::Pass,
            7 | 30 => Verdict::Hold(wait),
            19 => {
                self.due = Some(now + wait);
                Verdict::Hold(Duration::ZERO)
            }
            41 => Verdict::Seek((offset + [0, 4, -6][offset.unsigned_abs() as usize % 3]).into()),
            _ => Verdict::Pass,
        }
    }

    /// The late way of dropping, for which the scheduler has had the message already.
    fn keep(&mut self, message: &Message, _: &FilterContext<'_>) -> bool {
        !is_spam(message.offset())
    }
}

/// Each message of each handler call.
fn handed_out<'a>(entries: &'a [&'a Entry]) -> impl Iterator<Item = (&'a Entry, i64)> {
    entries.iter().flat_map(|entry| {
        let offsets = if let Fact::Started { offsets, .. } = &entry.fact { &offsets[..] } else { &[] };
        offsets.iter().map(move |offset| (*entry, *offset))
    })
}

fn within_rate(entries: &[&Entry], (count, per): (usize, Duration), by_partition: bool) -> Result<(), String> {
    let mut times = BTreeMap::<_, Vec<_>>::new();
    for (entry, _) in handed_out(entries) {
        let times = times.entry((entry.member, entry.partition.as_ref().filter(|_| by_partition))).or_default();
        if times.len().checked_sub(count).is_some_and(|index| entry.at - times[index] < per) {
            return Err(format!("more than {count} messages in {per:?}, with\n{entry}"));
        }
        times.push(entry.at);
    }
    Ok(())
}

fn check_ages(entries: &[&Entry], is_right: impl Fn(Duration) -> bool) -> Result<(), String> {
    let written = BTreeMap::from_iter(entries.iter().filter_map(|entry| match entry.fact {
        Fact::Written { offset, .. } => Some(((&entry.partition, offset), entry.at)),
        _ => None,
    }));
    handed_out(entries).try_for_each(|(entry, offset)| match entry.at - written[&(&entry.partition, offset)] {
        age if is_right(age) => Ok(()),
        age => Err(format!("offset {offset} was {age:?} old in\n{entry}")),
    })
}

fn never_early(entries: &[&Entry], dice: u64) -> Result<(), String> {
    check_ages(entries, |age| age >= delay(dice))
}

fn never_stale(entries: &[&Entry], dice: u64) -> Result<(), String> {
    check_ages(entries, |age| age < expiry(dice) + LATEST_RECALL)
}
