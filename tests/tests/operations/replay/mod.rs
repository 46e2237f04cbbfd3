//! Listing and replaying dead letters.

mod choosing;
mod handlers;
mod incident;
mod progress;
mod retries;
mod stopping;

use karafka_core::prelude::*;
use karafka_tests::{Fixture, Log, TIMEOUT, Writer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use serde_json::Value;

use crate::cli::{Ran, run};

/// A source topic, and a dead letter topic with one partition.
struct Office {
    fixture: Fixture,
    queue: String,
}

impl Ran {
    /// Checks the exit code, and that either output has these words.
    #[track_caller]
    fn exits(self, code: u8, words: &[&str]) -> Self {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(self.code == code && words.iter().all(|word| said.contains(word)), "{code}, {words:?}: {self:#?}");
        self
    }

    fn letters(&self) -> Vec<Value> {
        self.json()["letters"].as_array().unwrap().clone()
    }
}

impl Office {
    fn new() -> Self {
        let fixture = Fixture::new(1);
        Self { queue: fixture.another_topic("dlq", 1), fixture }
    }

    fn topic(&self) -> &str {
        &self.fixture.topic
    }

    fn progress_group(&self) -> String {
        format!("{}.replay.{}", self.fixture.group, self.topic())
    }

    /// Writes letters of these offsets of source partition 0, as the manual describes them.
    fn post(&self, offsets: impl IntoIterator<Item = i64>) {
        self.post_as(&self.fixture.group, offsets.into_iter().map(|offset| (0, offset.to_string())));
    }

    fn post_as(&self, group: &str, places: impl IntoIterator<Item = (i32, String)>) {
        let writer = Writer::new(&self.fixture.kafka.brokers(), &[]);
        for (partition, offset) in places {
            let (key, error) = (format!("key-{offset}"), format!("error {offset}."));
            let headers = [
                ("source_topic", self.topic()),
                ("source_partition", &partition.to_string()),
                ("source_offset", &offset),
                ("source_timestamp", "1000"),
                ("source_consumer_group", group),
                ("source_attempts", "2"),
                ("source_error", &error),
            ]
            .into_iter()
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
            writer.send(BaseRecord::to(&self.queue).key(key.as_bytes()).payload(&b"the payload"[..]).headers(headers));
        }
        writer.flush();
    }

    /// A route that records offsets, and fails at those that are `bad`.
    fn recording(&self, bad: &'static [i64]) -> (Route, Log<i64>) {
        let seen = Log::default();
        let route = Route::each_with(self.topic(), seen.clone(), move |seen, message: Message, _| async move {
            seen.push(message.offset().get());
            if bad.contains(&message.offset().get()) { Err("still broken".into()) } else { Ok(()) }
        });
        (route, seen)
    }

    /// The offsets that a replay with these options gives to a sound handler.
    async fn replayed(&self, options: &str) -> Vec<i64> {
        let (route, seen) = self.recording(&[]);
        self.dlq(&route, &format!("replay --yes {options}")).await.exits(0, &[]);
        seen.all()
    }

    async fn dlq(&self, route: &Route, arguments: &str) -> Ran {
        let route = route.clone().dead_letter_queue(DeadLetterQueue::new(&self.queue).max_retries(0));
        dlq(self.fixture.app().route(route), arguments).await
    }
}

async fn dlq(app: karafka_core::AppBuilder, arguments: &str) -> Ran {
    tokio::time::timeout(TIMEOUT, run(&app, &format!("dlq --timeout 60s {arguments}"))).await.expect("it ends")
}
