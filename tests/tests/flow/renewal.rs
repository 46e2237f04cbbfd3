//! Kafka deletes a commit that nobody has sent again for `offsets.retention.minutes`.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{Event, Phase};
use karafka_pro::prelude::*;

use karafka_testing::{Fact, Harness, Kafka};
use karafka_tests::{Fixture, Log, until, until_eq};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_idle_commit_outlives_the_shortest_retention() {
    let kafka = Kafka::builder().config("offsets.retention.minutes", "1");
    let fixture = Fixture::on(Arc::new(kafka.config("offsets.retention.check.interval.ms", "500").start().unwrap()), 1);
    fixture.fill(0, 5);
    let committed = |group: &str| fixture.kafka.committed(group, &fixture.topic, 0).unwrap();
    let route = |group: &str| Seen::default().route(&fixture.topic).consumer_group(group);
    let members = [
        Member::start(fixture.app(), route("assigned").assign_all()).await,
        Member::start(fixture.app(), route("quiet").assign_all()).await,
        Member::start(fixture.app_of_kip_848(), route("kip-848")).await,
        Member::start(fixture.app_of_kip_848(), route("transactional").transactional("renewal")).await,
    ];
    let groups = ["assigned", "quiet", "kip-848", "transactional"];
    until_eq("the commits", [Some(5); 4], || groups.map(committed)).await;
    members[1].handle.quiet();
    until("the app to be quiet", || members[1].handle.phase() == Phase::Quiet).await;

    fixture.kafka.commit("later", &fixture.topic, 0, 5, b"").unwrap();
    until_eq("a later commit to expire", None, || committed("later")).await;
    assert_eq!(groups.map(committed), [Some(5); 4]);
    for member in members {
        member.stop().await;
    }
}

fn commits_stored(harness: &Harness) -> usize {
    harness.history().entries().iter().filter(|entry| matches!(entry.fact, Fact::CommitStored { .. })).count()
}

#[tokio::test]
async fn a_commit_is_renewed_on_assignment_at_a_stop_and_twice_a_minute_and_observers_hear_only_of_new_work() {
    for transactional in [false, true] {
        let (route, heard) = (Seen::default().route("orders"), Log::default());
        let route = if transactional { route.transactional("shop") } else { route };
        let note = heard.clone();
        let app = App::builder("shop").route(route).on_event(move |event| {
            if let Event::Committed { commit, .. } = event {
                note.push(commit.offset().get());
            }
        });
        let harness = Harness::builder(app).start().await.unwrap();
        harness.send(Record::to("orders").payload("x")).await;

        let mut stored = commits_stored(&harness);
        let mut assert_renewed = |when: &str| {
            let before = std::mem::replace(&mut stored, commits_stored(&harness));
            assert!(stored > before, "no commit {when}");
        };
        for _ in 0..10 {
            harness.advance(Duration::from_secs(30)).await;
            assert_renewed("in half a minute");
        }
        harness.stop().await.unwrap();
        assert_renewed("at the stop");
        harness.restart().await;
        assert_renewed("on assignment");
        assert_eq!(heard.all(), [0, 1]);
    }
}
