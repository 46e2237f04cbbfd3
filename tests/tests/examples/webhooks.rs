//! The `webhooks` example, against a receiver in this process.

use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use karafka_tests::{Fixture, Gate, Log, Writer, until, until_eq};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use crate::build;
use crate::process::{Server, consuming, refusal};

static WEBHOOKS: LazyLock<PathBuf> = LazyLock::new(|| build("webhooks"));

const TWO_SECONDS: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Call {
    tenant: String,
    event: usize,
    id: String,
    at: SystemTime,
}

#[derive(Clone, Default)]
struct Receiver {
    calls: Log<Call>,
    gate: Gate,
}

impl Receiver {
    fn calls_of(&self, tenant: &str) -> Vec<Call> {
        self.calls.pick(|call| (call.tenant == tenant).then(|| call.clone()))
    }

    fn events_of(&self, tenant: &str) -> Vec<usize> {
        self.calls_of(tenant).iter().map(|call| call.event).collect()
    }
}

/// A tenant's name says how it answers the first call with its event 1.
async fn receive(
    State(receiver): State<Receiver>,
    Path(tenant): Path<String>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let (event, at) = (body.parse().unwrap(), SystemTime::now());
    let is_the_one = event == 1 && !receiver.events_of(&tenant).contains(&1);
    let id = headers["idempotency-key"].to_str().unwrap().to_owned();
    receiver.calls.push(Call { tenant: tenant.clone(), event, id, at });
    let wait = |status: StatusCode, wait: &str| (status, [("retry-after", wait)]).into_response();
    match tenant.as_str() {
        _ if !is_the_one => StatusCode::NO_CONTENT.into_response(),
        "seconds" => wait(StatusCode::TOO_MANY_REQUESTS, "2"),
        // A date has no fractions, so this is over two seconds away.
        "date" => wait(StatusCode::SERVICE_UNAVAILABLE, &httpdate::fmt_http_date(at + Duration::from_secs(3))),
        "past" => wait(StatusCode::TOO_MANY_REQUESTS, "Sun, 06 Nov 1994 08:49:37 GMT"),
        "garbled" => wait(StatusCode::INTERNAL_SERVER_ERROR, "soon"),
        "away" => wait(StatusCode::TOO_MANY_REQUESTS, &u64::MAX.to_string()),
        "refusing" => StatusCode::BAD_REQUEST.into_response(),
        "moved" => (StatusCode::FOUND, [("location", "/hooks/elsewhere")]).into_response(),
        "slow" => {
            receiver.gate.pass().await;
            StatusCode::OK.into_response()
        }
        _ => StatusCode::OK.into_response(),
    }
}

struct Scene {
    fixture: Fixture,
    receiver: Receiver,
    tenants: NamedTempFile,
    /// It answers nobody, so a delivery that goes through it never arrives.
    proxy: TcpListener,
}

impl Scene {
    /// With `events` for each tenant, all in one partition and taking turns.
    async fn new(tenants: &[&str], events: usize) -> Self {
        let (fixture, receiver) = (Fixture::new(1), Receiver::default());
        fixture.another_topic("dlq", 1);
        for topic in ["deferred", "schedule"].map(|suffix| format!("{}.{suffix}", fixture.topic)) {
            fixture.kafka.create_topic_with(&topic, 1, &[("cleanup.policy", "compact")]).unwrap();
        }
        let turns = (0..events).flat_map(|event| tenants.iter().map(move |tenant| (0, tenant, event.to_string())));
        fixture.write(&fixture.topic, turns);

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let site = Router::new().route("/hooks/{tenant}", post(receive)).with_state(receiver.clone());
        tokio::spawn(axum::serve(listener, site).into_future());
        let urls = tenants.iter().map(|tenant| (*tenant, format!("http://{address}/hooks/{tenant}")));
        let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { fixture, receiver, tenants: file_of(&urls.collect()), proxy }
    }

    fn start(&self) -> Server {
        let mut command = consuming(&WEBHOOKS, &self.fixture);
        command.arg("--config").arg(self.tenants.path()).env("KARAFKA_ROUTES_ALL_TIMEOUT", "none");
        let proxy = format!("http://{}", self.proxy.local_addr().unwrap());
        Server::start(command.env("HTTP_PROXY", proxy).env_remove("NO_PROXY").env_remove("no_proxy"))
    }

    fn dead_letters(&self) -> i64 {
        self.fixture.kafka.end_offset(&format!("{}.dlq", self.fixture.topic), 0).unwrap()
    }
}

fn file_of(tenants: &Value) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    tenants
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, url)| writeln!(file, "webhooks.tenants.'{name}' = {url}").unwrap());
    file
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn it_waits_as_retry_after_says_retries_errors_and_dead_letters_refusals() {
    let scene = Scene::new(&["seconds", "date", "past", "garbled", "refusing", "moved"], 3).await;
    scene.fixture.write(&scene.fixture.topic, [(0, "stranger", "0")]);
    let mut sender = scene.start();
    scene.fixture.caught_up().await;
    assert_eq!(sender.terminate().await, Some(0));

    for tenant in ["seconds", "date", "past", "garbled"] {
        assert_eq!(scene.receiver.events_of(tenant), [0, 1, 1, 2], "{tenant}");
    }
    // No load can make a wait shorter, and the backoff alone would be 50 ms.
    for (tenant, wait) in [("seconds", TWO_SECONDS), ("date", TWO_SECONDS), ("past", Duration::from_secs(1))] {
        let calls = scene.receiver.calls_of(tenant);
        assert!(calls[2].at >= calls[1].at + wait, "{tenant}");
    }
    for tenant in ["refusing", "moved"] {
        assert_eq!(scene.receiver.events_of(tenant), [0, 1, 2], "{tenant}");
    }
    assert!(sender.has_logged("302 Found"));
    assert_eq!(scene.dead_letters(), 3);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_slow_tenant_holds_up_no_other_and_loses_nothing_to_a_kill() {
    let all: Vec<_> = (0..50).collect();
    let scene = Scene::new(&["slow", "away", "ann", "bob"], all.len()).await;
    let first = scene.start();
    for tenant in ["ann", "bob"] {
        until_eq("a quick tenant's events", all.clone(), || scene.receiver.events_of(tenant)).await;
    }
    until("the slow call", || scene.receiver.gate.waiting() == 1).await;
    until_eq("the call that is told to wait", vec![0, 1], || scene.receiver.events_of("away")).await;
    until_eq("the commit, at the slow call", Some(4), || scene.fixture.committed(0)).await;
    assert_eq!(scene.receiver.events_of("slow"), [0, 1]);
    let deferred = || scene.fixture.kafka.end_offset(&format!("{}.deferred", scene.fixture.topic), 0).unwrap();
    until_eq("the waiting tenant's deferred events", 49, deferred).await;
    first.kill();

    let _second = scene.start();
    scene.fixture.caught_up().await;
    assert_eq!(scene.receiver.events_of("slow"), [&[0, 1], &all[1..]].concat());
    assert_eq!(scene.receiver.events_of("away"), [0, 1], "its wait has outlasted the kill");
    let ids: Vec<_> = scene.receiver.calls_of("slow").into_iter().map(|call| call.id).collect();
    assert_eq!(ids[..4], [0, 4, 4, 8].map(|offset| format!("{}/0/{offset}", scene.fixture.topic)));
    assert_eq!(scene.dead_letters(), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_receiver_that_hangs_up_is_given_up_on_and_the_token_in_its_url_stays_out_of_the_log() {
    let mut scene = Scene::new(&["ann"], 1).await;
    let rude = TcpListener::bind("127.0.0.1:0").await.unwrap();
    scene.tenants = file_of(&json!({"ann": format!("http://{}/hooks?token=secret", rude.local_addr().unwrap())}));
    tokio::spawn(async move { while rude.accept().await.is_ok() {} });
    let sender = scene.start();
    scene.fixture.caught_up().await;
    assert_eq!(scene.dead_letters(), 1);
    sender.logs("error sending request").await;
    assert!(!sender.has_logged("secret"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_event_with_a_date_is_delivered_then_and_holds_up_no_other() {
    let scene = Scene::new(&["ann"], 0).await;
    let _sender = scene.start();
    scene.fixture.caught_up().await;
    let (writer, date) = (
        Writer::new(&scene.fixture.kafka.brokers(), &[]),
        httpdate::fmt_http_date(SystemTime::now() + 2 * TWO_SECONDS),
    );
    let event = |number: &'static str| BaseRecord::to(&scene.fixture.topic).key(&b"ann"[..]).payload(number.as_bytes());
    writer.send(event("0").headers(OwnedHeaders::new().insert(Header { key: "deliver-at", value: Some(&date) })));
    writer.send(event("2"));
    writer.flush();
    until_eq("the events", vec![2, 0], || scene.receiver.events_of("ann")).await;
    let call = &scene.receiver.calls_of("ann")[1];
    assert!(call.at >= httpdate::parse_http_date(&date).unwrap() && call.id.ends_with("/0/0"));
}

#[test]
fn a_tenant_without_a_proper_url_is_named() {
    let said = refusal(&WEBHOOKS, &[("topic", "events"), ("tenants.ann", "ftp://127.0.0.1/secret")]);
    assert!(said.contains(r#"the tenant "ann" needs an http or https URL"#) && !said.contains("secret"), "{said}");
}
