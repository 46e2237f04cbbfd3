//! OAuth bearer tokens from the user's own async code, or from a [login](crate::kafka::login).

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use crate::kafka::ffi::{Handle, spawn_thread};
use crate::kafka::login::{Method, Need};
use crate::kafka::properties::Properties;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::epoch_millis;
use crate::producer::Pending;

/// A provider that takes longer counts as failed, and is called again.
pub(super) const PROVIDER_TIMEOUT: Duration = Duration::from_secs(30);

/// A token for SASL/OAUTHBEARER. A new one is asked for when 80% of its life has passed.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// use karafka_core::{App, OAuthToken};
///
/// let app = App::builder("shop").kafka("sasl.mechanism", "OAUTHBEARER").oauth(|| async {
///     let token = tokio::fs::read_to_string("/run/secrets/kafka-token").await?;
///     Ok(OAuthToken::new(token.trim(), SystemTime::now() + Duration::from_secs(600)))
/// });
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("OAuthToken {{ expires: {expires:?}, principal: {principal:?}, .. }}")]
pub struct OAuthToken {
    token: String,
    expires: SystemTime,
    principal: String,
    extensions: Vec<(String, String)>,
}

impl OAuthToken {
    /// A token, and when it expires.
    pub fn new(token: impl Into<String>, expires: SystemTime) -> Self {
        Self { token: token.into(), expires, principal: "karafka".into(), extensions: Vec::new() }
    }

    #[cfg(feature = "__login")]
    pub(super) fn expires(&self) -> SystemTime {
        self.expires
    }

    /// Sets the principal's name, which only the client's own logs use.
    #[must_use]
    pub fn principal(mut self, name: impl Into<String>) -> Self {
        self.principal = name.into();
        self
    }

    /// Adds a SASL extension, such as the cluster id that some vendors need.
    #[must_use]
    pub fn extension(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extensions.push((name.into(), value.into()));
        self
    }
}

#[derive(Clone)]
pub(crate) struct TokenProvider(Arc<dyn Fn() -> Pending<Result<OAuthToken, Failure>> + Send + Sync>);

impl TokenProvider {
    pub(crate) fn new<F, Fut>(provide: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(provide())))
    }

    #[cfg(feature = "__schema-registry")]
    pub(crate) async fn token(&self) -> Result<String, Failure> {
        Ok(self.0().await?.token)
    }

    #[cfg(all(feature = "__schema-registry", feature = "settings"))]
    pub(crate) fn of_login(method: Method, properties: Properties) -> Self {
        Self::new(move || {
            let properties = properties.clone();
            async move { tokio::task::spawn_blocking(move || method.token(&properties, Need::Valid)).await? }
        })
    }

    pub(crate) fn on(&self, runtime: tokio::runtime::Handle) -> TokenSource {
        TokenSource { provider: self.clone(), runtime }
    }
}

/// A provider, and the runtime that it runs on.
#[derive(Clone)]
pub(crate) struct TokenSource {
    provider: TokenProvider,
    runtime: tokio::runtime::Handle,
}

/// Handles librdkafka's request for a token, in the background.
pub(crate) fn refresh(source: Option<&TokenSource>, properties: &Properties, client: &Arc<Handle>) {
    if let Some(method) = Method::beside_provider(source.is_some(), properties) {
        let properties = properties.clone();
        return deliver(Arc::downgrade(client), move || method.token(&properties, Need::Valid));
    }
    let Some(TokenSource { provider, runtime }) = source.cloned() else {
        return client
            .set_token_failure("there is none; set one with oauth(), or name a login in sasl.oauthbearer.method");
    };
    let client = Arc::downgrade(client);
    // The provider runs in its own task, so that its panic becomes an error here.
    let mut task = runtime.spawn(async move { provider.0().await });
    runtime.spawn(async move {
        let token = match tokio::time::timeout(PROVIDER_TIMEOUT, &mut task).await {
            Ok(Ok(token)) => token,
            Ok(Err(panic)) => Err(panic.into()),
            Err(_) => Err(format!("it gave no token within {PROVIDER_TIMEOUT:?}").into()),
        };
        task.abort();
        deliver(client, move || token);
    });
}

/// A token that was revoked would otherwise be offered until most of its life has passed.
pub(crate) fn replace_if_refused(
    error: &KafkaError,
    has_provider: bool,
    properties: &Properties,
    client: &Arc<Handle>,
) {
    if error.code() == ErrorCode::AUTHENTICATION
        && !error.to_string().contains("the token provider failed")
        && let Some(method) = Method::beside_provider(has_provider, properties)
    {
        let properties = properties.clone();
        deliver(Arc::downgrade(client), move || method.token(&properties, Need::Recent));
    }
}

/// It uses a thread, because this may become the last reference to the client, and destroying a client blocks.
fn deliver(client: Weak<Handle>, token: impl FnOnce() -> Result<OAuthToken, Failure> + Send + 'static) {
    let _ = spawn_thread("karafka-oauth", move || {
        let (token, Some(client)) = (token(), client.upgrade()) else { return };
        let set = |token: OAuthToken| {
            client.set_token(&token.token, epoch_millis(token.expires), &token.principal, &token.extensions)
        };
        if let Err(failure) = token.and_then(|token| Ok(set(token)?)) {
            client.set_token_failure(&failure.to_string());
        }
    });
}
