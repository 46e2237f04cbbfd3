//! The bearer tokens: one that may do everything, and one that may only read.

use axum::http::{HeaderMap, StatusCode, header};
use serde::Serialize;
use subtle::ConstantTimeEq;

use super::api_error::ApiError;

/// Deliberately not `Debug`, so that nothing can print it.
#[derive(Clone, Default)]
pub(super) enum Token {
    #[default]
    Off,
    /// The configured token is invalid, for this reason.
    Unusable(&'static str),
    On(String),
}

impl Token {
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

    fn is(&self, given: &[u8]) -> bool {
        matches!(self, Self::On(token) if tokens_match(given, token.as_bytes()))
    }
}

/// What a request's token allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Access {
    Public,
    Read,
    Command,
}

#[derive(Clone, Default)]
pub(super) struct Auth {
    pub(super) command: Token,
    pub(super) read: Token,
}

impl Auth {
    /// Why a token that was given to the app can't be used.
    pub(super) fn flaw(&self) -> Option<String> {
        match (&self.command, &self.read) {
            (Token::Unusable(flaw), _) => Some(format!("token {flaw}")),
            (_, Token::Unusable(flaw)) => Some(format!("read-only token {flaw}")),
            (Token::On(one), Token::On(other)) if one == other => {
                Some("read-only token is the one for commands".into())
            }
            _ => None,
        }
    }

    pub(super) fn has_tokens(&self) -> bool {
        self.command.is_on() || self.read.is_on()
    }

    pub(super) fn access(&self, headers: &HeaderMap) -> Access {
        match bearer(headers) {
            Some(given) if self.read.is(given) => Access::Read,
            Some(given) if self.command.is(given) => Access::Command,
            _ => Access::Public,
        }
    }

    pub(super) fn require(&self, needed: Access, headers: &HeaderMap) -> Result<(), ApiError> {
        let forbidden = |code, why: String| Err(ApiError::new(StatusCode::FORBIDDEN, code, why));
        let unauthorized = |why| Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", why));
        let why_off = || self.flaw().map_or("no token is set".into(), |flaw| format!("the app's {flaw}"));
        match (self.access(headers), bearer(headers)) {
            (access, _) if access >= needed => Ok(()),
            _ if needed == Access::Command && !self.command.is_on() => {
                forbidden("commands_off", format!("commands are off, because {}", why_off()))
            }
            _ if !self.has_tokens() => {
                forbidden("no_token_set", format!("messages are shown only with a token, and {}", why_off()))
            }
            (Access::Read, _) => forbidden("read_only", "this token may only read; commands need the other one".into()),
            (_, None) => unauthorized("send the token as `Authorization: Bearer TOKEN`"),
            (_, Some(given)) if !given.is_ascii() => {
                unauthorized("the token is wrong: it has a character that is not ASCII")
            }
            (_, Some(_)) => unauthorized("the token is wrong"),
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

/// A constant-time comparison over the given bytes. Comparing the slices would end early on a wrong length.
fn tokens_match(given: &[u8], token: &[u8]) -> bool {
    let pairs = given.iter().zip(token.iter().cycle());
    pairs.fold(given.len().ct_eq(&token.len()), |same, (given, wanted)| same & given.ct_eq(wanted)).into()
}
