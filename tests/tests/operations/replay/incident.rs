//! From a stuck partition to a replayed message, as an operator would go.

use karafka_core::http::Http;
use karafka_tests::eventually;
use serde_json::json;

use super::*;

fn described(message: &Message) -> String {
    let headers: Vec<_> = message.headers().collect();
    format!("{message:?} {:?} {:?} {:?} {headers:?}", message.timestamp(), message.key(), message.payload())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stuck_message_is_found_through_the_status_dead_lettered_and_replayed() {
    let office = Office::new();
    let (fixture, invoices) = (&office.fixture, office.fixture.another_topic("invoices", 1));
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for (key, currency) in [("ann", "EUR"), ("bob", "XAU"), ("cy", "EUR")] {
        let headers = OwnedHeaders::new().insert(Header { key: "shop", value: Some("north") });
        writer.send(BaseRecord::to(office.topic()).key(key.as_bytes()).payload(currency.as_bytes()).headers(headers));
    }
    writer.flush();
    let seen = Log::default();
    let charging = |known: &'static [&str]| {
        Route::each_with(
            office.topic(),
            (seen.clone(), invoices.clone()),
            move |(seen, invoices), message: Message, ctx: Context| async move {
                seen.push((message.offset().get(), ctx.is_replay(), described(&message)));
                if !known.contains(&message.text()?) {
                    return Err("unknown currency".into());
                }
                ctx.producer().send(Record::to(invoices).content_of(&message)).await?;
                Ok(())
            },
        )
    };
    let broken = charging(&["EUR"]).dead_letter_queue(DeadLetterQueue::new(&office.queue));
    let running = fixture.app().route(broken).build().unwrap().start().await.unwrap();
    let http = Http::new().address(([127, 0, 0, 1], 0).into()).token("operator-token");
    let server = http.serve(running.handle()).await.unwrap();
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();

    let stuck = eventually("a blocker in the status", async || {
        let request = agent.get(format!("http://{}/status", server.address()));
        let mut response = request.header("Authorization", "Bearer operator-token").call().unwrap();
        let status: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
        status["partitions"].as_array()?.iter().find(|partition| partition["blocker"]["error"].is_string()).cloned()
    })
    .await;
    let (topic, partition, blocker) = (stuck["topic"].as_str().unwrap(), &stuck["partition"], &stuck["blocker"]);
    assert_eq!(
        (&blocker["offset"], &blocker["key"], &blocker["error"]),
        (&json!(1), &json!("bob"), &json!("unknown currency"))
    );
    let url =
        format!("http://{}/partitions/{topic}/{partition}/dead-letter?offset={}", server.address(), blocker["offset"]);
    agent.post(url).header("Authorization", "Bearer operator-token").send_empty().unwrap();
    fixture.caught_up().await;
    assert_eq!(fixture.kafka.end_offset(&invoices, 0).unwrap(), 2);

    let mended = charging(&["EUR", "XAU"]);
    let listed = office.dlq(&mended, "list").await.exits(0, &[&format!("{topic}/0@1"), "bob", "unknown currency"]);
    assert!(!listed.stdout.contains("XAU"), "{listed:?}");
    office.dlq(&mended, "replay").await.exits(4, &["TO REPLAY", "--yes"]);
    let replays = || seen.pick(|(_, is_replay, message)| is_replay.then(|| message.clone()));
    assert_eq!(replays(), [""; 0]);

    office.dlq(&mended, "replay --yes").await.exits(0, &["Replayed 1 of 1 letter."]);
    let first = seen.pick(|(offset, is_replay, message)| (*offset == 1 && !is_replay).then(|| message.clone()));
    assert_eq!(replays(), first[..1]);
    office.dlq(&mended, "replay --yes").await.exits(0, &["Replayed 0 of 0 letters."]);
    assert_eq!(office.dlq(&mended, "list --json").await.letters()[0]["replayed"], true);
    let ends = [topic, &invoices, &office.queue].map(|topic| fixture.kafka.end_offset(topic, 0).unwrap());
    assert_eq!((replays().len(), ends, fixture.committed(0)), (1, [3, 3, 1], Some(3)));
    running.stop().await.unwrap();
}
