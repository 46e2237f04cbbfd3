//! What `reqsign` needs to find a cloud's credentials: files, the environment, HTTP, and OpenSSL's cryptography.

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, Error, OsEnv, Result};
use reqsign_file_read_tokio::TokioFileRead;
use reqsign_http_send_reqwest::ReqwestHttpSend;

pub(super) fn context(client: reqwest::Client) -> Context {
    let context = Context::new().with_env(OsEnv).with_file_read(TokioFileRead).with_crypto(OpenSsl);
    context.with_http_send(ReqwestHttpSend::new(client))
}

#[derive(Debug)]
pub(super) struct OpenSsl;

fn sign(digest: MessageDigest, key: std::result::Result<PKey<Private>, ErrorStack>, input: &[u8]) -> Result<Vec<u8>> {
    let signature = key.and_then(|key| Signer::new(digest, &key)?.sign_oneshot_to_vec(input));
    signature.map_err(|error| Error::credential_invalid("cannot sign with the key").with_source(error))
}

fn hmac<const N: usize>(digest: MessageDigest, key: &[u8], input: &[u8]) -> Result<[u8; N]> {
    sign(digest, PKey::hmac(key), input)?.try_into().map_err(|_| Error::unexpected("a digest has another length"))
}

impl CryptoProvider for OpenSsl {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        Ok(openssl::sha::sha1(input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        Ok(openssl::sha::sha256(input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        hmac(MessageDigest::sha1(), key, input)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        hmac(MessageDigest::sha256(), key, input)
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        sign(MessageDigest::sha256(), PKey::private_key_from_pem_passphrase(pem, b""), message)
    }
}
