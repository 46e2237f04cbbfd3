//! Traits that the public types have by inference. Losing one would break users' code, and no other test.

use std::error::Error;

use karafka_core::cli::Cli;
use karafka_core::http::{Http, HttpError, Server};
use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::*;
use karafka_pro::{TopicIterator, TopicIteratorBuilder};
use karafka_testing::*;

const fn shared<T: Send + Sync + 'static>() {}
const fn cloned<T: Clone + Send + Sync + 'static>() {}
const fn error<T: Error + Send + Sync + 'static>() {}
const fn polled<T: Send + Unpin>() {}
fn spawnable(_: impl Future + Send) {}

const _: () = {
    shared::<(Reader, Server, TopicIteratorBuilder, Harness, Kafka, EmbeddedBroker)>();
    cloned::<(Producer, Record, Delivered, Fetched, Http, Settings)>();
    cloned::<(ClientBuilder, ReaderBuilder, admin::AdminBuilder, HarnessBuilder, KafkaBuilder)>();
    cloned::<(Simulation, Variant, Report, History)>();
    polled::<(Delivery, TopicIterator, Cli<'static>)>();
    error::<ReadError>();
    error::<HttpError>();
    error::<BrokerError>();
    error::<Violation>();
};

const _: fn(Cli<'static>, Handle, Reader, TopicIteratorBuilder, Harness) = |cli, app, mut reader, iterator, harness| {
    spawnable(cli.run());
    spawnable(Http::new().serve(app));
    spawnable(reader.partitions("orders"));
    spawnable(reader.offsets(&[], SeekTarget::End));
    spawnable(reader.next());
    spawnable(iterator.start());
    spawnable(harness.send(Record::to("orders")));
    spawnable(harness.revoke(0));
    spawnable(harness.restart());
};
