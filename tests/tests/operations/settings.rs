//! Settings from files and the environment: that they take effect, and how they are refused.

use std::path::PathBuf;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, Phase};
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log, TIMEOUT, until_eq};
use tempfile::TempDir;

/// Files of one test's own.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }

    pub(crate) fn toml(&self, text: &str) -> Settings {
        Settings::new().toml_file(self.file("karafka.toml", text))
    }

    pub(crate) fn properties(&self, text: &str) -> Settings {
        Settings::new().properties_file(self.file("client.properties", text))
    }
}

fn route(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Ok(()) })
}

/// It is only built, so nothing connects.
pub(crate) fn shop() -> AppBuilder {
    App::builder("shop").brokers("localhost:9092").route(route("orders"))
}

/// Each expected refusal is the end of a setting's name, and words of its reason.
#[track_caller]
pub(crate) fn assert_refuses(app: AppBuilder, expected: &[(&str, &str)]) {
    let error = app.build().unwrap_err();
    assert_eq!(error.to_string().lines().count(), 1 + expected.len(), "{error}");
    for (setting, reason) in expected {
        let found = error.settings().iter().any(|at| at.setting().ends_with(setting) && at.reason().contains(reason));
        assert!(found, "expected {setting:?} and {reason:?} in: {error}");
    }
}

#[tokio::test]
async fn a_route_retries_and_dead_letters_as_its_file_and_the_environment_say() {
    let file = "[routes.orders]\nbackoff = '10m'\ndead_letter_queue = { topic = 'orders.dlq', max_retries = 5 }";
    let settings = Folder::new().toml(file).env_from([("KARAFKA_ROUTES_ORDERS_DEAD_LETTER_QUEUE_MAX_RETRIES", "1")]);
    let failing = Route::each("orders", |_: Message, _: Context| async { Err("the database is away".into()) });
    let app = App::builder("shop").settings(settings).route(failing.backoff(Backoff::fixed(Duration::from_secs(1))));
    let harness = Harness::builder(app).start().await.unwrap();

    harness.send(Record::to("orders").payload("one book")).await;
    harness.advance(Duration::from_secs(590)).await;
    harness.assert_produced("orders.dlq", []);
    harness.advance(Duration::from_secs(20)).await;
    harness.assert_produced("orders.dlq", ["one book"]);
}

#[test]
fn the_errors_of_every_source_come_out_together_and_each_names_its_place() {
    let (folder, other) = (Folder::new(), Folder::new());
    let app = shop().concurrency(0).settings(Settings::new().toml_file(folder.0.path().join("absent.toml")));
    let app = app.settings(other.toml("# Ours\nhung_after = 30s\n"));
    let app = app.settings(folder.toml("commit_interval = 5\n\n[routes.orders]\nmax_messages = 0\nmax_bytes = 'big'"));
    let app = app.settings(folder.properties("acks=all\nsession.timeout.ms=45000 # best\nenable.auto.commit=true"));
    let variables = [("KARAFKA_MEMORY_BUDGET", "256"), ("KARAFKA_HTTP_ADDRESS", "everywhere")];
    let app = app.settings(Settings::new().env_from(variables).set("routes.orders.initial_offset", "new\x1b[2J"));
    let expected = [
        ("concurrency", "at least 1"),
        ("absent.toml", "cannot be read"),
        ("karafka.toml:2", "is not valid TOML"),
        ("karafka.toml:1: commit_interval", r#"has no unit; write "5s""#),
        ("route orders: max_messages", "karafka.toml:4: routes.orders.max_messages"),
        ("karafka.toml:5: routes.orders.max_bytes", r#""big" is not a size"#),
        ("client.properties:2: session.timeout.ms", "is not a duration"),
        ("client.properties:3: enable.auto.commit", "cannot be set"),
        ("memory_budget", "see KARAFKA_MEMORY_BUDGET"),
        ("KARAFKA_HTTP_ADDRESS", "is not an IP address and a port"),
        ("set routes.orders.initial_offset", "is not one of earliest, latest"),
    ];
    assert_refuses(app, &expected);
}

#[test]
fn properties_that_fail_only_together_name_their_place_too() {
    let settings = Folder::new().properties("client.rack=west\nacks=1\nenable.idempotence=true");
    assert_refuses(shop().settings(settings), &[("producer properties", "client.properties:2: acks")]);
}

#[test]
fn an_unknown_key_gets_a_suggestion_in_the_spelling_of_its_source() {
    let app = || shop().route(route("payments.eu"));
    for (key, advice) in [
        ("broker", "did you mean brokers?"),
        ("memory-budget", "did you mean memory_budget?"),
        ("group", "did you mean consumer_group?"),
        ("sasl.username", "did you mean kafka.sasl.username?"),
        ("max_messages", "did you mean routes.*.max_messages?"),
        ("kafak.client.rack", "did you mean kafka.client.rack?"),
        ("route.orders.timeout", "did you mean routes.orders.timeout?"),
        ("consumer_kafka.sesion.timeout.ms", "did you mean consumer_kafka.session.timeout.ms?"),
        ("kafka.fetch.max.wait.ms", "Java client's name for kafka.fetch.wait.max.ms"),
        ("routes.ordres.timeout", "names no route; did you mean orders?"),
        ("routes.payment.eu.kafka.client.rack", "names no route; did you mean payments.eu?"),
        ("routes.users.max_messages", "names no route; there are: orders, payments.eu"),
        ("routes.orders@audit.timeout", "names no route; there are: orders@shop, payments.eu@shop"),
        ("routes.payments.eu.max_mesages", "did you mean routes.payments.eu.max_messages?"),
        ("routes.orders.dead_letter_queue.retries", "did you mean routes.orders.dead_letter_queue.max_retries?"),
        ("routes.orders.manual_offsets", "only in code"),
    ] {
        assert_refuses(app().settings(Settings::new().set(key, 1)), &[(key, advice)]);
    }
    for (name, advice) in [
        ("KARAFKA_BROKER", "did you mean KARAFKA_BROKERS?"),
        ("KARAFKA_SASL_PASSWORD", "did you mean KARAFKA_KAFKA_SASL_PASSWORD?"),
        ("KARAFKA_KAFKA_CLIENT_RAKC", "did you mean KARAFKA_KAFKA_CLIENT_RACK?"),
        ("KARAFKA_ROUTES_PAYMENTS_EU_TIMOUT", "did you mean KARAFKA_ROUTES_PAYMENTS_EU_TIMEOUT?"),
        ("KARAFKA_ROUTES_PAYMENT_EU_TIMEOUT", "did you mean payments.eu?"),
    ] {
        assert_refuses(app().settings(Settings::new().env_from([(name, "1")])), &[(name, advice)]);
    }
    let expected = [(":1: bootstrap.server", "did you mean bootstrap.servers?"), (":2", "did you mean retries?")];
    assert_refuses(app().settings(Folder::new().properties("bootstrap.server=localhost:1\nretires=3")), &expected);
}

#[test]
fn a_variable_that_fits_two_topics_is_refused() {
    let settings = Settings::new().env_from([("KARAFKA_ROUTES_A_B_TIMEOUT", "1s")]);
    let app = shop().route(route("a.b")).route(route("a-b")).settings(settings);
    assert_refuses(app, &[("KARAFKA_ROUTES_A_B_TIMEOUT", r#""a.b" or of "a-b""#)]);
}

#[test]
fn the_variables_of_kubernetes_and_of_other_programs_do_not_fail_a_start() {
    let variables = [
        ("KARAFKA_SERVICE_HOST", "10.0.0.1"),
        ("KARAFKA_SERVICE_PORT", "8080"),
        ("KARAFKA_SERVICE_PORT_HTTP", "8080"),
        ("KARAFKA_PORT", "tcp://10.0.0.1:8080"),
        ("KARAFKA_PORT_8080_TCP", "tcp://10.0.0.1:8080"),
        ("KARAFKA_PORT_8080_TCP_ADDR", "10.0.0.1"),
        ("KARAFKA_HTTP_PORT", "tcp://10.0.0.1:8080"),
        ("KARAFKA_KAFKA_BOOTSTRAP_SERVICE_HOST", "10.0.0.2"),
        ("KARAFKA_KAFKA_PORT_9092_TCP_PROTO", "tcp"),
        ("KARAFKA_CACHE", "cache"),
        ("KARAFKA_BROKERS", ""),
        ("KAFKA_OPTS", "-Xmx1G"),
    ];
    shop().settings(Settings::new().env_from(variables)).build().map(drop).unwrap();
}

#[test]
fn what_only_java_can_do_gets_a_message_that_says_what_to_do() {
    for (line, advice) in [
        ("sasl.login.callback.handler.class=com.example.VaultLogin", "oauth()"),
        ("sasl.jaas.config=com.example.VaultLoginModule required;", "must begin with PlainLoginModule"),
        ("partition.assignment.strategy=org.apache.kafka.clients.consumer.StickyAssignor", "cooperative-sticky"),
        ("partitioner.class=com.example.ByRegion", "Java class"),
        ("auto.offset.reset=none", "out_of_range"),
    ] {
        let place = format!("client.properties:1: {}", line.split_once('=').unwrap().0);
        assert_refuses(shop().settings(Folder::new().properties(line)), &[(&place, advice)]);
    }
}

#[test]
fn a_vendors_file_serves_a_kip_848_group() {
    let file = "session.timeout.ms=45000\nheartbeat.interval.ms=3000\npartition.assignment.strategy=range";
    let app = shop().settings(Folder::new().properties(file)).consumer_kafka("group.protocol", "consumer");
    app.clone().build().map(drop).unwrap();
    let on_purpose = app.settings(Settings::new().set("kafka.session.timeout.ms", 45_000));
    assert_refuses(on_purpose, &[("consumer properties", "see set kafka.session.timeout.ms")]);
}

#[test]
fn the_http_address_and_token_follow_the_same_precedence() {
    assert_eq!((Settings::new().http_address(), Settings::new().http_token()), (None, None));
    let folder = Folder::new();
    let variables = [("KARAFKA_HTTP_ADDRESS", "8081"), ("KARAFKA_HTTP_TOKEN", "of-the-pod\n")];
    let file = folder.file("karafka.toml", "[http]\naddress = '[::1]:8080'\ntoken = 'of-the-file'");
    let shown = |settings: Settings| format!("{} {}", settings.http_address().unwrap(), settings.http_token().unwrap());
    assert_eq!(shown(Settings::new().toml_file(&file)), "[::1]:8080 of-the-file");
    assert_eq!(shown(Settings::new().env_from(variables).toml_file(&file)), "127.0.0.1:8081 of-the-pod");
    let emptied = Settings::new().set("http.token", "").toml_file(&file);
    assert_eq!(emptied.http_token(), None);
    assert_refuses(shop().settings(emptied), &[("set http.token", "not empty")]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_instance_id_from_the_environment_serves_two_subscription_groups_until_another_app_takes_it() {
    let fixture = Fixture::new(1);
    let apart = fixture.another_topic("apart", 1);
    let variables = [
        ("KARAFKA_BROKERS", fixture.kafka.brokers()),
        ("KARAFKA_CONSUMER_GROUP", fixture.group.clone()),
        ("KARAFKA_CONSUMER_KAFKA_GROUP_INSTANCE_ID", "pod-1".into()),
        ("KARAFKA_CONSUMER_KAFKA_HEARTBEAT_INTERVAL_MS", "100".into()),
    ];
    let start = async |seen: &Log<String>| {
        let route = |topic: &str| {
            Route::each_with(topic, seen.clone(), |seen, message: Message, _| async move {
                seen.push(message.text()?.to_owned());
                Ok(())
            })
        };
        let settings =
            Settings::new().env_from(variables.clone()).set(format!("routes.{apart}.subscription_group"), "b");
        let app = App::builder("unused").settings(settings).route(route(&fixture.topic)).route(route(&apart));
        let app = app.build().unwrap();
        assert_eq!(app.subscription_groups().count(), 2);
        app.start().await.unwrap()
    };
    let write = |text| [&fixture.topic, &apart].map(|topic| fixture.write(topic, [(0, "key", text)]));
    let count = |seen: &Log<String>, text| seen.all().iter().filter(|seen| *seen == text).count();

    let (by_first, by_second) = (Log::default(), Log::default());
    let first = start(&by_first).await;
    write("before");
    until_eq("both topics' messages", 2, || count(&by_first, "before")).await;
    assert_eq!(first.handle().phase(), Phase::Running);

    let second = start(&by_second).await;
    let error = tokio::time::timeout(TIMEOUT, first.handle().stopped()).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("another process uses group.instance.id \"pod-1-"), "{error}");
    write("after");
    until_eq("both topics' later messages", 2, || count(&by_second, "after")).await;
    second.stop().await.unwrap();
}
