//! Orders for the embedded broker: 25 a second at most.

use std::time::Duration;

use karafka_core::Producer;
use karafka_core::prelude::*;
use tokio::time::MissedTickBehavior;

use crate::{ORDERS, Order};

const CUSTOMERS: u32 = 200;

/// Until it is dropped.
pub(crate) async fn place_orders(producer: &Producer) -> Result<(), Failure> {
    let mut pace = tokio::time::interval(Duration::from_millis(40));
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for id in 1.. {
        let customer = format!("customer-{}", fastrand::u32(..CUSTOMERS));
        let record = Record::to(ORDERS).key(customer.as_str());
        if let Err(error) =
            producer.send(record.json(&Order { id, customer, cents: fastrand::u32(100..10_000) })?).await
        {
            tracing::debug!("order {id} was not placed: {error}");
        }
        pace.tick().await;
    }
    Ok(())
}
