//! Several processes as one fleet, on real Kafka.

mod access;
mod letters;
mod limits;
mod orders;
mod page;
mod pauses;
mod scale;
mod search;
mod topic;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use karafka_core::AppBuilder;
use karafka_core::fleet::Fleet;
use karafka_core::prelude::*;
use karafka_tests::{Fixture, Log, Writer, eventually, until_eq};
use rdkafka::producer::BaseRecord;
use serde_json::Value;

use crate::cli::{Ran, run};
use crate::http::support::{Answer, HOUR, Service, TOKEN, request};

const COMPACT: &[(&str, &str)] = &[("cleanup.policy", "compact")];

/// A topic of orders, with a dead letter queue and a fleet's topic.
struct Shop {
    fixture: Fixture,
    fleet: String,
    queue: String,
    /// Each message's partition and offset.
    handled: Log<(i32, i64)>,
    is_mended: Arc<AtomicBool>,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

impl Shop {
    fn new(partitions: i32) -> Self {
        let shop = Self::without_fleet_topic(partitions);
        shop.fixture.kafka.create_topic_with(&shop.fleet, 2, COMPACT).unwrap();
        shop
    }

    fn without_fleet_topic(partitions: i32) -> Self {
        let fixture = Fixture::new(partitions);
        let (fleet, queue) = (format!("{}.fleet", fixture.topic), fixture.another_topic("dlq", 1));
        Self { fixture, fleet, queue, handled: Log::default(), is_mended: Arc::default() }
    }

    fn topic(&self) -> &str {
        &self.fixture.topic
    }

    fn settings(&self, name: &str) -> Fleet {
        Fleet::on(&self.fleet).process_name(name).version("7.1").report_interval(Duration::from_millis(200))
    }

    /// A payload that begins with `bad` fails for good and one with `later` for an hour, each with its payload for the
    /// error, until the shop is mended.
    fn route(&self) -> Route {
        let state = (self.handled.clone(), Arc::clone(&self.is_mended));
        let handle = |(handled, is_mended): (Log<(i32, i64)>, Arc<AtomicBool>), message: Message, _| async move {
            let text = String::from_utf8_lossy(message.payload().unwrap_or_default()).into_owned();
            match text.split(' ').next().filter(|_| !is_mended.load(SeqCst)) {
                Some("bad") => Err(Failure::permanent(text)),
                Some("later") => Err(text.into()),
                _ => {
                    handled.push((message.partition().get(), message.offset().get()));
                    Ok(())
                }
            }
        };
        let route = Route::each_with(self.topic(), state, handle).backoff(Backoff::fixed(HOUR));
        route.dead_letter_queue(DeadLetterQueue::new(&self.queue))
    }

    fn app(&self, name: &str, route: Route) -> AppBuilder {
        self.fixture.app().statistics_interval(Duration::from_millis(200)).fleet(self.settings(name)).route(route)
    }

    async fn start(&self, name: &str) -> Service {
        Service::start(self.app(name, self.route())).await
    }

    /// Runs a command that is given `--topic` too.
    async fn command(&self, args: &str) -> Ran {
        run(&self.app("cli", self.route()), &format!("{args} --topic {}", self.topic())).await
    }

    async fn status(&self, args: &str) -> Ran {
        run(&self.app("cli", self.route()), &format!("status {args}")).await
    }

    /// Writes keys and payloads to a partition.
    fn write(&self, partition: i32, messages: &[(&str, &str)]) {
        self.fixture.write(self.topic(), messages.iter().map(|(key, payload)| (partition, *key, *payload)));
    }

    /// Writes to the fleet's topic as another release would. Each key lacks its prefix.
    fn post(&self, partition: i32, records: impl IntoIterator<Item = (String, Value)>) {
        let writer = Writer::new(&self.fixture.kafka.brokers(), &[]);
        for (key, value) in records {
            let (key, value) = (format!("karafka:fleet:{key}"), value.to_string());
            writer.send(BaseRecord::to(&self.fleet).partition(partition).key(key.as_bytes()).payload(value.as_bytes()));
        }
        writer.flush();
    }

    fn handled_in(&self, partition: i32) -> Vec<i64> {
        self.handled.pick(|(its, offset)| (*its == partition).then_some(*offset))
    }

    async fn has_handled(&self, partition: i32, offsets: &[i64]) {
        until_eq(&format!("the offsets of partition {partition}"), offsets.to_vec(), || self.handled_in(partition))
            .await;
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list"))
}

impl Service {
    async fn post(&self, path: &str) -> Answer {
        request("POST", &self.url(path), Some(&format!("Bearer {TOKEN}"))).await
    }

    /// Waits until the fleet looks as wanted.
    async fn sees(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || Some(self.get("/fleet").await.json()).filter(&wanted)).await
    }

    /// Waits until so many processes own partitions, and every partition is as wanted.
    async fn sees_all(&self, owners: usize, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let is_settled = |view: &Value| {
            let owns = |process: &&Value| process["presence"] == "reporting" && process["partitions"] != 0;
            let is_owned = |partition: &Value| items(&partition["owners"]).len() == 1 && wanted(partition);
            items(&view["processes"]).iter().filter(owns).count() == owners
                && items(&view["partitions"]).iter().all(is_owned)
        };
        self.sees(what, is_settled).await
    }

    /// The last line of a search's answer.
    async fn scan(&self, path: &str) -> Value {
        let answer = self.get(&format!("/fleet/topics/{path}")).await;
        assert_eq!(answer.status, 200, "{answer:?}");
        serde_json::from_str(answer.text.lines().last().unwrap()).unwrap()
    }
}

impl Answer {
    /// Requires success, with these words in the detail.
    #[track_caller]
    fn did(&self, says: &str) -> Value {
        let body = self.json();
        assert!(
            self.status / 100 == 2 && body["detail"].as_str().unwrap().contains(says),
            "{body} should say {says:?}"
        );
        body
    }
}

impl Ran {
    #[track_caller]
    fn says(self, code: u8, words: &[&str]) -> Self {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(self.code == code && words.iter().all(|word| said.contains(word)), "{code}, {words:?}: {self:#?}");
        self
    }
}
