//! What follows from the security properties, and the credentials that they name.

use std::sync::OnceLock;

use super::names::{OWN_NAMES, canonical};
use super::{Properties, brokers, names_brokers};
use crate::kafka::ffi::{Config, Renewable};
use crate::kafka::login::Method;
use crate::model::error::{ErrorCode, KafkaError};

const KERBEROS: [&str; 3] = ["sasl.kerberos.keytab", "sasl.kerberos.principal", "sasl.kerberos.service.name"];
/// librdkafka runs this command through a shell. Its default command leaves the principal unquoted, so this one quotes
/// it.
const KINIT: &str = "kinit -k -t '%{sasl.kerberos.keytab}' -- '%{sasl.kerberos.principal}'";

impl Properties {
    /// Its value, unless that is empty.
    pub(crate) fn given(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.trim().is_empty())
    }

    /// The file that holds a secret, if `NAME.location` was set after `NAME`.
    fn file_of(&self, secret: &str) -> Option<&str> {
        let is_either =
            |(name, _): &&(String, String)| name.strip_suffix(".location").unwrap_or(canonical(name)) == secret;
        self.0
            .iter()
            .rfind(is_either)
            .filter(|(name, path)| name.ends_with(".location") && !path.is_empty())
            .map(|it| &*it.1)
    }

    /// A secret's value as it is now, without the line end that a file may have.
    pub(crate) fn secret(&self, name: &str) -> Result<Option<String>, String> {
        let Some(path) = self.file_of(name) else { return Ok(self.get(name).map(str::to_owned)) };
        // The path may be the secret itself, by mistake.
        let text = std::fs::read_to_string(path)
            .map_err(|error| format!("cannot read the file that {name}.location names: {error}"))?;
        match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
            "" => Err(format!("the file that {name}.location names is empty")),
            secret => Ok(Some(secret.to_owned())),
        }
    }

    /// Whether the protocol in effect has this in its name: `ssl` or `sasl`.
    fn protocol_has(&self, layer: &str) -> bool {
        self.get("security.protocol").is_some_and(|protocol| protocol.to_ascii_lowercase().contains(layer))
    }

    /// Whether TLS is on only because of a prefix in the list of brokers.
    pub(crate) fn has_tls_by_prefix(&self) -> bool {
        self.get("security.protocol").is_none() && brokers::prefixes(self.brokers()).tls
    }

    pub(crate) fn uses_kerberos(&self) -> bool {
        self.get("sasl.mechanism").map_or(KERBEROS.iter().any(|name| self.given(name).is_some()), |it| it == "GSSAPI")
    }

    /// Adds, below these properties, what their addresses and their login imply.
    pub(super) fn with_implied(&self) -> Self {
        let (mut implied, prefixes) = (Self::default(), brokers::prefixes(self.brokers()));
        let has_login = Method::of(self).is_some();
        if has_login {
            implied.set("sasl.mechanism", "OAUTHBEARER");
        }
        match (prefixes.tls, prefixes.sasl) {
            (false, true) => implied.set("security.protocol", "SASL_PLAINTEXT"),
            (true, false) if !has_login && self.given("sasl.mechanism").is_none() => {
                implied.set("security.protocol", "SSL")
            }
            (false, false) if !has_login => {}
            _ => implied.set("security.protocol", "SASL_SSL"),
        }
        // Without a keytab, the ticket is whatever the cache has.
        match self.given("sasl.kerberos.keytab") {
            _ if !cfg!(feature = "kerberos") || self.given("sasl.kerberos.kinit.cmd").is_some() => {}
            Some(_) => implied.set("sasl.kerberos.kinit.cmd", KINIT),
            None => implied.set("sasl.kerberos.min.time.before.relogin", 0),
        }
        implied.and(self)
    }

    /// What librdkafka would accept, and then never connect with. They must include what they imply.
    pub(super) fn check_security(&self) -> Result<(), String> {
        if brokers::prefixes(self.brokers()).tls && !self.protocol_has("ssl") {
            return Err("a prefix in the list of brokers asks for TLS, and security.protocol has none".into());
        } else if !self.protocol_has("sasl") {
            return Ok(());
        } else if self.uses_kerberos() {
            return self.check_kerberos();
        }
        match self.given("sasl.mechanism") {
            None => Err("SASL needs a mechanism; set sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or GSSAPI".into()),
            Some("OAUTHBEARER") => Method::of(self).map_or(Ok(()), |method| method.check(self)),
            Some(_) => Ok(()),
        }
    }

    fn check_kerberos(&self) -> Result<(), String> {
        if !cfg!(feature = "kerberos") {
            return Err("Kerberos needs the Cargo feature `kerberos` of karafka-core".into());
        }
        let Some(keytab) =
            self.given("sasl.kerberos.keytab").filter(|_| self.get("sasl.kerberos.kinit.cmd") == Some(KINIT))
        else {
            return Ok(());
        };
        let principal =
            self.given("sasl.kerberos.principal").ok_or("sasl.kerberos.keytab needs a principal beside it")?;
        if [keytab, principal].iter().any(|value| value.contains('\'')) {
            return Err("sasl.kerberos.keytab and sasl.kerberos.principal must have no apostrophe".into());
        }
        std::fs::File::open(keytab).map_err(|error| format!("cannot use sasl.kerberos.keytab {keytab:?}: {error}"))?;
        if !std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join("kinit").exists())
        {
            return Err("sasl.kerberos.keytab needs the program kinit on PATH".into());
        }
        static OF_PROCESS: OnceLock<String> = OnceLock::new();
        let is_another = OF_PROCESS.get_or_init(|| principal.to_owned()) != principal;
        if is_another {
            Err("a process has one ticket cache, and so only one sasl.kerberos.principal".into())
        } else {
            Ok(())
        }
    }

    /// Of a store and the PEM files for the same thing, what was set later counts.
    #[cfg(feature = "tls")]
    fn without_outvoted(self) -> Self {
        let rivals: [[&[&str]; 2]; 2] = [
            [&["ssl.truststore.location"], &["ssl.ca.location"]],
            [
                &["ssl.keystore.location"],
                &["ssl.certificate.location", "ssl.certificate.pem", "ssl.key.location", "ssl.key.pem"],
            ],
        ];
        rivals.into_iter().fold(self, |properties, sides| {
            let last = |side: &&[&str]| {
                properties.0.iter().rposition(|(name, value)| side.contains(&&**name) && !value.is_empty())
            };
            let earlier = sides.into_iter().min_by_key(last).unwrap_or_default();
            properties.without(|name| earlier.contains(&name))
        })
    }

    /// What librdkafka makes of them. It reads no file.
    pub(crate) fn to_config(&self) -> Result<Config, KafkaError> {
        let mut config = Config::new();
        for (name, value) in self.with_implied().0.iter().filter(|(name, _)| !OWN_NAMES.contains(&canonical(name))) {
            config.set(name, &if names_brokers(name) { brokers::without_prefixes(value) } else { value.clone() })?;
        }
        Ok(config)
    }

    /// The configuration of a client, with the credentials that the files have now, and the means to read them again.
    pub(crate) fn to_client_config(&self) -> Result<Config, KafkaError> {
        let invalid = |why: String| KafkaError::new(ErrorCode::INVALID_ARGUMENT, why);
        let (mut properties, mut renewable) = (self.with_implied(), Renewable::default());
        let names = ["sasl.username", "sasl.password"];
        if properties.protocol_has("sasl") && names.iter().any(|name| self.file_of(name).is_some()) {
            for name in names {
                self.secret(name).map_err(invalid)?.into_iter().for_each(|value| properties.set(name, value));
            }
            renewable.sasl = Some(self.clone());
        }
        #[cfg(feature = "tls")]
        if properties.protocol_has("ssl") {
            properties = properties.without_outvoted();
            properties = renewable
                .tls
                .insert(crate::kafka::tls::TlsFiles::of(&properties))
                .inline(properties)
                .map_err(invalid)?;
        }
        let mut config = properties.to_config()?;
        config.renewable = renewable;
        Ok(config)
    }
}
