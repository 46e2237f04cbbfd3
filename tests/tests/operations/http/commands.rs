//! An operator's commands, and who may give them.

use std::time::{Duration, SystemTime};

use karafka_core::http::Http;
use karafka_core::prelude::*;
use karafka_tests::{Fixture, Log, until_eq};
use serde_json::json;

use super::support::{HOUR, Service, TOKEN, free_port, mount, orders, request, shop};

async fn done(service: &Service, rest: &str) -> String {
    let answer = service.command(rest).await;
    assert_eq!(answer.status, 200, "{rest}: {answer:?}");
    answer.json()["done"].as_str().unwrap().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_holds_a_partition_until_a_resume_or_its_time() {
    let (_broker, app) = shop(2);
    let service = Service::start(app.route(orders())).await;
    service.reaches(0, "idle").await;

    let answer = service.command("orders/0/pause").await;
    let body = answer.json();
    assert_eq!(
        json!([answer.status, body["topic"], body["partition"], body["done"]]),
        json!([200, "orders", 0, "pause"])
    );
    for partition in 0..2 {
        service.write(partition, &[("anna", "good")]).await;
    }
    service.lists("the other partition to go on", |at| at["partition"] == 1 && at["committed"] == 1).await;
    assert_eq!(service.reaches(0, "paused").await["done_until"], 0);
    done(&service, "orders/0/resume").await;
    service.lists("the partition to go on", |at| at["partition"] == 0 && at["committed"] == 1).await;

    assert_eq!(done(&service, "orders/0/pause?for=90m").await, "pause for 1h 30m");
    service.reaches(0, "paused").await;
    done(&service, "orders/0/pause?for=20ms").await;
    service.reaches(0, "idle").await;
    done(&service, "orders/0/pause?for=500000000000y").await;
    service.reaches(0, "paused").await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn failing_messages_are_retried_skipped_and_dead_lettered_by_offset() {
    let fixture = Fixture::new(1);
    let (topic, letters) = (&fixture.topic, fixture.another_topic("dlq", 1));
    fixture.fill(0, 6);
    let route = Route::each(topic, |message: Message, _| async move {
        if matches!(message.offset().get(), 1 | 3) { Err("the database is away".into()) } else { Ok(()) }
    });
    let route = route.backoff(Backoff::fixed(HOUR)).dead_letter_queue(DeadLetterQueue::new(&letters));
    let service = Service::start(fixture.app().route(route)).await;
    let letters_sent = || fixture.kafka.end_offset(&letters, 0).unwrap();
    let failing = service.reaches(0, "retrying").await;
    assert_eq!(json!([failing["blocker"]["attempts"], failing["dead_letter_queue"]]), json!([1, letters]));

    done(&service, &format!("{topic}/0/retry")).await;
    service.lists("a second attempt", |at| at["blocker"]["attempts"] == 2).await;

    service.command(&format!("{topic}/0/skip?offset=0")).await.assert_refusal(409, "refused", "is done already");
    service.command(&format!("{topic}/0/skip?offset=60")).await.assert_refusal(409, "refused", "has not been fetched");
    assert_eq!(done(&service, &format!("{topic}/0/skip?offset=1")).await, "skip offset 1");
    service.lists("the next failure", |at| at["blocker"]["offset"] == 3).await;
    assert_eq!(letters_sent(), 0);

    done(&service, &format!("{topic}/0/dead-letter?offset=3")).await;
    assert_eq!(letters_sent(), 1);
    fixture.caught_up().await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_seek_goes_to_an_offset_the_start_the_end_or_a_time() {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let topic = &format!("{}.kept", fixture.topic);
    // The broker mustn't take messages of a fixed date for expired.
    fixture.kafka.create_topic_with(topic, 1, &[("retention.ms", "-1")]).unwrap();
    let route = Route::each_with(topic, seen.clone(), |seen: Log<i64>, message: Message, _| async move {
        seen.push(message.offset().get());
        Ok(())
    });
    let service = Service::start(fixture.app().route(route)).await;
    for hour in 0..4 {
        let stamp = SystemTime::UNIX_EPOCH + Duration::from_secs(1_577_836_800) + HOUR * hour; // 2020 begins
        service.running.handle().producer().send(Record::to(topic).payload("").timestamp(stamp)).await.unwrap();
    }
    let committed = || fixture.kafka.committed(&fixture.group, topic, 0).unwrap();
    until_eq("the first reading", Some(4), committed).await;

    let mut expected = vec![0, 1, 2, 3];
    for (query, from) in [
        ("offset=3", 3),
        ("to=start", 0),
        ("time=2020-01-01T01:30:00Z", 2),
        ("time=2020-01-01T03:00:00%2B02:00", 1),
        ("time=2020-01-01T05:00:00+02:00", 3),
    ] {
        done(&service, &format!("{topic}/0/seek?{query}")).await;
        expected.extend(from..4);
        until_eq(query, expected.clone(), || seen.all()).await;
    }
    let beyond = service.command(&format!("{topic}/0/seek?offset=5")).await;
    beyond.assert_refusal(409, "out_of_range", "the log runs from 0 to 4");

    done(&service, &format!("{topic}/0/pause")).await;
    fixture.write(topic, [(0, "key", "passed over")]);
    done(&service, &format!("{topic}/0/seek?to=end")).await;
    until_eq("the commit", Some(5), committed).await;
    service.stop().await;
    assert_eq!(seen.all(), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_goes_to_the_named_group_and_only_to_an_owner() {
    let (_broker, app) = shop(1);
    let service = Service::start(app.route(orders()).route(orders().consumer_group("audit trail"))).await;
    for group in ["shop", "audit trail"] {
        service.lists(group, |at| at["consumer_group"] == group && at["state"] == "idle").await;
    }
    service.command("orders/0/pause").await.assert_refusal(409, "refused", "name one");
    for elsewhere in ["orders/1/pause?consumer_group=shop", "invoices/0/pause", "orders/0/pause?consumer_group=other"] {
        service.command(elsewhere).await.assert_refusal(404, "not_owner", "this process does not own");
    }
    let no_queue = service.command("orders/0/dead-letter?offset=0&consumer_group=shop").await;
    no_queue.assert_refusal(409, "refused", "no dead letter queue");

    done(&service, "orders/0/pause?consumer_group=audit%20trail").await;
    assert_eq!(service.reaches(0, "paused").await["consumer_group"], "audit trail");
    assert_eq!(service.reaches(0, "idle").await["consumer_group"], "shop");
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_is_refused_with_its_cause() {
    let (_broker, app) = shop(1);
    let service = Service::start(app.route(orders())).await;
    service.reaches(0, "idle").await;
    for (rest, says) in [
        ("orders/first/pause", "partitions are numbered from 0"),
        ("orders/-1/pause", "partitions are numbered from 0"),
        ("orders/4294967296/pause", "partitions are numbered from 0"),
        ("or%0Aders/0/pause", "topic name \"or\\nders\""),
        ("%FF/0/pause", "UTF-8"),
        ("orders/0/pause?duration=5m", "no parameter \"duration\"; it takes for, consumer_group"),
        ("orders/0/pause?for=5", "such as 90s"),
        ("orders/0/pause?for=0s", "such as 90s"),
        ("orders/0/pause?for=99999999999999999999y", "such as 90s"),
        ("orders/0/pause?for=", "for has no value"),
        ("orders/0/pause?consumer_group", "group has no value"),
        ("orders/0/resume?for=5m", "no parameter \"for\""),
        ("orders/0/retry?offset=1", "no parameter \"offset\""),
        ("orders/0/skip", "?offset=42"),
        ("orders/0/skip?offset=1&offset=2", "offset is given twice"),
        ("orders/0/dead-letter?offset=1,000", "a number from 0"),
        ("orders/0/seek?offset=-1", "a number from 0"),
        ("orders/0/seek", "exactly one of"),
        ("orders/0/seek?offset=0&to=end", "exactly one of"),
        ("orders/0/seek?to=middle", "start or end"),
        ("orders/0/seek?time=2026-03-01T02:30:00", "its zone"),
        ("orders/0/seek?time=1969-12-31T00:00:00Z", "begin in 1970"),
    ] {
        service.command(rest).await.assert_refusal(400, "bad_request", says);
    }
    service.command("orders/0/halt").await.assert_refusal(404, "unknown_command", "use pause, resume");
    let fetched = request("GET", &service.url("/partitions/orders/0/pause"), Some(&format!("Bearer {TOKEN}"))).await;
    fetched.assert_refusal(405, "wrong_method", "POST");
    assert_eq!(service.get("/status").await.json()["partitions"][0]["state"], "idle");
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_need_the_token_as_a_bearer_header() {
    let (_broker, app) = shop(1);
    let http = Http::new().token(format!("{TOKEN}\r\n"));
    assert!(!format!("{http:?}").contains(TOKEN));
    let service = Service::with(http, app.route(orders())).await;
    service.reaches(0, "idle").await;

    let pause = service.url("/partitions/orders/0/pause");
    for (authorization, says) in [
        (None, "send the token"),
        (Some("Bearer"), "send the token"),
        (Some("open-sesame"), "send the token"),
        (Some("Basic open-sesame"), "send the token"),
        (Some("Bearer open-sesam"), "is wrong"),
        (Some("Bearer open-sesamE"), "is wrong"),
        (Some("Bearer open-sesameopen-sesame"), "is wrong"),
    ] {
        let answer = request("POST", &pause, authorization).await;
        answer.assert_refusal(401, "unauthorized", says);
        assert_eq!(answer.headers["www-authenticate"], "Bearer");
    }
    request("POST", &format!("{pause}?token={TOKEN}"), None).await.assert_refusal(401, "unauthorized", "send");
    assert_eq!(service.get("/status").await.json()["partitions"][0]["state"], "idle");
    for path in ["/", "/status", "/metrics"] {
        assert!(!service.get(path).await.text.contains(TOKEN));
    }

    assert_eq!(request("POST", &pause, Some("bearer open-sesame")).await.status, 200);
    service.reaches(0, "paused").await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_usable_token_commands_are_off() {
    let (_broker, app) = shop(1);
    let service = Service::with(Http::new(), app.route(orders())).await;
    service.command("orders/0/pause").await.assert_refusal(403, "commands_off", "no token is set");
    assert_eq!(service.get("/status").await.json()["commands"], false);

    for (token, flaw) in [("", "is blank"), (" \t\n", "is blank"), ("sésame", "printable ASCII")] {
        let http = Http::new().address(free_port()).token(token);
        let error = http.clone().serve(service.running.handle()).await.unwrap_err().to_string();
        assert!(error.contains(flaw) && !error.contains("sésame"), "{error}");

        let site = mount(http.router(service.running.handle())).await;
        let answer = request("POST", &format!("{site}/partitions/orders/0/pause"), Some("Bearer ")).await;
        answer.assert_refusal(403, "commands_off", flaw);
    }
    service.stop().await;
}
