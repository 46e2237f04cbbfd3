//! No payload makes a decoder panic, hang or take much memory. `PROPTEST_CASES` sets how many mutations are tried.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::LazyLock;

use karafka_core::FailureKind::Permanent;
use karafka_core::prelude::*;
use karafka_core::schema::{Schema, SchemaRegistry};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{TOPIC, assert_fails, avro, framed, received, record, with_schema};

const TOO_MANY: &str = "it declares far more values than its size allows";

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts the bytes that each thread has ever asked for, which bounds both its memory and its work.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: promised by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: promised by the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

async fn bounded<T>(decoding: impl Future<Output = T>) -> T {
    let (before, result) = (ALLOCATED.get(), decoding.await);
    assert!(ALLOCATED.get() - before < 256 << 20, "it took {} MiB", (ALLOCATED.get() - before) >> 20);
    result
}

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
    let names = Vec::from_iter((0..1000).map(|number| format!("f{number}")));
    let nulls = names.iter().map(|name| (name.as_str(), json!("null"), Value::Null));
    let wide = record("Wide", &Vec::from_iter(nulls.chain([("flag", json!("boolean"), Value::Null)])));
    let pair = |number: usize| ["a", "b"].map(|name| (name, json!(format!("R{}", number + 1)), Value::Null));
    let doubling = (0..50).map(|number| record(&format!("R{number}"), &pair(number))).chain([record("R50", &[])]);
    let chain =
        (0..30_000).map(|number| record(&format!("R{number}"), &pair(number)[..1])).chain([record("R30000", &[])]);
    for (schema, data, says) in [
        (json!("string"), HUGE.to_vec(), "it ends too soon"),
        (json!("bytes"), vec![1], "a length is negative"),
        (array(json!("long")), HUGE.to_vec(), TOO_MANY),
        (array(json!("null")), HUGE.to_vec(), TOO_MANY),
        (array(empty), HUGE.to_vec(), TOO_MANY),
        (array(array(json!("null"))), squares, TOO_MANY),
        (array(wide), [&[0xfe, 0xff, 0x07][..], &[0; 65_536]].concat(), TOO_MANY),
        (json!({ "type": "map", "values": "null" }), HUGE.to_vec(), TOO_MANY),
        (record("List", &[("next", json!(["null", "List"]), Value::Null)]), vec![2; 1 << 20], "it nests more than"),
        (Value::from_iter(doubling), vec![0], TOO_MANY),
        (Value::from_iter(chain), vec![0], "it nests more than"),
        (
            json!({ "type": "bytes", "logicalType": "decimal", "precision": 9 }),
            [&[0xfe, 0xff, 0x07][..], &[1; 65_535]].concat(),
            "digits",
        ),
        (json!(["null", "int"]), vec![0x7e], "that its union or enum lacks"),
    ] {
        // Matching each of a union's records with the reader's takes long in a debug build.
        for client in clients(&schema).await.iter().take(if schema[100].is_null() { 2 } else { 1 }) {
            assert_fails(bounded(client.decode::<Value>(&framed(&data))).await, Permanent, says);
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
    let anys = (0..5000).fold(Vec::new(), |inner, _| {
        wrap(0x12, &[wrap(0x0a, b"type.googleapis.com/Tree"), wrap(0x12, &inner)].concat())
    });
    for (data, says) in
        [(children, "recursion limit"), (anys, "nests too deeply"), ([&[0x1a][..], &HUGE].concat(), "underflow")]
    {
        assert_fails(
            bounded(protobuf.decode::<serde_json::Value>(&framed(&[&[0], &data[..]].concat()))).await,
            Permanent,
            says,
        );
    }
    assert_fails(protobuf.decode::<serde_json::Value>(&framed(&HUGE)).await, Permanent, "message indexes are damaged");
    let fields = String::from_iter((1..=200).map(|number| format!("string field_{number} = {number};")));
    let wide = format!(r#"syntax = "proto3"; message All {{ repeated Wide items = 1; }} message Wide {{ {fields} }}"#);
    let ((_, wide), empties) =
        (with_schema(&Schema::protobuf(wide)).await, [vec![0], [0x0a, 0].repeat(100_000)].concat());
    assert_fails(bounded(wide.decode::<serde_json::Value>(&framed(&empties))).await, Permanent, TOO_MANY);
    let deep = "message A {".repeat(100_000);
    assert_fails(
        with_schema(&Schema::protobuf(deep)).await.1.decode::<serde_json::Value>(&framed(&[0])).await,
        Permanent,
        "nests more than",
    );
    let (_, json) = with_schema(&Schema::json(r##"{"items": {"$ref": "#"}}"##)).await;
    assert_fails(json.decode::<serde_json::Value>(&framed(&[b'['; 1 << 20])).await, Permanent, "recursion limit");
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
    let schema = record(
        "Node",
        &[("id", json!("int"), Value::Null), ("items", json!({ "type": "array", "items": kinds }), Value::Null)],
    );
    let data = b"\x0e\x10\x00\x02\x01\x04\x81\x01\x06\0\0\0\0\0\0\0\0\x08\x04hi\x0a\x02\x07\x0c\x02\x10\x02\x02k\x02\x00\x00\x00";
    let json = Schema::json(
        r##"{"type": "object", "additionalProperties": {"anyOf": [{"$ref": "#"}, {"type": ["number", "array"]}]}}"##,
    );
    RUNTIME.block_on(async {
        let [plain, resolving] = clients(&schema).await;
        vec![
            (plain, data.to_vec()),
            (resolving, data.to_vec()),
            (
                with_schema(&Schema::protobuf(TREE)).await.1,
                b"\0\x0a\x05\x1a\x03\x01\x80\x01\x22\x06\x0a\x01k\x12\x01v".to_vec(),
            ),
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
            assert_fails(
                RUNTIME.block_on(client.decode::<Value>(&framed(&data[..length]))),
                Permanent,
                "cannot decode",
            );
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
        for result in RUNTIME.block_on(bounded(async { [client.decode(&message).await, client.decode::<serde_json::Value>(&message).await] })) {
            prop_assert!(result.as_ref().err().is_none_or(|failure| failure.kind() == Permanent), "{result:?}");
        }
    }
}
