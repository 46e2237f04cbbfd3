"""Reads the records that operations/schemas/peers.rs has written, checks them, and writes the same back."""

import json
import sys
from datetime import datetime, timezone
from decimal import Decimal
from uuid import UUID

import confluent_kafka.schema_registry as sr
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

PROTO = """
name: "shop.proto" package: "shop" syntax: "proto3"
message_type { name: "Refund" field { name: "id" number: 1 type: TYPE_INT64 label: LABEL_OPTIONAL } }
message_type {
  name: "Order"
  field { name: "notes" number: 1 type: TYPE_MESSAGE label: LABEL_REPEATED type_name: ".shop.Order.NotesEntry" }
  nested_type {
    name: "NotesEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
    field { name: "value" number: 2 type: TYPE_STRING label: LABEL_OPTIONAL }
  }
  nested_type {
    name: "Line"
    field { name: "sku" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
    field { name: "count" number: 2 type: TYPE_INT32 label: LABEL_OPTIONAL }
  }
}
"""

# This client refuses data of five bytes or fewer, even if a header names its schema.
KEY = 1 << 40

job = json.loads(sys.argv[1])
client = sr.SchemaRegistryClient({"url": job["registry"]})
by_topic = {"subject.name.strategy": sr.topic_subject_name_strategy}
money_avro, order_avro, money_json, refund_json = map(json.dumps, job["schemas"])

pool = descriptor_pool.DescriptorPool()
pool.Add(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()))
Line = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order.Line"))


def with_money(text, kind, name, money):
    """Registers the reference under a subject of Python's own, so that the schema gets another id than Rust's."""
    subject = f"python-{name}"
    client.register_schema(subject, sr.Schema(money, kind))
    return sr.Schema(text, kind, [sr.SchemaReference(name, subject, 1)])


def read_line(payload, context):
    # The registry in the tests can't turn a file's text into a descriptor, so the indexes are checked here.
    schema_id = sr.common.serde.SchemaId("PROTOBUF")
    sr.dual_schema_id_deserializer(payload, context, schema_id)
    assert schema_id.message_indexes == [1, 0], schema_id.message_indexes
    schema = client.get_schema(schema_id.id) if schema_id.id else client.get_schema_by_guid(str(schema_id.guid))
    assert "message Line" in schema.schema_str
    return ProtobufDeserializer(Line, dict(by_topic))(payload, context)


# Each format's value, its reader, and what makes its writer.
FORMATS = {
    "avro": (
        {
            "id": UUID("67e55044-10b1-426f-9247-bb680e5fe0c8"),
            "placed": datetime(2026, 12, 25, 8, 27, 58, 760000, timezone.utc),
            "total": {"amount": Decimal("12.50"), "currency": "EUR"},
            "note": "f\u00fcr Ada",
        },
        AvroDeserializer(client, conf=dict(by_topic)),
        lambda conf: AvroSerializer(client, with_money(order_avro, "AVRO", "shop.Money", money_avro), conf=conf),
    ),
    "json": (
        {"total": {"amount": "12.50", "currency": "EUR"}},
        JSONDeserializer(None, schema_registry_client=client, conf=dict(by_topic)),
        lambda conf: JSONSerializer(with_money(refund_json, "JSON", "money.json", money_json), client, conf=conf),
    ),
    "protobuf": (Line(sku="book", count=2), read_line, lambda conf: ProtobufSerializer(Line, client, conf)),
}

brokers = {"bootstrap.servers": job["brokers"]}
consumer, producer, count = Consumer({**brokers, "group.id": "python"}), Producer(brokers), 0
for topic in job["topics"]:
    value, read, writer = FORMATS[topic.rsplit(".", 1)[1]]
    consumer.assign([TopicPartition(topic, 0, 0)])
    for framing in [sr.prefix_schema_id_serializer, sr.header_schema_id_serializer][: job["framings"]]:
        message = consumer.poll(60)
        assert message and not message.error(), message and message.error()
        key_context, context = (SerializationContext(topic, part, message.headers()) for part in (MessageField.KEY, MessageField.VALUE))
        assert AvroDeserializer(client, conf=dict(by_topic))(message.key(), key_context) == KEY
        found = read(message.value(), context)
        assert found == value, found
        count += 1

        conf, headers = {**by_topic, "schema.id.serializer": framing}, []
        key_context.headers = context.headers = headers
        key = AvroSerializer(client, '"long"', conf=dict(conf))(KEY, key_context)
        producer.produce(topic, writer(conf)(value, context), key, headers=headers)
assert producer.flush(60) == 0
print("read", count)
