//! TLS, SCRAM and OAuth.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use karafka_core::admin::AdminError;
use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, Client, ErrorKind, OAuthToken, PartitionState};
use karafka_testing::{Kafka, KafkaTool};
use karafka_tests::{Fixture, Log, TIMEOUT, eventually, until};
use tracing::Level;
use tracing_subscriber::fmt::writer::MakeWriterExt;

use crate::connecting::cannot_connect;
use crate::support::*;

const PASSWORD: &str = "correct-horse-battery";

/// On a broker of these tests' own, where what has no ACL is allowed.
pub(crate) fn secured() -> Fixture {
    static KAFKA: LazyLock<Arc<Kafka>> = LazyLock::new(|| {
        let kafka = Kafka::builder().tls().sasl_user("ann", PASSWORD).oauth();
        let kafka = kafka.acls();
        let kafka = kafka.config("allow.everyone.if.no.acl.found", "true");
        Arc::new(kafka.start().unwrap())
    });
    let fixture = Fixture::on(Arc::clone(&KAFKA), 1);
    fixture.fill(0, 3);
    fixture
}

/// All that this process has logged since the first call, at every level.
pub(crate) fn logged() -> String {
    static LINES: LazyLock<Log<String>> = LazyLock::new(|| {
        let writer = (|| Capture).and(io::stderr.with_max_level(Level::WARN));
        tracing_subscriber::fmt().with_max_level(Level::TRACE).with_writer(writer).init();
        Log::default()
    });

    struct Capture;

    impl io::Write for Capture {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            LINES.push(String::from_utf8_lossy(bytes).into_owned());
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    LINES.all().concat()
}

fn trusting(fixture: &Fixture, brokers: String, protocol: &str) -> AppBuilder {
    let authority = fixture.kafka.ca_certificate().unwrap();
    fixture.app().brokers(brokers).kafka("security.protocol", protocol).kafka("ssl.ca.location", authority.display())
}

fn scram(fixture: &Fixture, mechanism: &str, password: &str) -> AppBuilder {
    let app = trusting(fixture, fixture.kafka.sasl_brokers().unwrap(), "SASL_SSL");
    app.kafka("sasl.mechanism", mechanism).kafka("sasl.username", "ann").kafka("sasl.password", password)
}

/// From a file for the Java client, saved on Windows, with the authority's certificate in it.
fn of_a_vendor(fixture: &Fixture, password: &str) -> AppBuilder {
    let authority = std::fs::read_to_string(fixture.kafka.ca_certificate().unwrap()).unwrap();
    let (brokers, authority) =
        (fixture.kafka.sasl_brokers().unwrap(), authority.lines().collect::<Vec<_>>().join(" \\\n"));
    let text = format!(
        r#"bootstrap.servers={brokers}
        security.protocol=SASL_SSL
        sasl.mechanism=SCRAM-SHA-512
        sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
            username="ann" password="{password}";
        ssl.truststore.type=PEM
        ssl.truststore.certificates={authority}
        client.dns.lookup=use_all_dns_ips
        session.timeout.ms=45000
        acks=all
        key.serializer=org.apache.kafka.common.serialization.StringSerializer
        basic.auth.user.info=ann:{password}"#
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{}", text.replace('\n', " \r\n"))).unwrap();
    let settings = Settings::new().properties_file(&file).set("kafka.debug", "all");
    tracing::trace!(?settings);
    fixture.app().settings(settings)
}

fn bearer(fixture: &Fixture) -> AppBuilder {
    trusting(fixture, fixture.kafka.oauth_brokers().unwrap(), "SASL_SSL").kafka("sasl.mechanism", "OAUTHBEARER")
}

/// An unsecured JWT, which is what the test broker takes.
pub(crate) fn jwt(expires: SystemTime) -> String {
    fn base64url(text: &str) -> String {
        const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
        let digits = text.as_bytes().chunks(3).flat_map(|chunk| {
            let bits = (0..3).fold(0, |bits, at| bits << 8 | usize::from(chunk.get(at).copied().unwrap_or(0)));
            (0..=chunk.len()).map(move |at| char::from(DIGITS[bits >> (18 - 6 * at) & 63]))
        });
        digits.collect()
    }
    let seconds = expires.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    format!("{}.{}.", base64url(r#"{"alg":"none"}"#), base64url(&format!(r#"{{"sub":"ann","exp":{seconds}}}"#)))
}

fn token(lifetime: Duration) -> OAuthToken {
    // The broker's expiry is far off, so that a slow handshake can't outlast it.
    OAuthToken::new(jwt(SystemTime::now() + Duration::from_secs(3600)), SystemTime::now() + lifetime)
}

async fn consumes_and_produces(fixture: &Fixture, app: AppBuilder) {
    let copies = fixture.another_topic("copies", 1);
    let route = Route::each_with(&fixture.topic, copies.clone(), |copies, _, ctx: Context| async move {
        ctx.producer().send(Record::to(copies)).await?;
        Ok(())
    });
    let (running, _) = start(app, route).await;
    fixture.caught_up().await;
    assert!(running.handle().health().await.ready);
    running.stop().await.unwrap();
    assert_eq!(fixture.kafka.end_offset(&copies, 0).unwrap(), 3);
}

/// Returns all that the app shows of itself.
async fn is_refused(fixture: &Fixture, app: AppBuilder, words: &[&str]) -> String {
    let (route, handled) = accepting(&fixture.topic);
    let built = format!("{app:?} {:?}", app.clone().route(route.clone()).build().unwrap());
    let started = Instant::now();
    let (running, journal) = start(app, route).await;
    error_with(&journal, ErrorKind::CLIENT, words).await;
    assert!(started.elapsed() < Duration::from_secs(10));
    let (handle, health) = (running.handle(), running.handle().health().await);
    assert_eq!((health.live, health.ready, handled.len()), (true, false, 0));
    let shown = format!("{built} {running:?} {:?} {health:?} {:?}", handle.producer(), handle.status().await);
    running.stop().await.unwrap();
    format!("{shown} {:?}", journal.all())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn tls_works() {
    let fixture = secured();
    consumes_and_produces(&fixture, trusting(&fixture, fixture.kafka.tls_brokers().unwrap(), "SSL")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_certificate_that_is_not_trusted_is_named() {
    let fixture = secured();
    let app = fixture.app().brokers(fixture.kafka.tls_brokers().unwrap()).kafka("security.protocol", "SSL");
    is_refused(&fixture, app, &["certificate", "ssl.ca.location"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn scram_works_with_the_right_password_and_does_not_log_it() {
    logged();
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let fixture = secured();
        consumes_and_produces(&fixture, scram(&fixture, mechanism, PASSWORD).kafka("debug", "security,conf")).await;
    }
    assert!(logged().contains("SCRAM-SHA-512") && !logged().contains(PASSWORD));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_wrong_password_is_an_authentication_error_that_shows_no_secret() {
    logged();
    let (fixture, wrong) = (secured(), "tr0ub4dor-and-3");
    let app = scram(&fixture, "SCRAM-SHA-256", wrong).kafka("debug", "security,conf");
    let shown = is_refused(&fixture, app, &["uthentication", "check the credentials"]).await;
    assert!(logged().contains("check the credentials"));
    assert!(!shown.contains(wrong) && !logged().contains(wrong));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_refused_connection_keeps_its_cause_and_a_tls_port_without_tls_points_to_the_settings() {
    let fixture = secured();
    let tls = || fixture.app().brokers(fixture.kafka.tls_brokers().unwrap());
    tokio::join!(
        cannot_connect(scram(&fixture, "SCRAM-SHA-256", "wrong"), &["check the credentials"]),
        cannot_connect(tls().kafka("security.protocol", "SSL"), &["certificate"]),
        is_refused(&fixture, tls(), &["check the address and the security settings"]),
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_missing_acl_is_named_for_a_topic_a_group_and_a_dead_letter_topic_and_work_goes_on_once_it_is_given() {
    let [of_topic, of_group, of_letters] = [secured(), secured(), secured()];
    let letters = of_letters.another_topic("dlq", 1);
    let allow = |principal| {
        let resources = ["--topic", &of_topic.topic, "--topic", &letters, "--group", &of_group.group];
        let arguments = ["--add", "--operation", "All", "--allow-principal", principal];
        of_topic.kafka.tool(KafkaTool::Acls, arguments.into_iter().chain(resources)).unwrap();
    };
    allow("User:bob");
    let app = |fixture| scram(fixture, "SCRAM-SHA-256", PASSWORD).kafka("topic.metadata.refresh.interval.ms", 500);
    let route = refusing_all(&of_letters.topic, &letters).backoff(Backoff::fixed(Duration::from_millis(200)));
    let apps = [
        start(app(&of_topic), accepting(&of_topic.topic).0).await,
        start(app(&of_group), accepting(&of_group.topic).0).await,
        start(app(&of_letters), route).await,
    ];
    for ((running, journal), name) in apps.iter().zip([&of_topic.topic, &of_group.group]) {
        error_with(journal, ErrorKind::CLIENT, &[name, "an ACL that allows Read"]).await;
        let health = running.handle().health().await;
        assert_eq!((health.live, health.ready), (true, false));
        assert_says(health.problems.concat(), &[name, "ACL"]);
    }
    error_with(&apps[2].1, ErrorKind::DEAD_LETTER, &[&letters, "an ACL that allows Write"]).await;

    allow("User:ann");
    for (fixture, (running, _)) in [&of_topic, &of_group, &of_letters].into_iter().zip(apps) {
        fixture.caught_up().await;
        running.stop().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_permission_that_is_taken_away_shows_with_its_true_cause_until_it_is_back() {
    // With Describe the topic stays assigned; without, librdkafka drops it as it does a deleted one.
    let [describable, hidden] = [secured(), secured()];
    let beside = hidden.another_topic("beside", 1);
    let allow = |operation, principal, topics: &[&str]| {
        let arguments = ["--add", "--operation", operation, "--allow-principal", principal];
        let resources = topics.iter().flat_map(|topic| ["--topic", topic]);
        hidden.kafka.tool(KafkaTool::Acls, arguments.into_iter().chain(resources)).unwrap();
    };
    let app = |fixture| scram(fixture, "SCRAM-SHA-256", PASSWORD).kafka("topic.metadata.refresh.interval.ms", 500);
    let apps = [
        (&describable, start(app(&describable), accepting(&describable.topic).0).await),
        (&hidden, start(app(&hidden).route(accepting(&beside).0), accepting(&hidden.topic).0).await),
    ];
    describable.caught_up().await;
    hidden.caught_up().await;
    allow("Describe", "User:ann", &[&describable.topic]);
    allow("Read", "User:bob", &[&hidden.topic]);

    let without_the_topic = async || (apps[1].1.0.handle().status().await.partitions.len() == 1).then_some(());
    eventually("librdkafka to drop the hidden topic", without_the_topic).await;
    for (fixture, (running, _)) in &apps {
        let names_the_cause = async || {
            let health = running.handle().health().await;
            let says =
                |problem: &String| problem.contains(&fixture.topic) && problem.contains("an ACL that allows Read");
            (health.live && !health.ready && health.problems.iter().any(says)).then_some(())
        };
        eventually("the cause in health", names_the_cause).await;
    }
    assert_says(apps[1].1.0.handle().status().await.problems.concat(), &[&hidden.topic, "authorization"]);
    let stalled = partition_where(&apps[0].1.0.handle(), |status| status.state == PartitionState::Stalled).await;
    assert_says(stalled.error.unwrap(), &["authorization"]);

    allow("Read", "User:ann", &[&describable.topic, &hidden.topic]);
    for (fixture, (running, journal)) in apps {
        eventually("the app to be ready", async || running.handle().health().await.ready.then_some(())).await;
        fixture.fill(0, 1);
        fixture.caught_up().await;
        running.stop().await.unwrap();
        assert!(!complaints(&journal).concat().contains("is deleted"), "{:?}", complaints(&journal));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_vendors_file_connects_with_the_right_password_and_does_not_log_it() {
    logged();
    let fixture = secured();
    consumes_and_produces(&fixture, of_a_vendor(&fixture, PASSWORD)).await;
    assert!(logged().contains("key.serializer is of no use") && !logged().contains(PASSWORD));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_vendors_file_with_a_wrong_password_is_an_authentication_error_that_shows_no_secret() {
    logged();
    let (fixture, wrong) = (secured(), "open-sesame-42");
    let shown = is_refused(&fixture, of_a_vendor(&fixture, wrong), &["uthentication", "check the credentials"]).await;
    assert!(logged().contains("sasl.jaas.config") && logged().contains("check the credentials"));
    assert!(!shown.contains(wrong) && !logged().contains(wrong));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn one_token_provider_serves_the_consumer_and_the_producer() {
    logged();
    let (fixture, asked, secret) = (secured(), Log::default(), jwt(SystemTime::now() + Duration::from_secs(7200)));
    let token = OAuthToken::new(&secret, SystemTime::now() + Duration::from_secs(7200)).extension("cluster", "a");
    assert!(!format!("{token:?}").contains(&secret));
    let log = asked.clone();
    let app = bearer(&fixture).kafka("debug", "security,conf").oauth(move || {
        log.push(());
        std::future::ready(Ok(token.clone()))
    });
    consumes_and_produces(&fixture, app).await;
    assert_eq!(asked.len(), 2);
    assert!(logged().contains("OAUTHBEARER") && !logged().contains(&secret));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_client_on_its_own_renews_its_token_while_it_only_serves_events() {
    let (fixture, asked) = (secured(), Log::default());
    let log = asked.clone();
    let client = Client::builder(&fixture.group).brokers(fixture.kafka.oauth_brokers().unwrap()).topic(&fixture.topic);
    let client = client.kafka("security.protocol", "SASL_SSL").kafka("sasl.mechanism", "OAUTHBEARER");
    let client = client.kafka("ssl.ca.location", fixture.kafka.ca_certificate().unwrap().display()).oauth(move || {
        log.push(());
        std::future::ready(Ok(token(Duration::from_secs(2))))
    });
    let client = client.build().unwrap();
    until("a renewal", || client.events_poll().is_ok() && asked.len() >= 2 && !client.assignment().is_empty()).await;
    assert_eq!(crate::client::offsets(&crate::client::take(&client, 3)), all(0..3));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_provider_that_fails_is_reported_and_asked_again() {
    let (fixture, asked) = (secured(), Log::default());
    let app = bearer(&fixture).oauth(move || {
        asked.push(());
        std::future::ready(if asked.len() == 1 { Err("the vault is sealed".into()) } else { Ok(token(TIMEOUT)) })
    });
    let (running, journal) = start(app, accepting(&fixture.topic).0).await;
    error_with(&journal, ErrorKind::CLIENT, &["the token provider failed", "the vault is sealed"]).await;
    assert_says(running.handle().health().await.problems.concat(), &["the vault is sealed"]);
    fixture.caught_up().await;
    assert!(running.handle().health().await.ready);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_missing_provider_a_panicking_one_and_a_bad_token_are_each_named() {
    let fixture = secured();
    is_refused(&fixture, bearer(&fixture), &["set one with oauth()"]).await;
    is_refused(&fixture, bearer(&fixture).oauth(|| async { panic!("no vault") }), &["provider", "no vault"]).await;
    let expired = || async { Ok(OAuthToken::new(jwt(SystemTime::UNIX_EPOCH), SystemTime::UNIX_EPOCH)) };
    is_refused(&fixture, bearer(&fixture).oauth(expired), &["provider", "expire"]).await;
    let stale = || async { Ok(OAuthToken::new(jwt(SystemTime::UNIX_EPOCH), SystemTime::now() + TIMEOUT)) };
    let shown = is_refused(&fixture, bearer(&fixture).oauth(stale), &["uthentication", "invalid_token"]).await;
    assert!(!shown.contains(&jwt(SystemTime::UNIX_EPOCH)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_apps_admin_has_its_credentials_and_names_a_refusal() {
    let fixture = secured();
    let ends = async |app: AppBuilder| {
        let admin = app.route(accepting(&fixture.topic).0).build().unwrap().admin().with_timeout(TIMEOUT);
        Ok(admin.lag(&fixture.group, [&fixture.topic]).await?[0].end.get())
    };
    assert_eq!(ends(scram(&fixture, "SCRAM-SHA-256", PASSWORD)).await, Ok(3));
    assert_eq!(ends(bearer(&fixture).oauth(|| async { Ok(token(TIMEOUT)) })).await, Ok(3));

    let untrusted = fixture.app().brokers(fixture.kafka.tls_brokers().unwrap()).kafka("security.protocol", "SSL");
    for (app, words) in
        [(scram(&fixture, "SCRAM-SHA-256", "wrong"), "check the credentials"), (untrusted, "certificate")]
    {
        let refused = ends(app).await;
        assert!(
            matches!(&refused, Err(AdminError::Authentication(why)) if why.to_string().contains(words)),
            "{refused:?}"
        );
    }
}
