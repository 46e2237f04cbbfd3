//! Certificates and keys from files, which are read again for each connection.

mod jks;
mod renewed;
mod stores;

use std::path::Path;
use std::sync::{Arc, Weak};

use openssl::ssl::SslFiletype;
use openssl::x509::X509;
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use parking_lot::Mutex;

use self::renewed::Renewed;
pub(crate) use self::stores::{Identity, authorities, key_in_pem, pem_of};
use crate::kafka::properties::Properties;
use crate::model::failure::Failure;

const IDENTITY_FILES: [&str; 3] = ["ssl.certificate.location", "ssl.key.location", "ssl.keystore.location"];
const AUTHORITY_FILES: [&str; 2] = ["ssl.ca.location", "ssl.truststore.location"];

pub(crate) struct Authorities {
    pub(crate) store: X509Store,
    certificates: Vec<X509>,
}

/// All clients with the same properties share one, so a new client too gets past files that are half written.
pub(crate) struct TlsFiles {
    properties: Properties,
    identity: Option<Renewed<Identity>>,
    authorities: Option<Renewed<Authorities>>,
}

/// A key in an engine or a provider can't be read here.
fn has_identity_files(properties: &Properties) -> bool {
    let has = |name| properties.given(name).is_some();
    let is_foreign = |provider: &str| !matches!(provider.trim(), "default" | "legacy" | "base" | "fips");
    let has_pair = (has("ssl.certificate.location") || has("ssl.certificate.pem"))
        && (has("ssl.key.location") || has("ssl.key.pem"));
    (has("ssl.keystore.location") || (has_pair && IDENTITY_FILES.into_iter().any(has)))
        && !has("ssl.engine.location")
        && !properties.given("ssl.providers").is_some_and(|all| all.split(',').any(is_foreign))
}

/// librdkafka keeps what only OpenSSL's own lookups understand: a folder, and certificates with trust settings.
fn is_plain_ca_file(path: &str) -> bool {
    let has_trust_settings =
        || std::fs::read(path).is_ok_and(|pem| memchr::memmem::find(&pem, b"BEGIN TRUSTED").is_some());
    path != "probe" && !Path::new(path).is_dir() && !has_trust_settings()
}

/// Reads the file that a property names, and names both if that or `parse` fails.
fn load<T>(
    properties: &Properties,
    name: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, Failure>,
) -> Result<Option<T>, String> {
    let Some(path) = properties.given(name) else { return Ok(None) };
    let loaded = std::fs::read(path).map_err(Failure::from).and_then(|bytes| parse(&bytes));
    loaded.map(Some).map_err(|error| format!("cannot use {name} {path:?}: {error}"))
}

/// From the file `NAME.location`, or else the text `NAME.pem`.
fn load_pem<T>(properties: &Properties, name: &str, parse: impl Fn(&[u8]) -> Result<T, Failure>) -> Result<T, String> {
    let text = || parse(properties.get(&format!("{name}.pem")).unwrap_or_default().as_bytes());
    let in_text = || text().map_err(|error| format!("cannot use {name}.pem: {error}"));
    load(properties, &format!("{name}.location"), &parse)?.map_or_else(in_text, Ok)
}

fn read_identity(properties: &Properties) -> Result<Identity, String> {
    let (of_store, of_key) = (properties.secret("ssl.keystore.password")?, properties.secret("ssl.key.password")?);
    let from_store = |bytes: &[u8]| Identity::from_store(bytes, of_store.as_deref(), of_key.as_deref());
    if let Some(identity) = load(properties, "ssl.keystore.location", from_store)? {
        return Ok(identity);
    }
    let key = load_pem(properties, "ssl.key", |pem| key_in_pem(pem, of_key.as_deref()))?;
    load_pem(properties, "ssl.certificate", |pem| Identity::new(key.clone(), X509::stack_from_pem(pem)?))
}

fn read_authorities(properties: &Properties) -> Result<Authorities, String> {
    let password = properties.secret("ssl.truststore.password")?;
    let mut certificates = Vec::new();
    for name in AUTHORITY_FILES {
        certificates
            .extend(load(properties, name, |bytes| authorities(bytes, password.as_deref()))?.into_iter().flatten());
    }
    if let Some(text) = properties.given("ssl.ca.pem") {
        certificates
            .extend(authorities(text.as_bytes(), None).map_err(|error| format!("cannot use ssl.ca.pem: {error}"))?);
    }
    let store = X509StoreBuilder::new().and_then(|mut store| {
        certificates.iter().try_for_each(|certificate| store.add_cert(certificate.clone()))?;
        // Java trusts whatever is in a trust store, be it a root or not.
        if properties.given("ssl.truststore.location").is_some() {
            store.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        }
        if let Some(path) = properties.given("ssl.crl.location").filter(|path| !path.contains('\0')) {
            store.add_lookup(X509Lookup::file())?.load_crl_file(path, SslFiletype::PEM)?;
            store.set_flags(X509VerifyFlags::CRL_CHECK)?;
        }
        Ok(store.build())
    });
    Ok(Authorities {
        store: store.map_err(|error| format!("cannot use the authorities, or ssl.crl.location: {error}"))?,
        certificates,
    })
}

impl TlsFiles {
    pub(crate) fn of(properties: &Properties) -> Arc<Self> {
        static IN_USE: Mutex<Vec<Weak<TlsFiles>>> = Mutex::new(Vec::new());
        let (properties, mut in_use) = (properties.clone().without(|name| !name.starts_with("ssl.")), IN_USE.lock());
        in_use.retain(|files| files.strong_count() > 0);
        in_use.iter().filter_map(Weak::upgrade).find(|files| files.properties == properties).unwrap_or_else(|| {
            let has_authorities = properties
                .given("ssl.ca.location")
                .map_or_else(|| properties.given("ssl.truststore.location").is_some(), is_plain_ca_file);
            let identity = has_identity_files(&properties).then(|| Renewed::new("certificate", read_identity));
            let authorities = has_authorities.then(|| Renewed::new("list of authorities", read_authorities));
            let files = Arc::new(Self { properties, identity, authorities });
            in_use.push(Arc::downgrade(&files));
            files
        })
    }

    pub(crate) fn identity(&self) -> Result<Option<Arc<Identity>>, String> {
        self.identity.as_ref().map(|identity| identity.current(&self.properties)).transpose()
    }

    pub(crate) fn authorities(&self) -> Result<Option<Arc<Authorities>>, String> {
        self.authorities.as_ref().map(|authorities| authorities.current(&self.properties)).transpose()
    }

    /// Puts the files' content in their place, for librdkafka to start with.
    pub(crate) fn inline(&self, mut properties: Properties) -> Result<Properties, String> {
        let failed = |error: Failure| error.to_string();
        if let Some(identity) = self.identity()? {
            properties = properties.without(|name| IDENTITY_FILES.contains(&name));
            properties.set("ssl.certificate.pem", pem_of(&identity.chain).map_err(failed)?);
            properties.set("ssl.key.pem", identity.key_pem().map_err(failed)?);
        } else if let Some(password) = self.properties.secret("ssl.key.password")? {
            properties.set("ssl.key.password", password);
        }
        if let Some(authorities) = self.authorities()? {
            properties = properties.without(|name| AUTHORITY_FILES.contains(&name));
            properties.set("ssl.ca.pem", pem_of(&authorities.certificates).map_err(failed)?);
        }
        Ok(properties)
    }
}
