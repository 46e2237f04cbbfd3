//! Finds what is wrong with a user's properties, and explains it without showing a secret.

use std::sync::Arc;

use super::names::{JAVA_NAMES, OWN_NAMES, canonical, is_secret, known_names, names_brokers};
use super::{Properties, brokers};
use crate::kafka::ffi::{Config, NativeConsumer, NativeProducer};
use crate::kafka::login::Method;
use crate::model::error::{ErrorCode, InvalidSetting, KafkaError};
use crate::model::suggest::closest;

/// Properties that the framework's guarantees rest on: each with the one value that it may be
/// given, if any, and what to do instead.
const RESERVED: [(&str, Option<&str>, &str); 9] = [
    ("enable.auto.commit", Some("false"), "librdkafka would commit messages that are not done; use commit_interval()"),
    ("auto.commit.enable", Some("false"), "librdkafka would commit messages that are not done; use commit_interval()"),
    (
        "enable.auto.offset.store",
        Some("false"),
        "messages would count as done when fetched; success and marks decide that",
    ),
    ("enable.partition.eof", Some("true"), "commits need it to get past transaction markers"),
    ("auto.offset.reset", None, "use initial_offset(), and a route's out_of_range()"),
    ("group.id", None, "the group is the builder's name, or a route's consumer_group()"),
    ("transactional.id", None, "make the route transactional(), with karafka-pro"),
    ("log.queue", Some("false"), "librdkafka's log goes to tracing"),
    ("delivery.report.only.error", Some("false"), "a send would never be acknowledged"),
];

/// The most milliseconds that fit an `int` as microseconds.
const MAX_MILLIS: u32 = i32::MAX as u32 / 1000;

/// librdkafka accepts larger values for these durations, but they then overflow. A consumer whose metadata has expired
/// on arrival never gets a partition, and nothing says why.
const OVERFLOWING: [(&str, u32); 6] = [
    ("metadata.max.age.ms", MAX_MILLIS),
    // `metadata.max.age.ms` defaults to three times this.
    ("topic.metadata.refresh.interval.ms", MAX_MILLIS / 3),
    ("topic.metadata.propagation.max.ms", MAX_MILLIS),
    ("session.timeout.ms", MAX_MILLIS),
    ("heartbeat.interval.ms", MAX_MILLIS),
    ("reconnect.backoff.max.ms", MAX_MILLIS),
];

const WITH_TLS: &str = "enable the Cargo feature `tls` of karafka-core";

/// Phrases in librdkafka's configuration errors, and what to do about each.
const REMEDIES: [(&str, &str); 8] = [
    ("OpenSSL not available", WITH_TLS),
    ("OpenSSL >= 1.", WITH_TLS),
    ("No provider for SASL mechanism SCRAM", WITH_TLS),
    ("No provider for SASL mechanism OAUTHBEARER", WITH_TLS),
    ("libzstd not available", "enable the Cargo feature `zstd` of karafka-core"),
    ("OIDC", "of OIDC's grants only client credentials are built in, so supply tokens with oauth()"),
    ("Java JAAS", "set sasl.username and sasl.password"),
    ("mechanism: AWS_MSK_IAM", "leave it out, and set sasl.oauthbearer.method=aws_msk_iam"),
];

/// Validates properties one at a time. They accumulate in one config, since a plugin adds properties of its own.
pub(crate) struct Checker(Config);

impl Checker {
    pub(crate) fn new() -> Self {
        Self(Config::new())
    }

    /// Why a property is invalid, if it is. `spell` formats a suggested name in the syntax of the user's source.
    pub(crate) fn flaw(&mut self, name: &str, value: &str, spell: impl Fn(&str) -> String) -> Option<String> {
        if let Some((_, allowed, why)) = RESERVED.iter().find(|(reserved, ..)| *reserved == canonical(name))
            && !allowed.is_some_and(|allowed| allowed.eq_ignore_ascii_case(value))
        {
            return Some(format!("cannot be set: {why}"));
        }
        if name == "client.id" && value.contains(|c: char| c == '"' || c == '\\' || c.is_control()) {
            let why = "must have no quotes, backslashes or control characters, which break librdkafka's statistics";
            return Some(why.into());
        }
        if let Some(flaw) = names_brokers(name).then(|| brokers::flaw(value)).flatten() {
            return Some(flaw.into());
        }
        // OpenSSL would log the PEM text as the name of a file that it can't open.
        if name.ends_with(".location") && (value.contains("-----BEGIN") || value.contains('\n')) {
            return Some("must be a file's path; the text itself goes in the property that ends in .pem".into());
        }
        if OWN_NAMES.contains(&canonical(name)) {
            return flaw_of_own(name, value.trim());
        }
        match self.0.set(name, value) {
            Err(error) if error.to_string().starts_with("No such configuration property") => Some(unknown(name, spell)),
            Err(error) => Some(explain(name, value, &error)),
            Ok(()) => self.misread(name, value.trim()).or_else(|| self.overflows(name)),
        }
    }

    fn overflows(&self, name: &str) -> Option<String> {
        let (name, most) = OVERFLOWING.iter().find(|(known, _)| *known == canonical(name))?;
        let millis: u32 = self.0.get(name)?.parse().ok()?;
        (millis > *most).then(|| format!("must be at most {most}; librdkafka's clock overflows on a longer time"))
    }

    /// librdkafka reads a number up to the first character that is not a digit, so `45s` would be 45 ms.
    fn misread(&self, name: &str, value: &str) -> Option<String> {
        let stored = self.0.get(canonical(name)).filter(|stored| stored.trim() != value)?;
        let number = stored.parse::<f64>().ok().filter(|_| value.starts_with(|c: char| c.is_ascii_digit()))?;
        (value.parse() != Ok(number)).then(|| format!("must be a plain number; librdkafka would read this as {stored}"))
    }
}

fn flaw_of_own(name: &str, value: &str) -> Option<String> {
    let is = |word: &str| value.eq_ignore_ascii_case(word);
    Some(match name {
        _ if value.contains('\0') => "must have no NUL character".into(),
        "sasl.oauthbearer.method" if Method::named(value).is_none() && !is("default") => {
            format!("must be one of {}", Method::ALL.map(|(name, _)| name).join(", "))
        }
        "sasl.oauthbearer.header.urlencode" if !is("true") && !is("false") => "must be true or false".into(),
        "sasl.oauthbearer.token.endpoint.url" if value.split('/').nth(2).is_some_and(|host| host.contains('@')) => {
            "must have no credentials; they go in sasl.oauthbearer.client.id and sasl.oauthbearer.client.secret".into()
        }
        _ => return None,
    })
}

impl Properties {
    /// What is wrong with each of a user's properties, taken alone.
    pub(crate) fn check(&self) -> Vec<InvalidSetting> {
        let mut checker = Checker::new();
        let invalid = |(name, value): &(String, String)| {
            let flaw = checker.flaw(name, value, str::to_owned)?;
            Some(InvalidSetting::new(format!("kafka({:?})", shown_name(name)), flaw))
        };
        self.0.iter().filter_map(invalid).collect()
    }

    /// Creates a consumer without brokers, to find the errors that only show on creation: properties that contradict
    /// each other, and files that can't be read.
    pub(crate) fn check_consumer(&self) -> Option<InvalidSetting> {
        let made = self.offline().and_then(|config| NativeConsumer::new(config, Arc::new(|| {})));
        made.err().map(|error| InvalidSetting::new("consumer properties", with_remedy(error.to_string())))
    }

    /// As [`check_consumer`](Self::check_consumer), for a producer.
    pub(crate) fn check_producer(&self) -> Option<InvalidSetting> {
        let made = self.offline().and_then(|config| {
            if let Some(name) = self.against_idempotence().filter(|_| self.is_idempotent()) {
                let why = format!("this value of {name} cannot be used with enable.idempotence=true");
                return Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, why));
            }
            if config.get("acks").as_deref() == Some("0") {
                let why = "acks=0 would count a send as done with no acknowledgement";
                return Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, why));
            }
            NativeProducer::new(config, Arc::new(|| {}))
        });
        made.err().map(|error| InvalidSetting::new("producer properties", with_remedy(error.to_string())))
    }

    fn offline(&self) -> Result<Config, KafkaError> {
        let mut properties = self.with_implied();
        properties.check_security().map_err(|why| KafkaError::new(ErrorCode::INVALID_ARGUMENT, why))?;
        if properties.uses_kerberos() {
            // Otherwise it would run `kinit`.
            properties.set("sasl.kerberos.min.time.before.relogin", 0);
        }
        properties.without(names_brokers).to_client_config()
    }
}

/// A property's name, cut at the first odd character, since a secret value may have been pasted after it.
pub(crate) fn shown_name(name: &str) -> String {
    let fits = |c: &char| c.is_alphanumeric() || matches!(c, '.' | '_' | '-' | '@' | '*');
    let shown: String = name.chars().take_while(fits).take(300).collect();
    if shown.len() < name.len() { shown + "…" } else { shown }
}

/// Whether a value may be quoted in an error: it is short and simple, so it can't contain another line's secret.
pub(crate) fn is_plain(value: &str) -> bool {
    value.len() <= 60 && !value.contains(|c: char| c.is_control() || matches!(c, '=' | '"' | '\'' | '@'))
}

fn unknown(name: &str, spell: impl Fn(&str) -> String) -> String {
    if let Some((_, ours)) = JAVA_NAMES.iter().find(|(java, _)| *java == name) {
        return format!("is the Java client's name for {}", spell(ours));
    }
    let advice = closest(name, known_names()).map(|meant| format!("; did you mean {}?", spell(meant)));
    format!("librdkafka has no such property{}", advice.unwrap_or_default())
}

fn explain(name: &str, value: &str, error: &KafkaError) -> String {
    let text = error.to_string();
    // librdkafka may quote only part of the value, so the whole message is replaced rather than redacted.
    let quotes_value = text.starts_with("Invalid value") || text.starts_with("Unsupported value");
    if quotes_value && (is_secret(name) || !is_plain(value)) {
        return "has a value that librdkafka does not accept".into();
    }
    with_remedy(text)
}

fn with_remedy(text: String) -> String {
    match REMEDIES.iter().find(|(words, _)| text.contains(words)) {
        Some((_, remedy)) => format!("{}; {remedy}", text.trim_end_matches('.')),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_names_its_cargo_feature() {
        let explained = |name, text| explain(name, "value", &KafkaError::new(ErrorCode::INVALID_ARGUMENT, text));
        for (name, text) in [
            ("security.protocol", "Unsupported value \"ssl\": OpenSSL not available at build time"),
            ("ssl.curves.list", "not supported in this build: OpenSSL >= 1.0.2 not available at build time"),
            ("sasl.mechanism", "No provider for SASL mechanism SCRAM-SHA-256: recompile librdkafka with libsasl2"),
        ] {
            assert!(explained(name, text).ends_with("feature `tls` of karafka-core"), "{name}");
        }
        assert!(
            explained("compression.type", "Unsupported value \"zstd\": libzstd not available at build time")
                .ends_with("feature `zstd` of karafka-core")
        );
    }

    #[test]
    fn secrets_reach_neither_errors_nor_debug() {
        let mut properties = Properties::default();
        properties.set("sasl.password", "hunter2\0");
        properties.set("sasl.jaas.config", "hunter2");
        properties.set("sasl.password=hunter2", "");
        properties.set("debug", "security,sasl.password=hunter2");
        properties.set("bootstrap.servers", "ann:hunter2@localhost:9092");
        let shown = format!("{properties:?} {:?}", properties.check());
        assert_eq!(properties.check().len(), 5);
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}
