//! One-time commands, given to one process for a partition of another.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Shop, items, now};
use crate::http::support::Service;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn they_reach_the_owner_say_what_they_did_and_are_listed() {
    let shop = Shop::new(2);
    let (a, b) = (shop.start("a").await, shop.start("b").await);
    let view = a.sees_all(2, "two owners", |it| it["state"] == "idle").await;
    let of_b =
        items(&view["partitions"]).iter().find(|it| it["owners"][0].as_str().unwrap().starts_with("b:")).unwrap();
    let number = i32::try_from(of_b["partition"].as_i64().unwrap()).unwrap();
    let at = format!("{}/{number}", shop.topic());
    shop.write(number, &[("anna", "0"), ("bert", "later 1"), ("carl", "later 2"), ("dora", "3")]);
    a.sees("b's failure", |view| view["trouble"][0]["blocker"]["error"] == "later 1").await;

    a.command(&format!("{at}/retry?by=ann")).await.did("the backoffs of");
    b.lists("a second attempt", |it| it["blocker"]["attempts"] == 2).await;
    a.command(&format!("{at}/skip?offset=0")).await.assert_refusal(409, "refused", "is done already");
    shop.command(&format!("skip --partition {number} --offset 1 --reason test --yes"))
        .await
        .says(0, &["offset 1 of", "is skipped"]);
    b.lists("the next failure", |it| it["blocker"]["offset"] == 2).await;
    a.command(&format!("{at}/dead-letter?offset=2")).await.did("is in the dead letter queue");
    shop.has_handled(number, &[0, 3]).await;

    let view = a.sees("the dead letter", |view| view["recent_dead_letters"][0]["error"] == "later 2").await;
    let outcomes =
        Vec::from_iter(items(&view["recent_errors"]).iter().map(|it| json!([it["error"], it["consequence"]])));
    assert_eq!(
        outcomes,
        [json!(["later 2", format!("it went to {}", shop.queue)]), json!(["later 1", "it was skipped"])]
    );
    let listed = Vec::from_iter(items(&view["commands"]).iter().map(|it| json!([it["text"], it["answer"]["code"]])));
    let wanted = [
        ["dead-letter offset 2", "done"],
        ["skip offset 1", "done"],
        ["skip offset 0", "refused"],
        ["retry now", "done"],
    ];
    assert_eq!(
        json!([listed, view["commands"][1]["reason"], view["commands"][3]["by"]]),
        json!([wanted, "test", "ann"])
    );
    a.stop().await;
    b.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_seek_says_where_it_will_land_and_is_refused_if_that_no_longer_holds() {
    let shop = Shop::new(1);
    shop.fixture.fill(0, 10);
    let (a, seek) = (shop.start("a").await, format!("{}/0/seek", shop.topic()));
    shop.fixture.caught_up().await;
    shop.command("pause --yes").await.says(0, &[]);
    shop.fixture.fill(0, 5);

    let plan = a.command(&format!("{seek}?to=end&preview=true")).await.json();
    assert_eq!(json!([plan["from"], plan["to"], plan["skips"], plan["repeats"]]), json!([10, 15, 5, 0]));
    shop.command("seek --partition 0 --to-time 2016-01-01T00:00:00Z")
        .await
        .says(4, &["repeats 10 messages", "start of the log"]);
    a.command(&format!("{seek}?time=2062-01-01T00:00:00Z")).await.assert_refusal(409, "refused", "is in the future");
    assert_eq!(shop.fixture.committed(0), Some(10));
    assert_eq!(a.get("/fleet").await.json()["commands"][0]["answer"]["code"], "refused");

    let moved =
        a.command(&format!("{seek}?offset=7&from=10")).await.did("from offset 10 to 7, which repeats 3 messages");
    assert_eq!(json!([moved["from"], moved["to"]]), json!([10, 7]));
    a.command(&format!("{seek}?offset=15&from=10")).await.assert_refusal(
        409,
        "refused",
        "gone back from offset 10 to 7",
    );
    assert_eq!(
        a.command(&format!("{seek}?offset=6&from=5")).await.did("has passed offset 6 already")["changed"],
        false
    );
    shop.command("seek --partition 0 --to-offset 14 --yes").await.says(0, &["skips 7 messages"]);
    shop.command("resume --yes").await.says(0, &[]);
    shop.has_handled(0, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 14]).await;
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_order_runs_once_and_not_after_its_expiry_or_in_another_run_of_the_process() {
    let shop = Shop::new(1);
    shop.fixture.fill(0, 2);
    let a = shop.start("a").await;
    shop.fixture.caught_up().await;
    let process = a.get("/fleet").await.json()["served_by"].take();
    let order = |id: &str, action: &str, lifetime: f64| {
        let order = json!({ "process": process, "expires": now() + lifetime, "action": action, "to": 1 });
        let command = json!({ "text": id, "consumer_group": shop.fixture.group, "topic": shop.topic(), "partition": 0, "time": now(), "by": "ann", "order": order });
        (format!("1:command:{id}"), command)
    };
    let answer = |view: &Value, id: &str| {
        items(&view["commands"]).iter().find(|it| it["id"] == id).map(|it| it["answer"]["code"].clone())
    };
    shop.post(
        0,
        [
            order("late", "seek", -1.0),
            order("new", "rewind", 600.0),
            order("twice", "seek", 600.0),
            order("twice", "seek", 600.0),
        ],
    );
    let wanted = ["expired", "refused", "done"].map(|code| Some(json!(code)));
    a.sees("the answers", |view| ["late", "new", "twice"].map(|id| answer(view, id)) == wanted).await;
    shop.has_handled(0, &[0, 1, 1]).await;
    shop.post(0, [order("twice", "seek", 600.0)]);
    a.command(&format!("{}/0/retry", shop.topic())).await.did("the backoffs");
    a.stop().await;

    shop.post(0, [order("missed", "seek", 600.0)]);
    let a = shop.start("a").await;
    a.sees_all(1, "the new run", |it| it["state"] == "idle").await;
    a.command(&format!("{}/0/retry", shop.topic())).await.did("the backoffs");
    assert_eq!(
        (answer(&a.get("/fleet").await.json(), "missed"), shop.handled_in(0)),
        (Some(json!(null)), vec![0, 1, 1])
    );
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_rewind_to_an_offset_that_was_handled_after_the_owners_last_report_is_carried_out() {
    let shop = Shop::new(1);
    let rarely = shop.settings("a").report_interval(Duration::from_secs(60));
    let a = Service::start(shop.app("a", shop.route()).fleet(rarely)).await;
    a.reaches(0, "idle").await;
    shop.command("retry --partition 0 --yes").await.says(0, &[]);
    shop.fixture.fill(0, 3);
    shop.has_handled(0, &[0, 1, 2]).await;
    shop.command("seek --partition 0 --to-offset 2 --yes").await.says(0, &["repeats 1 message"]);
    shop.has_handled(0, &[0, 1, 2, 2]).await;
    a.stop().await;
}
