//! 200 processes with 10,000 partitions, simulated by their records.

use std::collections::BTreeSet;

use karafka_core::SeekTarget;
use karafka_core::admin::ConfigChange;
use karafka_tests::eventually;
use serde_json::{Value, json};

use super::{Shop, now};
use crate::cli::run;
use crate::http::browser::Browser;
use crate::http::support::TOKEN;

const PROCESSES: i32 = 200;

/// Each has 50 partitions of `events`, and partition 7777 is stuck.
fn reports(name: &str, time: f64) -> impl Iterator<Item = (String, Value)> {
    let partition = move |number: i32| {
        let blocker = (number == 7777)
            .then(|| json!({ "offset": 5, "attempts": 1, "error": "no customer", "since": time - 60.0 }));
        let state = if blocker.is_some() { "stuck" } else { "working" };
        json!({ "partition": number, "state": state, "committed": 5, "end": 5 + number, "remaining": number, "blocker": blocker })
    };
    (0..PROCESSES).map(move |index| {
        let (id, partitions) =
            (format!("{name}-{index:03}"), Vec::from_iter((index * 50..(index + 1) * 50).map(partition)));
        let topics = json!({ "events": { "partition_count": 10_000, "partitions": partitions } });
        let routes = json!([{ "route": "events", "consumer_group": "big", "rate": 10, "topics": topics }]);
        let process = json!({ "id": id, "reported": time, "phase": "running", "live": true, "ready": true });
        (format!("1:report:{id}"), json!({ "process": process, "interval_seconds": 60, "routes": routes }))
    })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn the_page_gets_a_bounded_answer_and_finds_any_partition() {
    let shop = Shop::new(1);
    shop.post(1, reports("pod", now()));
    let a = shop.start("a").await;
    a.sees("all reports", |view| view["matching"] == 10_001).await;
    assert!(a.get("/fleet").await.text.len() < 150_000);

    let mut page = Browser::open(&a.url("/"));
    page.unlock(TOKEN);
    page.wait_for_text("#badges", "201 of 201 ready");
    assert_eq!(page.texts("#summary strong")[..3], ["1", "10,001", "49,995,000"]);
    assert!(page.text(".card").contains("events/7777") && page.text(".card").contains("pod-155"));
    assert!(page.evaluate("document.querySelectorAll('*').length").as_u64() < Some(6000));
    page.click("[data-sort=remaining]");
    page.wait_for_texts(
        "#partitions tr:first-child td:first-child a, #partitions tr:first-child td:nth-child(3)",
        &["pod-199"],
    );
    page.click("[data-filter=pod-042]");
    page.wait_for_texts("#shown", &["50 of 10,001"]);
    page.close();
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_topic_keeps_one_report_of_each_process_and_none_of_those_that_are_long_gone() {
    let shop = Shop::without_fleet_topic(1);
    let app = shop.app("cli", shop.route());
    run(&app, "topics migrate --yes").await.says(0, &[]);
    let app = app.build().unwrap();
    // In place of ten minutes, and of as many new bytes as there are old ones.
    let sooner = [ConfigChange::set("segment.ms", 500), ConfigChange::set("min.cleanable.dirty.ratio", 0)];
    app.admin().alter_topic_configs(&shop.fleet, &sooner).await.unwrap();
    let members = |name: &'static str, time: f64| {
        (0..PROCESSES).map(move |n| (format!("1:member:{name}-{n:03}"), json!({ "time": time })))
    };
    shop.post(0, members("gone", now() - 5000.0).chain(members("pod", now())));
    shop.post(1, reports("gone", now() - 5000.0).chain((0..5).flat_map(|_| reports("pod", now()))));
    shop.command("pause --yes").await.says(0, &[]);

    let a = shop.start("a").await;
    let kept = async || {
        let (mut reader, mut keys) = (app.reader().build().unwrap(), Vec::new());
        let partitions = reader.partitions(&shop.fleet).await.unwrap();
        let end = reader.offsets(&partitions[1..], SeekTarget::End).await.unwrap()[&partitions[1]];
        reader.read(&partitions[1], 0.into()..end);
        while let Some(fetched) = reader.next().await {
            let fetched = fetched.into_iter().flat_map(|fetched| fetched.into_messages());
            keys.extend(
                fetched
                    .filter(|it| it.payload().is_some())
                    .map(|it| String::from_utf8_lossy(it.key().unwrap()).into_owned()),
            );
        }
        keys.retain(|key| !key.contains(":a:"));
        Some(keys).filter(|keys| keys.len() == 200)
    };
    let keys = BTreeSet::from_iter(eventually("compaction", kept).await);
    assert_eq!(keys, reports("pod", 0.0).map(|(key, _)| format!("karafka:fleet:{key}")).collect());
    assert_eq!(shop.status("--json").await.json()["pauses"][0]["topic"], shop.topic());
    a.stop().await;
}
