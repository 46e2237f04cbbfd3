//! Secrets in settings stay out of errors and `Debug`, above all when something is wrong with them.

use karafka_core::settings::Settings;

use crate::settings::{Folder, shop};

const SECRET: &str = "hunter2";

#[track_caller]
fn assert_refused_in_silence(settings: Settings, place: &str) {
    let app = shop().settings(settings.clone());
    let error = app.clone().build().unwrap_err();
    let shown = format!("{settings:?} {settings:#?} {app:?} {error} {error:?} {:?}", error.settings());
    assert!(error.to_string().contains(place) && !shown.contains(SECRET), "{shown}");
}

#[test]
fn a_mistake_on_a_secrets_line_of_toml_does_not_show_it() {
    for line in [
        "kafka.sasl.password = hunter2",
        "kafka.sasl.password = \"hunter2",
        "kafka.sasl.password = \"hunter2\\q\"",
        "kafka.sasl.password: hunter2",
        "kafka.sasl.password = 'a' hunter2",
        "kafka.sasl.password = [['hunter2']]",
        "kafka.sasl.password = \"hunter2\\u0000\"",
        "kafka.sasl.pasword = 'hunter2'",
        "'sasl.password=hunter2' = ''",
        "password = 'hunter2'",
        "http.token = 'hunter2ä'",
        "kafka.ssl.key.location = '-----BEGIN PRIVATE KEY----- hunter2'",
        "brokers = 'ann:hunter2@localhost:9092'",
    ] {
        assert_refused_in_silence(Folder::new().toml(&format!("concurrency = 1\n{line}")), "karafka.toml:2");
    }
}

#[test]
fn a_mistake_on_a_secrets_line_of_properties_does_not_show_it() {
    let jaas = |rest| format!("sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule {rest}");
    let lines = [
        jaas(r#"required username="ann" password="hunter2;"#),
        jaas(r#"required username="ann" password="a"hunter2";"#),
        jaas(r#"required username="ann" password=“hunter2”;"#),
        jaas(r#"required username="ann" hunter2;"#),
        jaas(r#"required username="ann" pasword="hunter2";"#),
        jaas(r#"password="hunter2";"#),
        "sasl.jaas.config=hunter2".into(),
        r#"password="hunter2";"#.into(),
        "hunter2".into(),
        "hunter2==".into(),
        "sasl.passwordhunter2".into(),
        "sasl.pasword=hunter2".into(),
        r"sasl.password=\uhunter2".into(),
        "security.protocol=SASL_SSL \\\nsasl.password=hunter2".into(),
        r"sasl.password=hunter2\x".into(),
        "client.id=shop \\\nsasl.password=hunter2".into(),
        "max.poll.records=1 \\\nsasl.password=hunter2".into(),
        "bootstrap.servers=localhost:9092 \\\nsasl.password=hunter2".into(),
    ];
    for line in lines {
        assert_refused_in_silence(Folder::new().properties(&format!("acks=all\n{line}")), "client.properties:2");
    }
}

#[test]
fn a_misspelt_variable_or_key_does_not_show_its_secret() {
    for name in ["KARAFKA_KAFKA_SASL_PASWORD", "KARAFKA_HTTP_TOKN", "KARAFKA_KAFKA_SASL_JAAS_CONFIG"] {
        assert_refused_in_silence(Settings::new().env_from([(name, SECRET)]), name);
    }
    for key in ["kafka.sasl.pasword", "kafka.sasl.password:hunter2", "routes.orders hunter2"] {
        assert_refused_in_silence(Settings::new().set(key, SECRET), "set ");
    }
}
