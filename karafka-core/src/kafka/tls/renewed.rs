//! Something that is read from files, and kept for as long as they are unchanged or unusable.

use std::sync::Arc;

use openssl::sha::Sha256;
use parking_lot::Mutex;

use crate::kafka::properties::Properties;

pub(super) struct Renewed<T> {
    what: &'static str,
    read: fn(&Properties) -> Result<T, String>,
    /// The digest of the files when they were last read, and the last value that was good.
    last: Mutex<Option<([u8; 32], Arc<T>)>>,
}

/// Times of modification don't serve: Kubernetes swaps a link, and a copy may keep its time.
fn digest(properties: &Properties) -> [u8; 32] {
    let mut digest = Sha256::new();
    for (_, path) in properties.in_effect().filter(|(name, _)| name.ends_with(".location")) {
        digest.update(&openssl::sha::sha256(&std::fs::read(path).unwrap_or_default()));
    }
    digest.finish()
}

impl<T> Renewed<T> {
    pub(super) fn new(what: &'static str, read: fn(&Properties) -> Result<T, String>) -> Self {
        Self { what, read, last: Mutex::default() }
    }

    /// Fails only if there has never been a good value.
    pub(super) fn current(&self, properties: &Properties) -> Result<Arc<T>, String> {
        let mut last = self.last.lock();
        let now = digest(properties);
        let value = match last.take() {
            None => Arc::new((self.read)(properties)?),
            Some((then, value)) if then == now => value,
            Some((_, value)) => match (self.read)(properties) {
                Ok(renewed) => {
                    tracing::info!(target: "karafka", "the TLS files have changed, and the {} has been read again", self.what);
                    Arc::new(renewed)
                }
                Err(error) => {
                    tracing::warn!(target: "karafka", "{error}; the earlier {} stays in use", self.what);
                    value
                }
            },
        };
        Ok(Arc::clone(&last.insert((now, value)).1))
    }
}
