//! A partitioner, a filter and an observer of one's own, through `karafka_core::extension`.
//! Express orders get a lane to themselves, so they overtake the others; an order that is sent
//! twice is handled once; and an audit counts what was handled and what was dropped.
//!
//! `cargo run -p extensions` needs no set-up; `KARAFKA_BROKERS` names a cluster instead.

#[path = "../../support.rs"]
mod support;

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;

use karafka_core::extension::{Filter, FilterContext, Groups, Observe, Split, Verdict};
use karafka_core::prelude::*;
use karafka_core::{Event, LaneId, Source};
use tokio::sync::watch;

use support::{Broker, TIMEOUT, new_group};

const STANDARD: LaneId = LaneId::new(0);
const EXPRESS: LaneId = LaneId::new(1);
const ORDERS: [(u32, bool); 8] =
    [(1, false), (2, false), (1, false), (3, false), (4, true), (2, false), (4, true), (5, true)];

/// The partitioner.
struct ByUrgency;

impl Split for ByUrgency {
    fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
        messages.iter().map(|message| if message.header("express").is_some() { EXPRESS } else { STANDARD }).collect()
    }
}

/// The filter. It remembers the last keys that passed, with their offsets.
#[derive(Default)]
struct Duplicates(VecDeque<(Vec<u8>, Offset)>);

impl Duplicates {
    const REMEMBERED: usize = 100;
}

impl Filter for Duplicates {
    fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
        // A message that is fetched again comes here again, and is no duplicate of itself.
        let is_earlier = |(key, offset): &(Vec<u8>, Offset)| message.key() == Some(key) && *offset < message.offset();
        if self.0.iter().any(is_earlier) { Verdict::Drop } else { Verdict::Pass }
    }

    fn passed(&mut self, message: &Message, _: &FilterContext<'_>) {
        self.0.extend(message.key().map(|key| (key.to_vec(), message.offset())));
        self.0.drain(..self.0.len().saturating_sub(Self::REMEMBERED));
    }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    handled: usize,
    dropped: usize,
}

/// The observer.
struct Audit(watch::Sender<Totals>);

impl Observe for Audit {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        match event {
            Event::Handled { offsets, .. } => self.0.send_modify(|totals| totals.handled += offsets.len()),
            Event::Skipped { .. } => self.0.send_modify(|totals| totals.dropped += 1),
            _ => {}
        }
    }
}

type Packed = watch::Sender<BTreeMap<LaneId, Vec<u32>>>;

async fn pack(packed: Packed, message: Message, ctx: Context) -> Result<(), Failure> {
    let (order, lane) = (message.text()?.parse().permanent()?, ctx.lane().id());
    // The standard lane is held up until an express order from behind it is out.
    if lane == STANDARD {
        packed.subscribe().wait_for(|packed| packed.contains_key(&EXPRESS)).await?;
    }
    packed.send_modify(|packed| packed.entry(lane).or_default().push(order));
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let broker = Broker::start()?;
    let group = new_group("extensions");
    let topic = format!("{group}.orders");
    broker.create_topic(&topic, 1)?;

    let (packed, (audit, mut totals)) = (Packed::default(), watch::channel(Totals::default()));
    let route =
        Route::each_with(&topic, packed.clone(), pack).partitioner(|_| ByUrgency).filter(|_| Duplicates::default());
    let running =
        App::builder(&group).brokers(broker.address()).route(route).observer(Audit(audit)).build()?.start().await?;

    let record = |(order, express): (u32, bool)| {
        let record = Record::to(&topic).key(order.to_string()).payload(order.to_string());
        if express { record.null_header("express") } else { record }
    };
    running.handle().producer().send_all(ORDERS.map(record)).await?;
    let all_seen = totals.wait_for(|totals| totals.handled + totals.dropped >= ORDERS.len());
    let Totals { handled, dropped } = *tokio::time::timeout(TIMEOUT, all_seen).await??;
    running.stop().await?;

    let (packed, lag) = (packed.borrow().clone(), broker.lag(&group, &topic, 1)?);
    packed.iter().for_each(|(lane, orders)| println!("lane {lane}: {orders:?}"));
    println!("{handled} orders were handled, and {dropped} duplicates were dropped\nlag: {lag}");
    assert_eq!(packed, [(STANDARD, vec![1, 2, 3]), (EXPRESS, vec![4, 5])].into());
    assert_eq!((handled, dropped, lag), (5, 3, 0));
    Ok(())
}
