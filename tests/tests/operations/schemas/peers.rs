//! Python's `confluent-kafka` reads what we write and writes what we read, through real Kafka.

use std::net::TcpListener;
use std::process::Command;

use karafka_core::FailureKind::{Permanent, Unavailable};
use karafka_core::Producer;
use karafka_core::prelude::*;
use karafka_core::schema::{Framing, Schema, SchemaRegistry};
use karafka_testing::TestRegistry;
use karafka_tests::{Fixture, Log, PEERS, Peer, eventually, fetch, output_of, until};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Line, PROTO, assert_fails, avro, line, received, record};

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Money {
    amount: String,
    currency: String,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Order {
    id: String,
    placed: i64,
    total: Money,
    note: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Refund {
    total: Money,
}

fn money() -> Money {
    Money { amount: "12.50".into(), currency: "EUR".into() }
}

fn order() -> Order {
    Order {
        id: "67e55044-10b1-426f-9247-bb680e5fe0c8".into(),
        placed: 1_798_187_278_760,
        total: money(),
        note: Some("für Ada".into()),
    }
}

/// The texts of Avro's `shop.Money` and `Order`, and of the same in JSON Schema for a `Refund`.
fn texts() -> [Value; 4] {
    let none = Value::Null;
    let amount = json!({ "type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2 });
    let currency = json!({ "type": "enum", "name": "Currency", "symbols": ["USD", "EUR"] });
    let order = [
        ("id", json!({ "type": "string", "logicalType": "uuid" }), none.clone()),
        ("placed", json!({ "type": "long", "logicalType": "timestamp-millis" }), none.clone()),
        ("total", json!("shop.Money"), none.clone()),
        ("note", json!(["null", "string"]), json!({ "default": null })),
    ];
    let draft = "http://json-schema.org/draft-07/schema#";
    [
        record("shop.Money", &[("amount", amount, none.clone()), ("currency", currency, none)]),
        record("shop.Order", &order),
        json!({ "$schema": draft, "type": "object", "required": ["amount", "currency"] }),
        json!({ "$schema": draft, "title": "Refund", "type": "object", "properties": { "total": { "$ref": "money.json" } } }),
    ]
}

/// Each of the topics `avro`, `json` and `protobuf` that is among `formats` gets a record of ours in each framing, and
/// then one of Python's.
async fn exchange(url: &str, formats: &[&str], framings: &[Framing]) {
    let (fixture, [money_avro, order_avro, money_json, refund_json]) = (Fixture::new(1), texts());
    let topics = Vec::from_iter(formats.iter().map(|format| fixture.another_topic(format, 1)));
    let refund = Schema::json(refund_json.to_string()).reference("money.json", Schema::json(money_json.to_string()));
    let writer = SchemaRegistry::builder(url)
        .register_schemas(true)
        .schema::<Refund>(refund)
        .schema::<Line>(Schema::protobuf(PROTO));
    let writer = writer
        .schema::<Order>(avro(&order_avro).reference("shop.Money", avro(&money_avro)))
        .schema::<i64>(Schema::avro(r#""long""#));
    let producer = Producer::builder().brokers(fixture.kafka.brokers()).build().unwrap();
    for (framing, topic) in framings.iter().flat_map(|framing| topics.iter().map(move |topic| (*framing, topic))) {
        let writer = writer.clone().framing(framing).build().unwrap();
        let record = writer.encode_key(Record::to(topic), &(1_i64 << 40)).await.unwrap();
        let record = match topic.rsplit('.').next() {
            Some("avro") => writer.encode(record, &order()).await,
            Some("json") => writer.encode(record, &Refund { total: money() }).await,
            _ => writer.encode_protobuf(record, &line()).await,
        };
        producer.send(record.unwrap()).await.unwrap();
    }

    let job = json!({ "brokers": fixture.kafka.brokers(), "registry": url, "topics": topics, "framings": framings.len(), "schemas": texts() });
    let read = output_of(
        Command::new(fetch("python"))
            .arg(format!("{PEERS}/confluent.py"))
            .arg(job.to_string())
            .env("NO_PROXY", "127.0.0.1")
            .env("no_proxy", "127.0.0.1"),
    );
    assert_eq!(read, format!("read {}", topics.len() * framings.len()));

    // This client has no schemas of its own, so it goes by the registry's alone.
    let (reader, messages) = (SchemaRegistry::builder(url).build().unwrap(), Log::default());
    let keep = |topic| {
        Route::each_with(topic, messages.clone(), async |all: Log<Message>, message, _| {
            all.push(message);
            Ok(())
        })
    };
    let running = topics
        .iter()
        .map(keep)
        .fold(fixture.app(), |app, route| app.route(route))
        .build()
        .unwrap()
        .start()
        .await
        .unwrap();
    until("Python's messages", || messages.len() == 2 * topics.len() * framings.len()).await;
    running.stop().await.unwrap();
    for message in messages.all() {
        let framing = framings[message.offset().get() as usize % framings.len()];
        assert_eq!(message.header("__value_schema_id").is_some(), framing == Framing::Header);
        assert_eq!(reader.decode_key::<i64>(&message).await.unwrap(), 1 << 40);
        match message.topic().rsplit('.').next() {
            Some("avro") => assert_eq!(reader.decode::<Order>(&message).await.unwrap(), order()),
            Some("json") => assert_eq!(reader.decode::<Refund>(&message).await.unwrap(), Refund { total: money() }),
            _ => {
                assert_eq!(reader.decode_protobuf::<Line>(&message).await.unwrap(), line());
                assert_eq!(
                    reader.decode::<serde_json::Value>(&message).await.unwrap(),
                    json!({ "sku": "book", "count": 2 })
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Python; run tests/run"]
async fn all_three_formats_go_both_ways_in_both_framings() {
    let site = TestRegistry::new().serve().unwrap();
    exchange(site.url(), &["avro", "json", "protobuf"], &[Framing::Prefix, Framing::Header]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Python; run tests/run"]
async fn apicurio_serves_avro_and_json_schema_and_its_refusals_are_understood() {
    let (port, folder) =
        (TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(), tempfile::tempdir().unwrap());
    let mut command = Command::new(fetch("java-21"));
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m"]);
    command.args(["http", "management"].map(|server| format!("-Dquarkus.{server}.host=127.0.0.1")));
    command.args([&format!("-Dquarkus.http.port={port}"), "-Dquarkus.management.port=0", "-jar", &fetch("apicurio")]);
    let server = Peer::start(command.current_dir(&folder));
    let url = format!("http://127.0.0.1:{port}/apis/ccompat/v7");
    let client = SchemaRegistry::builder(&url).build().unwrap();
    eventually("Apicurio's start", async || client.register("lines-value", &Schema::protobuf(PROTO)).await.ok()).await;

    exchange(&url, &["avro", "json"], &[Framing::Prefix]).await;
    let message = received(&client.encode_protobuf(Record::to("lines"), &line()).await.unwrap());
    assert_eq!(client.decode_protobuf::<Line>(&message).await.unwrap(), line());
    assert_fails(
        client.decode::<serde_json::Value>(&received(&Record::to("lines").payload([0, 0, 1, 0, 0]))).await,
        Permanent,
        "no such schema",
    );
    assert_fails(client.encode(Record::to("missing"), &1).await, Unavailable, "no subject missing-value");
    let by_guid = SchemaRegistry::builder(&url).framing(Framing::Header).build().unwrap();
    assert_fails(by_guid.encode_protobuf(Record::to("lines"), &line()).await, Unavailable, "gives no GUIDs");
    let in_header = received(&Record::to("lines").payload([0]).header("__value_schema_id", [1; 17]));
    assert_fails(client.decode::<serde_json::Value>(&in_header).await, Permanent, "GUID");
    drop(server);
    assert_fails(by_guid.decode::<serde_json::Value>(&message).await, Unavailable, "did not answer");
}
