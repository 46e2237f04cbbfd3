//! Holding neither spins nor fetches the same messages over and over.

use karafka_core::{ErrorKind, PartitionState};
use karafka_testing::Harness;
use karafka_tests::{Entry, Gate, Journal};

use super::*;

const PARTITIONS: i32 = 20;
const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_hold_of_no_time_is_asked_about_ten_times_a_second() {
    let (route, asked) = ruled(Calls::default().taking(|_| 0), |_| Verdict::Hold(Duration::ZERO));
    let harness = Harness::new(route).await;
    harness.send_all(distinct(1)).await;
    harness.advance(MINUTE).await;
    assert!((550..700).contains(&asked.len()), "{}", asked.len());
}

#[tokio::test]
async fn a_filter_that_seeks_in_circles_is_slowed_down_and_reported() {
    for (at, target) in [(2, SeekTarget::from(2)), (2, SeekTarget::Start), (0, std::time::UNIX_EPOCH.into())] {
        let rule = move |offset| if offset == at { Verdict::Seek(target) } else { Verdict::Drop };
        let (route, asked) = ruled(Calls::default().taking(|_| 0), rule);
        let harness = Harness::new(route).await;
        harness.send_all(distinct(5)).await;
        harness.advance(10 * MINUTE).await;
        let seeks = asked.pick(|offset| (*offset == at).then_some(())).len();
        assert!((20..40).contains(&seeks), "{seeks} seeks");
        harness.assert_state(0, PartitionState::Held);
        assert!(harness.errors_of(ErrorKind::POSITION)[0].to_string().contains("a filter has sought back again"));
    }
}

#[tokio::test]
async fn a_single_seek_back_is_neither() {
    let calls = Calls::default();
    let harness = Harness::new(ruled(calls.taking(|_| 0), once_at(2, Verdict::Seek(1.into()))).0).await;
    harness.send_all(distinct(3)).await;
    assert_eq!((calls.begun(), harness.errors().len()), (vec![0, 1, 1, 2], 0));
}

/// An app whose budget has room for the messages of only a few of its partitions.
async fn cramped(route: Route) -> (Harness, Journal) {
    let (journal, other) = (Journal::default(), Calls::default().route_for("other", |_, _| async { Ok(()) }));
    let app = app(route).route(other).memory_budget(16 << 10).observer(journal.clone());
    let harness = Harness::builder(app).partitions(PARTITIONS as u16).start().await.unwrap();
    harness.send_all(backlog(0..PARTITIONS, 3).map(|record| record.payload([0; 2000]))).await;
    harness.advance(MINUTE).await;
    (harness, journal)
}

/// A partition that has given its memory back is paused, so each further fetch shows as a resume.
fn resumes(journal: &Journal) -> usize {
    journal.pick(|entry| matches!(entry, Entry::Resumed(_)).then_some(())).len()
}

async fn assert_held_without_starving_others(harness: &Harness) {
    let statuses = Vec::from_iter((0..PARTITIONS).filter_map(|partition| harness.status(partition)));
    assert!(statuses.iter().all(|status| status.state == PartitionState::Held), "{statuses:#?}");
    assert!(statuses.iter().filter(|status| status.held_bytes == 0).count() > 10);
    harness.send(Record::to("other").partition(0)).await;
    harness.advance(2 * SECOND).await;
    harness.assert_committed(("other", 0), 1);
}

#[tokio::test]
async fn held_partitions_give_their_memory_back_and_fetch_nothing_until_the_hold_ends() {
    let holds: [fn(Route) -> Route; 3] =
        [|route| route.delay(20 * MINUTE), |route| route.throttle(1, 20 * MINUTE), |route| route.require_insights()];
    for (mode, hold) in MODES.into_iter().zip(holds).chain(holds.map(|hold| (MODES[0], hold))) {
        let calls = Calls::default();
        let (harness, journal) = cramped(hold(mode(calls.taking(|_| 0)))).await;
        assert_held_without_starving_others(&harness).await;
        let before = resumes(&journal);
        harness.advance(2 * MINUTE).await;
        assert_eq!(resumes(&journal), before);
        for _ in 0..20 {
            harness.set_insights(0, |_| {}).await;
            harness.advance(3 * MINUTE).await;
        }
        (0..PARTITIONS).for_each(|partition| harness.assert_committed(partition, 3));
        assert_eq!(calls.len(), 3 * PARTITIONS as usize);
    }
}

#[tokio::test]
async fn a_filter_that_keeps_holding_is_asked_ever_more_seldom_when_asking_takes_a_fetch() {
    let (calls, gate) = (Calls::default(), Gate::default());
    let open = gate.clone();
    let rule = move |_| if open.is_open() { Verdict::Pass } else { Verdict::Hold(millis(50)) };
    let (harness, journal) = cramped(ruled(calls.taking(|_| 0), rule).0).await;
    let before = resumes(&journal);
    harness.advance(10 * MINUTE).await;
    let each = (resumes(&journal) - before) / PARTITIONS as usize;
    // Each is asked every 30 s, and may then be resumed thrice: on waking, for its turn, and when it gets memory.
    assert!(each <= 3 * 20, "each partition was resumed {each} times in 10 minutes");
    gate.open();
    harness.advance(MINUTE).await;
    (0..PARTITIONS).for_each(|partition| harness.assert_committed(partition, 3));
    assert_eq!(calls.len(), 3 * PARTITIONS as usize);
}

#[tokio::test]
async fn messages_that_have_passed_are_not_given_back_for_a_later_ones_hold() {
    let calls = Calls::default();
    let route = calls.taking(|_| 0).min_messages(10).max_wait_time(5 * SECOND);
    let rule = |offset| if offset == 0 { Verdict::Pass } else { Verdict::Hold(HOUR) };
    let app = app(ruled(route, rule).0).memory_budget(16 << 10);
    let harness = Harness::builder(app).partitions(PARTITIONS as u16).start().await.unwrap();
    let sizes = |partition| [10, 3000].map(|size| Record::to(TOPIC).partition(partition).payload(vec![0; size]));
    harness.send_all((0..PARTITIONS).flat_map(sizes)).await;
    harness.advance(10 * MINUTE).await;
    assert_eq!(calls.done(), [0; PARTITIONS as usize]);
}
