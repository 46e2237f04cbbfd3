//! The schema registry's client, and its three formats.

mod avro;
mod formats;
mod hostile;
mod logins;
mod outages;
mod peers;

use karafka_core::prelude::*;
use karafka_core::schema::{Schema, SchemaRegistry};
use karafka_core::{FailureKind, MessageBuilder};
use karafka_testing::TestRegistry;
use serde_json::{Value, json};

const TOPIC: &str = "orders";
const SUBJECT: &str = "orders-value";

const PROTO: &str = r#"
    syntax = "proto3";
    package shop;
    message Refund { int64 id = 1; }
    message Order {
        map<string, string> notes = 1;
        message Line { string sku = 1; int32 count = 2; }
    }"#;

/// The first message inside the second.
#[derive(Clone, PartialEq, prost::Message)]
struct Line {
    #[prost(string, tag = "1")]
    sku: String,
    #[prost(int32, tag = "2")]
    count: i32,
}

impl prost::Name for Line {
    const NAME: &str = "Order.Line";
    const PACKAGE: &str = "shop";
}

fn line() -> Line {
    Line { sku: "book".into(), count: 2 }
}

/// An Avro record. Each field is its name, its type and more of its definition.
fn record(name: &str, fields: &[(&str, Value, Value)]) -> Value {
    let field = |(name, kind, more): &(&str, Value, Value)| {
        let mut field = if more.is_null() { json!({}) } else { more.clone() };
        (field["name"], field["type"]) = (json!(name), kind.clone());
        field
    };
    json!({ "type": "record", "name": name, "fields": Vec::from_iter(fields.iter().map(field)) })
}

fn avro(schema: &Value) -> Schema {
    Schema::avro(schema.to_string())
}

/// A registry whose schema 1 is the topic's, and a client of it.
async fn with_schema(schema: &Schema) -> (TestRegistry, SchemaRegistry) {
    let registry = TestRegistry::new();
    let client = registry.client().build().unwrap();
    client.register(SUBJECT, schema).await.unwrap();
    (registry, client)
}

fn received(record: &Record) -> Message {
    let message = Message::builder(TopicPartition::new(record.topic(), 0), 7.into());
    let message = record.key_bytes().into_iter().fold(message, MessageBuilder::key);
    let message = record.payload_bytes().into_iter().fold(message, MessageBuilder::payload);
    record.headers().fold(message, |message, header| message.header(header.name(), header.value().unwrap())).build()
}

/// With the prefix of schema 1.
fn framed(data: &[u8]) -> Message {
    received(&Record::to(TOPIC).payload([&[0, 0, 0, 0, 1], data].concat()))
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Failure>, kind: FailureKind, says: &str) {
    let failure = result.map(drop).unwrap_err();
    assert!(
        failure.kind() == kind && failure.to_string().contains(says),
        "{failure:?} should be {kind:?}, and say {says:?}"
    );
}
