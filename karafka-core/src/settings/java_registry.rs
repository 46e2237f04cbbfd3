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
    let (name, is_prefixed) = name.strip_prefix("schema.registry.").map_or((name, false), |rest| (rest, true));
    Some(match (name, is_prefixed) {
        ("url", true) => one("url"),
        ("basic.auth.user.info", _) => value.split_once(':').map(login).ok_or_else(|| "must be USER:PASSWORD".into()),
        ("basic.auth.credentials.source", _) if value == "SASL_INHERIT" => {
            let in_jaas =
                lookup("sasl.jaas.config").and_then(|config| jaas::properties(config).ok()).unwrap_or_default();
            let find = |name| lookup(name).or_else(|| in_jaas.iter().find(|it| it.0 == name).map(|it| it.1.as_str()));
            let inherited = find("sasl.username").zip(find("sasl.password")).map(login);
            inherited.ok_or_else(|| "needs a user name and a password for SASL in the same file".into())
        }
        ("bearer.auth.token", _) => one("token"),
        ("bearer.auth.logical.cluster", _) => one("logical_cluster"),
        ("bearer.auth.identity.pool.id", _) => one("identity_pool"),
        ("bearer.auth.credentials.source", _) if value != "STATIC_TOKEN" => {
            Err("Java's OAuth login cannot run here; remove this line, and supply tokens with the registry's oauth()"
                .into())
        }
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
