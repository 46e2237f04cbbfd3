//! Google's Managed Service for Apache Kafka. Its token is an access token in an envelope that looks like a JWT.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, ProvideCredential};
use reqsign_google::{
    Credential, ServiceAccountTokenCredentialProvider, StaticCredentialProvider, VmMetadataCredentialProvider,
};
use serde_json::{Value, json};

use super::reqsign::context;
use super::{Login, http};
use crate::kafka::oauth::OAuthToken;
use crate::kafka::properties::Properties;
use crate::model::failure::Failure;
use crate::producer::Pending;

const NO_PRINCIPAL: &str = "the Google credentials don't name their account; set sasl.google.principal to its address";

pub(super) struct Google {
    client: reqwest::Client,
    /// The content of a credentials file. Without one, the metadata server is asked.
    file: Option<String>,
    principal: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Application Default Credentials. `reqsign`'s own chain would hide a file's error, and log in as the instance.
fn credentials_file(properties: &Properties) -> Result<Option<String>, String> {
    let named = properties.given("sasl.google.credentials.location").map(str::to_owned);
    let of_gcloud = || {
        let folder = variable("CLOUDSDK_CONFIG").or_else(|| Some(variable("HOME")? + "/.config/gcloud"))?;
        Some(folder + "/application_default_credentials.json").filter(|path| std::path::Path::new(path).exists())
    };
    let path = named.or(variable("GOOGLE_APPLICATION_CREDENTIALS")).or_else(of_gcloud);
    // The path may be the credentials themselves, by mistake.
    let unread = |error| {
        format!(
            "cannot read the file that sasl.google.credentials.location or GOOGLE_APPLICATION_CREDENTIALS names: {error}"
        )
    };
    path.map(std::fs::read_to_string).transpose().map_err(unread)
}

impl Google {
    pub(super) fn new(properties: &Properties) -> Result<Self, String> {
        let principal = properties.given("sasl.google.principal").map(str::to_owned);
        let principal = principal.or(variable("GOOGLE_MANAGED_KAFKA_AUTH_PRINCIPAL"));
        Ok(Self { client: http::client(properties)?, file: credentials_file(properties)?, principal })
    }

    async fn of_file(file: &str, context: &Context) -> Result<Option<Credential>, Failure> {
        let file = file.trim_start_matches('\u{feff}');
        let json: Value = serde_json::from_str(file).map_err(|_| "the Google credentials file is not JSON")?;
        let credential = StaticCredentialProvider::new(file).provide_credential(context).await?;
        let Some(account) = credential.as_ref().and_then(|it| it.service_account.clone()) else {
            return Ok(credential);
        };
        let exchange = ServiceAccountTokenCredentialProvider::new(account);
        let exchange = json["token_uri"].as_str().into_iter().try_fold(exchange, |it, uri| it.with_token_uri(uri))?;
        Ok(exchange.provide_credential(context).await?)
    }

    async fn account_of_instance(&self) -> Result<String, Failure> {
        let host = variable("GCE_METADATA_HOST").unwrap_or("metadata.google.internal".into());
        let request =
            self.client.get(format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/email"));
        let answer = request.header("Metadata-Flavor", "Google").send().await?.error_for_status()?.bytes().await?;
        Ok(str::from_utf8(&answer)?.trim().to_owned())
    }
}

impl Login for Google {
    fn token(self: Box<Self>) -> Pending<Result<OAuthToken, Failure>> {
        Box::pin(async move {
            let context = context(self.client.clone());
            let credential = match &self.file {
                Some(file) => Self::of_file(file, &context).await?,
                None => VmMetadataCredentialProvider::new().provide_credential(&context).await.map_err(|error| {
                    format!(
                        "there is no Google credentials file, and no metadata server answers: {}",
                        Failure::from(error)
                    )
                })?,
            };
            let Some(Credential { token: Some(token), signer_email, .. }) = credential else {
                return Err("Google gave no access token".into());
            };
            let principal = match self.principal.clone().or(signer_email) {
                None if self.file.is_none() => self.account_of_instance().await?,
                principal => principal.ok_or(NO_PRINCIPAL)?,
            };
            let now = Timestamp::now();
            let expires = token.expires_at.unwrap_or(now + Duration::from_secs(300));
            let header = json!({ "typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN" });
            let claims = json!({ "exp": expires.as_second(), "iat": now.as_second(), "iss": "Google", "scope": "kafka", "sub": principal });
            let parts = [header.to_string(), claims.to_string(), token.access_token]
                .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
            Ok(OAuthToken::new(parts.join("."), expires.as_system_time()).principal(principal))
        })
    }
}
