//! The requests that read a route's topics: a search, its dead letters, and their replay.
//!
//! A search answers with a line of JSON every now and then, each with all that it has found so far. Hanging up cancels it.
//! So nothing is kept between requests, and any process behind a load balancer can take the next.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::{mpsc, watch};

use super::api_error::ApiError;
use super::commands::{COMMON, Place, from_path, to_the_end};
use super::query::{Parameters, partition};
use super::routes::RouterState;
use super::token::Access;
use crate::console::letters::{LetterFilter, ListRequest};
use crate::console::scan::{DEFAULT_DEPTH, GREATEST_DEPTH};
use crate::console::search::{DEFAULT_LIMIT, GREATEST_LIMIT, Query};
use crate::console::{ReplayRequest, input};
use crate::fleet::control::Answer;

/// Each has a few clients and up to 32 MiB of messages, beside the app's own.
pub(super) const MOST_SCANS: usize = 4;
const LETTER_FILTER: &[&str] = &["key", "key_hex", "error", "pattern", "since", "until", "partition", "letters"];

type Line = Result<String, ApiError>;

struct Lines {
    first: Option<String>,
    rest: mpsc::Receiver<Line>,
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}

impl futures_core::Stream for Lines {
    type Item = Result<String, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = self.first.take().map_or_else(|| self.rest.poll_recv(cx), |first| Poll::Ready(Some(Ok(first))));
        next.map(|next| next.map(|next| Ok(next.unwrap_or_else(|error| line(&error)))))
    }
}

/// An error before the first line is the response's. A later one is its last line.
async fn stream<T, F>(
    state: &Arc<RouterState>,
    scan: impl FnOnce(Arc<RouterState>, watch::Sender<T>) -> F,
) -> Result<Response, ApiError>
where
    T: Default + Serialize + Send + Sync + 'static,
    F: Future<Output = Result<(), Answer>> + Send + 'static,
{
    let busy = |_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", format!("this process runs {MOST_SCANS} searches already"))
    };
    let permit = Arc::clone(&state.scans).try_acquire_owned().map_err(busy)?;
    let ((updates, mut latest), (lines, mut rest)) = (watch::channel(T::default()), mpsc::channel(1));
    let scan = scan(Arc::clone(state), updates);
    tokio::spawn(async move {
        // A slow reader misses some lines, and never the last.
        let forward = async {
            while latest.changed().await.is_ok() {
                let next = line(&*latest.borrow_and_update());
                _ = lines.send(Ok(next)).await;
            }
        };
        let scan = async {
            let _permit = permit;
            scan.await
        };
        tokio::select! {
            (outcome, ()) = pin!(async { tokio::join!(scan, forward) }) => {
                if let Err(error) = outcome {
                    _ = lines.send(Err(error.into())).await;
                }
            }
            () = lines.closed() => {}
        }
    });
    let first = rest.recv().await.transpose()?;
    // The second header keeps nginx from holding the lines back.
    let headers =
        [(header::CONTENT_TYPE, "application/x-ndjson"), (HeaderName::from_static("x-accel-buffering"), "no")];
    Ok((headers, Body::from_stream(Lines { first, rest })).into_response())
}

fn limit_and_depth(given: &Parameters) -> Result<(usize, u64), ApiError> {
    let limit = given.number("limit", 1..=GREATEST_LIMIT)?.unwrap_or(DEFAULT_LIMIT);
    Ok((limit, given.number("depth", 1..=GREATEST_DEPTH)?.unwrap_or(DEFAULT_DEPTH)))
}

pub(super) async fn find(
    State(state): State<Arc<RouterState>>,
    place: Result<Path<Place>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    state.auth.require(Access::Read, &headers)?;
    let conditions = ["key", "key_hex", "header", "text", "since", "until", "partition", "offset"];
    let given = Parameters::new("a search", &uri, &[&conditions, &["consumer_group", "limit", "depth"]])?;
    let (limit, depth) = limit_and_depth(&given)?;
    let query = Query {
        route: given.route(&from_path(place)?.topic)?,
        partition: given.parse("partition", partition)?,
        offset: given.parse("offset", input::offset)?,
        key: given.key()?,
        header: given.text("header"),
        text: given.text("text"),
        since: given.time("since")?,
        until: given.time("until")?,
        limit,
        depth,
    };
    stream(&state, |state, updates| async move { state.console.find(&query, &updates).await }).await
}

fn letter_filter(given: &Parameters) -> Result<LetterFilter, ApiError> {
    let place = |text: &str| {
        text.split_once(':').and_then(|(number, offset)| Some((partition(number).ok()?, input::offset(offset).ok()?)))
    };
    let places =
        |text: &str| text.split(',').map(place).collect::<Option<_>>().ok_or("expected places such as 0:12,0:15");
    Ok(LetterFilter {
        topic: None,
        partitions: given.parse("partition", partition)?.map(|number| number.get()).into_iter().collect(),
        offsets: Vec::new(),
        since: given.time("since")?,
        until: given.time("until")?,
        keys: given.key()?.into_iter().collect(),
        error: given.text("error"),
        pattern: given.text("pattern"),
        letters: given.parse("letters", places)?.unwrap_or_default(),
    })
}

pub(super) async fn dead_letters(
    State(state): State<Arc<RouterState>>,
    place: Result<Path<Place>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    state.auth.require(Access::Read, &headers)?;
    let given = Parameters::new("the list", &uri, &[LETTER_FILTER, &["consumer_group", "pending", "limit", "depth"]])?;
    let (route, (limit, depth)) = (given.route(&from_path(place)?.topic)?, limit_and_depth(&given)?);
    let request =
        ListRequest { route, filter: letter_filter(&given)?, only_pending: given.flag("pending")?, limit, depth };
    stream(&state, |state, updates| async move { state.console.list_letters(request, &updates).await }).await
}

pub(super) async fn replay(
    State(state): State<Arc<RouterState>>,
    place: Result<Path<Place>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    state.auth.require(Access::Command, &headers)?;
    let given = Parameters::new(
        "replay",
        &uri,
        &[LETTER_FILTER, &["again", "requeue_failed", "despite_pauses", "rate", "limit"], COMMON],
    )?;
    let request = ReplayRequest {
        route: given.route(&from_path(place)?.topic)?,
        filter: letter_filter(&given)?,
        again: given.flag("again")?,
        requeue: given.flag("requeue_failed")?,
        despite_pauses: given.flag("despite_pauses")?,
        rate: given.number("rate", 1..=1_000_000_u32)?.and_then(std::num::NonZeroU32::new),
        limit: given.number("limit", 1..=u64::MAX)?,
    };
    let outcome = to_the_end(Arc::clone(&state.console).replay(request, given.origin()?)).await?;
    Ok((StatusCode::ACCEPTED, Json(outcome)).into_response())
}
