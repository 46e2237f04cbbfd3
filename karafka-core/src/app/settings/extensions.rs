//! The keys that a route's extensions add.

use std::sync::Arc;

use crate::routing::RouteSpec;
use crate::routing::extension::{Setting, SettingValue};
use crate::settings::values::{self, Parsed};

/// Names the settings of a route, in order. A second filter of one kind gets `throttle_2.count`, say.
#[derive(Default)]
struct Keys(Vec<&'static str>);

impl Keys {
    fn next(&mut self, key: &'static str) -> String {
        self.0.push(key);
        let (head, tail) = key.split_at(key.find('.').unwrap_or(key.len()));
        match self.0.iter().filter(|other| **other == key).count() {
            1 => key.to_owned(),
            number => format!("{head}_{number}{tail}"),
        }
    }

    fn list<T: ?Sized>(&mut self, settings: Vec<Setting<'_, T>>) -> Vec<(String, String)> {
        let show = |value| match value {
            SettingValue::Count(count, _) => count.to_string(),
            SettingValue::Size(bytes, _) => values::show_size(bytes),
            SettingValue::Duration(duration, _) => values::show_duration(duration),
            SettingValue::Flag(flag, _) => flag.to_string(),
        };
        settings.into_iter().map(|setting| (self.next(setting.key), show(setting.value))).collect()
    }

    fn set<T: ?Sized>(
        &mut self,
        extension: &mut Arc<T>,
        settings: fn(&T) -> Vec<Setting<'_, T>>,
        (key, text): (&str, &str),
    ) -> Parsed<()> {
        let chosen = settings(extension).into_iter().filter(|setting| self.next(setting.key) == key).last();
        let changed = chosen.map(|setting| match setting.value {
            SettingValue::Count(_, change) => values::count(text).map(change),
            SettingValue::Size(_, change) => values::size(text).map(change),
            SettingValue::Duration(_, change) => values::duration(text).map(change),
            SettingValue::Flag(_, change) => values::flag(text).map(change),
        });
        changed.map_or(Ok(()), |changed| changed.map(|changed| *extension = changed))
    }
}

/// Each key with its value.
pub(super) fn list(route: &RouteSpec) -> Vec<(String, String)> {
    let (mut keys, mut all) = (Keys::default(), Vec::new());
    all.extend(route.strategies.iter().flat_map(|strategy| keys.list(strategy.settings())));
    all.extend(route.filters.iter().flat_map(|policy| keys.list(policy.settings())));
    all.extend(route.deferral.iter().flat_map(|deferral| keys.list(deferral.settings())));
    all
}

/// Does nothing to a route that lacks the key.
pub(super) fn set(route: &mut RouteSpec, key: &str, text: &str) -> Parsed<()> {
    let mut keys = Keys::default();
    route.strategies.iter_mut().try_for_each(|strategy| keys.set(strategy, |it| it.settings(), (key, text)))?;
    route.filters.iter_mut().try_for_each(|policy| keys.set(policy, |it| it.settings(), (key, text)))?;
    route.deferral.iter_mut().try_for_each(|deferral| keys.set(deferral, |it| it.settings(), (key, text)))
}
