//! Finding a message, and what became of it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::schema::Schema;
use karafka_pro::prelude::*;
use karafka_testing::TestRegistry;
use karafka_tests::until_eq;
use serde_json::{Value, json};

use super::{COMPACT, Shop, items, now};
use crate::cli::{run, run_with};
use crate::http::support::Service;

/// Each offset with its fate, oldest first.
fn fates(findings: &Value) -> Value {
    items(&findings["messages"]).iter().rev().map(|it| json!([it["offset"], it["fate"]])).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn each_fate_is_told_also_once_retention_has_taken_the_source() {
    let shop = Shop::new(1);
    let deferred = format!("{}.deferred", shop.topic());
    shop.fixture.kafka.create_topic_with(&deferred, 1, COMPACT).unwrap();
    let app = shop.app("a", shop.route().defer(Defer::to(&deferred)));
    shop.write(
        0,
        &[
            ("anna", "paid"),
            ("anna", "bad 1"),
            ("anna", "bad 2"),
            ("bert", "paid"),
            ("anna", "later"),
            ("anna", "next"),
        ],
    );
    let a = Service::start(app.clone()).await;
    shop.fixture.caught_up().await;
    shop.command("pause --yes").await.says(0, &[]);
    shop.write(0, &[("anna", "new")]);
    shop.is_mended.store(true, SeqCst);
    shop.command("dlq replay --offset 1 --despite-pauses --yes").await.says(0, &[]);

    let search = format!("{}/messages?key=anna", shop.topic());
    let found = a.scan(&search).await;
    let detoured =
        [json!([1, "replayed"]), json!([2, "dead_lettered"]), json!([4, "deferred"]), json!([5, "deferred"])];
    assert_eq!(fates(&found), json!([&[json!([0, "handled"])][..], &detoured, &[json!([6, "waiting"])]].concat()));
    let (later, letter) = (&found["messages"][2], &found["messages"][3]["letter"]);
    assert!((3500.0..3601.0).contains(&(later["until"].as_f64().unwrap() - now())), "{later}");
    assert_eq!(
        json!([later["attempts"], later["payload"], letter["error"], found["notes"]]),
        json!([1, "later", "bad 2", []])
    );
    let find = ["find", "--topic", shop.topic(), "--key", "anna", "--since", "2h ago"];
    run_with(&app, &find)
        .await
        .says(0, &["deferred until 20", "dead-lettered: bad 2", "replayed, after: bad 1", "waiting"]);

    shop.fixture.kafka.delete_records(shop.topic(), 0, 6).unwrap();
    assert_eq!(fates(&a.scan(&search).await), json!([&detoured[..], &[json!([6, "waiting"])]].concat()));
    shop.command("resume --yes").await.says(0, &[]);
    a.lists("the new message to be deferred", |it| it["deferred"] == 3).await;
    shop.command("retry --partition 0 --waiting --yes").await.says(0, &[]);
    a.lists("the deferred messages to run", |it| it["deferred"] == 0 && it["committed"] == 7).await;
    a.stop().await;
    let found = run(&app, &format!("find --topic {} --text n --json", shop.topic())).await.json();
    assert_eq!(
        fates(&found),
        json!([[1, "replayed"], [2, "dead_lettered"], [4, "handled"], [5, "handled"], [6, "handled"]])
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn messages_that_are_done_beyond_the_commit_count_as_handled_in_either_form_of_its_metadata() {
    // The second limit has no room for the done offsets, so the commit names the waiting key instead.
    for metadata_limit in [4096, 100] {
        let (shop, keys) = (Shop::new(1), ParallelKeys::by_key().metadata_limit(metadata_limit));
        let mut random = fastrand::Rng::with_seed(1);
        let is_annas = Vec::from_iter((0..2000).map(|offset| offset == 0 || (offset < 1999 && random.u8(..4) == 0)));
        let message = |is_annas: &bool| if *is_annas { (0, "anna", "later") } else { (0, "bert", "paid") };
        shop.fixture.write(shop.topic(), is_annas.iter().map(message));
        let (app, waiting) =
            (shop.app("a", shop.route().parallel_keys(keys)), is_annas.iter().filter(|it| **it).count());
        let a = Service::start(app.clone()).await;
        until_eq("bert's messages", 2000 - waiting, || shop.handled.len()).await;
        a.stop().await;

        let lag = run(&app, "lag --json").await.json();
        assert_eq!(json!([lag["total_lag"], lag["total_remaining"]]), json!([2000, waiting]));
        let find = async |args: &str| run(&app, &format!("find --topic {} --json {args}", shop.topic())).await;
        let wanted = (1800..2000).map(|offset| json!([offset, if is_annas[offset] { "waiting" } else { "handled" }]));
        assert_eq!(
            fates(&find("--limit 200").await.says(0, &["Older messages match too"]).json()),
            Value::from_iter(wanted)
        );
        let shallow = find("--depth 1").await.says(5, &["only the newest 1 of 2000 offsets"]).json();
        assert_eq!(fates(&shallow), json!([[1999, if metadata_limit == 100 { "unknown" } else { "handled" }]]));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn it_goes_by_header_time_and_decoded_text_and_cuts_what_is_long() {
    let (shop, registry) = (Shop::new(2), TestRegistry::new());
    let (client, topic) = (registry.client().build().unwrap(), shop.topic());
    let schema = json!({ "type": "record", "name": "Order", "fields": [{ "name": "id", "type": "long" }] });
    client.register(&format!("{topic}-value"), &Schema::avro(schema.to_string())).await.unwrap();
    let a = Service::start(shop.app("a", shop.route()).schema_registry(client.clone())).await;
    let hours_ago = |hours: u64| SystemTime::now() - Duration::from_secs(hours * 3600);
    for record in [
        client.encode(Record::to(topic), &json!({ "id": 4711 })).await.unwrap().timestamp(hours_ago(5)),
        Record::to(topic).header("tenant", "eu").payload([0xff; 5000]).timestamp(hours_ago(3)),
        Record::to(topic).header("tenant", "us=1").timestamp(hours_ago(1)),
    ] {
        a.running.handle().producer().send(record.partition(1)).await.unwrap();
    }
    let find = async |query: &str| a.scan(&format!("{topic}/messages?{query}")).await["messages"].take();
    for (query, offsets) in [
        ("text=4711", json!([0])),
        ("text=eu", json!([1])),
        ("header=tenant", json!([2, 1])),
        ("header=tenant%3Dus%3D1", json!([2])),
        ("since=4h&until=2h%20ago", json!([1])),
        ("partition=0", json!([])),
    ] {
        assert_eq!(
            Value::from_iter(items(&find(query).await).iter().map(|it| it["offset"].clone())),
            offsets,
            "{query}"
        );
    }
    assert_eq!(find("offset=0").await[0]["decoded"], json!({ "id": 4711 }));
    let hex_length = |found: Value| {
        json!([found[0]["payload"]["hex"].as_str().unwrap().len(), found[0]["is_cut"], found[0]["size"]])
    };
    assert_eq!(hex_length(find("text=eu").await), json!([4096, true, 5000]));
    assert_eq!(hex_length(find("partition=1&offset=1").await), json!([10_000, false, 5000]));

    for (query, says) in
        [("since=1h&until=2h", "earlier than"), ("limit=201", "from 1 to 200"), ("partition=2", "no partition")]
    {
        a.get(&format!("/fleet/topics/{topic}/messages?{query}")).await.assert_refusal(400, "bad_request", says);
    }
    a.get("/fleet/topics/other/messages").await.assert_refusal(404, "not_owner", "no route for other");
    shop.fixture.kafka.delete_topic(&shop.queue).unwrap();
    let found = a.scan(&format!("{topic}/messages?offset=0")).await;
    assert!(found["notes"][0].as_str().unwrap().contains(&shop.queue), "{found}");
    assert_ne!(found["messages"][0]["fate"], "handled", "it may have been a dead letter");
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn what_an_operator_passed_over_is_skipped_until_a_rewind_handles_it() {
    let shop = Shop::new(1);
    let a = shop.start("a").await;
    shop.command("pause --yes").await.says(0, &[]);
    shop.fixture.fill(0, 5);
    a.reaches(0, "paused").await;
    shop.command("seek --partition 0 --to-offset 3 --yes").await.says(0, &[]);
    shop.command("seek --partition 0 --to-offset 2 --yes").await.says(0, &[]);
    shop.write(0, &[("anna", "later")]);
    shop.command("resume --yes").await.says(0, &[]);
    a.reaches(0, "retrying").await;
    shop.command("skip --partition 0 --offset 5 --by ann --yes").await.says(0, &[]);
    shop.fixture.caught_up().await;
    let wanted =
        json!([[0, "skipped"], [1, "skipped"], [2, "handled"], [3, "handled"], [4, "handled"], [5, "skipped"]]);
    assert_eq!(fates(&a.scan(&format!("{}/messages", shop.topic())).await), wanted);
    shop.command("find --offset 5").await.says(0, &["skipped by ann at 20", "skip offset 5"]);
    a.stop().await;
}
