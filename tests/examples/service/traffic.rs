//! Orders for the embedded broker: 25 a second at most.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{Handle, Phase};
use tokio::time::MissedTickBehavior;

use crate::{ORDERS, Order};

const CUSTOMERS: u32 = 200;

/// Until the app stops taking work.
pub(crate) async fn place_orders(app: Handle) -> Result<(), Failure> {
    let mut pace = tokio::time::interval(Duration::from_millis(40));
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut id = 0_u32;
    while app.phase() == Phase::Running {
        id = id.wrapping_add(1);
        let customer = format!("customer-{}", fastrand::u32(..CUSTOMERS));
        let record = Record::to(ORDERS).key(customer.as_str());
        let record = match id % 400 {
            // An old client still sends XML.
            20 => record.payload(format!("<order id='{id}'/>")),
            _ => record.json(&Order { id, customer, cents: fastrand::u32(100..10_000) })?,
        };
        if let Err(error) = app.producer().send(record).await {
            tracing::debug!("order {id} was not placed: {error}");
        }
        pace.tick().await;
    }
    Ok(())
}
