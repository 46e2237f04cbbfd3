//! A registry that fails is an outage, and one that works is asked once.

use std::time::Duration;

use futures_util::future::join_all;
use karafka_core::FailureKind::{Permanent, Unavailable};
use karafka_core::prelude::*;
use karafka_core::schema::{Schema, SchemaRegistry};
use karafka_pro::prelude::*;
use karafka_testing::{Harness, TestRegistry};
use tower::timeout::TimeoutLayer;

use super::{PROTO, SUBJECT, TOPIC, assert_fails, framed, line, received, with_schema};

const SECOND: Duration = Duration::from_secs(1);

async fn numbers() -> (TestRegistry, SchemaRegistry) {
    with_schema(&Schema::avro(r#""long""#)).await
}

fn decoding(client: SchemaRegistry) -> Route {
    let route = Route::each_with(TOPIC, client, async |client: SchemaRegistry, message: Message, _| {
        client.decode::<i64>(&message).await.map(drop)
    });
    route.dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(0))
}

fn orders(count: usize) -> Vec<Record> {
    vec![Record::to(TOPIC).content_of(&framed(&[2])); count]
}

#[tokio::test]
async fn no_answer_but_a_missing_schema_dead_letters_a_message_or_is_kept() {
    for status in [301, 400, 401, 403, 404, 408, 422, 429, 500, 503] {
        let (registry, client) = numbers().await;
        let harness = Harness::new(decoding(client).parallel_keys(ParallelKeys::unordered())).await;
        registry.fail_with(status);
        harness.send_all(orders(200)).await;
        harness.advance(300 * SECOND).await;
        assert!(harness.outages()[0].error.contains(&format!("answered {status} to GET /schemas/ids/1")));
        assert!(registry.requests().len() < 600, "{} requests", registry.requests().len());
        registry.heal();
        harness.advance(60 * SECOND).await;
        harness.assert_committed(0, 200);
        harness.assert_dead_lettered(0, []);
    }
}

#[tokio::test]
async fn a_timeout_that_ends_a_wait_for_the_registry_spends_no_attempt() {
    for limit in [|route: Route| route.timeout(SECOND), |route: Route| route.layer(TimeoutLayer::new(SECOND))] {
        let (registry, client) = numbers().await;
        let harness = Harness::new(limit(decoding(client))).await;
        registry.delay(8 * SECOND);
        harness.send_all(orders(3)).await;
        harness.advance(60 * SECOND).await;
        harness.assert_committed(0, 3);
        harness.assert_dead_lettered(0, []);
    }
}

#[tokio::test(start_paused = true)]
async fn one_request_serves_all_who_wait_and_a_hit_waits_for_nothing() {
    let ((registry, client), message) = (numbers().await, framed(&[2]));
    let asked = || registry.requests().iter().filter(|request| request.starts_with("GET /schemas")).count();
    let all = || join_all((0..500).map(|_| client.decode::<i64>(&message)));
    registry.delay(SECOND);
    registry.fail_with(500);
    all().await.into_iter().for_each(|result| assert_fails(result, Unavailable, "answered 500"));
    assert_eq!(asked(), 1);
    registry.heal();
    registry.delay(SECOND);
    assert!(all().await.into_iter().all(|result| result.unwrap() == 1));
    registry.fail_with(500);
    assert_eq!(
        (futures_util::FutureExt::now_or_never(client.decode::<i64>(&message)).unwrap().unwrap(), asked()),
        (1, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn an_unknown_id_is_asked_for_briefly_in_case_it_is_new_and_then_remembered() {
    let (registry, message) = (TestRegistry::new(), framed(&[2]));
    let (late, early) = (registry.client().build().unwrap(), registry.client().build().unwrap());
    for _ in 0..50 {
        assert_fails(early.decode::<i64>(&message).await, Permanent, "no such schema");
    }
    assert_eq!(registry.requests().len(), 3);
    let register = async {
        tokio::time::sleep(SECOND / 4).await;
        early.register("numbers", &Schema::avro(r#""long""#)).await.unwrap();
    };
    assert_eq!(tokio::join!(late.decode::<i64>(&message), register).0.unwrap(), 1);
}

#[tokio::test]
async fn the_cache_forgets_beyond_its_size() {
    let registry = TestRegistry::new();
    let client = registry.client().cache_size(40 << 10).build().unwrap();
    let mut messages = Vec::new();
    for size in 0..300 {
        let schema = Schema::avro(format!(r#"{{"type": "fixed", "name": "Hash", "size": {size}}}"#));
        let id = client.register("hashes", &schema).await.unwrap();
        messages.push(received(&Record::to(TOPIC).payload([&[0], &id.to_be_bytes()[..], &vec![0; size]].concat())));
        client.decode::<serde_json::Value>(&messages[size]).await.unwrap();
    }
    registry.fail_with(503);
    let kept = join_all(messages.iter().map(|message| client.decode::<serde_json::Value>(message)))
        .await
        .iter()
        .filter(|it| it.is_ok())
        .count();
    // The cache evicts in batches.
    assert!((10..100).contains(&kept), "{kept} are kept");
}

#[tokio::test]
async fn a_blocking_handler_can_decode() {
    let (_, client) = numbers().await;
    let decode = move |message, _| tokio::runtime::Handle::current().block_on(client.decode::<i64>(&message)).map(drop);
    let harness = Harness::new(Route::each_blocking(TOPIC, decode)).await;
    harness.send_all(orders(2)).await;
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn over_http_a_dead_server_is_passed_over_and_a_wrong_url_is_an_outage() {
    let ((registry, _), (silent, message)) =
        (numbers().await, (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), framed(&[2])));
    let (site, silent) = (registry.serve().unwrap(), format!("http://ann:secret@{}", silent.local_addr().unwrap()));
    let client = |urls: String, limit| SchemaRegistry::builder(urls).timeout(limit).build().unwrap();
    let failure = client(silent.clone(), SECOND / 10).decode::<i64>(&message).await.unwrap_err();
    assert!(failure.kind() == Unavailable && !failure.to_string().contains("secret"), "{failure:?}");
    assert_fails(
        client(format!("{}/wrong", site.url()), 60 * SECOND).decode::<i64>(&message).await,
        Unavailable,
        "check its URL",
    );

    let broken = TestRegistry::new();
    let broken_site = broken.serve().unwrap();
    // At first it is only behind.
    for status in [None, Some(502), Some(404), Some(403)] {
        status.into_iter().for_each(|status| broken.fail_with(status));
        assert_eq!(
            client(format!("{}, {}/", broken_site.url(), site.url()), 60 * SECOND)
                .decode::<i64>(&message)
                .await
                .unwrap(),
            1
        );
    }
}

#[tokio::test]
async fn a_subject_whose_schema_fits_no_value_is_an_outage_until_it_gets_another() {
    let (_, client) = numbers().await;
    assert_fails(client.encode_protobuf(Record::to(TOPIC), &line()).await, Unavailable, "expects Protobuf");
    client.register(SUBJECT, &Schema::protobuf(PROTO)).await.unwrap();
    assert!(client.encode_protobuf(Record::to(TOPIC), &line()).await.is_ok());
    assert_fails(client.encode(Record::to(TOPIC), &1).await, Unavailable, "encode_protobuf");
}

#[tokio::test]
async fn a_schema_that_was_missing_is_asked_for_again() {
    let (client, message) = (TestRegistry::new().client().build().unwrap(), framed(&[2]));
    assert_fails(client.decode::<i64>(&message).await, Permanent, "no such schema");
    client.register(SUBJECT, &Schema::avro(r#""long""#)).await.unwrap();
    assert_eq!(
        karafka_tests::eventually("the refusal's end", async || client.decode::<i64>(&message).await.ok()).await,
        1
    );
}
