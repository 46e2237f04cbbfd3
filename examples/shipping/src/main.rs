//! Parcels from a single partition, each of which takes 10 ms. One line on the route spreads them
//! over eight lanes. When the label printer jams, the lanes collapse into one until that is past.
//!
//! `cargo run -p shipping` needs no set-up; `KARAFKA_BROKERS` names a cluster instead.

#[path = "../../support.rs"]
mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use support::{Broker, TIMEOUT, new_group};

const PARCELS: usize = 160;
const CUSTOMERS: usize = 40;
const JAMMED_PARCEL: usize = 40;

#[derive(Clone)]
struct Depot {
    jams: bool,
    in_hand: Arc<AtomicUsize>,
    shipped: UnboundedSender<Shipment>,
}

struct Shipment {
    parcel: usize,
    collapsed: bool,
    /// How many parcels were being handled when this one began.
    at_once: usize,
    began: Instant,
}

async fn ship(depot: Depot, message: Message, ctx: Context) -> Result<(), Failure> {
    let parcel = message.text()?.parse().permanent()?;
    if depot.jams && parcel == JAMMED_PARCEL && ctx.attempt() == 1 {
        return Err(format!("the printer jammed on parcel {parcel}").into());
    }
    let (began, at_once) = (Instant::now(), depot.in_hand.fetch_add(1, SeqCst) + 1);
    tokio::time::sleep(Duration::from_millis(10)).await; // the carrier's service
    depot.in_hand.fetch_sub(1, SeqCst);
    Ok(depot.shipped.send(Shipment { parcel, collapsed: ctx.is_collapsed(), at_once, began })?)
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let (broker, group) = (&Broker::start()?, new_group("shipping"));
    // So few keys hash unevenly, and the handler keeps no state by key, so they are dealt by load.
    let lanes = |count| VirtualPartitions::by_key().max_partitions(count).balanced();
    let one = summarise("1 lane", &run(broker, &format!("{group}.one-lane"), lanes(1), false).await?);
    let eight = run(broker, &format!("{group}.eight-lanes"), lanes(8), false).await?;
    println!("{:.1} times as fast\n", one.div_duration_f64(summarise("8 lanes", &eight)));
    assert!(eight.iter().any(|shipment| shipment.at_once > 1), "lanes run side by side");

    // A collapse lasts until all that had been handed out is done, so a short reach keeps it short.
    let jammed = run(broker, &format!("{group}.jam"), lanes(8).max_ahead(32), true).await?;
    let collapsed: Vec<_> = jammed.iter().filter(|shipment| shipment.collapsed).collect();
    let mut after = jammed.iter().skip_while(|shipment| !shipment.collapsed).filter(|shipment| !shipment.collapsed);
    let (first, next) = collapsed.first().zip(after.next()).ok_or("it did not collapse and spread again")?;
    println!("collapsed at parcel {}, and shipped {} one by one, in order", first.parcel, collapsed.len());
    println!("spread again at parcel {}", next.parcel);
    assert!(collapsed.is_sorted_by_key(|shipment| shipment.parcel));
    assert!(collapsed.iter().all(|shipment| shipment.at_once == 1));
    Ok(())
}

/// Ships every parcel. The name is that of the topic and of the group.
async fn run(broker: &Broker, name: &str, lanes: VirtualPartitions, jams: bool) -> Result<Vec<Shipment>, Failure> {
    broker.create_topic(name, 1)?;
    let (shipped, mut reports) = unbounded_channel();
    let route = Route::each_with(name, Depot { jams, in_hand: Arc::default(), shipped }, ship)
        .backoff(Backoff::fixed(Duration::from_millis(100)))
        .virtual_partitions(lanes);
    let running = App::builder(name).brokers(broker.address()).route(route).build()?.start().await?;

    let record = |parcel| Record::to(name).key(format!("customer-{}", parcel % CUSTOMERS)).payload(format!("{parcel}"));
    running.handle().producer().send_all((0..PARCELS).map(record)).await?;
    let mut shipments = Vec::new();
    while shipments.len() < PARCELS {
        shipments.push(tokio::time::timeout(TIMEOUT, reports.recv()).await?.ok_or("the app stopped early")?);
    }
    running.stop().await?;

    for customer in 0..CUSTOMERS {
        let parcels = shipments.iter().map(|shipment| shipment.parcel).filter(|parcel| parcel % CUSTOMERS == customer);
        assert!(parcels.eq((customer..PARCELS).step_by(CUSTOMERS)), "each customer's parcels go once, and in order");
    }
    assert_eq!(broker.lag(name, name, 1)?, 0);
    Ok(shipments)
}

fn summarise(lanes: &str, shipments: &[Shipment]) -> Duration {
    let took = shipments[shipments.len() - 1].began - shipments[0].began;
    let at_once = shipments.iter().map(|shipment| shipment.at_once).max().unwrap_or(0);
    println!("on {lanes}: {} parcels, up to {at_once} at once, in {took:.2?}", shipments.len());
    took
}
