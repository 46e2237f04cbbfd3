//! A request that was not carried out, as a status code and JSON.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::fleet::control::{Answer, Code};
use crate::fleet::reporter::name_of;

#[derive(Debug, Serialize)]
pub(super) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// For programs.
    code: String,
    /// For people.
    error: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &str, error: impl Into<String>) -> Self {
        Self { status, code: code.to_owned(), error: error.into() }
    }

    pub(super) fn bad_request(error: impl Into<String>) -> Self {
        Answer::new(Code::BadRequest, error).into()
    }
}

impl From<Answer> for ApiError {
    fn from(Answer { code, text, .. }: Answer) -> Self {
        let status = match code {
            Code::Done | Code::Unchanged => StatusCode::OK,
            Code::BadRequest => StatusCode::BAD_REQUEST,
            Code::NotOwner => StatusCode::NOT_FOUND,
            Code::Refused | Code::OutOfRange | Code::Busy => StatusCode::CONFLICT,
            Code::Kafka => StatusCode::BAD_GATEWAY,
            Code::Stopped | Code::FleetUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Timeout | Code::Expired => StatusCode::GATEWAY_TIMEOUT,
        };
        Self::new(status, &name_of(code), text)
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
