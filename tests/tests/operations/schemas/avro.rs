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
    let writer = [
        ("id", json!("int"), NONE),
        ("gone", gone, NONE),
        ("client", json!("string"), NONE),
        ("state", state(json!(["NEW", "PAID", "OTHER"])), NONE),
        ("cents", json!(["null", "long"]), NONE),
    ];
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
        (
            json!("long"),
            json!(1),
            order(json!("int")),
            "in the field at, it has a long where this program's schema has a int",
        ),
        (time("timestamp-millis"), json!(1), order(time("timestamp-micros")), "timestamp-millis long where"),
        (time("time-micros"), json!(1), order(time("timestamp-micros")), "time-micros long where"),
        (
            json!({ "type": "bytes", "logicalType": "big-decimal" }),
            json!("12.50"),
            order(decimal("bytes", 9, 2)),
            "big-decimal bytes where",
        ),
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

    let writer = record(
        "Order",
        &[("id", json!("int"), NONE), ("gone", json!("double"), NONE), ("client", json!("string"), NONE)],
    );
    let (_, client) = with_schema(&avro(&writer)).await;
    let message = received(
        &client.encode(Record::to(TOPIC), &json!({ "id": 7, "gone": 0.5, "client": "private" })).await.unwrap(),
    );
    assert_eq!(
        client.decode::<Order>(&message).await.unwrap(),
        Order { customer: "private".into(), id: 7, coupon: None, cents: 0 }
    );
    assert_fails(
        client.decode::<std::collections::HashMap<String, f64>>(&message).await,
        Permanent,
        "invalid type: string, expected f64",
    );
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
    assert_eq!(client.decode::<serde_json::Value>(&message).await.unwrap()["proof"], json!([255]));
}

fn decimal(kind: &str, precision: u32, scale: u32) -> Value {
    json!({ "type": kind, "logicalType": "decimal", "precision": precision, "scale": scale, "name": "Amount", "size": 17 })
}

async fn round_trip<T: Serialize + Sync + ?Sized, U: serde::de::DeserializeOwned>(
    schema: &Value,
    value: &T,
) -> Result<U, Failure> {
    let (_, client) = with_schema(&avro(schema)).await;
    client.decode(&received(&client.encode(Record::to(TOPIC), value).await?)).await
}

#[tokio::test]
async fn a_decimal_is_written_exactly_or_not_at_all() {
    let (cents, wide) = (decimal("bytes", 9, 2), "-12345678901234567890.123456789012345678");
    let whole = json!({ "type": "bytes", "logicalType": "decimal", "precision": 9 });
    for (schema, value, read) in [
        (&cents, json!(2), "2.00"),
        (&cents, json!(0.1), "0.10"),
        (&cents, json!("-0.0500"), "-0.05"),
        (&cents, json!("1E+3"), "1000.00"),
        (&cents, json!("-0"), "0.00"),
        (&whole, json!(500), "500"),
        (&decimal("fixed", 38, 18), json!(wide), wide),
        (&json!({ "type": "bytes", "logicalType": "big-decimal" }), json!("12.500"), "12.500"),
    ] {
        assert_eq!(round_trip::<_, String>(schema, &value).await.unwrap(), read);
    }
    assert_eq!(round_trip::<_, f64>(&cents, "12.5").await.unwrap(), 12.5);
    assert_eq!(round_trip::<_, u8>(&cents, &200).await.unwrap(), 200);
    assert_fails(round_trip::<_, i64>(&cents, "12.5").await, Permanent, "doesn't fit");
    for value in ["1.005", "0.001", "10000000", "twelve", ""] {
        assert_fails(round_trip::<_, String>(&cents, value).await, Permanent, "the value is no decimal with scale 2");
    }
}

#[tokio::test]
async fn ordinary_rust_types_go_both_ways() {
    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    struct Id(i64);

    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    enum State {
        New,
        Paid,
    }

    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    enum Payment {
        Null,
        Card { number: String },
        Account { number: String },
        Long(i64),
        State(State),
    }

    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    struct Order {
        id: Id,
        proof: Vec<u8>,
        hash: [u8; 2],
        token: String,
        state: Option<State>,
        payments: Vec<Payment>,
        counts: std::collections::BTreeMap<String, f32>,
    }

    let numbered = |name| record(name, &[("number", json!("string"), NONE)]);
    let payment = json!(["null", numbered("Card"), numbered("Account"), "int", "long", { "type": "State" }]);
    let fields = [
        ("id", json!("long"), NONE),
        ("proof", json!("bytes"), NONE),
        ("hash", json!({ "type": "fixed", "name": "Hash", "size": 2 }), NONE),
        ("token", json!({ "type": "fixed", "name": "Token", "size": 16, "logicalType": "uuid" }), NONE),
        ("state", json!(["null", { "type": "enum", "name": "State", "symbols": ["New", "Paid"] }]), NONE),
        ("payments", json!({ "type": "array", "items": payment }), NONE),
        ("counts", json!({ "type": "map", "values": "float" }), NONE),
    ];
    let order = Order {
        id: Id(7),
        proof: vec![0, 255],
        hash: [1, 2],
        token: "67e55044-10b1-426f-9247-bb680e5fe0c8".into(),
        state: Some(State::Paid),
        payments: vec![
            Payment::Account { number: "1".into() },
            Payment::Null,
            Payment::Long(1),
            Payment::State(State::New),
        ],
        counts: [("a".into(), f32::INFINITY)].into(),
    };
    assert_eq!(round_trip::<_, Order>(&record("shop.Order", &fields), &order).await.unwrap(), order);
}

#[tokio::test]
async fn a_field_that_the_value_lacks_gets_its_default_and_one_that_the_schema_lacks_is_refused() {
    let state = json!({ "type": "enum", "name": "State", "symbols": ["NEW"] });
    let schema =
        record("Order", &[("state", state, NONE), ("channel", json!(["string", "null"]), json!({ "default": "web" }))]);
    let written = async |value| round_trip::<Value, Value>(&schema, &value).await;
    assert_eq!(written(json!({ "state": "NEW" })).await.unwrap(), json!({ "state": "NEW", "channel": "web" }));
    assert_fails(written(json!({})).await, Permanent, "in the field state, there is no value");
    assert_fails(written(json!({ "state": "NEW", "cents": 1 })).await, Permanent, "has no field cents");
    let error = written(json!({ "state": "private" })).await.unwrap_err().to_string();
    assert!(error.ends_with("in the field state, the value is no symbol of the enum State"), "{error}");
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
    fn a_decimals_bytes_are_its_twos_complement(number in any::<i128>(), shift in 2..128_u32, is_fixed in any::<bool>()) {
        let (number, schema) = (number >> shift, decimal(if is_fixed { "fixed" } else { "bytes" }, 38, 0));
        let size = if is_fixed { 17 } else { (128 - (number ^ (number >> 127)).leading_zeros() as usize) / 8 + 1 };
        let bytes = [&[(number >> 127) as u8][..], &number.to_be_bytes()].concat().split_off(17 - size);
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            assert_eq!(round_trip::<_, serde_bytes::ByteBuf>(&schema, &number).await.unwrap(), bytes);
            assert_eq!(round_trip::<_, String>(&schema, &number).await.unwrap(), number.to_string());
        });
    }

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
        let expected = Value::try_from(datum.clone().resolve(&their_reader).unwrap()).unwrap();
        let found = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let (registry, plain) = with_schema(&avro(&writer)).await;
            let value = plain.decode::<serde_json::Value>(&framed(&data)).await.unwrap();
            let ours = plain.encode(Record::to(TOPIC), &value).await.unwrap();
            #[allow(deprecated)]
            let read = apache_avro::from_avro_datum(&theirs, &mut &ours.payload_bytes().unwrap()[5..], None).unwrap();
            assert_eq!(read, datum);
            let client = registry.client().schema::<Value>(avro(&reader)).build().unwrap();
            client.decode::<Value>(&framed(&data)).await.unwrap()
        });
        prop_assert_eq!(found, expected);
    }
}

#[tokio::test]
async fn a_unions_branch_is_chosen_by_what_it_can_hold() {
    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    struct Deleted;

    #[derive(Debug, PartialEq, Deserialize, Serialize)]
    enum Cell {
        #[serde(rename = "NULL")]
        Empty,
        String(String),
    }

    let optional = |kind: Value| json!(["null", kind]);
    assert_eq!(
        round_trip::<_, Option<Deleted>>(&optional(record("Deleted", &[])), &Some(Deleted)).await.unwrap(),
        Some(Deleted)
    );
    for (kind, cell) in [
        (json!({ "type": "enum", "name": "Kind", "symbols": ["NULL"] }), Cell::Empty),
        (json!("string"), Cell::String("hello".into())),
    ] {
        assert_eq!(round_trip::<_, Option<Cell>>(&optional(kind), &Some(&cell)).await.unwrap(), Some(cell));
    }
    let link = |name, own| record(name, &[("next", json!(["null", "A", "B"]), NONE), (own, json!("int"), NONE)]);
    let list = (0..40).fold(NONE, |next, _| json!({ "next": next, "b": 1 }));
    assert_eq!(round_trip::<_, Value>(&json!([link("A", "a"), link("B", "b")]), &list).await.unwrap(), list);
}
