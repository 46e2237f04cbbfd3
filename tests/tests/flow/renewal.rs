//! Kafka deletes a commit that nobody has sent again for `offsets.retention.minutes`.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::Event;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;

use karafka_testing::{Fact, Harness, Kafka};
use karafka_tests::{Fixture, Log, until_eq};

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
        Member::start(fixture.app_of_kip_848(), route("kip-848")).await,
        Member::start(fixture.app_of_kip_848(), route("transactional").transactional("renewal")).await,
    ];
    let groups = ["assigned", "kip-848", "transactional"];
    until_eq("the commits", [Some(5); 3], || groups.map(committed)).await;

    fixture.kafka.commit("later", &fixture.topic, 0, 5, b"").unwrap();
    until_eq("a later commit to expire", None, || committed("later")).await;
    assert_eq!(groups.map(committed), [Some(5); 3]);
    for member in members {
        member.stop().await;
    }
}

fn commits_stored(harness: &Harness) -> usize {
    harness
        .history()
        .entries()
        .iter()
        .filter(|entry| matches!(entry.fact, Fact::CommitStored { .. } | Fact::Transacted { .. }))
        .count()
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

#[tokio::test]
async fn a_quiet_member_renews_its_commit_and_a_quiet_assigned_route_leaves_it_to_its_successor() {
    for (adjust, renews) in [((|route| route) as fn(Route) -> Route, true), (Route::assign_all, false)] {
        let harness = Harness::new(adjust(Seen::default().route("orders"))).await;
        harness.quiet().await;
        let stored = commits_stored(&harness);
        harness.advance(Duration::from_secs(30)).await;
        assert_eq!(commits_stored(&harness) > stored, renews);
    }
}
