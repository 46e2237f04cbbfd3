//! Keys, values and precedence.

use std::time::Duration;

use super::*;
use crate::{DeadLetterQueue, SkipRule};

const EVERY_KEY: [(&str, &str); 35] = [
    ("brokers", "localhost:1,localhost:2"),
    ("consumer_group", "shop-staging"),
    ("memory_budget", "1 GB"),
    ("concurrency", "7"),
    ("commit_interval", "1s 500ms"),
    ("revoke_timeout", "2m 30s"),
    ("shutdown_timeout", "3m"),
    ("hung_after", "1h"),
    ("statistics_interval", "0s"),
    ("http.address", "127.0.0.1:8080"),
    ("kafka.client.rack", "west"),
    ("kafka.log_level", "5"),
    ("consumer_kafka.fetch.min.bytes", "100"),
    ("producer_kafka.linger.ms", "20"),
    ("routes.orders.consumer_group", "billing"),
    ("routes.orders.subscription_group", "apart"),
    ("routes.orders.max_messages", "50"),
    ("routes.orders.max_bytes", "64 KiB"),
    ("routes.orders.min_messages", "5"),
    ("routes.orders.max_wait_time", "250ms"),
    ("routes.orders.timeout", "40s"),
    ("routes.orders.tick_interval", "9s"),
    ("routes.orders.discovery_interval", "7s"),
    ("routes.orders.offset_metadata_limit", "2 KiB"),
    ("routes.orders.initial_offset", "latest"),
    ("routes.orders.out_of_range", "stop"),
    ("routes.orders.backoff.first", "2s"),
    ("routes.orders.backoff.longest", "1m"),
    ("routes.orders.backoff.jitter", "false"),
    ("routes.orders.dead_letter_queue.topic", "orders.dlq"),
    ("routes.orders.dead_letter_queue.max_retries", "3"),
    ("routes.orders.flood_guard.burst", "10"),
    ("routes.orders.flood_guard.refill_every", "5s"),
    ("routes.orders.flood_guard.including_permanent", "true"),
    ("routes.orders.kafka.isolation.level", "read_uncommitted"),
];

#[test]
fn every_key_can_be_set_from_each_source_and_is_described_as_it_was_written() {
    let file: String = EVERY_KEY.iter().map(|(key, value)| format!("{key} = {value:?}\n")).collect();
    let variables = EVERY_KEY.map(|(key, value)| (format!("KARAFKA_{}", key.to_uppercase().replace('.', "_")), value));
    let set = EVERY_KEY.iter().rfold(Settings::new(), |settings, (key, value)| settings.set(key, value));
    for settings in [toml(&file), Settings::new().env_from(variables), set] {
        let app = shop().settings(settings);
        assert_has(&app, &EVERY_KEY);
        assert_eq!(app.describe().len(), EVERY_KEY.len());
    }
}

#[test]
fn durations_and_sizes_are_read_as_people_write_them() {
    let app = |key, value| settled(shop().settings(Settings::new().set(key, value)));
    for (text, millis) in [
        ("1.5s", 1500),
        ("2m 30s", 150_000),
        ("2m30s", 150_000),
        ("500 ms", 500),
        ("500 milliseconds", 500),
        (" 2 Minutes ", 120_000),
        ("5M", 300_000),
        ("0.5h", 1_800_000),
    ] {
        assert_eq!(app("hung_after", text).hung_after, Duration::from_millis(millis), "{text}");
    }
    for (text, bytes) in
        [("256MiB", 256 << 20), ("256Mi", 256 << 20), ("1 GB", 1_000_000_000), ("1.5 gib", 3 << 29), ("4096", 4096)]
    {
        assert_eq!(app("memory_budget", text).memory_budget, bytes, "{text}");
    }
    let file = "[kafka]\nsocket.timeout.ms = '45s'\nfetch.min.bytes = '1 KiB'\nqueued.max.messages.kbytes = '2MiB'";
    let expected = ["socket.timeout.ms=45000", "fetch.min.bytes=1024", "queued.max.messages.kbytes=2048"];
    assert_eq!(shared_properties(toml(file))[1..], expected);
}

#[test]
fn the_kind_of_source_decides_whatever_the_order_of_the_calls() {
    let sources = [
        properties("max.poll.records=2\nbootstrap.servers=localhost:2"),
        toml("routes.orders.max_messages = 3\nkafka.metadata.broker.list = 'localhost:3'"),
        env(&[("KARAFKA_ROUTES_ALL_MAX_MESSAGES", "4"), ("KARAFKA_BROKERS", "localhost:4")]),
        Settings::new().set("routes.orders.max_messages", 5).set("kafka.bootstrap.servers", "localhost:5"),
    ];
    for count in 0..=sources.len() {
        for shift in 0..count.max(1) {
            let mut given = sources[..count].to_vec();
            given.rotate_left(shift);
            let app = given.into_iter().fold(App::builder("shop"), AppBuilder::settings);
            let app = app.brokers("localhost:1").route(route("orders").max_messages(1));
            let winner = (count + 1).to_string();
            assert_has(&app, &[("routes.orders.max_messages", &winner), ("brokers", &format!("localhost:{winner}"))]);
        }
    }
    let later = toml("concurrency = 1\nhung_after = '1s'").and(toml("concurrency = 2"));
    assert_has(&shop().settings(later), &[("concurrency", "2"), ("hung_after", "1s")]);
}

#[test]
fn a_stronger_source_overrides_a_property_in_every_scope_and_under_every_name() {
    let app = App::builder("shop").route(route("orders").kafka("max.partition.fetch.bytes", 1));
    let app = app.consumer_kafka("fetch.message.max.bytes", 2).producer_kafka("topic.compression.codec", "gzip");
    let app = app.kafka("debug", "broker").kafka("statistics.interval.ms", 1).settings(env(&[
        ("KARAFKA_KAFKA_FETCH_MESSAGE_MAX_BYTES", "3"),
        ("KARAFKA_KAFKA_COMPRESSION_TYPE", "lz4"),
        ("KARAFKA_KAFKA_DEBUG", "security"),
        ("KARAFKA_STATISTICS_INTERVAL", "2s"),
    ]));
    let left: Vec<_> = app.describe().into_iter().filter(|(key, _)| key.contains("kafka.")).collect();
    let expected = [("compression.type", "lz4"), ("debug", "security"), ("fetch.message.max.bytes", "3")];
    assert_eq!(left, expected.map(|(name, value)| (format!("kafka.{name}"), value.to_owned())));
}

#[test]
fn within_one_kind_of_source_the_narrower_key_wins() {
    let file = "routes.orders.kafka.client.rack = 'route'\nconsumer_kafka.client.rack = 'consumers'\n\
        kafka.client.rack = 'all'\nroutes.orders.timeout = '1s'\nroutes.'*'.timeout = '2s'";
    let expected = [
        ("kafka.client.rack", "all"),
        ("consumer_kafka.client.rack", "consumers"),
        ("routes.orders.kafka.client.rack", "route"),
        ("routes.orders.timeout", "1s"),
        ("routes.refunds.timeout", "2s"),
    ];
    assert_has(&shop().route(route("refunds")).settings(toml(file)), &expected);
}

#[test]
fn topics_with_dots_and_dashes_and_one_topic_in_two_groups_are_told_apart() {
    let app = shop().route(route("orders.eu")).route(route("Orders-US")).route(route("orders.kafka"));
    let app = app.route(route("orders").consumer_group("audit"));
    let file = "name = 'renamed'\n[routes.orders]\nmax_messages = 1\nmin_messages = 1\nkafka.client.rack = 'a'\n\
        [routes.orders.eu]\nmax_messages = 2\n[routes.Orders-US]\nmax_messages = 3\n\
        [routes.'orders.kafka']\nmax_messages = 4\n[routes.'orders@audit']\nmax_messages = 5";
    let variables = env(&[
        ("KARAFKA_NAME", "renamed"),
        ("KARAFKA_ROUTES_ORDERS_MAX_MESSAGES", "1"),
        ("KARAFKA_ROUTES_ORDERS_KAFKA_CLIENT_RACK", "a"),
        ("KARAFKA_ROUTES_ORDERS_EU_MAX_MESSAGES", "2"),
        ("KARAFKA_ROUTES__ORDERS_US__MAX_MESSAGES", "3"),
        ("KARAFKA_ROUTES_ORDERS_KAFKA_MAX_MESSAGES", "4"),
        ("KARAFKA_ROUTES_ORDERS_AT_AUDIT_MAX_MESSAGES", "5"),
    ]);
    let expected = [
        ("routes.orders@shop.max_messages", "1"),
        ("routes.orders@shop.consumer_group", "renamed"),
        ("routes.orders.eu.max_messages", "2"),
        ("routes.Orders-US.max_messages", "3"),
        ("routes.orders.kafka.max_messages", "4"),
        ("routes.orders@audit.max_messages", "5"),
        ("routes.orders@audit.kafka.client.rack", "a"),
    ];
    assert_has(&app.clone().settings(toml(file)), &expected);
    assert_has(&app.settings(variables), &expected);
}

#[test]
fn a_part_of_a_policy_is_changed_and_the_rest_kept() {
    let app = shop().route(route("refunds").dead_letter_queue(DeadLetterQueue::new("old").max_retries(2)));
    let app = app.route(route("clicks").skip(SkipRule::permanent_failures()));
    let file = "routes.orders.dead_letter_queue.max_retries = 1\nroutes.orders.backoff.first = '5s'\n\
        routes.refunds.dead_letter_queue = 'new'\nroutes.refunds.backoff.first = '5s'\nroutes.clicks.skip.max_retries = 3";
    let variables =
        [("KARAFKA_ROUTES_ORDERS_DEAD_LETTER_QUEUE", "orders.dlq"), ("KARAFKA_ROUTES_ORDERS_BACKOFF", "2s")];
    let expected = [
        ("routes.orders.dead_letter_queue.topic", "orders.dlq"),
        ("routes.orders.dead_letter_queue.max_retries", "1"),
        ("routes.orders.backoff.first", "2s"),
        ("routes.orders.backoff.longest", "2s"),
        ("routes.refunds.dead_letter_queue.topic", "new"),
        ("routes.refunds.dead_letter_queue.max_retries", "2"),
        ("routes.refunds.backoff.first", "5s"),
        ("routes.refunds.backoff.longest", "30s"),
        ("routes.clicks.skip.max_retries", "3"),
    ];
    assert_has(&app.settings(toml(file)).settings(env(&variables)), &expected);
}

#[test]
fn a_description_hides_secrets_even_under_a_misspelt_name() {
    let settings = toml("http.token = 'hunter2'\nkafka.sasl.password = 'hunter2'\nkafka.sasl.pasword = 'hunter2'");
    let file = properties("ssl.key.password=hunter2");
    let app = shop().kafka("sasl.passwrd", "hunter2").brokers("ann:hunter2@localhost:9092");
    let lines = app.producer_kafka("ssl.key.pem", "hunter2").settings(settings).settings(file).describe();
    assert!(!format!("{lines:?}").contains("hunter2"), "{lines:?}");
    assert_eq!(lines.iter().filter(|(_, value)| value == "[hidden]").count(), 6);
}

#[test]
fn no_section_can_take_one_of_our_variables() {
    for (key, _) in crate::app::settings::keys::APP {
        let first_word = key.split(['_', '.']).next().unwrap();
        assert!(crate::settings::Settings::new().section::<Option<u8>>(first_word).is_err(), "{key}");
    }
}
