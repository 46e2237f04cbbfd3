//! Who gets to read messages' keys and errors' texts.

use karafka_core::http::Http;
use serde_json::{Value, json};

use super::support::{Service, TOKEN, mount, orders, request_with, shop};

const KEY: &str = "anna@example.com";

async fn stuck(http: Http) -> (karafka_testing::EmbeddedBroker, Service) {
    let (broker, app) = shop(1);
    let service = Service::with(http, app.route(orders())).await;
    service.write(0, &[(KEY, "bad")]).await;
    service.reaches(0, "stuck").await;
    (broker, service)
}

/// Requires that no route shows the key or the error, and returns the status.
async fn hidden_everywhere(site: &str, headers: &[(&str, &str)]) -> Value {
    let reads = ["/", "/status", "/livez", "/readyz", "/metrics"].map(|path| ("GET", path));
    for (method, path) in reads.into_iter().chain([("POST", "/partitions/orders/0/dead-letter?offset=0")]) {
        let text = request_with(method, &format!("{site}{path}"), headers).await.text;
        assert!(!text.contains(KEY) && !text.contains("no customer"), "{path} with {headers:?}: {text}");
    }
    request_with("GET", &format!("{site}/status"), headers).await.json()
}

fn assert_shows_everything(status: &Value) {
    let blocker = &status["partitions"][0]["blocker"];
    assert_eq!(json!([blocker["key"], blocker["error"]]), json!([KEY, format!("no customer {KEY}")]));
    assert_eq!(json!([status["recent_errors"][0]["error"], status["hidden"]]), json!([blocker["error"], null]));
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_token_set_keys_and_errors_need_it_and_the_figures_do_not() {
    let (_broker, service) = stuck(Http::new().token(TOKEN)).await;
    let wrong = hidden_everywhere(&service.url(""), &[("Authorization", "Bearer a-guess")]).await;
    assert_eq!(wrong["hidden"], "wrong_token");
    let public = hidden_everywhere(&service.url(""), &[]).await;
    assert_eq!(public["hidden"], "token_missing");
    assert_shows_everything(&service.get("/status").await.json());
    service.stop().await;

    let (partition, error) = (&public["partitions"][0], &public["recent_errors"][0]);
    let blocker = &partition["blocker"];
    assert_eq!(json!([partition["topic"], partition["state"], partition["error"]]), json!(["orders", "stuck", null]));
    assert_eq!(json!([blocker["offset"], blocker["attempts"], blocker["key"]]), json!([0, 1, "(hidden)"]));
    assert_eq!(json!([error["topic"], error["count"], error["error"]]), json!(["orders", 1, "(hidden)"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_token_only_a_direct_request_to_loopback_reads_them() {
    let (_broker, service) = stuck(Http::new()).await;
    for host in ["127.0.0.1:8080", "localhost", "LOCALHOST:1", "[::1]:8080"] {
        assert_shows_everything(&request_with("GET", &service.url("/status"), &[("Host", host)]).await.json());
    }
    // A site whose name was pointed at 127.0.0.1, and what a reverse proxy passes on.
    for header in [
        ("Host", "shop.example"),
        ("Host", "localhost.example:8080"),
        ("Host", "127.0.0.1.example"),
        ("X-Forwarded-For", "192.0.2.1"),
        ("Forwarded", "for=192.0.2.1"),
    ] {
        assert_eq!(hidden_everywhere(&service.url(""), &[header]).await["hidden"], "no_token_set");
    }
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_router_cannot_know_who_reaches_it_so_it_always_needs_the_token() {
    let (_broker, service) = stuck(Http::new()).await;
    let site = async |http: Http| mount(http.router(service.running.handle())).await;
    hidden_everywhere(&site(Http::new()).await, &[]).await;
    hidden_everywhere(&site(Http::new().token(" ")).await, &[("Authorization", "Bearer ")]).await;
    let guarded = site(Http::new().token(TOKEN)).await;
    hidden_everywhere(&guarded, &[]).await;
    let authorization = format!("Bearer {TOKEN}");
    let status = request_with("GET", &format!("{guarded}/status"), &[("Authorization", &authorization)]).await;
    assert_shows_everything(&status.json());
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_without_the_token_gets_its_verdict_and_no_errors_text() {
    let (broker, app) = shop(1);
    broker.set_down().unwrap();
    let service = Service::start(app.route(orders())).await;
    let probe = async |path| request_with("GET", &service.url(path), &[]).await;
    assert!(service.get("/readyz").await.text.contains("shop/default: "));
    assert_eq!(probe("/status").await.json()["problems"], json!(["(hidden)"]));
    for (path, status) in [("/readyz", 503), ("/livez", 200), ("/status", 200)] {
        let answer = probe(path).await;
        assert_eq!(answer.status, status);
        assert!(!answer.text.contains("shop/default: ") && answer.text.contains("1 problem is hidden"), "{answer:?}");
    }

    broker.set_up().unwrap();
    service.answers("/readyz", 200).await;
    assert_eq!(probe("/readyz").await.json(), json!({ "live": true, "ready": true, "problems": [] }));
    service.running.handle().quiet();
    assert_eq!(probe("/readyz").await.json()["problems"], json!(["the app is quiet"]));
    service.stop().await;
}
