//! Framings, subjects, references, Protobuf and JSON Schema.

use karafka_core::FailureKind::{Permanent, Unavailable};
use karafka_core::prelude::*;
use karafka_core::schema::{Framing, Schema, SubjectNaming};
use karafka_testing::TestRegistry;
use karafka_tests::Fixture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Line, PROTO, SUBJECT, TOPIC, assert_fails, avro, framed, line, received, record, with_schema};
use crate::cli::run;

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Order {
    id: i64,
}

fn order() -> Schema {
    avro(&record("shop.Order", &[("id", json!("long"), Value::Null)]))
}

#[tokio::test]
async fn keys_and_values_go_in_both_framings_and_a_copied_header_does_no_harm() {
    let registry = TestRegistry::new();
    let client =
        |framing| registry.client().schema::<Order>(order()).register_schemas(true).framing(framing).build().unwrap();
    let (prefix, header) = (client(Framing::Prefix), client(Framing::Header));
    let record = header.encode_key(Record::to(TOPIC), &Order { id: 1 }).await.unwrap();
    let first = received(&header.encode(record, &Order { id: 2 }).await.unwrap());
    assert_eq!((first.key(), first.payload()), (Some(&[2][..]), Some(&[4][..])));
    assert_eq!(
        first.header("__value_schema_id").unwrap().value().unwrap(),
        b"\x01\0\0\0\0\0\0\x40\0\x80\0\0\0\0\0\0\x01"
    );

    let copy = Record::to(TOPIC).content_of(&first).with_headers(first.headers());
    let second = received(&prefix.encode(copy, &Order { id: 3 }).await.unwrap());
    assert_eq!(second.payload(), Some(&[0, 0, 0, 0, 1, 6][..]));
    for (message, id) in [(first, 2), (second, 3)] {
        assert_eq!(prefix.decode_key::<Order>(&message).await.unwrap(), Order { id: 1 });
        assert_eq!(header.decode::<Option<Order>>(&message).await.unwrap(), Some(Order { id }));
        assert_eq!(header.record_name(&message).await.unwrap().as_deref(), Some("shop.Order"));
    }
    let tombstone = received(&Record::to(TOPIC));
    assert_eq!(prefix.decode::<Option<Order>>(&tombstone).await.unwrap(), None);
    assert_fails(prefix.decode::<Order>(&tombstone).await, Permanent, "it is null; decode into an Option");
}

#[tokio::test]
async fn subjects_follow_their_strategy_and_nothing_is_registered_unless_asked() {
    for (naming, subject) in [
        (SubjectNaming::Topic, SUBJECT),
        (SubjectNaming::Record, "shop.Order"),
        (SubjectNaming::TopicRecord, "orders-shop.Order"),
    ] {
        let registry = TestRegistry::new();
        let client = registry.client().schema::<Order>(order()).subject_naming(naming);
        let (reluctant, willing) = (client.clone().build().unwrap(), client.register_schemas(true).build().unwrap());
        assert_fails(
            reluctant.encode(Record::to(TOPIC), &Order { id: 1 }).await,
            Unavailable,
            "turn on register_schemas",
        );
        assert_eq!(registry.subjects(), [""; 0]);
        let record = willing.encode(Record::to(TOPIC), &Order { id: 1 }).await.unwrap();
        assert_eq!(registry.subjects(), [subject]);
        assert_eq!(reluctant.encode(Record::to(TOPIC), &Order { id: 1 }).await.unwrap(), record);
    }
    let (_, client) = with_schema(&order()).await;
    assert_fails(client.encode(Record::to("refunds"), &Order { id: 1 }).await, Unavailable, "no subject refunds-value");
    assert_fails(
        client.encode(Record::to(TOPIC), &json!({ "id": "one" })).await,
        Permanent,
        "cannot encode a value for orders",
    );
}

#[tokio::test]
async fn a_payload_of_another_kind_says_what_it_looks_like() {
    let (registry, client) = with_schema(&order()).await;
    for (payload, says) in [
        (&br#" {"id": 1}"#[..], "plain JSON"),
        (b"<order/>", "XML"),
        (b"one book", "plain text"),
        (b"", "it is empty"),
        (b"Obj\x01\x04", "an Avro container file"),
        (b"\xc3\x01abcdefgh", "single-object"),
        (b"\x08\x96\x01", "written without a registry"),
        (b"\0\xff\0\0\0", "written without a registry"),
        (b"\0\0\0\0\x09\x02", "it names schema 9, but the registry has no such schema"),
        (b"\0\0\0\0\x01\x02\x02", "1 bytes follow the end"),
    ] {
        assert_fails(client.decode::<Order>(&received(&Record::to(TOPIC).payload(payload))).await, Permanent, says);
    }
    assert_fails(framed(&[2]).json::<Order>(), Permanent, "a schema registry's framing");
    assert_fails(
        client.decode_protobuf::<Line>(&framed(&[2])).await,
        Permanent,
        "that schema is Avro, and this program expects Protobuf",
    );
    let expecting_json = registry.client().schema::<Order>(Schema::json("{}")).build().unwrap();
    assert_fails(expecting_json.decode::<Order>(&framed(&[2])).await, Permanent, "expects JSON Schema");
    let invalid = registry.client().schema::<Order>(Schema::avro("{")).build().unwrap_err().to_string();
    assert!(invalid.contains("Order: it is not valid Avro"), "{invalid}");
}

#[tokio::test]
async fn protobuf_has_its_message_indexes_in_the_prefix_or_the_header() {
    let (registry, client) = with_schema(&Schema::protobuf(PROTO)).await;
    let in_prefix = received(&client.encode_protobuf(Record::to(TOPIC), &line()).await.unwrap());
    assert_eq!(in_prefix.payload(), framed(b"\x04\x02\x00\x0a\x04book\x10\x02").payload());
    let by_guid = registry.client().framing(Framing::Header).build().unwrap();
    let in_header = received(&by_guid.encode_protobuf(Record::to(TOPIC), &line()).await.unwrap());
    assert!(in_header.header("__value_schema_id").unwrap().value().unwrap().ends_with(&[1, 4, 2, 0]));
    for message in [in_prefix, in_header] {
        assert_eq!(client.decode_protobuf::<Line>(&message).await.unwrap(), line());
        assert_eq!(client.decode::<serde_json::Value>(&message).await.unwrap(), json!({ "sku": "book", "count": 2 }));
    }
    let refund = framed(&[0, 8, 7]);
    assert_eq!(client.decode::<Order>(&refund).await.unwrap(), Order { id: 7 });
    assert_fails(
        client.decode_protobuf::<Line>(&refund).await,
        Permanent,
        "it is a shop.Refund, and this program expects a shop.Order.Line",
    );
    assert_fails(
        client.decode::<serde_json::Value>(&framed(&[2, 10])).await,
        Permanent,
        "no message with the indexes [5]",
    );
}

#[tokio::test]
async fn references_are_registered_and_followed_in_each_format() {
    let money = Schema::protobuf(r#"syntax = "proto3"; package shop; message Money { int64 cents = 1; }"#);
    let proto = r#"syntax = "proto3"; import "shop/money.proto"; import "google/protobuf/timestamp.proto";
        message Order { shop.Money total = 1; google.protobuf.Timestamp at = 2; }"#;
    let (_, client) = with_schema(&Schema::protobuf(proto).reference("shop/money.proto", money)).await;
    let message = received(&Record::to(TOPIC).payload([0, 0, 0, 0, 2, 0, 0x0a, 2, 8, 5, 0x12, 0]));
    assert_eq!(
        client.decode::<serde_json::Value>(&message).await.unwrap(),
        json!({ "total": { "cents": 5 }, "at": "1970-01-01T00:00:00Z" })
    );

    let cents = Schema::json(r#"{"type": "integer", "minimum": 0}"#);
    let money = Schema::json(r#"{"properties": {"cents": {"$ref": "cents.json"}}}"#).reference("cents.json", cents);
    let json_order =
        Schema::json(r#"{"properties": {"total": {"$ref": "money.json"}}}"#).reference_in("money", "money.json", money);
    let money = avro(&record("shop.Money", &[("cents", json!("long"), Value::Null)]));
    let avro_order =
        avro(&record("shop.Order", &[("total", json!("Money"), Value::Null)])).reference("shop.Money", money);
    for (schema, subjects) in
        [(json_order, &["cents.json", "money", SUBJECT][..]), (avro_order, &[SUBJECT, "shop.Money"])]
    {
        let ((registry, client), order) = (with_schema(&schema).await, json!({ "total": { "cents": 5 } }));
        let message = received(&client.encode(Record::to(TOPIC), &order).await.unwrap());
        assert_eq!(
            (client.decode::<serde_json::Value>(&message).await.unwrap(), registry.subjects()),
            (order, subjects.iter().map(|it| it.to_string()).collect())
        );
        assert_fails(
            client.encode(Record::to(TOPIC), &json!({ "total": { "cents": "five" } })).await,
            Permanent,
            "cannot encode",
        );
    }
}

#[tokio::test]
async fn json_is_validated_without_quoting_it_and_no_reference_is_fetched_from_elsewhere() {
    let (_, client) = with_schema(&Schema::json(r#"{"properties": {"id": {"type": "integer"}}}"#)).await;
    let failure = client.decode::<Value>(&framed(br#"{"id": "private"}"#)).await.unwrap_err().to_string();
    assert!(failure.contains(r#"at "/id""#) && !failure.contains("private"), "{failure}");

    let elsewhere = TestRegistry::new();
    let site = elsewhere.serve().unwrap();
    let (_, client) =
        with_schema(&Schema::json(json!({ "$ref": format!("{}/subjects", site.url()) }).to_string())).await;
    assert_fails(client.decode::<Value>(&framed(b"1")).await, Permanent, "not among the schema's references");
    assert_eq!(elsewhere.requests(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn dlq_list_decodes_payloads_and_shows_them_as_they_are_if_it_cannot() {
    let (fixture, (registry, _)) = (Fixture::new(1), with_schema(&order()).await);
    let (queue, site) = (fixture.another_topic("dlq", 1), registry.serve().unwrap());
    fixture.write(&queue, [(0, "a", &b"\0\0\0\0\x01\x0e"[..]), (0, "b", b"plain")]);
    let app = fixture
        .app()
        .route(Route::each(&fixture.topic, async |_, _| Ok(())).dead_letter_queue(DeadLetterQueue::new(queue)));
    let list = format!("dlq list --payloads --set schema_registry.url={}", site.url());
    let table = run(&app, &list).await.ended(0, "").stdout;
    assert!(table.contains(r#"{"id":7}"#) && table.contains("plain"), "{table}");
    let given = app.clone().schema_registry(registry.client().build().unwrap());
    assert_eq!(run(&given, "dlq list --payloads --json").await.json()["letters"][0]["decoded"], json!({ "id": 7 }));
    registry.fail_with(503);
    assert!(run(&app, &list).await.ended(0, "answered 503").stdout.contains("plain"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn check_finds_a_wrong_url_and_a_refused_login() {
    let (fixture, registry) = (Fixture::new(1), TestRegistry::new());
    let (app, site) =
        (fixture.app().route(Route::each(&fixture.topic, async |_, _| Ok(()))), registry.serve().unwrap());
    let check = format!("check --set schema_registry.url={}", site.url());
    run(&app, &check).await.ended(0, "");
    assert!(run(&app, &format!("{check}/wrong")).await.ended(5, "").stdout.contains("check its URL"));
    let given = app.clone().schema_registry(TestRegistry::new().client().build().unwrap());
    registry.fail_with(401);
    let said = run(&app, &check).await.ended(5, "").stdout;
    assert!(said.contains("check the credentials") && said.contains("AppBuilder::schema_registry"), "{said}");
    run(&given, &check).await.ended(0, "");
}

#[tokio::test]
async fn protobuf_may_import_what_the_registry_has_built_in() {
    let schema = r#"syntax = "proto3"; import "confluent/meta.proto"; import "google/type/money.proto";
        message Price { google.type.Money net = 1 [(confluent.field_meta) = { doc: "without tax" }]; }"#;
    let (_, client) = with_schema(&Schema::protobuf(schema)).await;
    let price = client.decode::<serde_json::Value>(&framed(b"\0\x0a\x07\x0a\x03EUR\x10\x05")).await.unwrap();
    assert_eq!(price, json!({ "net": { "currency_code": "EUR", "units": 5, "nanos": 0 } }));
}
