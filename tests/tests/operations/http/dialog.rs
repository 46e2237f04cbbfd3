//! The page under an operator's hands: its rows, its dialog, and a phone's screen.

use karafka_core::prelude::*;
use karafka_tests::Gate;
use serde_json::json;

use super::browser::Browser;
use super::support::{Service, TOKEN, orders, shop};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn a_button_keeps_its_partition_and_its_focus_and_a_card_stays_under_the_mouse() {
    let (_broker, app) = shop(3);
    let service = Service::start(app.route(orders())).await;
    service.write(1, &[("anna", "later")]).await;
    service.reaches(1, "retrying").await;
    let mut page = Browser::open(&service.url("/"));
    page.evaluate("(window.skip = document.querySelector('.card [data-command=skip]')).focus()");
    service.write(0, &[("bert", "bad")]).await;
    page.wait_for_texts(".card h3", &["orders/0", "orders/1"]);
    let focused = "[document.activeElement === skip, skip.dataset.command, JSON.parse(skip.dataset.about).partition]";
    assert_eq!(page.evaluate(focused), json!([true, "skip", 1]));

    let place = "(({ x, y }) => ({ type: 'mouseMoved', x: x + 5, y: y + 5 }))(skip.getBoundingClientRect())";
    let before = page.evaluate(place);
    page.call("Input.dispatchMouseEvent", before.clone());
    service.command("orders/0/skip?offset=0").await;
    service.write(2, &[("carl", "bad")]).await;
    page.wait_for_texts(".card:not(.gone) h3", &["orders/1", "orders/2"]);
    assert_eq!((page.evaluate(place), page.texts(".gone h3")), (before, vec!["orders/0".to_owned()]));
    assert_eq!(page.evaluate("document.querySelector('.card.gone button').disabled"), true);
    page.call("Input.dispatchMouseEvent", json!({ "type": "mouseMoved", "x": 5, "y": 5 }));
    page.wait_for_texts(".card h3", &["orders/2", "orders/1"]);
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn what_is_mistyped_is_named_and_gets_the_focus_and_the_form_can_be_sent_again() {
    let (_broker, app) = shop(1);
    let service = Service::start(app.route(orders())).await;
    service.write(0, &[("anna", "good"); 13]).await;
    service.lists("the messages to be done", |it| it["committed"] == 13).await;
    let mut page = Browser::open(&service.url("/"));
    page.unlock(TOKEN);
    page.click("#partitions [data-command]");
    for (command, field, typed, says) in [
        ("skip", "field-offset", "", "enter the offset"),
        ("skip", "field-offset", "abc", r#"offset="abc": must be a number from 0"#),
        ("pause", "field-for", "15", "needs a unit, such as 90s or 15m; did you mean 15m?"),
        ("seek-time", "field-time", "2026-12-29 21:50", "its zone, as in 2026-12-29T21:50:00Z for UTC"),
        ("retry", "token", "open–sesame", "the character “–” (U+2013)"),
    ] {
        page.enter("#command", command);
        page.enter(&format!("#{field}"), typed);
        page.confirm(says);
        assert_eq!(page.focused(), field);
    }
    page.enter("#token", TOKEN);
    page.enter("#command", "seek-time");
    page.enter("#field-time", "1h ago");
    page.confirm("as the embedded one can't; seek to an offset");
    assert_eq!(page.focused(), "confirm");
    page.enter("#command", "seek-offset");
    page.enter("#field-offset", " 12 ");
    page.confirm("from offset 13 to 12, which repeats 1 message. It goes on working");
    assert_eq!(page.focused(), "close", "a second Enter must not confirm it");
    page.enter("#field-offset", "11");
    assert_eq!(page.text("#confirm"), "Show where it lands", "the plan was for another offset");

    page.enter("#command", "resume");
    page.confirm("Nothing to do: orders/0 is not paused");
    page.enter("#command", "pause");
    page.confirm("is paused until it is resumed");
    page.enter("#field-for", "2h");
    page.confirm("is paused until 20");
    page.wait_for_text(".card", "by somebody at the console, for ");
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn a_late_answer_is_not_shown_under_another_command() {
    let ((_broker, app), gate) = (shop(1), Gate::default());
    let route = Route::each_with("orders", gate.clone(), |gate: Gate, _, _| async move {
        gate.pass().await;
        Ok(())
    });
    let service = Service::start(app.route(route)).await;
    service.write(0, &[("anna", "slow")]).await;
    service.reaches(0, "working").await;
    let mut page = Browser::open(&service.url("/"));
    page.unlock(TOKEN);
    page.click("#partitions [data-command]");
    page.enter("#command", "skip");
    page.enter("#field-offset", "0");
    page.confirm("Waiting for the answer");
    page.enter("#command", "pause");
    gate.open();
    page.wait("performance.getEntriesByType('resource').some(({ name }) => name.includes('/skip?'))");
    page.wait("document.querySelector('#log').textContent.includes('is done already')");
    assert_eq!(page.texts("#outcome"), [""; 0]);
    page.close();
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run tests/run"]
async fn on_a_phone_the_error_and_its_remedy_are_on_the_first_screen_and_nothing_scrolls_sideways() {
    let (_broker, app) = shop(3);
    let service = Service::start(app.route(orders())).await;
    service.write(2, &[(&"a-long-key-".repeat(9), "bad")]).await;
    service.reaches(2, "stuck").await;
    service.command("orders/0/pause?reason=a-reason-without-any-spaces-that-is-wider-than-the-screen-of-a-phone").await;
    let mut page = Browser::open(&service.url("/"));
    page.resize(390, 664);
    page.unlock(TOKEN);
    let remedy = "document.querySelector('.card [data-key=\"What to do:\"]').getBoundingClientRect().bottom";
    assert!(page.evaluate(remedy).as_f64() < Some(664.0), "{}", page.evaluate(remedy));
    for tab in ["overview", "find", "dead-letters", "commands"] {
        page.click(&format!("#tabs [href='#{tab}']"));
        page.wait(&format!("document.querySelector('[data-tab={tab}]').checkVisibility()"));
        if tab == "find" {
            page.click("#search");
            page.wait_for_text("#found", "a-long-key-");
        }
        let wide = "[...document.querySelectorAll('html, div')].filter(it => it.scrollWidth > it.clientWidth + 1).map(it => it.id)";
        assert_eq!((page.evaluate(wide), page.evaluate("innerWidth")), (json!([]), json!(390)), "{tab}");
    }
    page.close();
    service.stop().await;
}
