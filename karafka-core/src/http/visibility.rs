//! Who may read messages' keys and errors' texts.

use std::net::{IpAddr, SocketAddr};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use serde::Serialize;

use super::token::{Access, Auth};

/// A reverse proxy adds one of these to a request that it passes on from elsewhere.
const FORWARDING_HEADERS: [&str; 5] = ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];

/// Who can connect to the routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exposure {
    Loopback,
    /// Also a router in the user's own server, whose address is unknown.
    Network,
}

impl Exposure {
    pub(super) fn of(address: SocketAddr) -> Self {
        if is_loopback(address.ip()) { Self::Loopback } else { Self::Network }
    }
}

/// Why a request gets only the public fields. The status page has a message for each reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Hidden {
    TokenMissing,
    WrongToken,
    NoTokenSet,
}

/// `None` if the request may read everything. A wrong token is not refused, because the header may
/// be meant for the user's own middleware.
pub(super) fn hidden_from(headers: &HeaderMap, auth: &Auth, exposure: Exposure) -> Option<Hidden> {
    match auth.access(headers) {
        Access::Read | Access::Command => None,
        _ if auth.has_tokens() && headers.contains_key(header::AUTHORIZATION) => Some(Hidden::WrongToken),
        _ if auth.has_tokens() => Some(Hidden::TokenMissing),
        _ if auth.flaw().is_none() && exposure == Exposure::Loopback && is_direct(headers) => None,
        _ => Some(Hidden::NoTokenSet),
    }
}

/// Any web site can point its own name at 127.0.0.1, and so read a loopback server through its
/// visitor's browser (DNS rebinding). The browser then sends that name as the `Host`.
fn is_direct(headers: &HeaderMap) -> bool {
    let authority = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let names_loopback = authority.is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    });
    names_loopback && !FORWARDING_HEADERS.iter().any(|name| headers.contains_key(*name))
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A remote client can send any `Host`.
    #[test]
    fn a_server_off_loopback_hides_details_whatever_the_host_header_says() {
        let headers = HeaderMap::from_iter([(header::HOST, header::HeaderValue::from_static("localhost"))]);
        let hidden = |address: &str| hidden_from(&headers, &Auth::default(), Exposure::of(address.parse().unwrap()));
        assert_eq!(["127.0.0.1:80", "[::1]:80"].map(hidden), [None; 2]);
        assert_eq!(["0.0.0.0:80", "[::]:80", "192.0.2.1:80"].map(hidden), [Some(Hidden::NoTokenSet); 3]);
    }
}
