//! The fleet's page in Chromium, while processes come and go.

use std::process::{Child, Command, Stdio};

use karafka_testing::Proxy;
use serde_json::json;

use super::{Shop, now};
use crate::http::browser::Browser;
use crate::http::support::{Service, TOKEN};

/// A member in a process of its own. Dropping it kills that.
struct Member(Child);

impl Member {
    fn start(shop: &Shop) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
        command.args([
            &shop.fixture.kafka.brokers(),
            &shop.fixture.group,
            shop.topic(),
            &format!("fleet={}", shop.fleet),
        ]);
        // The session outlasts the time after which a process counts as silent.
        command.args(["heartbeat.interval.ms=100", "session.timeout.ms=15000"]);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn it_follows_a_rebalance_and_a_killed_process_and_its_pause_outlasts_both() {
    let shop = Shop::new(4);
    let a = shop.start("a").await;
    let mut page = Browser::open(&a.url("/"));
    page.unlock(TOKEN);
    page.wait_for_texts("#processes td:nth-child(4)", &["4"]);
    page.click("#routes [data-command=pause]");
    let menu = page.evaluate("[...document.querySelectorAll('#command option')].map(option => option.text)");
    assert_eq!(menu, json!(["Pause", "Resume", "Pause a key", "Set limits"]));
    [("#field-for", "3h"), ("#reason", "INC-42"), ("#by", "ann")]
        .iter()
        .for_each(|(field, text)| page.enter(field, text));
    page.confirm("1 of 1 processes have confirmed");
    page.click("#close");
    shop.fixture.fill_all(5);

    let member = Member::start(&shop);
    page.wait_for_texts("#processes td:nth-child(4)", &["2", "2"]);
    page.wait_for_texts("#partitions td:nth-child(2)", &["paused"; 4]);
    page.wait_for_text("#badges", "2 of 2 ready");
    assert!(page.text("#processes").contains("7.1 karafka 0."));
    let card = page.texts(".card").remove(0);
    assert!(card.contains("by ann, for 2 h 59 min more") && card.contains(": INC-42"), "{card}");

    drop(member);
    page.wait_for_text("#processes", "silent for");
    page.wait_for_text("#summary", "2 no owner");
    assert!(page.texts(".card")[0].contains("it was member:"));
    shop.fixture.fill_all(1);
    page.wait_for_texts("#routes td:nth-child(3)", &["24"]);
    page.wait_for_texts("#partitions td:nth-child(2)", &["paused"; 4]);
    assert_eq!(shop.handled.all(), []);

    page.click("#routes [data-command=pause]");
    page.enter("#command", "limit");
    page.enter("#field-throttle", "1000/s");
    page.confirm("its throttle is 1000/1s");
    page.click("#close");
    page.wait_for_text("#routes", "1,000 in 1 s");
    page.click("#pauses [data-command=resume]");
    page.confirm("has ended");
    page.click("#close");
    page.wait_for_text("#routes", "caught up");
    assert_eq!(shop.handled.len(), 24);
    page.click("[href='#commands']");
    page.wait_for_texts("#log td:first-child", &["resume", "set throttle to 1000/1s", "pause for 3h"]);

    page.click("[href='#find']");
    page.enter("#find-form [name=key]", "key-3");
    page.click("#search");
    page.wait_for_texts("#found td:nth-child(4) .badge", &["handled"; 4]);
    page.click("[data-found]");
    page.press("#message [data-command=pause]");
    page.confirm("Done: key key-3 of");
    page.close();
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn it_shows_two_owners_the_time_to_catch_up_and_the_history_of_a_process_that_is_gone() {
    let (shop, time) = (Shop::new(1), now());
    let a = shop.start("a").await;
    a.reaches(0, "idle").await;
    let route = |name: &str, group: &str, owned_since: f64| {
        let partition = json!({ "partition": 0, "state": "working", "owned_since": owned_since, "remaining": 6000, "lag_seconds": 90 });
        let topics = json!({ name: { "partition_count": 1, "partitions": [partition] } });
        json!({ "route": name, "consumer_group": group, "rate": 70, "drain": 50, "topics": topics })
    };
    let report = |id: &str, reported: f64, routes| {
        let process = json!({ "id": id, "reported": reported, "phase": "running", "live": true, "ready": true });
        (format!("1:report:{id}"), json!({ "process": process, "interval_seconds": 60, "routes": routes }))
    };
    // The report of `before` is older than the partition's move to `after`, so those two don't clash.
    let before = report("before", time - 20.0, json!([route("mail", "mailer", time - 90.0)]));
    let after = report("after", now(), json!([route("mail", "mailer", time - 10.0)]));
    let zombie = report("zombie", now() + 1.0, json!([route(shop.topic(), &shop.fixture.group, time - 90.0)]));
    let samples = Vec::from_iter((1..230).map(|step| {
        json!([(time / 15.0).floor() * 15.0 - f64::from(step) * 15.0, 150, step, 0, i32::from(step != 9)])
    }));
    let history = json!({ "routes": [{ "route": "mail", "consumer_group": "mailer", "samples": samples }] });
    shop.post(1, [before, after, zombie, ("1:history:gone".into(), history)]);

    let mut page = Browser::open(&a.url("/"));
    page.wait_for_text(".card", "two owners");
    assert!(page.texts(".card").len() == 1 && page.text(".card").contains("zombie"));
    assert!(page.text("#routes [data-key^=mail]").contains("caught up in 2 min"));
    assert!(page.text("#chart").contains("1 h ago"));
    assert!(page.evaluate("document.querySelector('#chart .line').getBBox().width").as_f64() > Some(400.0));
    page.close();
    a.command(&format!("{}/0/retry", shop.topic())).await.assert_refusal(409, "refused", "say that they own");

    let history =
        a.sees("a sample of its own", |view| view["history"].as_array().unwrap().len() > 228).await["history"].take();
    let figures = Vec::from_iter(history.as_array().unwrap()[219..221].iter().map(|point| &point["remaining"]));
    assert_eq!(figures, [10, 8], "a sample that lacks a partition would look like a recovery");
    assert_eq!(json!([history[0]["rate"], history[0]["remaining"]]), json!([10.0, 229]));
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn a_search_that_is_cancelled_gives_its_place_to_the_next() {
    let shop = Shop::new(1);
    let proxy = Proxy::start(shop.fixture.kafka.brokers()).unwrap();
    shop.fixture.fill(0, 3);
    let a = Service::start(shop.app("a", shop.route()).brokers(proxy.brokers())).await;
    shop.fixture.caught_up().await;
    let mut page = Browser::open(&a.url("/#find"));
    page.unlock(TOKEN);

    // The app runs four at once, and none of these can end by itself.
    proxy.hold_responses();
    for _ in 0..6 {
        page.click("#search");
        page.wait("document.querySelector('#find-progress progress')");
        a.get("/status").await;
        page.press("#find-cancel");
        page.wait_for_text("#find-progress", "Cancelled");
    }
    page.click("#search");
    proxy.heal();
    page.wait_for_texts("#found-shown", &["3"]);
    page.close();
    a.stop().await;
}
