//! What several of the tests use.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::extension::{Groups, Split};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, LaneId, Source};
use parking_lot::Mutex;

pub(crate) const TOPIC: &str = "orders";
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MINUTE: Duration = Duration::from_secs(60);

pub(crate) fn app(route: Route) -> AppBuilder {
    App::builder("shop").route(route)
}

pub(crate) fn order(payload: &str) -> Record {
    Record::to(TOPIC).payload(payload)
}

/// A list that handlers add to and a test reads. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub(crate) fn push(&self, item: T) {
        self.0.lock().push(item);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }
}

/// A route that notes each offset. Then it fails for good on "poison", fails for now on "flaky",
/// and takes as many seconds as a payload that is a number says.
pub(crate) fn noting() -> (Route, Log<i64>) {
    let seen = Log::default();
    let route = Route::each_with(TOPIC, seen.clone(), async |seen: Log<i64>, message: Message, _: Context| {
        seen.push(message.offset().get());
        match message.text()? {
            "poison" => return Err(Failure::permanent("it makes no sense")),
            "flaky" => return Err("the database is away".into()),
            other => {
                if let Ok(seconds) = other.parse::<u32>() {
                    tokio::time::sleep(SECOND * seconds).await;
                }
            }
        }
        Ok(())
    });
    (route, seen)
}

/// A route that sends each message's content on to "invoices".
pub(crate) fn forwarding() -> Route {
    Route::each(TOPIC, async |message: Message, ctx: Context| {
        ctx.producer().send(Record::to("invoices").content_of(&message)).await?;
        Ok(())
    })
}

/// Gives the keys "a", "b", "c" and so on a lane each.
pub(crate) struct LaneForEachLetter;

impl Split for LaneForEachLetter {
    fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
        messages.iter().map(|message| LaneId::new((message.key().unwrap()[0] - b'a').into())).collect()
    }
}
