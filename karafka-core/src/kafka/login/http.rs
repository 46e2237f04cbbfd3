//! The HTTP client of the logins.

use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, redirect};

use crate::kafka::properties::Properties;
use crate::kafka::tls::authorities;
use crate::model::failure::Failure;

fn trusting(
    client: ClientBuilder,
    name: &str,
    bytes: std::io::Result<Vec<u8>>,
    password: Option<&str>,
) -> Result<ClientBuilder, String> {
    let convert = || {
        let all = authorities(&bytes?, password)?;
        all.iter().map(|one| Ok(Certificate::from_der(&one.to_der()?)?)).collect::<Result<Vec<_>, Failure>>()
    };
    convert().map(|roots| client.tls_certs_only(roots)).map_err(|error| format!("cannot use {name}: {error}"))
}

/// It follows no redirect, which would take the credentials along.
pub(super) fn client(properties: &Properties) -> Result<Client, String> {
    let client = Client::builder().redirect(redirect::Policy::none()).tls_backend_native();
    let client = client.connect_timeout(Duration::from_secs(5)).timeout(Duration::from_secs(10));
    let client =
        match (properties.given("https.ca.location").filter(|it| *it != "probe"), properties.given("https.ca.pem")) {
            (Some(path), _) => {
                trusting(client, "https.ca.location", std::fs::read(path), properties.get("https.ca.password"))?
            }
            (None, Some(pem)) => trusting(client, "https.ca.pem", Ok(pem.into()), None)?,
            (None, None) => client,
        };
    client.build().map_err(|error| format!("cannot make an HTTP client: {}", Failure::from(error)))
}
