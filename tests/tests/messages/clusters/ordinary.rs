//! Settings that people bring along.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::Fixture;

use super::{Copier, properties_file};
use crate::connecting::cannot_connect;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn each_client_works_with_a_value_that_one_of_our_defaults_would_contradict() {
    let works = async |line: &str| {
        let fixture = Fixture::new(1);
        let (copier, line) = (Copier::new(&fixture), line.replace("AT", &fixture.kafka.brokers()));
        let app = App::builder(&fixture.group).brokers(fixture.kafka.brokers()).settings(properties_file(&line));
        let built = app.clone().route(copier.route(&fixture)).build().unwrap_or_else(|error| panic!("{line}: {error}"));
        built.admin().topics().await.unwrap();
        built.reader().build().map(drop).unwrap();
        fixture.fill(0, 3);
        let (running, journal) = start(app, copier.route(&fixture)).await;
        copier.has_copied_all(&fixture).await;
        running.stop().await.unwrap();
        assert_eq!(complaints(&journal), [""; 0], "{line}");
    };
    let lines = [
        "message.max.bytes=2000000",
        "message.max.bytes=5000000",
        "message.max.bytes=1000000000\nfetch.max.bytes=52428800",
        "fetch.max.bytes=100000",
        "receive.message.max.bytes=1000000",
        "acks=1",
        "retries=0",
        "max.in.flight.requests.per.connection=10",
        "max.poll.interval.ms=30000",
        "session.timeout.ms=600000",
        "reconnect.backoff.ms=5000",
        "reconnect.backoff.max.ms=50",
        "bootstrap.servers=AT, AT,",
        "bootstrap.servers=PLAINTEXT://AT",
        "bootstrap.servers=kafka://AT/,INTERNAL://AT",
    ];
    for some in lines.chunks(5) {
        futures_util::future::join_all(some.iter().map(|line| works(line))).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_prefix_that_asks_for_tls_gets_it_and_is_blamed_if_the_port_has_none() {
    let (secured, plain) = (crate::security::secured(), Fixture::new(1));
    let app = secured.app().brokers(format!("kafka+ssl://{}", secured.kafka.tls_brokers().unwrap()));
    let (running, _) = start(
        app.kafka("ssl.ca.location", secured.kafka.ca_certificate().unwrap().display()),
        accepting(&secured.topic).0,
    )
    .await;
    secured.caught_up().await;
    running.stop().await.unwrap();
    cannot_connect(
        plain.app().brokers(format!("kafka+ssl://{}", plain.kafka.brokers())),
        &["speaks TLS, as the prefix"],
    )
    .await;
}

#[test]
fn a_refusal_names_only_what_the_user_wrote() {
    let route = || accepting("orders").0;
    for (text, route, says) in [
        ("acks=1", route().transactional("shop"), "leave the property acks out"),
        ("retries=0", route().defer(Defer::to("later")), "leave the property retries out"),
        (
            "acks=1\nenable.idempotence=true",
            route(),
            "this value of acks cannot be used with enable.idempotence=true (see ",
        ),
        ("bootstrap.servers=SASL_SSL://localhost:9092", route(), "SASL needs a mechanism"),
        (
            "bootstrap.servers=SSL://localhost:9092\nsecurity.protocol=PLAINTEXT",
            route(),
            "a prefix in the list of brokers asks for TLS",
        ),
        ("bootstrap.servers=localhost:9092/kafka", route(), "must be host:port"),
        (
            "sasl.jaas.config=OAuthBearerLoginModule required oauth.client.id=a oauth.password.grant.username=b;",
            route(),
            "a user's password",
        ),
        ("bootstrap.servers=localhost:99999", route(), "must be host:port"),
    ] {
        assert_says(
            App::builder("shop")
                .brokers(closed_port())
                .route(route)
                .settings(properties_file(text))
                .build()
                .unwrap_err(),
            &[says],
        );
    }
}

#[tokio::test]
async fn javas_config_providers_read_their_files() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("brokers"), "localhost:9093\n").unwrap();
    std::fs::write(folder.path().join("more.properties"), "rack=wést").unwrap();
    std::fs::write(folder.path().join("jaas"), r#"ScramLoginModule required username="a" password="b";"#).unwrap();
    let text = "config.providers=file,dir\nconfig.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider
        bootstrap.servers=${dir:HERE:brokers}\nclient.rack=${file:HERE/more.properties:rack}\nsasl.jaas.config=${dir:HERE:jaas}";
    let app = App::builder("shop")
        .route(accepting("orders").0)
        .settings(properties_file(&text.replace("HERE", folder.path().to_str().unwrap())));
    let mut shown = Vec::new();
    karafka_core::cli::Cli::new(app).args(["info"]).ignore_env().output(&mut shown, std::io::stderr()).run().await;
    assert_says(String::from_utf8(shown).unwrap(), &["localhost:9093", "wést"]);
}
