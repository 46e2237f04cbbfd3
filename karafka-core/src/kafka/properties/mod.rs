//! librdkafka properties: the defaults that the framework picks, and the checks on a user's own.

mod brokers;
mod check;
mod defaults;
mod names;
mod security;

use std::fmt;

#[cfg(any(feature = "aws-msk-iam", feature = "azure"))]
pub(crate) use brokers::first_host;
#[cfg(feature = "settings")]
pub(crate) use check::{Checker, is_plain, shown_name};
#[cfg(feature = "cli")]
pub(crate) use names::is_secret;
#[cfg(feature = "settings")]
pub(crate) use names::{JAVA_NAMES, known_names};
pub(crate) use names::{names_brokers, same_property};

/// Properties in the order that they apply: of two that set the same thing, the later wins.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Properties(Vec<(String, String)>);

impl Properties {
    pub(crate) fn set(&mut self, name: impl Into<String>, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    /// Under any of its names.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find(|(known, _)| same_property(known, name)).map(|(_, value)| value.as_str())
    }

    /// Forgets a property, under any of its names.
    #[cfg(any(feature = "settings", feature = "fleet"))]
    pub(crate) fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| !same_property(known, name));
    }

    /// The properties that no later one overrides.
    pub(crate) fn in_effect(&self) -> impl Iterator<Item = (&str, &str)> {
        let overridden = |at: usize, name| self.0[at + 1..].iter().any(|(later, _)| same_property(later, name));
        let all = self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        all.enumerate().filter_map(move |(at, property)| (!overridden(at, property.0)).then_some(property))
    }

    /// Appends `later`, which overrides these properties.
    pub(crate) fn and(mut self, later: &Self) -> Self {
        self.0.extend(later.0.iter().cloned());
        self
    }

    /// Removes the properties for whose name `unwanted` is true.
    pub(crate) fn without(mut self, unwanted: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|(name, _)| !unwanted(name));
        self
    }

    /// Removes the group's properties, for a consumer that doesn't join one.
    pub(crate) fn without_membership(self) -> Self {
        self.without(|name| name.starts_with("group.") || name == "partition.assignment.strategy")
    }

    pub(crate) fn has_brokers(&self) -> bool {
        self.0.iter().any(|(name, value)| names_brokers(name) && !value.trim().is_empty())
    }

    pub(crate) fn brokers(&self) -> &str {
        self.0.iter().rev().find(|(name, _)| names_brokers(name)).map_or("", |(_, value)| value)
    }

    pub(crate) fn follows_kip_848(&self) -> bool {
        self.get("group.protocol").is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
    }
}

/// Shows names alone, since any value may be a secret.
impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| check::shown_name(name))).finish()
    }
}
