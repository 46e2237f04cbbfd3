//! Microsoft Entra ID, for Event Hubs: a client secret, a workload identity, or else a managed identity.

use std::sync::Arc;

use azure_core::credentials::TokenCredential;
use azure_core::http::{ClientOptions, RetryOptions, Transport};
use azure_identity::{
    ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions, ManagedIdentityCredential,
    ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};

use super::{Login, http};
use crate::kafka::oauth::OAuthToken;
use crate::kafka::properties::{Properties, first_host};
use crate::model::failure::Failure;
use crate::producer::Pending;

pub(super) struct EntraId {
    credential: Arc<dyn TokenCredential>,
    scope: String,
}

impl EntraId {
    pub(super) fn new(properties: &Properties) -> Result<Self, String> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let given = |name, of_azure| {
            Ok::<_, String>(properties.secret(name)?.filter(|it| !it.is_empty()).or(variable(of_azure)))
        };
        let tenant_id = given("sasl.azure.tenant.id", "AZURE_TENANT_ID")?;
        let client_id = given("sasl.oauthbearer.client.id", "AZURE_CLIENT_ID")?;
        // librdkafka asks again soon after a failure.
        let transport = Some(Transport::new(Arc::new(http::client(properties)?)));
        let client_options = ClientOptions { transport, retry: RetryOptions::none(), ..Default::default() };

        let credential = if let Some(secret) = given("sasl.oauthbearer.client.secret", "AZURE_CLIENT_SECRET")? {
            let (tenant, client) = tenant_id.zip(client_id).ok_or(
                "a client secret for the login azure needs sasl.azure.tenant.id and sasl.oauthbearer.client.id",
            )?;
            let options = ClientSecretCredentialOptions { client_options };
            ClientSecretCredential::new(&tenant, client, secret.into(), Some(options)).map(|it| it as _)
        } else if variable("AZURE_FEDERATED_TOKEN_FILE").is_some() {
            let credential_options = ClientAssertionCredentialOptions { client_options };
            let options =
                WorkloadIdentityCredentialOptions { credential_options, client_id, tenant_id, token_file_path: None };
            WorkloadIdentityCredential::new(Some(options)).map(|it| it as _)
        } else {
            let options = ManagedIdentityCredentialOptions {
                user_assigned_id: client_id.map(UserAssignedId::ClientId),
                client_options,
            };
            ManagedIdentityCredential::new(Some(options)).map(|it| it as _)
        };
        let of_namespace = || format!("https://{}/.default", first_host(properties.brokers()));
        Ok(Self {
            credential: credential.map_err(|error| format!("cannot use the login azure: {}", Failure::from(error)))?,
            scope: properties.given("sasl.oauthbearer.scope").map_or_else(of_namespace, str::to_owned),
        })
    }
}

impl Login for EntraId {
    fn token(self: Box<Self>) -> Pending<Result<OAuthToken, Failure>> {
        Box::pin(async move {
            let token = self.credential.get_token(&[&self.scope], None).await?;
            Ok(OAuthToken::new(token.token.secret(), token.expires_on.into()))
        })
    }
}
