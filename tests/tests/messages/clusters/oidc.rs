//! Client credentials, against a broker that verifies signed tokens.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use karafka_core::admin::AdminError;
use karafka_core::{App, ErrorKind, Producer, Record};
use karafka_pro::{Start, TopicIterator};
use karafka_testing::Kafka;
use karafka_tests::{Fixture, Identity, Log, Site, until};
use openssl::hash::MessageDigest;
use openssl::sign::Signer;
use serde_json::json;

use super::{Copier, properties_file};
use crate::security::logged;
use crate::support::*;

const SECRET: &str = "open+sesame/1729";
const LIFE: u64 = 8;

fn jwt(signer: &Identity) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let claims = json!({ "sub": "shop", "aud": "kafka", "iss": "test", "iat": now, "exp": now + LIFE + 1, "jti": fastrand::u64(..).to_string() });
    let signed = [json!({ "alg": "RS256", "kid": "1" }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let signature =
        Signer::new(MessageDigest::sha256(), &signer.key).unwrap().sign_oneshot_to_vec(signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

struct Provider {
    identity: Identity,
    keys: Site,
    tokens: Site,
    issued: Log<String>,
    is_down: Arc<AtomicBool>,
}

impl Provider {
    fn start() -> Self {
        let (identity, issued, is_down) = (Identity::new("provider"), Log::default(), Arc::<AtomicBool>::default());
        let public = identity.key.rsa().unwrap();
        let [n, e] = [public.n(), public.e()].map(|number| BASE64_URL_SAFE_NO_PAD.encode(number.to_vec()));
        let keys = json!({ "keys": [{ "kty": "RSA", "kid": "1", "use": "sig", "alg": "RS256", "n": n, "e": e }] });
        let (signer, log, down) = (identity.clone(), issued.clone(), Arc::clone(&is_down));
        let tokens = Site::start(Some(identity.acceptor()), move |request| {
            let login =
                request.split("Basic ").nth(1).and_then(|rest| BASE64_STANDARD.decode(rest.lines().next()?).ok());
            let login = String::from_utf8(login.unwrap_or_default()).unwrap();
            if down.load(SeqCst) {
                return (503, "<html>".into());
            } else if login != format!("shop:{SECRET}")
                || !request.ends_with("grant_type=client_credentials&scope=orders")
            {
                return (
                    401,
                    json!({ "error": "invalid_client", "error_description": format!("no {login}") }).to_string(),
                );
            }
            let token = jwt(&signer);
            log.push(token.clone());
            (200, json!({ "access_token": token, "expires_in": LIFE }).to_string())
        });
        Self { identity, keys: Site::start(None, move |_| (200, keys.to_string())), tokens, issued, is_down }
    }

    fn broker(&self) -> Kafka {
        let validator = "org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler";
        let kafka = Kafka::builder().version(Kafka::VERSION).tls().oauth().config("connections.max.reauth.ms", "60000");
        let kafka = kafka.config("listener.name.oauth.oauthbearer.sasl.server.callback.handler.class", validator);
        let oauth = [
            ("jwks.endpoint.url", &*self.keys.url),
            ("expected.audience", "kafka"),
            ("expected.issuer", "test"),
            ("clock.skew.seconds", "0"),
        ];
        let kafka =
            oauth.iter().fold(kafka, |kafka, (name, value)| kafka.config(format!("sasl.oauthbearer.{name}"), *value));
        kafka.java_property("org.apache.kafka.sasl.oauthbearer.allowed.urls", &self.keys.url).start().unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn every_client_logs_in_from_a_java_file_through_refreshes_and_an_outage_of_the_provider() {
    logged();
    let (provider, folder) = (Provider::start(), tempfile::tempdir().unwrap());
    let (fixture, authority) = (Fixture::on(provider.broker().into(), 1), folder.path().join("provider.pem"));
    std::fs::write(&authority, provider.identity.pem()).unwrap();
    let file = |secret: &str| {
        properties_file(&format!(
            "bootstrap.servers={}\nsecurity.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\nssl.truststore.location={}
            sasl.oauthbearer.token.endpoint.url={}/token
            sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler
            sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \\
                clientId='shop' clientSecret='{secret}' scope='orders' ssl.truststore.location='{}';",
            fixture.kafka.oauth_brokers().unwrap(),
            fixture.kafka.ca_certificate().unwrap().display(),
            provider.tokens.url,
            authority.display(),
        ))
    };
    let (copier, app) =
        (Copier::new(&fixture), fixture.app().settings(file(SECRET).set("kafka.debug", "security,conf")));
    let built = app.clone().route(copier.route(&fixture)).build().unwrap();
    let (running, journal) = start(app.clone(), copier.route(&fixture)).await;
    while provider.issued.len() < 3 {
        fixture.fill(0, 1);
        copier.has_copied_all(&fixture).await;
    }
    assert_eq!(complaints(&journal), [""; 0]);

    let (asked, producer) = (provider.issued.len(), Producer::builder().settings(file(SECRET)).build().unwrap());
    producer.send(Record::to(&fixture.topic)).await.unwrap();
    assert!(!built.admin().watermarks(&fixture.topic).await.unwrap().is_empty());
    let reader = TopicIterator::builder(built.reader().build().unwrap()).topic(&fixture.topic, Start::Earliest);
    let mut reader = reader.start().await.unwrap();
    reader.next().await.unwrap().unwrap();
    assert!(provider.issued.len() <= asked + 1, "the clients share a token");
    drop((producer, reader));

    // A client renews its token so late that it may be too old to serve, whereas a new client asks at once.
    let issued = provider.issued.len();
    until("a new token", || provider.issued.len() > issued).await;
    provider.is_down.store(true, SeqCst);
    let is_served = async || {
        built.admin().topics().await.unwrap();
        logged().contains("the last one serves until it expires").then_some(())
    };
    karafka_tests::eventually("the warning", is_served).await;
    error_with(&journal, ErrorKind::CLIENT, &["no token from https://127.0.0.1", "503"]).await;
    let is_out = async || Some(running.handle().health().await).filter(|health| !health.ready);
    assert!(karafka_tests::eventually("the last token's end", is_out).await.live);
    fixture.fill(0, 3);
    provider.is_down.store(false, SeqCst);
    copier.has_copied_all(&fixture).await;
    running.stop().await.unwrap();

    let refusal = async |app: karafka_core::AppBuilder| match app
        .route(copier.route(&fixture))
        .build()
        .unwrap()
        .admin()
        .topics()
        .await
    {
        Err(AdminError::Authentication(error)) => error.to_string(),
        other => panic!("{other:?}"),
    };
    let wrong = refusal(fixture.app().settings(file("wr0ng-sesame"))).await;
    assert_says(&wrong, &["401", "invalid_client: no shop:[hidden]"]);
    let in_a_file = folder.path().join("token");
    let from_file =
        file("").set("kafka.sasl.oauthbearer.token.endpoint.url", format!("file://{}", in_a_file.display()));
    std::fs::write(&in_a_file, jwt(&Identity::new("another provider")) + "\n").unwrap();
    assert_says(refusal(fixture.app().settings(from_file)).await, &["invalid_token"]);

    let shown = format!("{} {app:?} {:?} {wrong}", logged(), journal.all());
    assert!(
        provider
            .issued
            .all()
            .iter()
            .map(String::as_str)
            .chain([SECRET, "wr0ng-sesame"])
            .all(|secret| !shown.contains(secret))
    );
}

#[test]
fn what_a_login_lacks_is_named_before_anything_connects() {
    let (url, id) = ("sasl.oauthbearer.token.endpoint.url", "sasl.oauthbearer.client.id");
    for (properties, says) in [
        (&[("sasl.oauthbearer.method", "oidc")][..], "needs sasl.oauthbearer.token.endpoint.url"),
        (&[("sasl.oauthbearer.method", "iam")], "must be one of oidc, aws_msk_iam, azure, google"),
        (&[(url, "localhost/token"), (id, "shop")], "must begin with https://"),
        (&[(url, "https://shop:hunter2@localhost/token")], "must have no credentials"),
        (&[(url, "https://localhost"), (id, "shop")], "needs sasl.oauthbearer.client.secret"),
        (
            &[(url, "https://localhost"), (id, "shop"), ("sasl.oauthbearer.client.secret.location", "hunter2")],
            "cannot read the file that",
        ),
        (&[("sasl.oauthbearer.method", "aws_msk_iam"), ("sasl.aws.region", "eu/1")], "set sasl.aws.region"),
        (
            &[("sasl.oauthbearer.method", "google"), ("sasl.google.credentials.location", "hunter2")],
            "cannot read the file that",
        ),
        (&[("security.protocol", "SASL_SSL")], "SASL needs a mechanism"),
        (
            &[
                ("security.protocol", "SASL_SSL"),
                ("sasl.kerberos.keytab", "/no/file"),
                ("sasl.kerberos.principal", "a"),
            ],
            "sasl.kerberos.keytab \"/no/file\"",
        ),
        (
            &[
                ("security.protocol", "SASL_SSL"),
                ("sasl.kerberos.keytab", "/"),
                ("sasl.kerberos.principal", "a'; true '"),
            ],
            "no apostrophe",
        ),
    ] {
        let app = properties
            .iter()
            .fold(App::builder("shop").brokers(closed_port()), |app, (name, value)| app.kafka(*name, value));
        let error = app.route(accepting("orders").0).build().unwrap_err().to_string();
        assert!(error.contains(says) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_token_that_the_broker_refuses_is_replaced_long_before_its_end() {
    let (fixture, file) = (crate::security::secured(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "revoked").unwrap();
    let app = fixture
        .app()
        .brokers(fixture.kafka.oauth_brokers().unwrap())
        .kafka("ssl.ca.location", fixture.kafka.ca_certificate().unwrap().display());
    let app = app.kafka("sasl.oauthbearer.token.endpoint.url", format!("file://{}", file.path().display()));
    let (running, journal) = start(app, accepting(&fixture.topic).0).await;
    error_with(&journal, ErrorKind::CLIENT, &["check the credentials"]).await;
    std::fs::write(&file, crate::security::jwt(SystemTime::now() + 10 * karafka_tests::TIMEOUT)).unwrap();
    fixture.caught_up().await;
    running.stop().await.unwrap();
}
