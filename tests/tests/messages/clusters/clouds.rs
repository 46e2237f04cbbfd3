//! The tokens of the clouds' logins, as a broker gets them. Credentials are static, or come from loopback.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use karafka_tests::{Identity, Log, PEERS, Site, eventually, fetch, output_of};
use serde_json::{Value, json};

use super::member;
use crate::support::assert_says;

/// Answers ApiVersions and SaslHandshake, and hangs up on the SaslAuthenticate whose token it returns.
fn token_of(mut client: TcpStream) -> Option<String> {
    loop {
        let mut length = [0; 4];
        client.read_exact(&mut length).ok()?;
        let mut request = vec![0; u32::from_be_bytes(length) as usize];
        client.read_exact(&mut request).ok()?;
        let body: &[u8] = match (request[1], request[3]) {
            (18, 0) => &[0, 0, 0, 0, 0, 2, 0, 17, 0, 0, 0, 1, 0, 36, 0, 0, 0, 0],
            (18, _) => &[0, 35, 0, 0, 0, 0],
            (17, _) => b"\0\0\0\0\0\x01\0\x0bOAUTHBEARER",
            _ => {
                return Some(
                    String::from_utf8_lossy(&request).split("auth=Bearer ").nth(1)?.split('\x01').next()?.to_owned(),
                );
            }
        };
        client.write_all(&[&(body.len() as u32 + 4).to_be_bytes(), &request[4..8], body].concat()).ok()?;
    }
}

/// The first token that a process with these properties and nothing but these variables offers.
async fn offered(method: &str, properties: &[(&str, &str)], variables: &[(&str, &str)]) -> String {
    let (socket, tokens) = (TcpListener::bind("127.0.0.1:0").unwrap(), Log::default());
    let (broker, seen) = (socket.local_addr().unwrap().to_string(), tokens.clone());
    std::thread::spawn(move || {
        socket.incoming().take(20).flatten().filter_map(token_of).take(1).for_each(|token| seen.push(token))
    });
    let login = [("security.protocol", "SASL_PLAINTEXT"), ("sasl.oauthbearer.method", method)];
    let properties = Vec::from_iter(login.iter().chain(properties).map(|(name, value)| format!("{name}={value}")));
    let _member = member(&broker, ["shop", "orders"], &properties, variables);
    eventually("a token", async || tokens.all().pop()).await
}

fn decoded(text: &str) -> String {
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(text).unwrap()).unwrap()
}

/// The parts of an MSK token's URL, without the client's name, which isn't signed.
fn signed_parts(token: &str) -> BTreeMap<String, String> {
    let url = decoded(token);
    let parts = url.split(['?', '&']).map(|part| part.split_once('=').unwrap_or(("", part)));
    parts.filter(|(name, _)| *name != "User-Agent").map(|(name, value)| (name.into(), value.into())).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Python; run tests/run"]
async fn an_msk_token_is_the_one_that_awss_own_signer_makes() {
    let fixed = [
        ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
        ("AWS_SECRET_ACCESS_KEY", "wJalr/K7+EXAMPLE"),
        ("AWS_REGION", "eu-west-1"),
    ];
    for variables in [&fixed[..], &[&fixed[..], &[("AWS_SESSION_TOKEN", "a/b+c=~*")]].concat()] {
        let ours = signed_parts(&offered("aws_msk_iam", &[], variables).await);
        let mut python = Command::new(fetch("python"));
        python.arg(format!("{PEERS}/msk.py")).args(["eu-west-1", &ours["X-Amz-Date"]]).env_clear();
        assert_eq!(
            ours,
            signed_parts(&output_of(python.env("AWS_EC2_METADATA_DISABLED", "true").envs(variables.iter().copied())))
        );
    }
}

fn saved(folder: &tempfile::TempDir, name: &str, content: impl AsRef<[u8]>) -> String {
    std::fs::write(folder.path().join(name), content).unwrap();
    folder.path().join(name).display().to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn aws_takes_a_role_with_a_profiles_credentials() {
    let (folder, identity) = (tempfile::tempdir().unwrap(), Identity::new("sts"));
    let role = "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ASIAEXAMPLEOFROLE</AccessKeyId>\
        <SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
        </Credentials></AssumeRoleResult></AssumeRoleResponse>";
    let sts = Site::start(Some(identity.acceptor()), move |_| (200, role.into()));
    let profiles = saved(&folder, "credentials", "[shop]\naws_access_key_id=OFPROFILE\naws_secret_access_key=s");
    let properties = [
        ("sasl.aws.region", "eu-west-1"),
        ("sasl.aws.profile", "shop"),
        ("sasl.aws.role.arn", "arn:aws:iam::123456789012:role/shop"),
        ("sasl.aws.sts.endpoint", &sts.url),
        ("https.ca.location", &saved(&folder, "ca.pem", identity.pem())),
    ];
    let token = signed_parts(&offered("aws_msk_iam", &properties, &[("AWS_SHARED_CREDENTIALS_FILE", &profiles)]).await);
    assert!(token["X-Amz-Credential"].starts_with("ASIAEXAMPLEOFROLE%2F"), "{token:?}");
    assert_says(&sts.requests.all()[0], &["Action=AssumeRole", "Credential=OFPROFILE/", "RoleSessionName=karafka"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn aws_asks_a_container_directly_whatever_the_proxy() {
    let answer = json!({ "AccessKeyId": "OFCONTAINER", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z" });
    let (container, proxy) =
        (Site::start(None, move |_| (200, answer.to_string())), Site::start(None, |_| (502, String::new())));
    let variables = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*container.url),
        ("AWS_REGION", "eu-west-1"),
        ("HTTP_PROXY", &proxy.url),
    ];
    assert!(
        signed_parts(&offered("aws_msk_iam", &[], &variables).await)["X-Amz-Credential"].starts_with("OFCONTAINER%2F")
    );
    assert_eq!(proxy.requests.len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn azure_takes_a_secret_a_workload_identity_or_a_managed_identity() {
    let (folder, identity) = (tempfile::tempdir().unwrap(), Identity::new("entra"));
    let answer = json!({ "access_token": "of-entra", "token_type": "Bearer", "expires_in": 3600, "expires_on": "32503680000", "resource": "" });
    let entra = Site::start(Some(identity.acceptor()), move |_| (200, answer.to_string()));
    let (authority, assertion) = (saved(&folder, "ca.pem", identity.pem()), saved(&folder, "token", "of-kubernetes"));
    // Each case has the last two, so that none can reach an instance's metadata.
    let all = [
        ("AZURE_AUTHORITY_HOST", &*entra.url),
        ("AZURE_TENANT_ID", "north"),
        ("AZURE_CLIENT_ID", "shop"),
        ("IDENTITY_ENDPOINT", &entra.url),
        ("IDENTITY_HEADER", "h"),
    ];
    let scope = "scope=https%3A%2F%2F127.0.0.1%2F.default";
    for (variable, says) in [
        (("AZURE_CLIENT_SECRET", "sesame"), ["POST /north/oauth2/v2.0/token", "client_secret=sesame", scope]),
        (
            ("AZURE_FEDERATED_TOKEN_FILE", &assertion),
            ["POST /north/oauth2/v2.0/token", "client_assertion=of-kubernetes", scope],
        ),
        (("UNUSED", ""), ["x-identity-header: h", "client_id=shop", "resource=https%3A%2F%2F127.0.0.1"]),
    ] {
        assert_eq!(
            offered("azure", &[("https.ca.location", &authority)], &[&all[..], &[variable]].concat()).await,
            "of-entra"
        );
        assert_says(entra.requests.all().pop().unwrap(), &says);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn google_wraps_the_token_of_a_service_account_or_of_the_instance() {
    let google = Site::start(None, |request| match request.contains("/email") {
        true => (200, "instance@example.com".into()),
        false => (200, json!({ "access_token": "of-google", "expires_in": 3600 }).to_string()),
    });
    let (folder, key) = (tempfile::tempdir().unwrap(), String::from_utf8(Identity::new("shop").key_pem()).unwrap());
    let account = json!({ "type": "service_account", "client_email": "shop@example.com", "private_key": key, "token_uri": google.url });
    let (file, metadata) =
        (saved(&folder, "key.json", account.to_string()), ("GCE_METADATA_HOST", &google.url["http://".len()..]));
    for (variables, principal, says) in [
        (&[metadata, ("GOOGLE_APPLICATION_CREDENTIALS", &file)][..], "shop@example.com", "jwt-bearer&assertion=ey"),
        (&[metadata], "instance@example.com", "metadata-flavor: Google"),
    ] {
        let parts = Vec::from_iter(offered("google", &[], variables).await.split('.').map(decoded));
        let [header, claims] = [0, 1].map(|index| parts[index].parse::<Value>().unwrap());
        assert_eq!(
            (&header["alg"], &claims["sub"], &*parts[2]),
            (&json!("GOOG_OAUTH2_TOKEN"), &json!(principal), "of-google")
        );
        assert!((3500..=3600).contains(&(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap())));
        assert_says(google.requests.all().pop().unwrap(), &[says]);
    }
}
