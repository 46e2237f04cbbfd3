//! The bearer token that authorises commands.

use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use super::api_error::ApiError;

/// Deliberately not `Debug`, so that nothing can print the token.
#[derive(Clone)]
pub(super) enum Auth {
    Off,
    /// The configured token is invalid, for this reason.
    Unusable(&'static str),
    On(String),
}

impl Auth {
    pub(super) fn new(token: &str) -> Self {
        match token.trim() {
            "" => Self::Unusable("is blank"),
            token if token.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Self::On(token.to_owned()),
            _ => Self::Unusable("has characters other than printable ASCII, which a header can't carry"),
        }
    }

    pub(super) fn is_on(&self) -> bool {
        matches!(self, Self::On(_))
    }

    pub(super) fn authorize(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let off = |why: &str| {
            ApiError::new(StatusCode::FORBIDDEN, "commands_off", format!("commands are off, because {why}"))
        };
        let unauthorized = |why| ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
        match (self, bearer(headers)) {
            (Self::Off, _) => Err(off("no token is set")),
            (Self::Unusable(flaw), _) => Err(off(&format!("the app's token {flaw}"))),
            (Self::On(_), None) => Err(unauthorized("send the token as `Authorization: Bearer TOKEN`")),
            (Self::On(token), Some(given)) if tokens_match(given.as_bytes(), token.as_bytes()) => Ok(()),
            (Self::On(_), Some(_)) => Err(unauthorized("the token is wrong")),
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// A constant-time comparison over the given bytes. Comparing the slices would end early on a wrong length.
fn tokens_match(given: &[u8], token: &[u8]) -> bool {
    let pairs = given.iter().zip(token.iter().cycle());
    pairs.fold(given.len().ct_eq(&token.len()), |same, (given, wanted)| same & given.ct_eq(wanted)).into()
}
