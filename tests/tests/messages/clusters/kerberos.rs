//! GSSAPI, against MIT's KDC.

use std::process::Command;

use karafka_testing::Kafka;
use karafka_tests::{Fixture, Peer, output_of, until};

use super::member;
use crate::support::closed_port;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and a KDC; run tests/run"]
async fn a_keytab_logs_in_and_so_does_a_ticket_in_the_cache() {
    let (folder, address) = (tempfile::tempdir().unwrap(), closed_port());
    let path = |name: &str| folder.path().join(name).display().to_string();
    let (config, cache, database, stash) = (path("krb5.conf"), path("cache"), path("database"), path("stash"));
    let text = format!(
        "[libdefaults]\ndefault_realm = TEST\ndns_lookup_kdc = false\ndns_lookup_realm = false\nrdns = false
        dns_canonicalize_hostname = false\nudp_preference_limit = 1
        [kdcdefaults]\nkdc_listen = {address}\nkdc_tcp_listen = {address}
        [realms]\nTEST = {{\nkdc = {address}\ndatabase_name = {database}\nkey_stash_file = {stash}\n}}\n"
    );
    std::fs::write(&config, text.replace("        ", "")).unwrap();
    let variables = [("KRB5_CONFIG", &*config), ("KRB5_KDC_PROFILE", &config), ("KRB5CCNAME", &cache)];
    let tool = |name: &str| {
        let mut command = Command::new(name);
        command
            .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
            .envs(variables)
            .current_dir(&folder);
        command
    };
    output_of(tool("kdb5_util").args(["create", "-s", "-P", "master"]));
    for (principal, keytab) in [("kafka/127.0.0.1", "kafka.keytab"), ("shop", "my shop.keytab")] {
        output_of(tool("kadmin.local").args(["addprinc", "-randkey", principal]));
        output_of(tool("kadmin.local").args(["ktadd", "-k", keytab, principal]));
    }
    let _kdc = Peer::start(tool("krb5kdc").arg("-n"));

    let jaas = format!(
        r#"com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true isInitiator=false keyTab="{}" principal="kafka/127.0.0.1@TEST";"#,
        path("kafka.keytab")
    );
    // The listener for SCRAM gets another mechanism.
    let kafka = Kafka::builder()
        .tls()
        .sasl_user("unused", "unused")
        .config("listener.name.scram.sasl.enabled.mechanisms", "GSSAPI");
    let kafka =
        kafka.config("listener.name.scram.gssapi.sasl.jaas.config", jaas).config("sasl.kerberos.service.name", "kafka");
    let fixture = Fixture::on(kafka.java_property("java.security.krb5.conf", &config).start().unwrap().into(), 1);
    let always = [
        "security.protocol=SASL_SSL".into(),
        "session.timeout.ms=3000".into(),
        format!("ssl.ca.location={}", fixture.kafka.ca_certificate().unwrap().display()),
    ];
    let by_keytab =
        [format!("sasl.kerberos.keytab={}", path("my shop.keytab")), "sasl.kerberos.principal=shop@TEST".into()];
    for login in [&by_keytab[..], &["sasl.mechanism=GSSAPI".into()]] {
        fixture.fill(0, 3);
        let (brokers, properties) = (fixture.kafka.sasl_brokers().unwrap(), [&always, login].concat());
        let member = member(&brokers, [&fixture.group, &fixture.topic], &properties, &variables);
        fixture.caught_up().await;
        until("its three messages", || member.output.pick(|line| line.starts_with("handled").then_some(())).len() == 3)
            .await;
    }
}
