//! Counts page views with `karafka-core` alone. Each partition's consumer adds up in memory and
//! stores its counts now and then. With manual offsets, nothing is committed before it is stored.
//!
//! `cargo run --release --example tally` needs no set-up; `KARAFKA_BROKERS` names a cluster instead.

mod support;

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use karafka_core::prelude::*;
use tokio::sync::watch;

use support::{Broker, PATIENCE, new_group, send_all};

const PAGES: [&str; 3] = ["/home", "/cart", "/help"];
const VIEWS: usize = 300;
const PARTITIONS: i32 = 2;

type Counts = BTreeMap<String, usize>;

struct Tally {
    /// Stands in for a database.
    store: watch::Sender<Counts>,
    counts: Counts,
    last: Option<Position>,
}

impl Tally {
    fn flush(&mut self, ctx: &Context) -> Result<(), Failure> {
        let Some(last) = self.last.take() else { return Ok(()) };
        for (page, count) in std::mem::take(&mut self.counts) {
            self.store.send_modify(|stored| *stored.entry(page).or_default() += count);
        }
        Ok(ctx.mark_as_consumed(last)?) // and with it all that came before
    }
}

impl Consumer for Tally {
    async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        for message in batch {
            *self.counts.entry(message.text()?.to_owned()).or_default() += 1;
            self.last = Some(message.position());
        }
        Ok(())
    }

    async fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }

    async fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> Result<(), Failure> {
        // The next owner of a lost partition is counting these views already.
        if revocation.is_lost() { Ok(()) } else { self.flush(ctx) }
    }

    async fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.flush(ctx)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let broker = Broker::start()?;
    let group = new_group("tally");
    let topic = format!("{group}.views");
    broker.create_topic(&topic, PARTITIONS)?;

    let (store, mut stored) = watch::channel(Counts::new());
    let open = move |_: Lane| std::future::ready(Ok(Tally { store: store.clone(), counts: Counts::new(), last: None }));
    let route = Route::consumer(&topic, open).manual_offsets().tick_interval(Duration::from_millis(200));
    let running = App::builder(&group).brokers(broker.address()).route(route).build()?.start().await?;

    let views = PAGES.into_iter().cycle().take(VIEWS).map(|page| Record::to(&topic).key(page).payload(page));
    send_all(running.handle().producer(), views).await?;
    tokio::time::timeout(PATIENCE, stored.wait_for(|counts| counts.values().sum::<usize>() >= VIEWS)).await??;
    running.stop().await?;

    for (page, count) in stored.borrow().iter() {
        println!("{page}: {count} views");
        assert_eq!(*count, VIEWS / PAGES.len());
    }
    let lag = broker.lag(&group, &topic, PARTITIONS)?;
    println!("lag: {lag}");
    assert_eq!(lag, 0, "all that is stored is committed");
    Ok(())
}
