//! Dead letters and their replay, in Chromium.

use std::sync::atomic::Ordering::SeqCst;

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{until, until_eq};
use serde_json::json;

use super::{Shop, items};
use crate::http::browser::Browser;
use crate::http::support::{HOSTILE, Service, TOKEN};

const GROUPS: &str = "#error-groups td:is(:nth-child(1), :nth-child(3))";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn they_are_grouped_filtered_inspected_and_replayed_one_some_or_all() {
    let shop = Shop::new(1);
    let hostile = format!("bad {HOSTILE}");
    let cards = [("anna", "bad card 17"), ("bert", "bad card 23"), ("carl", "bad card 5"), ("dora", "bad card 8")];
    shop.write(0, &[&cards[..], &[("emil", "bad currency"), (HOSTILE, &hostile)]].concat());
    let a = shop.start("a").await;
    shop.fixture.caught_up().await;

    let mut page = Browser::open(&a.url("/#dead-letters"));
    page.wait_for_text("#letters-progress", "shown only with a token");
    page.unlock(TOKEN);
    page.wait_for_text("#letters-progress", "Done, after 6 messages");
    assert_eq!(page.texts(GROUPS)[..2], ["bad card #", "4"]);
    page.click("[data-letter='0:5']");
    let shown = page.text("#message");
    assert!(shown.matches("<img src=x onerror=").count() == 3 && shown.contains("after 1 attempt"), "{shown}");
    assert_eq!(page.evaluate("[document.images.length, 'ran' in window]"), json!([0, false]));
    page.click("#message-close");

    // A letter that fails again stops the replay, and says why.
    page.click("#letters [data-key='0:4'] [data-command=replay]");
    page.confirm("the replay has begun");
    page.click("#close");
    page.wait_for_text("#replays", "failed again: bad currency");
    shop.is_mended.store(true, SeqCst);

    page.wait_for_text("#letters-progress", "Done");
    ["0:0", "0:2"].iter().for_each(|place| page.press(&format!("[data-tick='{place}']")));
    page.click("#replay-ticked button");
    assert!(page.text("#effect").contains("gets 2 dead letters"));
    page.confirm("the replay has begun");
    page.click("#close");
    shop.has_handled(0, &[0, 2]).await;
    page.wait_for_texts("#letters-shown", &["4"]);

    page.click("[data-pattern='bad card #']");
    page.wait_for_texts("#letters td:nth-child(3)", &["dora", "bert"]);
    // One that comes after the listing is not among those that were confirmed.
    shop.is_mended.store(false, SeqCst);
    shop.write(0, &[("fred", "bad card 99")]);
    shop.fixture.caught_up().await;
    shop.is_mended.store(true, SeqCst);
    page.press("#replay-matching button");
    page.confirm("the replay has begun");
    page.click("#close");
    page.wait_for_texts("#letters td:nth-child(3)", &["fred"]);
    assert_eq!(shop.handled_in(0), [0, 2, 1, 3]);

    page.enter("#letters-form [name=error]", "currency");
    page.click("#list");
    page.wait_for_texts("#letters td:nth-child(3)", &["emil"]);
    page.click("[href='#commands']");
    page.wait_for_text("#log", "replayed 2 of 2 letters");
    page.close();
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn a_replay_holds_the_lock_and_is_watched_and_stopped_from_another_process_or_by_its_own_stop() {
    let shop = Shop::new(1);
    shop.write(0, &[("anna", "bad"); 200]);
    let (a, b) = (shop.start("a").await, shop.start("b").await);
    shop.fixture.caught_up().await;
    shop.is_mended.store(true, SeqCst);
    let replay = format!("/fleet/topics/{}/replay", shop.topic());
    a.post(&format!("{replay}?rate=2")).await.did("has begun in a:");
    until("the first letters", || shop.handled.len() >= 2).await;

    let mut page = Browser::open(&b.url("/#dead-letters"));
    page.unlock(TOKEN);
    page.wait_for_text("#replays", " of 200");
    b.post(&replay).await.assert_refusal(409, "busy", "is running already");
    page.press("#replays [data-command=stop-replay]");
    page.confirm("Done: it stops after");
    page.wait_for_text("#replays", "stopped");
    page.close();

    let so_far = shop.handled.len();
    b.post(&format!("{replay}?rate=2")).await.did("has begun in b:");
    until("more letters", || shop.handled.len() > so_far).await;
    shop.command("dlq replay --yes").await.says(1, &["another replay"]);
    b.stop().await;
    assert!(shop.handled.len() < 200);
    shop.command("dlq replay --yes").await.says(0, &[]);
    assert_eq!(shop.handled_in(0), Vec::from_iter(0..200));
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_replay_leaves_out_what_is_paused_and_stops_at_a_new_pause_unless_told_otherwise() {
    let shop = Shop::new(1);
    shop.write(0, &[&[("anna", "bad"), ("bert", "bad")][..], &[("carl", "bad"); 100]].concat());
    let a = shop.start("a").await;
    shop.fixture.caught_up().await;
    shop.is_mended.store(true, SeqCst);
    shop.command("pause --key anna --yes").await.says(0, &[]);
    shop.command("dlq replay --offset 0-1 --yes").await.says(0, &["key anna of", "is paused", "Replayed 1 of 1"]);
    shop.command("dlq replay --key anna --yes").await.says(1, &["is paused", "--despite-pauses"]);
    assert_eq!(shop.handled_in(0), [1]);

    let replay = format!("/fleet/topics/{}/replay", shop.topic());
    a.post(&format!("{replay}?rate=2&key=carl")).await.did("has begun");
    until("a letter", || shop.handled.len() >= 2).await;
    shop.command("pause --yes").await.says(0, &[]);
    let view = a.sees("the replay to stop", |view| view["commands"][1]["answer"]["code"] == "refused").await;
    assert_eq!(view["commands"][1]["text"], "replay the letters with key carl");
    assert!(view["replays"][0]["note"].as_str().unwrap().contains("is paused") && shop.handled.len() < 101, "{view}");

    a.post(&format!("{replay}?despite_pauses=true")).await.did("has begun");
    until_eq("all letters", 102, || shop.handled.len()).await;
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn on_a_route_with_a_pattern_a_topics_name_means_its_own_letters() {
    let shop = Shop::new(1);
    let (eu, us) = (shop.fixture.another_topic("orders.eu", 1), shop.fixture.another_topic("orders.us", 1));
    [&eu, &us].into_iter().for_each(|topic| shop.fixture.write(topic, [(0, "anna", "bad")]));
    let fail = |_: Message, _: Context| async { Err(Failure::permanent("")) };
    let route = Route::each("orders", fail).matching(format!("^{}.*orders.*", shop.topic()));
    let a = Service::start(shop.app("a", route.dead_letter_queue(DeadLetterQueue::new(&shop.queue)))).await;
    a.sees("the letters", |view| items(&view["recent_dead_letters"]).len() == 2).await;
    let (all, own) = (a.scan("orders/dead-letters").await, a.scan(&format!("{eu}/dead-letters")).await);
    assert_eq!(json!([all["matching"], own["matching"], own["letters"][0]["message"]["topic"]]), json!([2, 1, eu]));
    assert_eq!(all["groups"][0]["pattern"], "(no error)");
    a.post(&format!("/fleet/topics/{us}/replay?requeue_failed=true")).await.did("has begun");
    assert_eq!(a.sees("the end", |view| view["replays"][0]["state"] == "done").await["replays"][0]["chosen"], 1);
    a.stop().await;
}
