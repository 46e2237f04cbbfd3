//! What the drivers for Rust's other Kafka libraries share.

mod meter;

use serde::Deserialize;

pub use meter::Meter;

#[derive(Deserialize)]
#[expect(dead_code, reason = "decoding is the work")]
pub struct Order {
    id: u64,
    customer: String,
    note: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "decoding is the work")]
struct Item {
    sku: String,
    quantity: u32,
    cents: u64,
}
