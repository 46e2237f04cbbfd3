//! Amazon MSK's IAM login. Its token is a presigned URL for the action `kafka-cluster:Connect`.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ECSCredentialProvider, EMPTY_STRING_SHA256, IMDSv2CredentialProvider, RequestSigner,
};
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::hash::{hex_hmac_sha256, hex_sha256};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, ProvideCredential, Signer};

use super::reqsign::{OpenSsl, context};
use super::{Login, http};
use crate::kafka::oauth::OAuthToken;
use crate::kafka::properties::{Properties, first_host};
use crate::model::failure::Failure;
use crate::producer::Pending;

const LIFE: Duration = Duration::from_secs(900);
const NO_CREDENTIALS: &str =
    "no AWS credentials came from the environment, a profile, a web identity, the container or the instance";

pub(super) struct MskIam {
    region: String,
    context: Context,
    source: Source,
}

enum Source {
    Own(Own),
    Role(Box<AssumeRoleCredentialProvider>),
}

/// The process's own credentials. `reqsign`'s chain would log static ones, and after an error go on to the instance's.
#[derive(derive_more::Debug)]
enum Own {
    Static(#[debug(skip)] Credential),
    Profile(String),
    Default,
}

impl ProvideCredential for Own {
    type Credential = Credential;

    async fn provide_credential(&self, context: &Context) -> reqsign_core::Result<Option<Credential>> {
        let local = DefaultCredentialProvider::builder().no_web_identity().no_ecs().no_imds();
        let found = match self {
            Self::Static(credential) => return Ok(Some(credential.clone())),
            Self::Profile(name) => return local.no_env().with_profile(name).build().provide_credential(context).await,
            Self::Default => local.build().provide_credential(context).await?,
        };
        let has = |name: &str| context.env_var(name).is_some_and(|value| !value.is_empty());
        if found.is_some() {
            Ok(found)
        } else if has("AWS_WEB_IDENTITY_TOKEN_FILE") {
            AssumeRoleWithWebIdentityCredentialProvider::default().provide_credential(context).await
        } else if has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") || has("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
            ECSCredentialProvider::default().provide_credential(context).await
        } else {
            IMDSv2CredentialProvider::default().provide_credential(context).await
        }
    }
}

/// From a name such as `b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com`.
fn region_in(host: &str) -> Option<&str> {
    let (service, region) = host.split_once(".amazonaws.com")?.0.rsplit_once('.')?;
    service.rsplit('.').next().is_some_and(|service| service.starts_with("kafka")).then_some(region)
}

impl MskIam {
    pub(super) fn new(properties: &Properties) -> Result<Self, String> {
        let given = |name| properties.given(&format!("sasl.aws.{name}")).map(str::to_owned);
        let region = given("region").or_else(|| region_in(first_host(properties.brokers())).map(str::to_owned));
        let region =
            region.or_else(|| ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|name| std::env::var(name).ok()));
        let region = region.filter(|region| region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'));
        let region = region.ok_or("the login aws_msk_iam needs a region, such as eu-west-1; set sasl.aws.region")?;
        let context = context(http::client(properties)?).with_command_execute(TokioCommandExecute);

        let own = match (given("access.key.id"), given("secret.access.key"), given("profile")) {
            (Some(access_key_id), Some(secret_access_key), _) => Own::Static(Credential {
                access_key_id,
                secret_access_key,
                session_token: given("session.token"),
                expires_in: None,
            }),
            (None, None, profile) => profile.map_or(Own::Default, Own::Profile),
            _ => return Err("sasl.aws.access.key.id and sasl.aws.secret.access.key need each other".into()),
        };
        let Some(arn) = given("role.arn") else { return Ok(Self { region, context, source: Source::Own(own) }) };
        let of_sts = given("sts.region").unwrap_or(region.clone());
        let role = AssumeRoleCredentialProvider::new(
            arn,
            Signer::new(context.clone(), own, RequestSigner::new("sts", &of_sts)),
        );
        let role = role.with_region(of_sts).with_regional_sts_endpoint();
        let role = role.with_role_session_name(given("role.session.name").unwrap_or("karafka".into()));
        let role = given("role.external.id").into_iter().fold(role, AssumeRoleCredentialProvider::with_external_id);
        let role = given("sts.endpoint").into_iter().fold(role, AssumeRoleCredentialProvider::with_sts_endpoint);
        Ok(Self { region, context, source: Source::Role(role.into()) })
    }
}

fn escaped(text: &str) -> String {
    let escape = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            char::from(byte).into()
        } else {
            format!("%{byte:02X}")
        }
    };
    text.bytes().map(escape).collect()
}

/// Signature Version 4. `reqsign` presigns only as S3 wants it, without the hash of the empty payload.
fn presigned(region: &str, credential: &Credential, now: Timestamp) -> Result<String, Failure> {
    let (host, time) = (format!("kafka.{region}.amazonaws.com"), now.format_iso8601());
    let scope = format!("{}/{region}/kafka-cluster/aws4_request", now.format_date());
    // In the order of their names.
    let parameters = [
        ("Action", Some("kafka-cluster:Connect".to_owned())),
        ("X-Amz-Algorithm", Some("AWS4-HMAC-SHA256".to_owned())),
        ("X-Amz-Credential", Some(format!("{}/{scope}", credential.access_key_id))),
        ("X-Amz-Date", Some(time.clone())),
        ("X-Amz-Expires", Some(LIFE.as_secs().to_string())),
        ("X-Amz-Security-Token", credential.session_token.clone()),
        ("X-Amz-SignedHeaders", Some("host".to_owned())),
    ];
    let query =
        Vec::from_iter(parameters.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", escaped(&value?)))))
            .join("&");
    let request =
        hex_sha256(&OpenSsl, format!("GET\n/\n{query}\nhost:{host}\n\nhost\n{EMPTY_STRING_SHA256}").as_bytes())?;
    let secret = format!("AWS4{}", credential.secret_access_key).into_bytes();
    let key =
        scope.split('/').try_fold(secret, |key, part| OpenSsl.hmac_sha256(&key, part.as_bytes()).map(Vec::from))?;
    let signature =
        hex_hmac_sha256(&OpenSsl, &key, format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{request}").as_bytes())?;
    Ok(format!(
        "https://{host}/?{query}&X-Amz-Signature={signature}&User-Agent=karafka%2F{}",
        env!("CARGO_PKG_VERSION")
    ))
}

impl Login for MskIam {
    fn token(self: Box<Self>) -> Pending<Result<OAuthToken, Failure>> {
        Box::pin(async move {
            let found = match &self.source {
                Source::Own(own) => own.provide_credential(&self.context).await,
                Source::Role(role) => role.provide_credential(&self.context).await,
            };
            let (credential, now) = (found?.ok_or(NO_CREDENTIALS)?, Timestamp::now());
            let expires = credential.expires_in.into_iter().fold(now + LIFE, Ord::min).as_system_time();
            Ok(OAuthToken::new(BASE64_URL_SAFE_NO_PAD.encode(presigned(&self.region, &credential, now)?), expires))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_in_the_name_of_any_kind_of_broker() {
        for (host, region) in [
            ("b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("boot-abc.c1.kafka-serverless.us-east-2.amazonaws.com", Some("us-east-2")),
            ("b-2.shop.abc123.c2.kafka.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("shop-1.elb.eu-west-1.amazonaws.com", None),
            ("localhost", None),
        ] {
            assert_eq!(region_in(host), region);
        }
    }
}
