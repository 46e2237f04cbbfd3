//! The console's page. It is one response, so that it works under any prefix, and the server puts no data in it: its
//! script fetches `/fleet`, and inserts only text nodes.

use std::hash::{BuildHasher, RandomState};

use axum::http::header;
use axum::response::{Html, IntoResponse, Response};

const BODY: &str = include_str!("page/body.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/text.js"),
    include_str!("page/patch.js"),
    include_str!("page/api.js"),
    include_str!("page/commands.js"),
    include_str!("page/dialog.js"),
    include_str!("page/trouble.js"),
    include_str!("page/chart.js"),
    include_str!("page/fleet.js"),
    include_str!("page/partitions.js"),
    include_str!("page/messages.js"),
    include_str!("page/letters.js"),
    include_str!("page/find.js"),
    include_str!("page/log.js"),
    include_str!("page/main.js"),
);

pub(super) async fn show() -> Response {
    // The standard hasher's keys come from the operating system's random numbers.
    let random = RandomState::new();
    let nonce = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    );
    let page = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Karafka</title>
<link rel="icon" href="data:,">
<style nonce="{nonce}">{STYLE}</style>
{BODY}
<script type="module" nonce="{nonce}">{SCRIPT}</script>
</html>
"#
    );
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response()
}
