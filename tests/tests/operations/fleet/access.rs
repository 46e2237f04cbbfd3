//! What each token allows, and what is left without one.

use karafka_core::http::Http;
use serde_json::json;

use super::Shop;
use crate::http::browser::Browser;
use crate::http::support::{Service, TOKEN, free_port, request};

const READER: &str = "just-looking";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Chromium; run tests/run"]
async fn keys_texts_and_messages_need_a_token_and_the_read_only_one_gives_no_command() {
    let (shop, http) = (Shop::new(1), Http::new().token(TOKEN).read_token(READER));
    shop.write(0, &[("secret-key", "bad secret"), ("secret-key", "later secret")]);
    let (a, topic) = (Service::with(http, shop.app("a", shop.route())).await, shop.topic());
    a.reaches(0, "retrying").await;
    a.post(&format!("/fleet/topics/{topic}/pause?key=secret-other&reason=secret&by=secret")).await.did("1 of 1");
    a.post(&format!("/fleet/topics/{topic}/limit?concurrency=4&reason=secret&by=secret")).await.did("1 of 1");
    a.post(&format!("/fleet/topics/{topic}/replay?reason=secret")).await.did("has begun");
    a.sees("the replay to fail", |view| view["replays"][0]["note"].as_str().is_some_and(|it| it.contains("secret")))
        .await;

    let (reader, site) = (Some(format!("Bearer {READER}")), a.url(""));
    let send = async |method, path: &str, token: Option<&str>| request(method, &format!("{site}{path}"), token).await;
    let public = send("GET", "/fleet", None).await;
    assert!(!public.text.contains("secret"), "{}", public.text);
    let view = public.json();
    let figures = json!([
        view["trouble"][0]["blocker"]["offset"],
        view["routes"][0]["limits"]["concurrency"],
        view["pauses"][0]["key"]
    ]);
    assert_eq!(figures, json!([1, 4, "(hidden)"]));
    for (token, matching) in [(None, 0), (reader.as_deref(), 1)] {
        assert_eq!(send("GET", "/fleet?filter=secret", token).await.json()["matching"], matching);
    }
    for path in ["messages", "dead-letters"].map(|name| format!("/fleet/topics/{topic}/{name}")) {
        send("GET", &path, None).await.assert_refusal(401, "unauthorized", "send the token");
        assert!(send("GET", &path, reader.as_deref()).await.text.contains("bad secret"));
    }
    let of_topic = ["pause", "resume", "limit", "replay"].map(|name| format!("/fleet/topics/{topic}/{name}"));
    for path in of_topic.into_iter().chain([format!("/partitions/{topic}/0/retry"), "/fleet/replays/1/stop".into()]) {
        send("POST", &path, reader.as_deref()).await.assert_refusal(403, "read_only", "may only read");
        send("POST", &path, None).await.assert_refusal(401, "unauthorized", "send the token");
    }

    let mut page = Browser::open(&a.url("/"));
    page.unlock(READER);
    assert!(page.text(".card").contains("later secret") && page.text("#footer").contains("may only read"));
    assert_eq!(page.texts("[data-command]"), [""; 0]);
    page.close();

    let bare = Http::new().address(free_port()).serve(a.running.handle()).await.unwrap();
    let search = request("GET", &format!("http://{}/fleet/topics/{topic}/messages", bare.address()), None).await;
    search.assert_refusal(403, "no_token_set", "only with a token");
    let same = Http::new().address(free_port()).token(TOKEN).read_token(TOKEN).serve(a.running.handle()).await;
    assert!(same.unwrap_err().to_string().contains("is the one for commands"));
    a.stop().await;
}
