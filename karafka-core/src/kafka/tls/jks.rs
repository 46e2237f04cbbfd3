//! Java's own format of key store. The one crate for it allocates whatever a damaged length says.

use openssl::pkey::PKey;
use openssl::sha::sha1;
use openssl::x509::X509;

use super::Identity;
use crate::model::failure::Failure;

pub(super) const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];

const DAMAGED: &str = "it is a damaged JKS store";
const DIGEST: usize = 20;

pub(super) struct Jks {
    /// Each encrypted key, with its chain.
    keys: Vec<(Vec<u8>, Vec<X509>)>,
    trusted: Vec<X509>,
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn number(&mut self, size: usize) -> Option<usize> {
        self.0
            .split_off(..size)?
            .iter()
            .try_fold(0_usize, |number, byte| Some(number.checked_mul(256)? | usize::from(*byte)))
    }

    /// What follows a length of `size` bytes.
    fn sized(&mut self, size: usize) -> Option<&'a [u8]> {
        let length = self.number(size)?;
        self.0.split_off(..length)
    }

    fn certificate(&mut self) -> Option<X509> {
        self.sized(2).and_then(|_type| X509::from_der(self.sized(4)?).ok())
    }

    /// The content of a value in DER.
    fn der(&mut self) -> Option<&'a [u8]> {
        match self.number(2)? & 0xff {
            short @ ..0x80 => self.0.split_off(..short),
            long => self.sized(long & 0x7f),
        }
    }

    fn store(&mut self) -> Option<Jks> {
        let mut store = Jks { keys: Vec::new(), trusted: Vec::new() };
        self.0.split_off(..4).and_then(|_magic| self.number(4)).filter(|version| *version == 2)?;
        for _ in 0..self.number(4)? {
            let (tag, _alias, _date) = (self.number(4)?, self.sized(2)?, self.0.split_off(..8)?);
            match tag {
                1 => {
                    let key = self.sized(4)?.to_vec();
                    store.keys.push((key, (0..self.number(4)?).map(|_| self.certificate()).collect::<Option<_>>()?));
                }
                2 => store.trusted.push(self.certificate()?),
                _ => return None,
            }
        }
        Some(store)
    }
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

impl Jks {
    /// Without a password nothing is verified, as in Java.
    pub(super) fn parse(bytes: &[u8], password: Option<&str>) -> Result<Self, Failure> {
        let (content, digest) = bytes.split_last_chunk::<DIGEST>().ok_or(DAMAGED)?;
        let store = Input(content).store().ok_or(DAMAGED)?;
        let is_wrong = |password| sha1(&[&utf16(password), &b"Mighty Aphrodite"[..], content].concat()) != *digest;
        if password.is_some_and(is_wrong) { Err("its password is wrong, or it is damaged".into()) } else { Ok(store) }
    }

    pub(super) fn certificates(self) -> Vec<X509> {
        self.trusted
            .into_iter()
            .chain(self.keys.into_iter().filter_map(|(_, chain)| chain.into_iter().next()))
            .collect()
    }

    /// Of the first key.
    pub(super) fn key(self, password: &str) -> Result<Option<Identity>, Failure> {
        if self.keys.len() > 1 {
            tracing::warn!(target: "karafka", "the key store has {} keys, and the first is used", self.keys.len());
        }
        let Some((wrapped, chain)) = self.keys.into_iter().next() else { return Ok(None) };
        let mut parts = Input(Input(&wrapped).der().ok_or(DAMAGED)?);
        let (salt, rest) =
            parts.der().and_then(|_algorithm| parts.der()?.split_first_chunk::<DIGEST>()).ok_or(DAMAGED)?;
        let ((encrypted, check), password) = (rest.split_last_chunk::<DIGEST>().ok_or(DAMAGED)?, utf16(password));
        let digest = |bytes: &[u8]| sha1(&[&password, bytes].concat());
        let stream = std::iter::successors(Some(digest(salt)), |block| Some(digest(block))).flatten();
        let key = Vec::from_iter(encrypted.iter().zip(stream).map(|(byte, mask)| byte ^ mask));
        if digest(&key) != *check {
            return Err("the key's password is wrong".into());
        }
        Identity::new(PKey::private_key_from_pkcs8(&key)?, chain).map(Some)
    }
}
