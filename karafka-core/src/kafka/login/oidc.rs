//! OAuth's client credentials grant, or a token that something else keeps in a file.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::header::ACCEPT;
use reqwest::{RequestBuilder, Url};
use serde_json::Value;

use super::{Login, http};
use crate::kafka::oauth::OAuthToken;
use crate::kafka::properties::Properties;
use crate::model::failure::Failure;
use crate::producer::Pending;

const URL: &str = "sasl.oauthbearer.token.endpoint.url";
const LARGEST_ANSWER: usize = 1 << 20;
/// For a token that doesn't say.
const DEFAULT_LIFE: Duration = Duration::from_secs(300);
const LONGEST_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) enum Oidc {
    File(std::path::PathBuf),
    Endpoint { request: Box<RequestBuilder>, origin: String, secret: String },
}

fn form_encoded(text: &str) -> String {
    let escape = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"-._*".contains(&byte) {
            char::from(byte).into()
        } else {
            format!("%{byte:02X}")
        }
    };
    text.bytes().map(escape).collect()
}

impl Oidc {
    pub(super) fn new(properties: &Properties) -> Result<Self, String> {
        let missing = |name| format!("the login oidc needs {name}");
        let url = Url::parse(properties.given(URL).ok_or_else(|| missing(URL))?).ok();
        if let Some(path) = url.as_ref().filter(|url| url.scheme() == "file").and_then(|url| url.to_file_path().ok()) {
            return Ok(Self::File(path));
        }
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| format!("{URL} must begin with https://, http:// or file:///"))?;
        let required = |name| properties.secret(name)?.filter(|value| !value.is_empty()).ok_or_else(|| missing(name));
        let (id, secret) = (required("sasl.oauthbearer.client.id")?, required("sasl.oauthbearer.client.secret")?);
        let encodes =
            properties.get("sasl.oauthbearer.header.urlencode").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let [id, password] = [&id, &secret].map(|text| if encodes { form_encoded(text) } else { text.clone() });
        let optional =
            ["scope", "audience"].map(|name| Some((name, properties.given(&format!("sasl.oauthbearer.{name}"))?)));
        let form =
            Vec::from_iter([("grant_type", "client_credentials")].into_iter().chain(optional.into_iter().flatten()));
        let origin = url.origin().ascii_serialization();
        let request =
            http::client(properties)?.post(url).basic_auth(id, Some(password)).header(ACCEPT, "application/json");
        Ok(Self::Endpoint { request: request.form(&form).into(), origin, secret })
    }
}

/// `life` is what the provider has said. It goes first, since it doesn't depend on two clocks.
fn token(text: &str, life: Option<Duration>) -> OAuthToken {
    let claims = text.split('.').nth(1).and_then(|claims| BASE64_URL_SAFE_NO_PAD.decode(claims).ok());
    let claims: Value = claims.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let by_claim = || {
        let left = claims["exp"].as_f64()? - SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs_f64();
        Some(Duration::try_from_secs_f64(left).unwrap_or_default())
    };
    let token =
        OAuthToken::new(text, SystemTime::now() + life.or_else(by_claim).unwrap_or(DEFAULT_LIFE).min(LONGEST_LIFE));
    claims["sub"].as_str().into_iter().fold(token, OAuthToken::principal)
}

async fn ask(request: RequestBuilder) -> Result<OAuthToken, Failure> {
    let (mut response, mut body) = (request.send().await.map_err(reqwest::Error::without_url)?, Vec::new());
    while let Some(chunk) =
        response.chunk().await.map_err(reqwest::Error::without_url)?.filter(|_| body.len() <= LARGEST_ANSWER)
    {
        body.extend(chunk);
    }
    let (status, answer) = (response.status(), serde_json::from_slice::<Value>(&body).unwrap_or_default());
    if let Some(text) = answer["access_token"].as_str().filter(|_| status.is_success()) {
        let seconds = answer["expires_in"].as_u64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
        return Ok(token(text, seconds.filter(|seconds| *seconds > 0).map(Duration::from_secs)));
    }
    let said = String::from_iter(
        ["error", "error_description"].iter().filter_map(|key| Some(format!(": {}", answer[key].as_str()?))),
    );
    Err(format!("it answered {status}{}{said}", if status.is_success() { " without an access_token" } else { "" })
        .into())
}

impl Login for Oidc {
    fn token(self: Box<Self>) -> Pending<Result<OAuthToken, Failure>> {
        Box::pin(async move {
            match *self {
                Self::File(path) => {
                    let text = std::fs::read_to_string(&path)
                        .map_err(|error| format!("cannot read the token in {path:?}: {error}"))?;
                    Ok(token(text.trim(), None))
                }
                // A provider may quote what it was sent.
                Self::Endpoint { request, origin, secret } => ask(*request).await.map_err(|error| {
                    format!("no token from {origin}: {:.400}", error.to_string().replace(&secret, "[hidden]")).into()
                }),
            }
        })
    }
}
