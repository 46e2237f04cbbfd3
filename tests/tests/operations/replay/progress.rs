//! The stored progress, and the group that keeps two replays apart.

use karafka_tests::{Gate, until};

use super::*;

impl Office {
    /// A route that records offsets, and holds the first at a gate.
    fn gated(&self) -> (Route, Log<i64>, Gate) {
        let (seen, gate) = (Log::default(), Gate::default());
        let handler = async |(seen, gate): (Log<i64>, Gate), message: Message, _| {
            seen.push(message.offset().get());
            gate.pass().await;
            Ok(())
        };
        (Route::each_with(self.topic(), (seen.clone(), gate.clone()), handler), seen, gate)
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn progress_is_stored_where_the_manual_says_and_a_later_version_skips_no_letter() {
    let office = Office::new();
    let kafka = &office.fixture.kafka;
    office.post(0..6);
    let stored = |office: &Office| {
        let commit = kafka.committed_with_metadata(&office.progress_group(), &office.queue, 0).unwrap().unwrap();
        (commit.offset, commit.metadata)
    };
    assert_eq!(office.replayed("--offset 0 --offset 3-4").await, [0, 3, 4]);
    let (offset, metadata) = stored(&office);
    assert_eq!((offset, &metadata[..10], &metadata[18..]), (1, &b"karafka:1:"[..], &b":S"[..]));
    // The manual's way to keep the progress from expiring.
    assert!(office.replayed("--until 1970-01-02T00:00:00Z").await.is_empty());
    assert_eq!(stored(&office), (offset, metadata.clone()));

    let (route, seen) = office.recording(&[]);
    kafka.commit(&office.progress_group(), &office.queue, 0, 1, b"karafka:3:what a later release writes").unwrap();
    let plan = office.dlq(&route, "replay --json").await.exits(4, &["a later release"]).json();
    assert_eq!((&plan["applied"], &plan["routes"][0]["to_replay"]), (&false.into(), &5.into()));

    kafka.commit(&office.progress_group(), &office.queue, 0, 1, &metadata).unwrap();
    office.dlq(&route, "replay --yes").await.exits(0, &[]);
    assert_eq!((seen.all(), stored(&office)), (vec![1, 2, 5], (6, Vec::new())));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_second_replay_is_refused_and_the_first_goes_on() {
    for partitions in [1, 3] {
        let fixture = Fixture::new(1);
        let office = Office { queue: fixture.another_topic("dlq", partitions), fixture };
        office.post(0..9);
        let ((route, seen, gate), (rival, seen_by_rival)) = (office.gated(), office.recording(&[]));
        let second = async {
            until("the first replay's call", || gate.waiting() == 1).await;
            office.dlq(&rival, "replay --yes").await.exits(1, &["another replay", &office.progress_group()]);
            office.dlq(&rival, "replay").await.exits(4, &[]);
            gate.open();
        };
        tokio::join!(office.dlq(&route, "replay --yes"), second).0.exits(0, &["Replayed 9 of 9"]);
        assert_eq!((seen.len(), seen_by_rival.len(), office.replayed("").await.len()), (9, 0, 0));
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn letters_that_retention_removes_after_the_plan_are_code_5() {
    let fixture = Fixture::new(1);
    let office = Office { queue: fixture.another_topic("dlq", 2), fixture };
    office.post(0..20);
    // Partitions are read one after the other, so the second is not fetched yet.
    let ends = [0, 1].map(|partition| office.fixture.kafka.end_offset(&office.queue, partition).unwrap());
    let (route, seen, gate) = office.gated();
    let retention = async {
        until("the first call", || gate.waiting() == 1).await;
        office.fixture.kafka.delete_records(&office.queue, 1, ends[1]).unwrap();
        gate.open();
    };
    let words = [format!("Replayed {} of 20", ends[0]), format!("compaction removed {} letters first", ends[1])];
    tokio::join!(office.dlq(&route, "replay --yes"), retention).0.exits(5, &[&words[0], &words[1]]);
    assert_eq!(seen.len() as i64, ends[0]);
}
