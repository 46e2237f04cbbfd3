//! Requests to a registry's servers, with their credentials.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use openssl::x509::X509;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Certificate, Identity, RequestBuilder, Url, redirect};

use super::client::{LARGEST, RegistryRequest, RegistryResponse, RegistryTransport, is_refusal};
use crate::kafka::oauth::TokenProvider;
use crate::kafka::tls;
use crate::model::error::InvalidSetting;
use crate::model::failure::Failure;
use crate::producer::Pending;

const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

#[derive(Clone)]
pub(super) enum Login {
    Basic(String, String),
    Token(String),
    Provider(TokenProvider),
}

#[derive(Clone)]
pub(super) enum ClientCertificate {
    Pem { certificate: PathBuf, key: PathBuf },
    KeyStore(PathBuf),
}

/// How to reach the registry.
#[derive(Clone)]
pub(super) struct Connection {
    /// Separated by commas.
    pub(super) urls: String,
    pub(super) login: Option<Login>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) ca_password: Option<String>,
    pub(super) certificate: Option<ClientCertificate>,
    pub(super) key_password: Option<String>,
    pub(super) key_store_password: Option<String>,
    pub(super) timeout: Duration,
}

pub(super) struct Http {
    client: reqwest::Client,
    urls: Vec<Url>,
    /// The index of the server that answered last.
    preferred: AtomicUsize,
    connection: Connection,
}

fn invalid(setting: &str, reason: impl ToString) -> InvalidSetting {
    InvalidSetting::new(format!("schema_registry.{setting}"), reason.to_string())
}

/// Reads a file that a setting names, and names both if that or `parse` fails.
fn load<T>(setting: &str, path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Failure>) -> Result<T, InvalidSetting> {
    let loaded = std::fs::read(path).map_err(Failure::from).and_then(|bytes| parse(&bytes));
    loaded.map_err(|error| invalid(setting, format_args!("cannot use {path:?}: {error}")))
}

impl Connection {
    fn identity(&self, certificate: &ClientCertificate) -> Result<Identity, InvalidSetting> {
        let (of_store, of_key) = (self.key_store_password.as_deref(), self.key_password.as_deref());
        let convert = |identity: tls::Identity| {
            Ok(Identity::from_pkcs8_pem(tls::pem_of(&identity.chain)?.as_bytes(), identity.key_pem()?.as_bytes())?)
        };
        match certificate {
            ClientCertificate::KeyStore(path) => {
                load("key_store", path, |bytes| convert(tls::Identity::from_store(bytes, of_store, of_key)?))
            }
            ClientCertificate::Pem { certificate, key } => {
                let key = load("key_file", key, |pem| tls::key_in_pem(pem, of_key))?;
                load("certificate_file", certificate, |pem| {
                    convert(tls::Identity::new(key, X509::stack_from_pem(pem)?)?)
                })
            }
        }
    }

    pub(super) fn open(self) -> Result<Http, InvalidSetting> {
        // No error quotes a URL, which may hold a password.
        let parse = |text: &str| Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let urls = self.urls.split(',').map(parse).collect::<Option<Vec<_>>>();
        let malformed =
            if self.urls.is_empty() { "none is given" } else { "must be a URL that begins with http:// or https://" };
        let urls = urls.ok_or_else(|| invalid("url", malformed))?;
        if self.timeout.is_zero() {
            return Err(invalid("timeout", "must be more than zero"));
        }
        // A redirect would turn a POST into a GET.
        let mut client = reqwest::Client::builder().redirect(redirect::Policy::none()).tls_backend_native();
        // Requests are rare, and a kept connection would belong to the runtime that made it.
        client = client.timeout(self.timeout).pool_max_idle_per_host(0);
        if urls.iter().all(|url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))) {
            client = client.no_proxy();
        }
        if let Some(path) = &self.ca_file {
            let roots = load("ca_file", path, |bytes| {
                let all = tls::authorities(bytes, self.ca_password.as_deref())?;
                all.iter().map(|one| Ok(Certificate::from_der(&one.to_der()?)?)).collect::<Result<Vec<_>, _>>()
            })?;
            client = client.tls_certs_only(roots);
        }
        if let Some(certificate) = &self.certificate {
            client = client.identity(self.identity(certificate)?);
        }
        let client = client
            .build()
            .map_err(|error| invalid("url", format_args!("cannot make a client: {}", Failure::from(error))))?;
        Ok(Http { client, urls, preferred: AtomicUsize::new(0), connection: self })
    }
}

impl Http {
    async fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder, Failure> {
        Ok(match &self.connection.login {
            None => request,
            Some(Login::Basic(username, password)) => request.basic_auth(username, Some(password)),
            Some(Login::Token(token)) => request.bearer_auth(token),
            Some(Login::Provider(provider)) => {
                let token =
                    tokio::time::timeout(self.connection.timeout, provider.token()).await.map_err(Failure::from);
                request
                    .bearer_auth(token.and_then(|token| token).map_err(|error| format!("cannot get a token: {error}"))?)
            }
        })
    }

    async fn send_to(&self, mut url: Url, request: &RegistryRequest) -> Result<RegistryResponse, Failure> {
        if self.connection.login.is_some() {
            _ = (url.set_username(""), url.set_password(None));
        }
        url.path_segments_mut().into_iter().for_each(|mut path| _ = path.pop_if_empty().extend(&request.path));
        url.set_query(request.query);
        let call = match &request.body {
            Some(body) => self.client.post(url).header(CONTENT_TYPE, MEDIA_TYPE).body(body.to_string()),
            None => self.client.get(url),
        };
        let call = self.connection.headers.iter().fold(call, |call, (name, value)| call.header(name, value));
        let call = self.authorize(call.header(ACCEPT, format!("{MEDIA_TYPE}, application/json"))).await?;
        let (mut response, mut body) = (call.send().await.map_err(reqwest::Error::without_url)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend(chunk);
            if body.len() > LARGEST {
                break;
            }
        }
        Ok((response.status().as_u16(), body))
    }
}

impl RegistryTransport for Http {
    /// Tries each server in turn, until one succeeds. One that lacks a schema may only be behind the others.
    fn send(self: Arc<Self>, request: RegistryRequest) -> Pending<Result<RegistryResponse, Failure>> {
        Box::pin(async move {
            let (first, mut best) = (self.preferred.load(Relaxed), Err("it has no URL".into()));
            for index in (first..self.urls.len()).chain(0..first) {
                let url = &self.urls[index];
                let named = |error| Failure::from(format!("{}: {error}", url.origin().ascii_serialization()));
                let answer = self.send_to(url.clone(), &request).await.map_err(named);
                if answer.as_ref().is_ok_and(|(status, _)| (200..300).contains(status)) {
                    self.preferred.store(index, Relaxed);
                    return answer;
                } else if !best.as_ref().is_ok_and(is_refusal) {
                    best = answer;
                }
            }
            best
        })
    }
}
