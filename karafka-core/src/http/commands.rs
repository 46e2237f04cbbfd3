//! An operator's commands, as requests.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::api_error::ApiError;
use super::query::{Parameters, partition};
use super::routes::RouterState;
use super::token::Access;
use crate::console::commands::{NewLimits, Subject, pause_text};
use crate::console::seek::seek_text;
use crate::console::{FleetConsole, input};
use crate::fleet::control::{Action, Answer, Code, Origin};
use crate::fleet::values::Id;
use crate::model::message::{Offset, SeekTarget};
use crate::telemetry::events::one_line;

/// The parameters of every command.
pub(super) const COMMON: &[&str] = &["consumer_group", "reason", "by"];

/// Path parameters are read by name, since a user's prefix may have parameters too.
#[derive(Deserialize)]
pub(super) struct Place {
    pub(super) topic: String,
    partition: Option<String>,
    #[serde(default)]
    command: String,
}

pub(super) fn from_path<T>(path: Result<Path<T>, PathRejection>) -> Result<T, ApiError> {
    path.map(|Path(place)| place).map_err(|rejection| ApiError::bad_request(rejection.body_text()))
}

enum Command {
    Pause(Option<Duration>),
    Resume,
    Limit(NewLimits),
    Order(Action),
    Seek { target: SeekTarget, from: Option<Offset>, is_preview: bool },
}

impl Command {
    /// With what it does in words, and its parameters.
    fn read(name: &str, of_partition: bool, uri: &Uri) -> Result<(Self, String, Parameters), ApiError> {
        let own: &[&str] = match (name, of_partition) {
            ("pause", true) => &["for"],
            ("resume", true) => &[],
            ("retry", true) => &["waiting"],
            ("seek", true) => &["offset", "to", "time", "from", "preview"],
            ("skip" | "dead-letter", true) => &["offset"],
            ("pause", false) => &["for", "key", "key_hex"],
            ("resume", false) => &["key", "key_hex"],
            ("limit", false) => &["concurrency", "throttle"],
            _ => {
                let known = if of_partition {
                    "pause, resume, retry, seek, skip or dead-letter"
                } else {
                    "pause, resume, limit or replay"
                };
                return Err(ApiError::new(
                    StatusCode::NOT_FOUND,
                    "unknown_command",
                    format!("unknown command {name:?}; use {known}"),
                ));
            }
        };
        let given = Parameters::new(name, uri, &[own, COMMON])?;
        let offset = given.parse("offset", input::offset)?;
        let required = || offset.ok_or_else(|| ApiError::bad_request("an offset is required, as in ?offset=42"));
        let (command, text) = match name {
            "pause" => given.parse("for", input::length).map(|length| (Self::Pause(length), pause_text(length)))?,
            "resume" => (Self::Resume, "resume".into()),
            "retry" => given.flag("waiting").map(|waiting| Action::Retry { waiting }).map(Self::order)?,
            "skip" => Self::order(Action::Skip { offset: required()? }),
            "dead-letter" => Self::order(Action::DeadLetter { offset: required()? }),
            "limit" => {
                let concurrency = given.parse("concurrency", input::concurrency)?;
                let limits = NewLimits { concurrency, throttle: given.parse("throttle", input::throttle)? };
                (Self::Limit(limits), limits.text()?)
            }
            _ => {
                let end = |text: &str| match text {
                    "start" => Ok(SeekTarget::Start),
                    "end" => Ok(SeekTarget::End),
                    _ => Err("must be start or end"),
                };
                let targets = [offset.map(Into::into), given.parse("to", end)?, given.time("time")?.map(Into::into)];
                let [target] = Vec::from_iter(targets.into_iter().flatten())[..] else {
                    return Err(ApiError::bad_request("seek takes exactly one of offset, to and time"));
                };
                let (from, is_preview) = (given.parse("from", input::offset)?, given.flag("preview")?);
                (Self::Seek { target, from, is_preview }, seek_text(target))
            }
        };
        Ok((command, text, given))
    }

    fn order(action: Action) -> (Self, String) {
        let text = action.to_string();
        (Self::Order(action), text)
    }

    async fn run(
        self,
        console: &FleetConsole,
        subject: Subject,
        text: String,
        origin: Origin,
    ) -> Result<Response, Answer> {
        let request = console.request(subject, text, origin).await?;
        let outcome = match self {
            Self::Pause(length) => console.pause(request, length).await,
            Self::Resume => console.resume(request).await,
            Self::Limit(limits) => console.limit(request, limits).await,
            Self::Order(action) => console.order(request, action).await,
            Self::Seek { target, from, is_preview: false } => console.seek(request, target, from).await,
            Self::Seek { target, .. } => return Ok(Json(console.plan_seek(&request, target).await?).into_response()),
        };
        Ok(Json(outcome?).into_response())
    }
}

/// A command goes on if its caller hangs up, or it could stop between two of its records.
pub(super) async fn to_the_end<T: Send + 'static>(
    command: impl Future<Output = Result<T, Answer>> + Send + 'static,
) -> Result<T, ApiError> {
    let logged = async {
        command.await.inspect_err(|error| {
            tracing::warn!(target: "karafka", "an operator's command failed: {}", one_line(&error.text));
        })
    };
    Ok(tokio::spawn(logged).await.unwrap_or_else(|error| Err(Answer::new(Code::Stopped, error.to_string())))?)
}

pub(super) async fn execute(
    State(state): State<Arc<RouterState>>,
    place: Result<Path<Place>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    state.auth.require(Access::Command, &headers)?;
    let place = from_path(place)?;
    let number = |text: &String| partition(text).map_err(|why| ApiError::bad_request(format!("{why}, not {text:?}")));
    let partition = place.partition.as_ref().map(number).transpose()?;
    let (command, text, given) = Command::read(&place.command, partition.is_some(), &uri)?;
    let (subject, origin) =
        (Subject { route: given.route(&place.topic)?, partition, key: given.key()? }, given.origin()?);
    to_the_end(async move { command.run(&state.console, subject, text, origin).await }).await
}

#[derive(Deserialize)]
pub(super) struct ReplayPlace {
    replay: Id,
}

pub(super) async fn stop_replay(
    State(state): State<Arc<RouterState>>,
    place: Result<Path<ReplayPlace>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    state.auth.require(Access::Command, &headers)?;
    let (id, origin) = (from_path(place)?.replay, Parameters::new("stop", &uri, &[&["reason", "by"]])?.origin()?);
    to_the_end(async move { state.console.stop_replay(id, origin).await }).await.map(|it| Json(it).into_response())
}

pub(super) async fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", "send commands with POST")
}
