//! Keys and certificates in PEM, PKCS12 or JKS. As in Java, a file's content says which it is.

use openssl::pkcs12::{ParsedPkcs12_2, Pkcs12};
use openssl::pkey::{PKey, Private};
use openssl::x509::X509;

use super::jks::{self, Jks};
use crate::model::failure::Failure;

const NO_KEY: &str = "it has no private key";

/// A client's key, and its certificate followed by those of its issuers.
pub(crate) struct Identity {
    pub(crate) key: PKey<Private>,
    pub(crate) chain: Vec<X509>,
}

enum Store {
    Pem,
    Jks(Jks),
    Pkcs12(ParsedPkcs12_2),
}

/// The bindings panic on a NUL.
fn usable(password: Option<&str>) -> Result<&str, Failure> {
    Ok(Some(password.unwrap_or_default()).filter(|it| !it.contains('\0')).ok_or("its password has a NUL character")?)
}

impl Store {
    fn open(bytes: &[u8], password: Option<&str>) -> Result<Self, Failure> {
        if bytes.starts_with(&jks::MAGIC) {
            return Jks::parse(bytes, password).map(Self::Jks);
        }
        let Ok(store) = Pkcs12::from_der(bytes) else {
            let is_pem = memchr::memmem::find(bytes, b"-----BEGIN").is_some();
            return if is_pem { Ok(Self::Pem) } else { Err("it is not in the form PEM, PKCS12 or JKS".into()) };
        };
        let password = usable(password)?;
        let parsed = store.parse2(password);
        // Java 8 and OpenSSL 1 encrypt certificates with RC2.
        #[cfg(openssl_3)]
        let parsed = parsed.or_else(|error| {
            let _legacy = openssl::provider::Provider::try_load(None, "legacy", true).map_err(|_| error)?;
            store.parse2(password)
        });
        let reason = |error: openssl::error::ErrorStack| {
            error.errors().last().and_then(|it| it.reason()).unwrap_or_default().to_owned()
        };
        parsed
            .map(Self::Pkcs12)
            .map_err(|error| format!("its password is wrong, or it is damaged: {}", reason(error)).into())
    }
}

pub(crate) fn key_in_pem(pem: &[u8], password: Option<&str>) -> Result<PKey<Private>, Failure> {
    let key = PKey::private_key_from_pem_passphrase(pem, usable(password)?.as_bytes());
    Ok(key.map_err(|_| "it has no private key in PEM form, or the key's password is wrong")?)
}

pub(crate) fn pem_of(certificates: &[X509]) -> Result<String, Failure> {
    certificates.iter().map(|certificate| Ok(String::from_utf8(certificate.to_pem()?)?)).collect()
}

/// The certificates that a trust store has.
pub(crate) fn authorities(bytes: &[u8], password: Option<&str>) -> Result<Vec<X509>, Failure> {
    // Java ignores the password of a store that has none, such as its own `cacerts`.
    let open = |error| Pkcs12::from_der(bytes).and_then(|store| store.parse2("")).map(Store::Pkcs12).map_err(|_| error);
    let all = match Store::open(bytes, password).or_else(open)? {
        Store::Pem => X509::stack_from_pem(bytes)?,
        Store::Jks(store) => store.certificates(),
        Store::Pkcs12(store) => store.cert.into_iter().chain(store.ca.into_iter().flatten()).collect(),
    };
    Ok(Some(all).filter(|all| !all.is_empty()).ok_or("it has no certificate")?)
}

impl Identity {
    pub(crate) fn new(key: PKey<Private>, mut chain: Vec<X509>) -> Result<Self, Failure> {
        let own =
            chain.iter().position(|certificate| certificate.public_key().is_ok_and(|public| public.public_eq(&key)));
        chain[..=own.ok_or("it has no certificate for the private key")?].rotate_right(1);
        Ok(Self { key, chain })
    }

    /// Of a store with several keys, the first is taken. One password serves for both, if only one is given.
    pub(crate) fn from_store(bytes: &[u8], of_store: Option<&str>, of_key: Option<&str>) -> Result<Self, Failure> {
        let (key, chain) = match Store::open(bytes, of_store.or(of_key))? {
            Store::Pem => (key_in_pem(bytes, of_key.or(of_store))?, X509::stack_from_pem(bytes)?),
            Store::Jks(store) => return store.key(of_key.or(of_store).unwrap_or_default())?.ok_or(NO_KEY.into()),
            Store::Pkcs12(ParsedPkcs12_2 { pkey, cert, ca }) => {
                (pkey.ok_or(NO_KEY)?, cert.into_iter().chain(ca.into_iter().flatten()).collect())
            }
        };
        Self::new(key, chain)
    }

    pub(crate) fn key_pem(&self) -> Result<String, Failure> {
        Ok(String::from_utf8(self.key.private_key_to_pem_pkcs8()?)?)
    }
}
