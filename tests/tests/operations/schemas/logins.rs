//! Basic, bearer and mutual TLS, from code and from a vendor's file.

use std::time::SystemTime;

use karafka_core::FailureKind::Unavailable;
use karafka_core::OAuthToken;
use karafka_core::schema::{SchemaRegistry, SchemaRegistryBuilder};
use karafka_core::settings::Settings;
use karafka_tests::{Identity, Log, Site};
use openssl::ssl::SslVerifyMode;
use openssl::symm::Cipher;

use super::{assert_fails, framed};
use crate::settings::{Folder, shop};

/// A server that has one schema, for one client's certificate, and the files that its clients need.
struct Server {
    url: String,
    heads: Log<String>,
    folder: Folder,
    files: [String; 4],
}

impl Server {
    fn start() -> Self {
        let (own, client, folder) = (Identity::new("registry"), Identity::new("shop"), Folder::new());
        let mut tls = own.acceptor();
        tls.cert_store_mut().add_cert(client.certificate.clone()).unwrap();
        tls.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
        let Site { url, requests: heads } = Site::start(Some(tls), |_| (200, r#"{"schema": "\"long\""}"#.into()));
        let key = client.key.rsa().unwrap().private_key_to_pem_passphrase(Cipher::aes_128_cbc(), b"sesame").unwrap();
        let files = [
            ("ca.pem", own.pem()),
            ("client.pem", client.pem()),
            ("client.key", key),
            ("client.p12", client.pkcs12("sesame")),
        ];
        let save = |(name, bytes): (_, Vec<u8>)| {
            let path = folder.file(name, "");
            std::fs::write(&path, bytes).unwrap();
            path.display().to_string()
        };
        Self { url, heads, files: files.map(save), folder }
    }

    async fn assert_hears(&self, client: SchemaRegistryBuilder, header: &str) {
        assert_eq!(client.build().unwrap().decode::<i64>(&framed(&[2])).await.unwrap(), 1);
        assert!(self.heads.all().pop().unwrap().contains(header), "{:?} lack {header}", self.heads.all());
    }
}

#[tokio::test]
async fn each_login_works_from_code_over_mutual_tls() {
    let server = Server::start();
    let [ca, certificate, key, store] = &server.files;
    let anonymous = SchemaRegistry::builder(&server.url).ca_file(ca).key_password("sesame");
    let client = anonymous.clone().client_certificate(certificate, key);
    server.assert_hears(client.clone().basic_auth("ann", "pa:ss"), "authorization: Basic YW5uOnBhOnNz").await;
    server.assert_hears(anonymous.clone().key_store(store).bearer_token("fixed"), "authorization: Bearer fixed").await;
    server
        .assert_hears(client.clone().oauth(async || Ok(OAuthToken::new("fresh", SystemTime::now()))), "Bearer fresh")
        .await;

    let stranger = SchemaRegistry::builder(&server.url).key_store(store).key_password("sesame");
    let tokenless = client.clone().oauth(async || Err("the login is down".into()));
    for (client, says) in [(anonymous, "did not answer"), (stranger, "certificate"), (tokenless, "the login is down")] {
        assert_fails(client.build().unwrap().decode::<i64>(&framed(&[2])).await, Unavailable, says);
    }
    let error = client.key_password("wrong").build().unwrap_err().to_string();
    assert!(error.contains("schema_registry.key_file") && error.contains("password is wrong"), "{error}");
}

#[tokio::test]
async fn a_key_store_is_opened_with_its_own_password_and_not_the_keys() {
    let server = Server::start();
    let [ca, _, _, store] = &server.files;
    let client = |settings, of_store| {
        let client = SchemaRegistry::from_settings(Settings::set(settings, "schema_registry.url", server.url.clone()));
        client.ca_file(ca).bearer_token("fixed").key_store(store).key_store_password(of_store).key_password("of-key")
    };
    server.assert_hears(client(Settings::new(), "sesame"), "Bearer fixed").await;

    let error = client(Settings::new(), "wrong").build().unwrap_err().to_string();
    assert!(error.contains("schema_registry.key_store") && error.contains("password is wrong"), "{error}");
    let stronger = Settings::new().set("schema_registry.key_store_password", "sesame");
    server.assert_hears(client(stronger, "wrong"), "Bearer fixed").await;
}

#[tokio::test]
async fn a_vendors_file_is_understood_and_stronger_sources_win() {
    let server = Server::start();
    let [ca, certificate, key, store] = &server.files;
    let pem = format!(
        "schema.registry.ssl.ca.location={ca}\nschema.registry.ssl.certificate.location={certificate}\nschema.registry.ssl.key.location={key}\nschema.registry.ssl.key.password=sesame"
    );
    let java = format!(
        "schema.registry.ssl.truststore.location={ca}\nschema.registry.ssl.keystore.location={store}\nschema.registry.ssl.keystore.password=sesame"
    );
    let file = |tls: &str, login: &str| {
        server.folder.properties(&format!("schema.registry.url={}\n{tls}\n{login}", server.url))
    };
    let jaas = r#"sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required username="ann" password="pa:ss";"#;
    let provider = Site::start(None, |_| (200, r#"{"access_token": "issued"}"#.into()));
    let oidc = format!(
        "bearer.auth.credentials.source=SASL_OAUTHBEARER_INHERIT\nsasl.oauthbearer.token.endpoint.url={}
        sasl.jaas.config=OAuthBearerLoginModule required clientId=shop clientSecret=sesame;",
        provider.url
    );
    for (settings, header) in [
        (file(&java, &oidc), "Bearer issued"),
        (file(&pem, "basic.auth.credentials.source=USER_INFO\nbasic.auth.user.info=ann:pa:ss"), "Basic YW5uOnBhOnNz"),
        (file(&java, &format!("basic.auth.credentials.source=SASL_INHERIT\n{jaas}")), "Basic YW5uOnBhOnNz"),
        (file(&java, "bearer.auth.token=fixed\nbearer.auth.logical.cluster=lsrc-1"), "target-sr-cluster: lsrc-1"),
        (
            file(&pem, "basic.auth.user.info=ann:old").env_from([("KARAFKA_SCHEMA_REGISTRY_PASSWORD", "pa:ss")]),
            "Basic YW5uOnBhOnNz",
        ),
        (file(&pem, "").set("schema_registry.url", server.url.replace("//", "//ann:pa%3Ass@")), "Basic YW5uOnBhOnNz"),
    ] {
        server.assert_hears(SchemaRegistry::from_settings(settings), header).await;
    }
}

#[test]
fn bad_settings_are_named_but_only_to_a_program_that_uses_the_registry() {
    let (folder, url) = (Folder::new(), "schema.registry.url=https://localhost:8081");
    for (settings, says) in [
        (Settings::new(), "schema_registry.url: none is given"),
        (Settings::new().set("schema_registry", "http://localhost"), "with keys such as schema_registry.url"),
        (Settings::new().set("schema_registry.url", "ann:secret@localhost:8081"), "must be a URL that begins with"),
        (folder.toml("[schema_registry]\nulr = 'http://localhost'"), "did you mean schema_registry.url?"),
        (folder.toml("[schema_registry]\nurl = 'http://localhost'\npassword = 'secret'"), "needs username too"),
        (
            folder.properties(&format!("basic.auth.user.info=secret\n{url}")),
            ":1: basic.auth.user.info: must be USER:PASSWORD",
        ),
        (folder.properties(&format!("schema.registry.ssl.truststore.location=a.jks\n{url}")), "ca_file: cannot use"),
        (folder.properties(&format!("{url}\nschema.registry.ssl.ca.location=/no/such/file")), "ca_file: cannot use"),
        (
            folder.properties(&format!("{url}\nvalue.subject.name.strategy=com.example.Own")),
            "must be TopicNameStrategy",
        ),
    ] {
        let error = SchemaRegistry::from_settings(settings.clone()).build().unwrap_err().to_string();
        assert!(error.contains(says) && !error.contains("secret"), "{error}");
        assert!(shop().settings(settings).build().is_ok());
    }
}
