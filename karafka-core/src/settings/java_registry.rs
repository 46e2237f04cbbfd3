//! What a vendor's schema registry properties mean here: keys of the section `schema_registry`.

use super::jaas;
use super::java::Keys;

pub(super) fn key(name: &str, value: &str) -> (String, String) {
    (format!("schema_registry.{name}"), value.to_owned())
}

/// The keys that a property sets, or `None` if it says nothing to a registry's client.
pub(super) fn translate<'a>(
    name: &str,
    value: &str,
    lookup: &impl Fn(&str) -> Option<&'a str>,
) -> Option<Result<Keys, String>> {
    let one = |name| Ok(vec![key(name, value)]);
    let login = |(username, password): (&str, &str)| vec![key("username", username), key("password", password)];
    let of_sasl = |name: &str| {
        let in_jaas =
            || jaas::properties(lookup("sasl.jaas.config")?).ok()?.into_iter().find(|it| it.0 == name).map(|it| it.1);
        lookup(name).map(str::to_owned).or_else(in_jaas)
    };
    let (name, is_prefixed) = name.strip_prefix("schema.registry.").map_or((name, false), |rest| (rest, true));
    Some(match (name, is_prefixed) {
        ("url", true) => one("url"),
        ("basic.auth.user.info", _) => value.split_once(':').map(login).ok_or_else(|| "must be USER:PASSWORD".into()),
        ("basic.auth.credentials.source", _) if value == "SASL_INHERIT" => {
            let inherited = of_sasl("sasl.username").zip(of_sasl("sasl.password"));
            let inherited = inherited.map(|(username, password)| login((&username, &password)));
            inherited.ok_or_else(|| "needs a user name and a password for SASL in the same file".into())
        }
        ("bearer.auth.token", _) => one("token"),
        ("bearer.auth.logical.cluster", _) => one("logical_cluster"),
        ("bearer.auth.identity.pool.id", _) => one("identity_pool"),
        ("bearer.auth.issuer.endpoint.url", _) => one("oauth_url"),
        ("bearer.auth.client.id", _) => one("oauth_client_id"),
        ("bearer.auth.client.secret", _) => one("oauth_client_secret"),
        ("bearer.auth.scope", _) => one("oauth_scope"),
        ("bearer.auth.credentials.source", _) if value == "SASL_OAUTHBEARER_INHERIT" => {
            let pairs = [
                ("token.endpoint.url", "issuer.endpoint.url", "url"),
                ("client.id", "client.id", "client_id"),
                ("client.secret", "client.secret", "client_secret"),
                ("scope", "scope", "scope"),
            ];
            let inherit = |(of_kafka, own, name)| {
                let value = of_sasl(&format!("sasl.oauthbearer.{of_kafka}"))?;
                lookup(&format!("bearer.auth.{own}")).is_none().then(|| key(&format!("oauth_{name}"), &value))
            };
            let has_url = of_sasl("sasl.oauthbearer.token.endpoint.url").is_some()
                || lookup("bearer.auth.issuer.endpoint.url").is_some();
            has_url
                .then(|| pairs.into_iter().filter_map(inherit).collect())
                .ok_or_else(|| "needs sasl.oauthbearer.token.endpoint.url in the same file".into())
        }
        ("bearer.auth.credentials.source", _) if !matches!(value, "STATIC_TOKEN" | "OAUTHBEARER") => Err(
            "names a Java login that is not built in; remove this line, and supply tokens with the registry's oauth()"
                .into(),
        ),
        ("ssl.ca.location" | "ssl.truststore.location", true) => one("ca_file"),
        ("ssl.truststore.password", true) => one("ca_password"),
        ("ssl.certificate.location", true) => one("certificate_file"),
        ("ssl.key.location", true) => one("key_file"),
        ("ssl.key.password", true) => one("key_password"),
        ("ssl.keystore.password", true) => one("key_store_password"),
        ("ssl.keystore.location", true) => one("key_store"),
        ("auto.register.schemas", _) => one("register_schemas"),
        ("value.subject.name.strategy", _) => strategy(value).map(|naming| vec![key("subject_naming", naming)]),
        ("key.subject.name.strategy", _) => strategy(value).map(|naming| vec![key("key_subject_naming", naming)]),
        _ => return None,
    })
}

fn strategy(class: &str) -> Result<&'static str, String> {
    match class.rsplit('.').next() {
        Some("TopicNameStrategy") => Ok("topic"),
        Some("RecordNameStrategy") => Ok("record"),
        Some("TopicRecordNameStrategy") => Ok("topic_record"),
        _ => Err("must be TopicNameStrategy, RecordNameStrategy or TopicRecordNameStrategy".into()),
    }
}
