//! A command that was not carried out, as a status code and JSON.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::model::error::CommandError;

#[derive(Debug, Serialize)]
pub(super) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// For programs.
    code: &'static str,
    /// For people.
    pub(super) error: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, error: impl Into<String>) -> Self {
        Self { status, code, error: error.into() }
    }

    pub(super) fn bad_request(error: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", error)
    }
}

impl From<CommandError> for ApiError {
    fn from(error: CommandError) -> Self {
        let (status, code, remedy) = match error {
            CommandError::NotOwner(_) => {
                (StatusCode::NOT_FOUND, "not_owner", "; send the command to the process whose /status lists it")
            }
            CommandError::OutOfRange { .. } => (StatusCode::CONFLICT, "out_of_range", ""),
            CommandError::Refused(_) | CommandError::Superseded(_) | CommandError::ForeignMessage { .. } => {
                (StatusCode::CONFLICT, "refused", "")
            }
            CommandError::Kafka(_) => (StatusCode::BAD_GATEWAY, "kafka", ""),
            CommandError::Stopped => (StatusCode::SERVICE_UNAVAILABLE, "stopped", ""),
        };
        Self::new(status, code, format!("{error}{remedy}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
