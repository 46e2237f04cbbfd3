//! Histories that each kind of bug leaves behind, and their innocent neighbours.

use std::time::Duration;

use karafka_core::TopicPartition;

use super::Fact::*;
use super::Guarantee::*;
use super::*;

const A: u32 = 1;
const B: u32 = 2;

/// A log of offsets 0 to 5, where even and odd offsets are two keys, with A as its owner.
fn history(facts: impl IntoIterator<Item = Vec<(u32, Fact)>>) -> History {
    let written = (0..6).map(|offset| (0, Written { offset, order: Some(offset.unsigned_abs() % 2) }));
    let facts = written.chain([(A, Assigned)]).chain(facts.into_iter().flatten());
    let partition = Some(TopicPartition::new("orders", 0));
    (0..)
        .zip(facts)
        .map(|(at, (member, fact))| Entry { at: Duration::from_millis(at), member, partition: partition.clone(), fact })
        .collect()
}

fn verdict(facts: impl IntoIterator<Item = Vec<(u32, Fact)>>) -> Option<Guarantee> {
    history(facts).check().err().map(|violation| violation.guarantee())
}

fn by(member: u32, fact: Fact) -> Vec<(u32, Fact)> {
    vec![(member, fact)]
}

fn start(member: u32, job: u64, offsets: &[i64]) -> Vec<(u32, Fact)> {
    by(member, Started { job, offsets: offsets.to_vec() })
}

fn finish(member: u32, job: u64, offsets: &[i64]) -> Vec<(u32, Fact)> {
    vec![(member, Done { job, offsets: offsets.to_vec() }), (member, Ended { job })]
}

fn handle(member: u32, offsets: &[i64]) -> Vec<(u32, Fact)> {
    [start(member, 99, offsets), finish(member, 99, offsets)].concat()
}

fn commit(member: u32, offset: i64) -> Vec<(u32, Fact)> {
    vec![(member, CommitSent { offset }), (member, CommitStored { offset })]
}

fn hand_over(how: Fact) -> Vec<(u32, Fact)> {
    vec![(A, how), (B, Assigned)]
}

#[test]
fn a_clean_run_with_lanes_and_a_handover_passes() {
    let first = [start(A, 1, &[0, 2]), handle(A, &[1, 3]), finish(A, 1, &[0, 2]), commit(A, 4), hand_over(Released)];
    let second = [handle(B, &[4, 5]), commit(B, 6), by(0, Settled { committed: Some(6), end: 6 })];
    assert_eq!(verdict(first.into_iter().chain(second)), None);
}

#[test]
fn a_commit_that_is_off_by_one_loses_a_message() {
    assert_eq!(verdict([handle(A, &[0, 1]), commit(A, 2)]), None);
    let violation = history([handle(A, &[0, 1]), start(A, 7, &[2, 3]), commit(A, 3)]).check().unwrap_err();
    assert_eq!((violation.guarantee(), violation.evidence().len()), (NothingLost, 3));
    let text = violation.to_string();
    assert!(
        text.contains("orders/0: the commit of 3 covers offset 2") && text.contains("job 7 started [2, 3]"),
        "{text}"
    );
}

#[test]
fn a_dead_letter_is_done_only_once_its_topic_has_it() {
    let failed = || [start(A, 1, &[0]), by(A, Failed { offset: 0 }), by(A, Ended { job: 1 })].concat();
    assert_eq!(verdict([failed(), commit(A, 1), by(0, GivenUp { offset: 0 })]), Some(NothingLost));
    assert_eq!(verdict([failed(), by(0, GivenUp { offset: 0 }), commit(A, 1)]), None);
}

#[test]
fn a_buffered_message_is_not_done() {
    let buffered =
        || [start(A, 1, &[0, 1]), by(A, Buffered { job: 1, offsets: vec![0, 1] }), by(A, Ended { job: 1 })].concat();
    assert_eq!(verdict([buffered(), commit(A, 2)]), Some(NothingLost));
    assert_eq!(verdict([buffered(), start(A, 2, &[0])]), Some(Order));
    assert_eq!(verdict([buffered(), by(A, Rewound { offset: 0 }), handle(A, &[0, 1]), commit(A, 2)]), None);
}

#[test]
fn a_success_from_before_a_seek_marks_nothing() {
    let late = || [handle(A, &[0, 1]), start(A, 1, &[2]), by(A, Moved { offset: 0 }), finish(A, 1, &[2])].concat();
    assert_eq!(verdict([late(), commit(A, 3)]), Some(CommitsGoForward));
    assert_eq!(verdict([late(), handle(A, &[0, 1, 2]), commit(A, 3)]), None);
}

#[test]
fn spreading_too_early_breaks_a_keys_order() {
    assert_eq!(verdict([start(A, 1, &[0, 1]), start(A, 2, &[3])]), Some(Order));
    assert_eq!(verdict([handle(A, &[0]), start(A, 1, &[4])]), Some(Order));
    assert_eq!(verdict([start(A, 1, &[0, 4])]), Some(Order));
    assert_eq!(verdict([start(A, 1, &[1, 0])]), Some(Order));
}

#[test]
fn only_a_lost_or_abandoned_job_may_overlap_its_successor() {
    let overlap = |before: Vec<(u32, Fact)>| verdict([start(A, 1, &[0]), before, start(B, 1, &[0])]);
    assert_eq!(overlap(hand_over(Released)), Some(Order));
    assert_eq!(overlap([by(A, Hindered), hand_over(Released)].concat()), None);
    assert_eq!(overlap(hand_over(Lost)), None);
    assert_eq!(verdict([by(B, Assigned), handle(B, &[0]), handle(A, &[0]), by(A, Lost)]), None);
    assert_eq!(verdict([by(B, Assigned), by(A, Released)]), Some(Order));
}

#[test]
fn a_repeat_needs_a_reason_and_stays_above_the_commit() {
    let repeat = |between: Vec<(u32, Fact)>, offset| {
        verdict([handle(A, &[0, 1, 3]), commit(A, 2), between, handle(B, &[offset])])
    };
    assert_eq!(repeat(hand_over(Released), 3), Some(NoRepeats));
    assert_eq!(repeat([by(A, Failed { offset: 2 }), hand_over(Released)].concat(), 3), None);
    assert_eq!(repeat(hand_over(Lost), 3), None);
    assert_eq!(repeat(hand_over(Lost), 1), Some(NoRepeats));
    assert_eq!(verdict([handle(A, &[0]), handle(A, &[0])]), Some(NoRepeats));
}

#[test]
fn work_beyond_the_commit_may_repeat_once_a_later_owner_has_not_drained() {
    let via = |how| {
        verdict([handle(A, &[1]), commit(A, 0), hand_over(Released), by(B, how), by(A, Assigned), handle(A, &[1])])
    };
    assert_eq!([via(Released), via(Lost)], [Some(NoRepeats), None]);
}

#[test]
fn a_commit_goes_back_only_by_a_seek_and_comes_only_from_the_owner() {
    let committed = || [handle(A, &[0, 1, 2]), commit(A, 3)].concat();
    assert_eq!(verdict([committed(), commit(A, 1)]), Some(CommitsGoForward));
    assert_eq!(verdict([committed(), by(A, Moved { offset: 1 }), commit(A, 1)]), None);
    assert_eq!(verdict([committed(), hand_over(Released), commit(A, 3)]), Some(CommitsGoForward));
}

#[test]
fn a_pause_left_after_a_revoke_or_a_budget_never_returned_is_a_stall() {
    let settled = |committed| by(0, Settled { committed: Some(committed), end: 6 });
    assert_eq!(
        verdict([handle(A, &[0, 1]), commit(A, 2), by(A, Released), by(A, Assigned), settled(2)]),
        Some(NoSilentStall)
    );
    assert_eq!(verdict([handle(A, &[0, 1, 2, 3, 4, 5]), settled(5)]), Some(NoSilentStall));
    assert_eq!(verdict([handle(A, &[0, 1]), settled(6)]), Some(NothingLost));
    assert_eq!(verdict([by(0, Expired { below: 4 }), handle(A, &[4, 5]), commit(A, 6), settled(6)]), None);
}

#[test]
fn a_commit_that_only_the_broker_witnessed_is_checked_too() {
    let stored = |offset| by(0, CommitStored { offset });
    assert_eq!(verdict([handle(A, &[0, 1]), stored(2)]), None);
    assert_eq!(verdict([handle(A, &[0, 1]), stored(3)]), Some(NothingLost));
    assert_eq!(verdict([handle(A, &[0, 1]), stored(2), stored(1)]), Some(CommitsGoForward));
}

#[test]
fn a_frozen_member_may_let_go_in_good_order_after_its_successor_has_begun() {
    assert_eq!(verdict([by(B, Assigned), handle(B, &[0]), handle(A, &[0]), by(A, Doubted), by(A, Released)]), None);
}

#[test]
fn a_frozen_member_may_wake_up_to_a_void_assignment_and_the_true_owner_is_still_checked() {
    let void = |end: Vec<(u32, Fact)>| [handle(A, &[0]), by(B, Assigned), handle(B, &[0]), end].concat();
    let doubted = || void([by(B, Doubted), by(B, Lost)].concat());
    assert_eq!(verdict([doubted(), handle(A, &[1, 2])]), None);
    assert_eq!(verdict([void(by(B, Lost))]), Some(Order));
    assert_eq!(verdict([doubted(), handle(A, &[0])]), Some(NoRepeats));
    assert_eq!(verdict([doubted(), by(B, Assigned)]), Some(Order));
}
