//! Java's stores, and credentials that are renewed on disk.

use std::path::PathBuf;
use std::process::Command;

use karafka_core::admin::{Admin, AdminError};
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_testing::{Kafka, KafkaTool};
use karafka_tests::{Entry, Fixture, Identity, eventually, output_of};
use tempfile::TempDir;

use super::{Copier, properties_file};
use crate::security::logged;
use crate::support::*;

const PASSWORD: &str = "pässword";

struct Files(TempDir);

impl Files {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// A broker with the identity in `broker.p12`, for the clients in `clients.pem`.
    fn fixture(&self) -> Fixture {
        let settings = [
            ("client.auth", "required".into()),
            ("truststore.type", "PEM".into()),
            ("truststore.location", self.path("clients.pem")),
            ("keystore.location", self.path("broker.p12")),
            ("keystore.password", "broker".into()),
        ];
        let kafka = settings
            .into_iter()
            .fold(Kafka::builder().tls(), |kafka, (name, value)| kafka.config(format!("ssl.{name}"), value));
        Fixture::on(kafka.start().unwrap().into(), 1)
    }

    /// Has the client's stores as Java makes them.
    fn with_stores(broker: &Identity, client: &Identity) -> Self {
        let files = Self::new();
        files.write("ca.pem", broker.pem());
        files.write("client.p12", client.pkcs12("sesame"));
        let keytool =
            std::env::var_os("JAVA_HOME").map_or("keytool".into(), |home| PathBuf::from(home).join("bin/keytool"));
        let convert =
            "-importkeystore -srckeystore client.p12 -srcstorepass sesame -srcalias own -deststorepass of-store";
        for arguments in [
            "-importcert -noprompt -file ca.pem -storepass of-trust -storetype JKS -keystore trust.jks".to_owned(),
            "-importcert -noprompt -file ca.pem -storepass of-trust -storetype PKCS12 -keystore trust.p12".into(),
            format!("{convert} -deststoretype JKS -destkeystore client.jks -destkeypass of-key"),
            format!("{convert} -deststoretype PKCS12 -destkeystore java-8.jks -J-Dkeystore.pkcs12.legacy"),
        ] {
            output_of(Command::new(&keytool).args(arguments.split(' ')).current_dir(&files.0));
        }
        files
    }

    fn java_file(&self, trust: &str, keys: &str, key_password: &str) -> String {
        let [trust, keys] = [trust, keys].map(|name| self.path(name));
        format!(
            "security.protocol=SSL\nssl.truststore.location={trust}\nssl.truststore.password=of-trust
            ssl.keystore.location={keys}\nssl.keystore.password=of-store\nssl.key.password={key_password}"
        )
    }
}

fn admin_of(app: AppBuilder) -> Admin {
    app.route(accepting("orders").0).build().unwrap().admin()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn javas_stores_are_read_as_they_are_and_a_refused_certificate_is_named() {
    let (broker, client) = (Identity::new("broker"), Identity::new("shop"));
    let files = Files::with_stores(&broker, &client);
    files.write("broker.p12", broker.pkcs12("broker"));
    files.write("clients.pem", client.pem());
    files.write("both.pem", [client.key_pem(), client.pem()].concat());
    files.write("stranger.p12", Identity::new("shop").pkcs12("of-store"));
    let fixture = files.fixture();
    let app = |text: &str| fixture.app().brokers(fixture.kafka.tls_brokers().unwrap()).settings(properties_file(text));
    for (trust, keys) in [("trust.jks", "client.jks"), ("trust.p12", "java-8.jks"), ("ca.pem", "both.pem")] {
        assert!(
            admin_of(app(&files.java_file(trust, keys, "of-key")))
                .topics()
                .await
                .unwrap()
                .contains(&(&fixture.topic).into())
        );
    }

    let stronger = [("ca", "ca.pem"), ("certificate", "both.pem"), ("key", "both.pem")];
    let stronger = stronger
        .iter()
        .fold(Settings::new(), |it, (part, name)| it.set(format!("kafka.ssl.{part}.location"), files.path(name)));
    admin_of(app(&files.java_file("absent.jks", "stranger.p12", "")).settings(stronger)).topics().await.unwrap();

    let anonymous = format!("security.protocol=SSL\nssl.ca.location={}", files.path("ca.pem"));
    for text in [files.java_file("ca.pem", "stranger.p12", ""), anonymous] {
        let refused = admin_of(app(&text)).topics().await;
        assert!(
            matches!(&refused, Err(AdminError::Authentication(why)) if why.to_string().contains("client's certificate")),
            "{refused:?}"
        );
    }

    let refusal = |text: String| app(&text).route(accepting("orders").0).build().unwrap_err().to_string();
    assert_says(
        refusal(files.java_file("trust.jks", "client.jks", "wrong")),
        &["ssl.keystore.location", "the key's password is wrong"],
    );
    assert_says(
        refusal(files.java_file("client.jks", "client.jks", "of-key")),
        &["ssl.truststore.location", "its password is wrong"],
    );
    assert_says(refusal(files.java_file("trust.jks", "ca.pem", "")), &["ssl.keystore.location", "no private key"]);
    // Without a password nothing is verified, so the parser meets every change.
    let (whole, unverified) =
        (std::fs::read(files.path("client.jks")).unwrap(), Admin::builder().brokers(closed_port()));
    let unverified =
        unverified.kafka("security.protocol", "SSL").kafka("ssl.truststore.location", files.path("damaged"));
    for length in (0..whole.len()).step_by(7) {
        files.write("damaged", [&whole[..length], &[0xff; 8]].concat());
        assert!(length + 8 >= whole.len() || unverified.clone().build().is_err(), "{length} bytes are a store");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn renewed_certificates_take_effect_without_a_restart_or_a_repeat() {
    let (files, [broker, client, new_broker, new_client]) =
        (Files::new(), ["broker", "shop", "broker", "shop"].map(Identity::new));
    let contents = [broker.pkcs12("broker"), broker.pem(), client.pem(), client.pem(), client.key_pem()];
    ["broker.p12", "ca.pem", "clients.pem", "tls.crt", "tls.key"]
        .iter()
        .zip(contents)
        .for_each(|(name, content)| files.write(name, content));
    let fixture = files.fixture();
    let app = fixture.app().brokers(fixture.kafka.tls_brokers().unwrap()).kafka("security.protocol", "SSL");
    let locations = [("ca", "ca.pem"), ("certificate", "tls.crt"), ("key", "tls.key")];
    let app =
        locations.iter().fold(app, |app, (part, name)| app.kafka(format!("ssl.{part}.location"), files.path(name)));
    let (copier, admin) = (Copier::new(&fixture), admin_of(app.clone()));
    let (running, journal) = start(app, copier.route(&fixture)).await;
    fixture.fill(0, 3);
    copier.has_copied_all(&fixture).await;

    // A key that has come before its certificate must stop no new connection.
    files.write("tls.key", new_client.key_pem());
    admin.topics().await.unwrap();

    files.write("broker.p12", new_broker.pkcs12("broker"));
    files.write("ca.pem", new_broker.pem());
    files.write("clients.pem", new_client.pem());
    fixture.kafka.restart_broker(0).unwrap();
    fixture.fill(0, 3);
    error_with(&journal, ErrorKind::CLIENT, &["SSL routines", "this client's certificate"]).await;
    let names_it =
        async || running.handle().health().await.problems.concat().contains("this client's certificate").then_some(());
    eventually("the cause in health", names_it).await;

    files.write("tls.crt", new_client.pem());
    copier.has_copied_all(&fixture).await;
    admin.topics().await.unwrap();
    assert_eq!(
        journal.pick(|entry| matches!(entry, Entry::Assigned(_)).then_some(())).len(),
        1,
        "it has kept its place in the group"
    );
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_password_file_is_read_for_each_login() {
    logged();
    let (files, kafka) =
        (Files::new(), Kafka::builder().sasl_user("ann", "first-of-two").config("connections.max.reauth.ms", "1000"));
    let fixture = Fixture::on(kafka.start().unwrap().into(), 1);
    files.write("password", "\u{feff}first-of-two\r\n");
    let app = fixture
        .app()
        .brokers(format!("SASL_PLAINTEXT://{}", fixture.kafka.sasl_brokers().unwrap()))
        .kafka("debug", "security,conf");
    let app =
        app.kafka("sasl.mechanism", "SCRAM-SHA-256").kafka("sasl.username", "ann").kafka("sasl.password", PASSWORD);
    let copier = Copier::new(&fixture);
    let (running, journal) =
        start(app.kafka("sasl.password.location", files.path("password")), copier.route(&fixture)).await;
    fixture.fill(0, 3);
    copier.has_copied_all(&fixture).await;

    let change = "--alter --entity-type users --entity-name ann --add-config SCRAM-SHA-256=[password=second-of-two]";
    fixture.kafka.tool(KafkaTool::Configs, change.split(' ')).unwrap();
    error_with(&journal, ErrorKind::CLIENT, &["check the credentials"]).await;
    fixture.fill(0, 3);
    files.write("password", "second-of-two\n");
    copier.has_copied_all(&fixture).await;
    running.stop().await.unwrap();
    assert!(!logged().contains("-of-two"));
}
