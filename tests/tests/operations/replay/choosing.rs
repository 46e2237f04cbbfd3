//! Which letters are listed and replayed, and what the next run finds.

use serde_json::json;

use super::*;

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_narrow_run_neither_hides_letters_from_the_next_nor_is_repeated() {
    let office = Office::new();
    office.post(10..18);
    office.post_as(&office.fixture.group, [(1, "30".into())]);
    assert_eq!(office.replayed("--key key-12 --key key-16").await, [12, 16]);
    assert_eq!(office.replayed("--offset 11-13").await, [11, 13]);
    assert_eq!(office.replayed("--error 15.").await, [15]);
    assert_eq!(office.replayed("--partition 1 --since 1h").await, [30]);
    assert_eq!(office.replayed("--until 1h").await, [0; 0]);
    assert_eq!(office.replayed("--limit 2").await, [10, 14]);
    assert_eq!(office.replayed("").await, [17]);

    assert_eq!(office.replayed("--again --offset 12-14 --limit 1").await, [12]);
    assert_eq!(office.replayed("").await, [13, 14]);
    let Office { fixture, queue } = &office;
    let group = office.progress_group();
    assert_eq!((fixture.kafka.committed(&group, queue, 0).unwrap(), fixture.committed(0)), (Some(9), None));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn routes_that_share_a_topic_get_their_own_letters_and_unreadable_ones_are_reported() {
    let office = Office::new();
    let (fixture, other) = (&office.fixture, format!("{}-audit", office.fixture.group));
    office.post([1]);
    fixture.write(&office.queue, [(0, &b"\xff\x00"[..], "a stranger's")]);
    office.post_as(&other, [(0, "2".into())]);
    office.post_as("another-app", [(0, "3".into())]);
    office.post_as(&fixture.group, [(0, "\u{1b}[2J".into()), (0, "4".into())]);
    let ((ours, seen), (theirs, audited)) = (office.recording(&[]), office.recording(&[]));
    let routes =
        [ours, theirs.consumer_group(&other)].map(|route| route.dead_letter_queue(DeadLetterQueue::new(&office.queue)));
    let app = routes.into_iter().fold(fixture.app(), |app, route| app.route(route));

    let words = ["none of a dead letter's headers", "source_offset is missing or damaged"];
    let table = dlq(app.clone(), "list --payloads").await.exits(0, &words).exits(0, &["0xff00", "the payload"]);
    assert!(!table.stdout.contains('\u{1b}'));
    let listed = dlq(app.clone(), "list --json --limit 2").await.exits(0, &["There are more"]);
    assert_eq!(listed.json()["has_more"], true);
    let rows = listed.letters();
    let source = json!({"topic": office.topic(), "partition": 0, "offset": 1, "time": "1970-01-01T00:00:01.000Z", "consumer_group": fixture.group});
    assert_eq!((&rows[0]["source"], &rows[0]["attempts"], &rows[0]["error"]), (&source, &json!(2), &json!("error 1.")));
    assert_eq!((rows.len(), rows[0].get("payload"), &rows[1]["key"]), (2, None, &json!({"hex": "ff00"})));

    let arguments = format!("replay --yes --json --consumer-group {}", fixture.group);
    let report = dlq(app.clone(), &arguments).await.exits(5, &words).json();
    assert_eq!(["replayed", "of_other_routes", "unreadable"].map(|name| report["routes"][0][name].clone()), [2, 2, 2]);
    assert_eq!((seen.all(), audited.all()), (vec![1, 4], vec![]));
    let pending = dlq(app.clone(), &format!("list --json --pending --topic {}", office.topic())).await.letters();
    assert_eq!(pending.iter().map(|row| row["source"]["offset"].clone()).collect::<Vec<_>>(), [2]);

    dlq(app.clone(), "replay --yes").await.exits(5, &["Replayed 1 of 1"]);
    dlq(app, "replay --yes").await.exits(0, &["Replayed 0 of 0"]);
    assert_eq!((seen.all(), audited.all()), (vec![1, 4], vec![2]));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_letter_that_fails_again_stops_the_replay_or_is_requeued_once() {
    let office = Office::new();
    office.post(1..=3);
    let (route, seen) = office.recording(&[2]);
    for _ in 0..2 {
        office.dlq(&route, "replay --yes").await.exits(1, &["offset 2 of", "still broken", "--requeue-failed"]);
    }
    assert_eq!(seen.all(), [1, 2, 2]);
    office.dlq(&route, "replay --yes --requeue-failed").await.exits(5, &["Replayed 1 of 2", "Requeued 1 letter"]);
    assert_eq!(seen.all(), [1, 2, 2, 2, 3]);

    let [copy] = &office.dlq(&route, "list --json --pending").await.letters()[..] else { panic!("one is left") };
    assert_eq!([&copy["offset"], &copy["source"]["offset"], &copy["attempts"]], [3, 2, 3]);
    assert_eq!(copy["error"], "still broken");
    assert_eq!(office.replayed("").await, [2]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_choice_too_scattered_to_record_is_warned_of_and_skips_nothing() {
    let office = Office::new();
    office.post_as(&office.fixture.group, (0..26_000).map(|offset| (offset % 2, offset.to_string())));
    let (route, _) = office.recording(&[]);
    office.dlq(&route, "replay --yes --partition 1").await.exits(0, &["too scattered", "Replayed 13000 of"]);
    let (even, odd): (Vec<_>, Vec<_>) = office.replayed("").await.into_iter().partition(|offset| offset % 2 == 0);
    assert!(even.len() == 13_000 && odd.len() < 1000, "{} and {}", even.len(), odd.len());
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn wrong_arguments_and_a_missing_topic_are_named() {
    let mut office = Office::new();
    let (route, _) = office.recording(&[]);
    office.dlq(&route, "list").await.exits(0, &["There are no such dead letters."]);
    office.dlq(&route, "replay").await.exits(0, &["There is nothing to replay."]);
    office.dlq(&route, "list --offset 9-3").await.exits(2, &["rising range"]);
    office.dlq(&route, "list --since 1h --until 2h").await.exits(2, &["--since must be earlier"]);
    office.dlq(&route, "replay --topic nonesuch").await.exits(2, &["nonesuch"]);
    dlq(office.fixture.app().route(route.clone()), "list").await.exits(2, &["dead letter queue"]);
    office.queue += ".missing";
    office.dlq(&route, "replay --yes").await.exits(1, &[&office.queue, "check the topic's name"]);
}
