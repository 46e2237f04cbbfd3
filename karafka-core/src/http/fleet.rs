//! `/fleet`: all that the page shows, with one page of the partitions.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use serde::Serialize;

use super::api_error::ApiError;
use super::query::Parameters;
use super::redaction::FLEET;
use super::routes::{RouterState, json};
use super::token::Access;
use super::visibility::{Hidden, hidden_from};
use crate::console::history::Point;
use crate::console::partitions::{Choice, Chosen, ORDERS};
use crate::console::view::View;
use crate::fleet::values::RouteId;

const DEFAULT_ROWS: usize = 100;

#[derive(Serialize)]
struct Body<'a> {
    /// What this request's token allows.
    access: Access,
    takes_commands: bool,
    has_tokens: bool,
    hidden: Option<Hidden>,
    #[serde(flatten)]
    view: &'a View,
    #[serde(flatten)]
    chosen: Chosen<'a>,
    history: Vec<Point>,
}

pub(super) async fn show(
    State(state): State<Arc<RouterState>>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let allowed = ["filter", "state", "sort", "descending", "limit", "route", "consumer_group"];
    let (given, hidden) =
        (Parameters::new("fleet", &uri, &[&allowed])?, hidden_from(&headers, &state.auth, state.exposure));
    let order = |name: &str| {
        let why = || format!("must be one of {}", ORDERS.map(|(name, _)| name).join(", "));
        ORDERS.iter().find(|(known, _)| *known == name).map(|(_, order)| *order).ok_or_else(why)
    };
    let choice = Choice {
        filter: given.text("filter").unwrap_or_default(),
        state: given.text("state"),
        order: given.parse("sort", order)?.unwrap_or(ORDERS[0].1),
        is_descending: given.flag("descending")?,
        limit: given.number("limit", 0..=1_000_000)?.unwrap_or(DEFAULT_ROWS),
        may_read_texts: hidden.is_none(),
    };
    let (route, group) = (given.text("route"), given.text("consumer_group"));
    let is_charted = |id: &RouteId| {
        route.as_ref().is_none_or(|name| id.route == **name)
            && group.as_ref().is_none_or(|name| id.consumer_group == *name)
    };

    let mut view = state.console.view().await;
    view.commands.retain(|_| hidden.is_none());
    let body = Body {
        access: state.auth.access(&headers),
        takes_commands: state.auth.command.is_on(),
        has_tokens: state.auth.has_tokens(),
        hidden,
        chosen: choice.apply(&view.partitions),
        history: view.history(is_charted),
        view: &view,
    };
    Ok(json(body, hidden, &FLEET))
}
