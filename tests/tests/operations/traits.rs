//! Traits that the public types have by inference. Losing one would break users' code, and no other test.

use std::error::Error;

use karafka_core::cli::Cli;
use karafka_core::http::{Http, HttpError, Server};
use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::*;
use karafka_pro::prelude::*;
use karafka_pro::{TopicIterator, TopicIteratorBuilder};
use karafka_testing::*;

const fn shared<T: Send + Sync + 'static>() {}
const fn cloned<T: Clone + Send + Sync + 'static>() {}
const fn error<T: Error + Send + Sync + 'static>() {}
const fn polled<T: Send + Unpin>() {}
fn spawnable(_: impl Future + Send) {}

const _: () = {
    shared::<(App, Running, Client, Coordinator, InlineInsights, Synchronized, admin::Admin)>();
    cloned::<(AppBuilder, Handle, PartitionHandle, Route, Backoff, DeadLetterQueue, SkipRule, OAuthToken)>();
    cloned::<(Context, Message, Batch, Position, Lane, Failure)>();
    cloned::<(Statistics, Status, Health, ErrorEvent, Source, Event<'static>)>();
    cloned::<(VirtualPartitions, ParallelKeys, LagCompensation, Transactions, TopicPattern, Key<'static>)>();
    shared::<(Reader, Server, TopicIteratorBuilder, Harness, Kafka, EmbeddedBroker)>();
    cloned::<(Producer, Record, Delivered, Fetched, Http, Settings)>();
    cloned::<(ClientBuilder, ReaderBuilder, admin::AdminBuilder, HarnessBuilder, KafkaBuilder)>();
    cloned::<(Simulation, Variant, Report, History)>();
    cloned::<(ProducerBuilder, Call, Next, schema::SchemaRegistry, schema::SchemaRegistryBuilder, TestRegistry)>();
    polled::<(Reply, Delivery, TopicIterator, Cli<'static>)>();
    error::<BuildError>();
    error::<InvalidSetting>();
    error::<RunError>();
    error::<CommandError>();
    error::<KafkaError>();
    error::<admin::AdminError>();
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

const _: fn(App, Running, Context) = |app, running, ctx| {
    let handle = running.handle();
    spawnable(app.run());
    spawnable(running.stop());
    spawnable(handle.status());
    spawnable(handle.stopped());
    spawnable(ctx.stopping());
    spawnable(ctx.synchronize());
    spawnable(ctx.producer().send_all(Vec::<Record>::new()));
};
