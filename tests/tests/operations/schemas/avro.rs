//! Avro's types, and reading with another schema than the writer's.

use apache_avro::types::Value as Datum;
use karafka_core::FailureKind::Permanent;
use karafka_core::prelude::*;
use proptest::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{TOPIC, assert_fails, avro, framed, received, record, with_schema};

const NONE: Value = Value::Null;

async fn resolved(writer: Value, value: Value, reader: Value) -> Result<Value, Failure> {
    let (registry, client) = with_schema(&avro(&writer)).await;
    let message = received(&client.encode(Record::to(TOPIC), &value).await.unwrap());
    registry.client().schema::<Value>(avro(&reader)).build().unwrap().decode(&message).await
}

#[tokio::test]
async fn a_reader_adds_drops_renames_reorders_and_promotes() {
    let state = |symbols: Value| json!({ "type": "enum", "name": "State", "symbols": symbols, "default": "OTHER" });
    let gone = json!({ "type": "map", "values": { "type": "array", "items": ["null", "string"] } });
    let writer = [("id", json!("int"), NONE), ("gone", gone, NONE), ("client", json!("string"), NONE), ("state", state(json!(["NEW", "PAID", "OTHER"])), NONE), ("cents", json!(["null", "long"]), NONE)];
    let address = record("Address", &[("city", json!("string"), NONE), ("zip", json!("int"), json!({ "default": 1 }))]);
    let reader = [
        ("cents", json!("double"), NONE),
        ("address", address, json!({ "default": { "city": "Oslo" } })),
        ("state", state(json!(["OTHER", "NEW"])), NONE),
        ("customer", json!(["null", "string"]), json!({ "aliases": ["client"] })),
        ("id", json!("long"), NONE),
        ("tags", json!({ "type": "array", "items": "string" }), json!({ "default": ["a"] })),
    ];
    let mut reader = record("shop.Purchase", &reader);
    reader["aliases"] = json!(["Order"]);
    let written = json!({ "id": 7, "gone": { "x": ["y", null] }, "client": "ada", "state": "PAID", "cents": 250 });
    let expected = json!({ "cents": 250.0, "address": { "city": "Oslo", "zip": 1 }, "state": "OTHER", "customer": "ada", "id": 7, "tags": ["a"] });
    assert_eq!(resolved(record("shop.Order", &writer), written, reader).await.unwrap(), expected);
}

#[tokio::test]
async fn what_cannot_be_resolved_says_why() {
    let order = |kind: Value| record("Order", &[("at", kind, NONE)]);
    let time = |unit| json!({ "type": "long", "logicalType": unit });
    let state = |symbols: Value| json!({ "type": "enum", "name": "State", "symbols": symbols });
    for (writer, value, reader, says) in [
        (json!("long"), json!(1), order(json!("int")), "in the field at, it has a long where this program's schema has a int"),
        (time("timestamp-millis"), json!(1), order(time("timestamp-micros")), "timestamp-millis long where"),
        (json!(["null", "int"]), NONE, order(json!("int")), "it has a null where"),
        (json!("string"), json!("x"), order(json!(["null", "int"])), "which this program's union lacks"),
        (state(json!(["A", "B"])), json!("B"), order(state(json!(["A"]))), "the symbol B"),
        (json!("int"), json!(1), record("Order", &[("new", json!("int"), NONE)]), "lacks the field new"),
        (json!("int"), json!(1), record("Refund", &[]), "it has a record Order where"),
    ] {
        assert_fails(resolved(order(writer), json!({ "at": value }), reader).await, Permanent, says);
    }
}

#[tokio::test]
async fn without_a_schema_of_its_own_the_type_is_the_reader() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order {
        #[serde(alias = "client")]
        customer: String,
        id: i64,
        coupon: Option<String>,
        #[serde(default)]
        cents: i64,
    }

    let writer = record("Order", &[("id", json!("int"), NONE), ("gone", json!("double"), NONE), ("client", json!("string"), NONE)]);
    let (_, client) = with_schema(&avro(&writer)).await;
    let message = received(&client.encode(Record::to(TOPIC), &json!({ "id": 7, "gone": 0.5, "client": "private" })).await.unwrap());
    assert_eq!(client.decode::<Order>(&message).await.unwrap(), Order { customer: "private".into(), id: 7, coupon: None, cents: 0 });
    assert_fails(client.decode::<std::collections::HashMap<String, f64>>(&message).await, Permanent, "invalid type: string, expected f64");
}

#[tokio::test]
async fn logical_types_have_the_specifications_bytes() {
    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    struct Payment {
        amount: String,
        day: i32,
        at: i64,
        lasts: (u32, u32, u32),
        #[serde(with = "serde_bytes")]
        proof: Vec<u8>,
    }

    let logical = |kind: &str, name: &str| json!({ "type": kind, "logicalType": name, "precision": 6, "scale": 2, "size": 12, "name": name });
    let fields = [
        ("amount", json!({ "type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2 }), NONE),
        ("day", json!({ "type": "int", "logicalType": "date" }), NONE),
        ("at", json!({ "type": "long", "logicalType": "local-timestamp-nanos" }), NONE),
        ("lasts", logical("fixed", "duration"), NONE),
        ("proof", json!("bytes"), NONE),
    ];
    let (_, client) = with_schema(&avro(&record("Payment", &fields))).await;
    let payment = Payment { amount: "-12.50".into(), day: 64, at: -1, lasts: (1, 2, 3), proof: vec![0xff] };
    let message = framed(&[4, 0xfb, 0x1e, 0x80, 1, 1, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 2, 0xff]);
    assert_eq!(client.encode(Record::to(TOPIC), &payment).await.unwrap().payload_bytes(), message.payload());
    assert_eq!(client.decode::<Payment>(&message).await.unwrap(), payment);
    assert_eq!(client.to_json(&message).await.unwrap()["proof"], json!([255]));
}

/// A field's type for a writer, a type that can read it, and a value.
fn field() -> impl Strategy<Value = (Value, Value, Datum)> {
    let pair = |written: &str, read: &[&str], datum: BoxedStrategy<Datum>| {
        (Just(json!(written)), prop::sample::select(Vec::from_iter(read.iter().map(|kind| json!(kind)))), datum)
    };
    let leaf = prop_oneof![
        pair("int", &["int", "long", "double"], any::<i32>().prop_map(Datum::Int).boxed()),
        pair("long", &["long", "double"], any::<i64>().prop_map(Datum::Long).boxed()),
        pair("float", &["float", "double"], any::<i16>().prop_map(|n| Datum::Float(f32::from(n) / 4.0)).boxed()),
        pair("boolean", &["boolean"], any::<bool>().prop_map(Datum::Boolean).boxed()),
        pair("string", &["string"], ".{0,80}".prop_map(Datum::String).boxed()),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        (inner, 0..5, 0..3_usize).prop_map(|((written, read, datum), shape, count)| match shape {
            0 if !read.is_array() => (written, json!(["null", read]), datum),
            1 if !read.is_array() => (json!([written, "null"]), json!(["null", read]), Datum::Union(0, datum.into())),
            2 => {
                let map = |values| json!({ "type": "map", "values": values });
                (map(written), map(read), Datum::Map((0..count).map(|key| (key.to_string(), datum.clone())).collect()))
            }
            _ => {
                let array = |items| json!({ "type": "array", "items": items });
                (array(written), array(read), Datum::Array(vec![datum; count]))
            }
        })
    })
}

proptest! {
    #[test]
    fn resolution_agrees_with_apache_avro(
        fields in prop::collection::vec((field(), any::<bool>(), any::<u8>()), 1..7),
        default in any::<i64>(),
    ) {
        let names = Vec::from_iter((0..fields.len()).map(|number| format!("f{number}")));
        let named = || names.iter().map(String::as_str).zip(&fields);
        let writer = record("Order", &Vec::from_iter(named().map(|(name, ((kind, ..), ..))| (name, kind.clone(), NONE))));
        let mut kept = Vec::from_iter(named().filter(|(_, it)| it.1).map(|(name, it)| (it.2, (name, it.0.1.clone(), NONE))));
        kept.push((128, ("added", json!("long"), json!({ "default": default }))));
        kept.sort_by_key(|(place, _)| *place);
        let reader = record("Order", &Vec::from_iter(kept.into_iter().map(|(_, field)| field)));

        let [theirs, their_reader] = [&writer, &reader].map(|schema| apache_avro::Schema::parse(schema).unwrap());
        let datum = Datum::Record(named().map(|(name, it)| (name.to_owned(), it.0.2.clone())).collect());
        #[allow(deprecated)]
        let data = apache_avro::to_avro_datum(&theirs, datum.clone()).unwrap();
        let expected = Value::try_from(datum.resolve(&their_reader).unwrap()).unwrap();
        let found = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let client = with_schema(&avro(&writer)).await.0.client().schema::<Value>(avro(&reader)).build().unwrap();
            client.decode::<Value>(&framed(&data)).await.unwrap()
        });
        prop_assert_eq!(found, expected);
    }
}
