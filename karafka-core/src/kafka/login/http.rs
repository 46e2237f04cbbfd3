//! The HTTP client of the logins.

use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, redirect};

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

/// An instance's metadata is plain HTTP, and must come from the instance itself. So only HTTPS goes through a proxy.
fn proxy() -> Result<Option<Proxy>, String> {
    let variable = |name: &str| [name.to_owned(), name.to_lowercase()].iter().find_map(|name| std::env::var(name).ok());
    let Some(url) = variable("HTTPS_PROXY").or(variable("ALL_PROXY")).filter(|url| !url.is_empty()) else {
        return Ok(None);
    };
    let direct = NoProxy::from_string(&format!("localhost,127.0.0.1,::1,{}", variable("NO_PROXY").unwrap_or_default()));
    Ok(Some(Proxy::https(url).map_err(|_| "HTTPS_PROXY or ALL_PROXY is not a URL")?.no_proxy(direct)))
}

/// It follows no redirect, which would take the credentials along.
pub(super) fn client(properties: &Properties) -> Result<Client, String> {
    let client = Client::builder().redirect(redirect::Policy::none()).tls_backend_native().no_proxy();
    let client = proxy()?.into_iter().fold(client, ClientBuilder::proxy);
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
