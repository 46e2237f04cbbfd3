//! The status page, in Chromium.

use karafka_core::http::Http;
use karafka_core::prelude::*;
use karafka_tests::{eventually, until_eq};
use serde_json::json;

use super::browser::Browser;
use super::support::{HOSTILE, HOUR, Service, TOKEN, mount, orders, shop};

const NAMES: &str = "#partitions td:first-child";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn it_says_why_a_partition_is_stuck_in_plain_text_and_mends_it_after_a_confirmation() {
    let (broker, app) = shop(3);
    let service = Service::start(app.route(orders())).await;
    service.write(2, &[("anna", "a private payload"), (HOSTILE, "bad"), ("bert", "a private payload")]).await;
    service.lists("a stuck partition", |at| at["state"] == "stuck" && at["lag"] == 2).await;

    let mut page = Browser::open(&service.url("/"));
    let public = page.text(".card");
    for fact in ["orders/2", "stuck", "offset 1, key (hidden)", "1 failed attempt in ", "2 messages"] {
        assert!(public.contains(fact), "{fact} in {public}");
    }
    assert_eq!(page.text("#problems"), "", "a stuck message leaves the app ready");
    assert!(page.text("#locked").contains("Enter the token") && !page.text("body").contains("no customer"));
    for (guess, says) in [("a guess", "the token is wrong"), ("a guess, 猜", "the character “猜” (U+731C)")] {
        page.enter("#reader-token", guess);
        page.click("#show");
        page.wait_for_text("#locked", says);
    }
    page.unlock(TOKEN);
    let (card, hostile) = (page.text(".card"), r#"</script><img src=x onerror="window.ran=1">\u{1b}[2J\n\u{202e}'&"#);
    let (message, error) = (format!("offset 1, key {hostile}"), format!("no customer {hostile}"));
    for fact in
        ["orders/2", "stuck", &message, &error, "1 failed attempt in ", "2 messages", "fix the handler", "press Skip"]
    {
        assert!(card.contains(fact), "{fact} in {card}");
    }
    assert!(page.text("#errors").contains(&error) && !page.text("body").contains("private payload"));
    assert_eq!(page.evaluate("[document.images.length, 'ran' in window]"), json!([0, false]));
    assert_eq!(page.texts(NAMES), ["orders/2", "orders/0", "orders/1"]);
    assert_eq!(page.texts("#summary strong")[..3], ["1", "3", "2"]);
    let elsewhere =
        "performance.getEntriesByType('resource').filter(({ name }) => !name.startsWith(location + 'fleet?'))";
    assert_eq!(page.evaluate(elsewhere), json!([]));

    assert_eq!(page.texts(".card button"), ["Retry now…", "Skip…"], "the route has no dead letter queue");
    page.click(".card [data-command=skip]");
    assert!(page.text("#dialog").contains("This cannot be undone") && !page.text("#command").contains("Dead-letter"));
    page.enter("#token", TOKEN);
    page.click("#close");
    page.click(".card [data-command=skip]");
    page.enter("#token", "a guess");
    page.click("#confirm");
    page.wait_for_text("#outcome", "the token is wrong");
    assert_eq!(page.focused(), "token");
    assert_eq!(service.get("/status").await.json()["partitions"][2]["state"], "stuck");

    page.enter("#token", TOKEN);
    page.click("#confirm");
    page.wait_for_text("#outcome", "Done: offset 1 of orders/2 is skipped");
    page.click("#close");
    page.wait("!document.querySelector('.card')");
    page.wait_for_text("#summary", "caught up");
    page.wait_for_text("#errors", "it was skipped");
    until_eq("the commit", Some(3), || broker.committed("shop", "orders", 2).unwrap()).await;

    page.click("#partitions [data-key^='orders/2 '] button");
    page.enter("#command", "seek-start");
    page.confirm("orders/2 moves from offset 3 to 0, which repeats 3 messages");
    assert_eq!(
        (page.text("#confirm"), broker.committed("shop", "orders", 2).unwrap()),
        ("Seek to offset 0".into(), Some(3))
    );
    page.confirm("Done: orders/2 has moved from offset 3 to 0");
    service.reaches(2, "stuck").await;
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn it_works_under_a_prefix_and_says_when_its_connection_is_lost() {
    let (_broker, app) = shop(1);
    let service = Service::with(Http::new(), app.route(orders())).await;
    service.write(0, &[("anna", "later")]).await;
    service.reaches(0, "retrying").await;
    let site =
        mount(axum::Router::new().nest_service("/ops/kafka", Http::new().router(service.running.handle()))).await;

    let mut page = Browser::open(&format!("{site}/ops/kafka"));
    assert!(page.text(".card").contains("offset 0, key (hidden)"));
    page.visit(&format!("{site}/ops/kafka/?from=an-alert"));
    assert!(page.text(".card").contains("offset 0, key (hidden)"));
    assert!(page.text("#locked").contains("Start the app with a token") && page.texts("#unlock").is_empty());
    assert!(page.texts("[data-command]").is_empty() && page.text("#footer").contains("Commands are off"));

    let [light, dark] = ["light", "dark"].map(|scheme| {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        page.call("Emulation.setEmulatedMedia", features);
        page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))").as_u64().unwrap()
    });
    assert!(light > 200 && dark < 50, "{light} {dark}");

    page.visit(&service.url("/"));
    assert!(page.text(".card").contains("the database is away") && page.texts("#locked").is_empty());
    assert_eq!(page.text("#offline"), "");
    page.call("Network.enable", json!({}));
    page.call("Network.setBlockedURLs", json!({ "urls": ["*/fleet?*"] }));
    page.wait_for_text("#offline", "No connection to the app");
    assert_eq!(page.text("#badges"), "no connection");
    assert_eq!(page.texts(NAMES), ["orders/0"]);

    service.running.handle().quiet();
    page.call("Network.setBlockedURLs", json!({ "urls": [] }));
    page.wait_for_text("#problems", "the app is quiet");
    assert_eq!(page.text("#offline"), "");
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn among_a_thousand_partitions_trouble_comes_first_and_any_is_found() {
    let (_broker, app) = shop(1000);
    let service = Service::start(app.route(orders())).await;
    service.write(917, &[("anna", "bad")]).await;
    for partition in [503, 501, 500, 502, 504] {
        service.write(partition, &vec![("bert", "later"); if partition == 503 { 3 } else { 1 }]).await;
        service.reaches(partition, "retrying").await;
    }
    let settled = async || {
        let status = service.running.handle().status().await;
        let failing = status.partitions.iter().filter(|partition| partition.blocker.is_some());
        (failing.filter_map(|partition| partition.lag).sum::<u64>() == 8).then_some(())
    };
    eventually("six partitions to fail", settled).await;

    let mut page = Browser::open(&service.url("/"));
    assert_eq!(page.texts("#summary strong")[..3], ["6", "1,000", "8"]);
    assert_eq!(page.texts(".card h3"), ["orders/917", "orders/503", "orders/501"], "the longest failure first");
    assert!(!page.text("#trouble").contains("the same error"), "hidden errors may differ");
    page.unlock(TOKEN);
    assert!(page.text("#trouble").contains("5 partitions have the same error"));
    assert!(page.text("#errors").contains("and 4 more partitions"));
    let names = page.texts(NAMES);
    assert_eq!((names.len(), page.text("#shown")), (100, "100 of 1,000".into()));
    assert_eq!([&names[0], &names[5], &names[6], &names[16]], ["orders/917", "orders/504", "orders/0", "orders/10"]);

    page.click("[data-sort=partition]");
    page.wait_for_texts("#partitions tr:first-child td:first-child", &["orders/0"]);
    page.click("[data-sort=remaining]");
    page.wait_for_texts("#partitions tr:first-child td:first-child", &["orders/503"]);
    page.click("[data-filter='orders/503']");
    page.wait_for_texts(".card h3", &["orders/503"]);
    for (filter, found) in [("orders/99", "orders/99"), ("ANNA", "orders/917"), ("database /504", "orders/504")] {
        page.enter("#filter", filter);
        page.wait_for_texts(NAMES, &[found]);
    }
    assert!(page.text("#trouble").contains("The filter hides 5 partitions in trouble"));
    page.click("#clear");
    page.enter("#state", "retrying");
    page.wait_for_texts("#shown", &["5 of 1,000"]);
    page.enter("#state", "");
    (0..2).for_each(|_| page.click("#more"));
    page.wait("document.querySelectorAll('#partitions tbody tr').length === 1000");
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn an_outage_has_one_banner_and_waiting_on_purpose_a_column() {
    let (broker, app) = shop(1);
    broker.create_topic("reminders", 1).unwrap();
    let orders = Route::each("orders", |_, _| async { Err(Failure::unavailable(HOSTILE)) });
    let reminders = Route::each("reminders", |_, _| async { Err(Failure::retry_after(HOUR)) });
    let service = Service::start(app.route(orders).route(reminders)).await;
    let mut page = Browser::open(&service.url("/"));
    assert!(!page.text("body").contains("outage") && !page.text("#partitions thead").contains("Deferred"));

    service.write(0, &[("anna", "an order")]).await;
    service.running.handle().producer().send(Record::to("reminders")).await.unwrap();
    page.wait_for_text("#trouble .banner", "The route orders has had an outage for ");
    page.wait_for_text("#partitions thead", "Deferred");
    assert!(!page.text("#trouble").contains("onerror"), "the error needs the token");
    page.unlock(TOKEN);
    page.wait_for_text("#trouble .banner", "<img src=x onerror=");
    assert_eq!(page.evaluate("[document.images.length, 'ran' in window]"), json!([0, false]));
    assert!(page.texts("#trouble .banner").len() == 1 && !page.text("#trouble").contains("reminders"));
    page.close();
    service.stop().await;
}
