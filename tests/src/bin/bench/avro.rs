//! The Avro workload's schema, and a registry that has it.

use anyhow::Result;
use karafka_core::Record;
use karafka_core::schema::{Schema, SchemaRegistry};
use karafka_testing::{RegistryServer, TestRegistry};
use serde_json::{Value, json};

use crate::data::Order;

fn schema(more_fields: &[Value]) -> Schema {
    Schema::avro(definition(more_fields))
}

pub(crate) fn definition(more_fields: &[Value]) -> String {
    let field = |name, kind| json!({ "name": name, "type": kind });
    let record = |name, fields: Vec<Value>| json!({ "type": "record", "name": name, "fields": fields });
    let item = record(
        "Item",
        vec![field("sku", json!("string")), field("quantity", json!("int")), field("cents", json!("long"))],
    );
    let items = field("items", json!({ "type": "array", "items": item }));
    let fields =
        [field("id", json!("long")), field("customer", json!("string")), field("note", json!("string")), items];
    record("Order", [&fields, more_fields].concat()).to_string()
}

/// Each process has one of its own, in which the schema has the same id.
pub(crate) struct Registry {
    writer: SchemaRegistry,
    runtime: tokio::runtime::Runtime,
    pub(crate) server: RegistryServer,
}

impl Registry {
    pub(crate) fn start() -> Result<Self> {
        let (registry, runtime) =
            (TestRegistry::new(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let writer = registry.client().build()?;
        runtime.block_on(writer.register("orders-value", &schema(&[])))?;
        Ok(Self { writer, runtime, server: registry.serve()? })
    }

    pub(crate) fn encode(&self, order: &Order) -> Result<Vec<u8>> {
        let record = self.runtime.block_on(self.writer.encode(Record::to("orders"), order))?;
        Ok(record.payload_bytes().unwrap_or_default().to_vec())
    }

    pub(crate) fn reader(&self, resolves: bool) -> Result<SchemaRegistry> {
        let newer = resolves.then(|| schema(&[json!({ "name": "coupon", "type": "string", "default": "" })]));
        Ok(newer
            .into_iter()
            .fold(SchemaRegistry::builder(self.server.url()), |it, schema| it.schema::<Order>(schema))
            .build()?)
    }

    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }
}
