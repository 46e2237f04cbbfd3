//! No payload makes a decoder panic, hang or take much memory. `PROPTEST_CASES` sets how many mutations are tried.

use std::sync::LazyLock;

use karafka_core::FailureKind::Permanent;
use karafka_core::prelude::*;
use karafka_core::schema::{Schema, SchemaRegistry};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{TOPIC, assert_fails, avro, framed, received, record, with_schema};

/// 2⁶², as a length or a count.
const HUGE: [u8; 10] = [0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x01];
const TREE: &str = r#"syntax = "proto3"; import "google/protobuf/any.proto";
    message Tree { Tree child = 1; google.protobuf.Any any = 2; repeated sint64 numbers = 3; map<string, bytes> notes = 4; }"#;

/// One that reads with the writer's schema, and one that resolves.
async fn clients(schema: &Value) -> [SchemaRegistry; 2] {
    let (registry, client) = with_schema(&avro(schema)).await;
    [client, registry.client().schema::<Value>(avro(schema)).build().unwrap()]
}

#[tokio::test]
async fn avro_that_declares_too_much_or_nests_too_deeply_fails() {
    let array = |items: Value| json!({ "type": "array", "items": items });
    let empty = record("Empty", &[("nothing", json!("null"), Value::Null)]);
    let squares = [&[0xfe, 0xff, 0x07][..], &[0xfe, 0xff, 0x07, 0].repeat(65_535), &[0]].concat();
    for (schema, data) in [
        (json!("string"), HUGE.to_vec()),
        (json!("bytes"), vec![1]),
        (array(json!("long")), HUGE.to_vec()),
        (array(json!("null")), HUGE.to_vec()),
        (array(empty), HUGE.to_vec()),
        (array(array(json!("null"))), squares),
        (json!({ "type": "map", "values": "null" }), HUGE.to_vec()),
        (record("List", &[("next", json!(["null", "List"]), Value::Null)]), vec![2; 1 << 20]),
        (json!(["null", "int"]), vec![0x7e]),
    ] {
        for client in clients(&schema).await {
            assert_fails(client.decode::<Value>(&framed(&data)).await, Permanent, "it names the Avro schema 1, but");
        }
    }
}

fn wrap(tag: u8, inner: &[u8]) -> Vec<u8> {
    let mut bytes = vec![tag];
    prost::encoding::encode_varint(inner.len() as u64, &mut bytes);
    [&bytes, inner].concat()
}

#[tokio::test]
async fn protobuf_and_json_that_do_so_fail() {
    let (_, protobuf) = with_schema(&Schema::protobuf(TREE)).await;
    let children = (0..5000).fold(Vec::new(), |inner, _| wrap(0x0a, &inner));
    let anys = (0..5000).fold(Vec::new(), |inner, _| wrap(0x12, &[wrap(0x0a, b"type.googleapis.com/Tree"), wrap(0x12, &inner)].concat()));
    for (data, says) in [(children, "recursion limit"), (anys, "nests too deeply"), ([&[0x1a][..], &HUGE].concat(), "underflow")] {
        assert_fails(protobuf.to_json(&framed(&[&[0], &data[..]].concat())).await, Permanent, says);
    }
    assert_fails(protobuf.to_json(&framed(&HUGE)).await, Permanent, "message indexes are damaged");
    let deep = "message A {".repeat(100_000);
    assert_fails(with_schema(&Schema::protobuf(deep)).await.1.to_json(&framed(&[0])).await, Permanent, "nests more than");
    let (_, json) = with_schema(&Schema::json(r##"{"items": {"$ref": "#"}}"##)).await;
    assert_fails(json.to_json(&framed(&[b'['; 1 << 20])).await, Permanent, "recursion limit");
}

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Clients whose schema 1 is of each format, each with valid data.
static SAMPLES: LazyLock<Vec<(SchemaRegistry, Vec<u8>)>> = LazyLock::new(|| {
    let kinds = json!([
        "null", "boolean", "long", "double", "string",
        { "type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2 },
        { "type": "enum", "name": "State", "symbols": ["NEW", "PAID"] },
        { "type": "fixed", "name": "Hash", "size": 3 },
        { "type": "map", "values": "Node" },
    ]);
    let schema = record("Node", &[("id", json!("int"), Value::Null), ("items", json!({ "type": "array", "items": kinds }), Value::Null)]);
    let data = b"\x0e\x10\x00\x02\x01\x04\x81\x01\x06\0\0\0\0\0\0\0\0\x08\x04hi\x0a\x02\x07\x0c\x02\x10\x02\x02k\x02\x00\x00\x00";
    let json = Schema::json(r##"{"type": "object", "additionalProperties": {"anyOf": [{"$ref": "#"}, {"type": ["number", "array"]}]}}"##);
    RUNTIME.block_on(async {
        let [plain, resolving] = clients(&schema).await;
        vec![
            (plain, data.to_vec()),
            (resolving, data.to_vec()),
            (with_schema(&Schema::protobuf(TREE)).await.1, b"\0\x0a\x05\x1a\x03\x01\x80\x01\x22\x06\x0a\x01k\x12\x01v".to_vec()),
            (with_schema(&json).await.1, br#"{"a": {"b": 1.5e3, "c": ["\u00e9", null]}}"#.to_vec()),
        ]
    })
});

#[test]
fn every_truncation_of_avro_or_json_fails() {
    for (index, (client, data)) in SAMPLES.iter().enumerate() {
        RUNTIME.block_on(client.decode::<Value>(&framed(data))).unwrap();
        // Protobuf that is cut between two fields is valid.
        for length in (0..data.len()).filter(|length| index != 2 || ![1, 8].contains(length)) {
            assert_fails(RUNTIME.block_on(client.decode::<Value>(&framed(&data[..length]))), Permanent, "cannot decode");
        }
    }
}

proptest! {
    #[test]
    fn a_mutated_payload_decodes_or_fails_for_good(
        sample in 0..4_usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), 0..3_usize, prop::collection::vec(any::<u8>(), 0..10)), 1..4),
        header in prop::option::weighted(0.1, prop::collection::vec(any::<u8>(), 0..4)),
    ) {
        let (client, mut data) = SAMPLES[sample].clone();
        for (place, removed, added) in changes {
            let start = place.index(data.len() + 1);
            data.splice(start..data.len().min(start + removed), added);
        }
        let in_header = |rest: Vec<u8>| received(&Record::to(TOPIC).payload(data.clone()).header("__value_schema_id", [vec![0, 0, 0, 0, 1], rest].concat()));
        let message = header.map_or_else(|| framed(&data), in_header);
        for result in RUNTIME.block_on(async { [client.decode(&message).await, client.to_json(&message).await] }) {
            prop_assert!(result.as_ref().err().is_none_or(|failure| failure.kind() == Permanent), "{result:?}");
        }
    }
}
