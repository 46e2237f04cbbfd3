//! Reads a request's parameters. Ignoring a mistyped one could widen a command's effect, so each must be known.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::SystemTime;

use axum::extract::Query;
use axum::http::Uri;

use super::api_error::ApiError;
use crate::console::{RouteName, input};
use crate::fleet::control::Origin;
use crate::fleet::values::{Bytes, shortened};
use crate::model::message::{Partition, Topic};

pub(super) struct Parameters(BTreeMap<String, String>);

impl Parameters {
    /// `what` names the request, for an error.
    pub(super) fn new(what: &str, uri: &Uri, allowed: &[&[&str]]) -> Result<Self, ApiError> {
        let query = Query::<Vec<(String, String)>>::try_from_uri(uri);
        let Query(query) = query.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        let (allowed, mut values) = (allowed.concat(), BTreeMap::new());
        for (name, value) in query {
            let flaw = if !allowed.contains(&name.as_str()) {
                format!("{what} has no parameter {:?}; it takes {}", shortened(&name, 100), allowed.join(", "))
            } else if value.is_empty() {
                format!("the parameter {name} has no value")
            } else if values.insert(name.clone(), value).is_some() {
                format!("the parameter {name} is given twice")
            } else {
                continue;
            };
            return Err(ApiError::bad_request(flaw));
        }
        Ok(Self(values))
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    pub(super) fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, ApiError> {
        let refuse = |text: &str, why| ApiError::bad_request(format!("{name}={:?}: {why}", shortened(text, 100)));
        self.0.get(name).map(|text| parse(text).map_err(|why| refuse(text, why))).transpose()
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.parse(name, |text| text.parse().map_err(|_| "must be true or false"))?.unwrap_or(false))
    }

    pub(super) fn number<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: FromStr + PartialOrd + Display,
    {
        let why = || format!("must be a number from {} to {}", range.start(), range.end());
        self.parse(name, |text| text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(why))
    }

    pub(super) fn time(&self, name: &str) -> Result<Option<SystemTime>, ApiError> {
        // In a query string `+` means a space, and users rarely escape the one before a UTC offset.
        let unescaped = |text: &str| {
            text.rsplit_once(' ').and_then(|(clock, zone)| {
                input::moment(&format!("{clock}+{zone}")).ok().filter(|_| clock.contains(':'))
            })
        };
        self.parse(name, |text| input::moment(text).or_else(|why| unescaped(text).ok_or(why)))
    }

    /// From `key`, or from `key_hex` for one that isn't text.
    pub(super) fn key(&self) -> Result<Option<Bytes>, ApiError> {
        match (self.0.get("key"), self.parse("key_hex", Bytes::from_hex)?) {
            (Some(_), Some(_)) => Err(ApiError::bad_request("give key or key_hex, not both")),
            (text, bytes) => Ok(bytes.or(text.map(|text| text.as_str().into()))),
        }
    }

    pub(super) fn route(&self, topic: &str) -> Result<RouteName, ApiError> {
        let topic = Topic::from(topic);
        topic.flaw().map_or(Ok(()), |flaw| Err(ApiError::bad_request(flaw)))?;
        Ok(RouteName { topic, consumer_group: self.text("consumer_group") })
    }

    pub(super) fn origin(&self) -> Result<Origin, ApiError> {
        Ok(Origin::new(
            self.0.get("by").map_or("somebody over HTTP", |by| by),
            self.0.get("reason").map(String::as_str),
        )?)
    }
}

pub(super) fn partition(text: &str) -> Result<Partition, String> {
    let number = text.trim().parse().ok().filter(|number| *number >= 0);
    number.map(Partition::new).ok_or_else(|| "partitions are numbered from 0".into())
}
