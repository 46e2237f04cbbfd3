//! Applies settings over what the code has set, from the weakest source to the strongest.

use super::extensions;
use super::keys::{APP, ROUTE, makes_a_queue};
use super::resolve::{Scope, Target, resolve, selectors};
use crate::app::AppBuilder;
use crate::kafka::properties::{Checker, names_brokers, same_property};
use crate::model::error::InvalidSetting;
use crate::routing::RouteSpec;
use crate::settings::{Entry, Kind, jaas, values};

/// Vendors' files often set these. Under KIP-848 the broker decides them, and librdkafka rejects them.
const CLASSIC_ONLY: [&str; 3] = ["heartbeat.interval.ms", "partition.assignment.strategy", "session.timeout.ms"];

/// The result of applying settings.
#[derive(Clone, Default)]
pub(crate) struct Applied {
    /// What could not be applied.
    pub(crate) invalid: Vec<InvalidSetting>,
    /// Validation errors that first appeared after a setting, with that setting's place. A later setting may fix
    /// them.
    caused: Vec<(InvalidSetting, String)>,
    /// The name and the place of each property.
    properties: Vec<(String, String)>,
}

impl Applied {
    /// Where a property was set, if that was in the settings.
    pub(crate) fn place_of(&self, property: &str) -> Option<&str> {
        self.properties.iter().rfind(|(name, _)| same_property(name, property)).map(|(_, place)| place.as_str())
    }

    /// Adds to a validation error the place where the offending value was set.
    pub(crate) fn attribute(&self, flaw: InvalidSetting) -> InvalidSetting {
        if let Some((_, place)) = self.caused.iter().rfind(|(caused, _)| *caused == flaw) {
            return InvalidSetting::new(flaw.setting(), format!("{} (see {place})", flaw.reason()));
        }
        let words = flaw.reason().split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let mut places: Vec<_> = words.filter_map(|word| self.place_of(word)).collect();
        places.sort_unstable();
        places.dedup();
        if places.is_empty() || !flaw.setting().ends_with(" properties") {
            return flaw;
        }
        InvalidSetting::new(flaw.setting(), format!("{} (see {})", flaw.reason(), places.join(" and ")))
    }

    fn set_and_validate<T>(
        &mut self,
        entry: &Entry,
        subject: &mut T,
        check: fn(&T) -> Vec<InvalidSetting>,
        set: impl FnOnce(&mut T, &str) -> Result<(), String>,
    ) -> Result<(), String> {
        let before = check(subject);
        set(subject, entry.value.trim())?;
        let caused = check(subject).into_iter().filter(|flaw| !before.contains(flaw));
        self.caused.extend(caused.map(|flaw| (flaw, entry.place.clone())));
        Ok(())
    }
}

impl AppBuilder {
    /// Applies the settings, once. Call it before removing routes, or their keys would be reported as unknown.
    pub(crate) fn apply_settings(&mut self) -> &Applied {
        let applied = self.applied.take().unwrap_or_else(|| self.apply_entries());
        self.applied.insert(applied)
    }

    fn apply_entries(&mut self) -> Applied {
        let (settings, selectors) = (self.settings.clone(), selectors(self));
        let ours = settings.entries.iter().filter(|entry| !settings.is_in_a_section(entry));
        let target = |entry: &Entry| entry.flaw.clone().map_or_else(|| resolve(entry, &selectors), Err);
        let mut changes: Vec<_> = ours.map(|entry| (entry, target(entry))).enumerate().collect();
        changes.sort_by_key(|(_, (entry, target))| target.as_ref().ok().map(|target| apply_order(entry.kind, target)));

        let (mut applied, mut checker, mut refused) = (Applied::default(), Checker::new(), Vec::new());
        for (position, (entry, target)) in changes {
            if let Err(reason) = target.and_then(|target| self.change(entry, target, &mut checker, &mut applied)) {
                refused.push((position, InvalidSetting::new(&entry.place, reason)));
            }
        }
        refused.sort_by_key(|(position, _)| *position);
        applied.invalid =
            settings.invalid.iter().cloned().chain(refused.into_iter().map(|(_, invalid)| invalid)).collect();
        applied
    }

    fn change(
        &mut self,
        entry: &Entry,
        target: Target<'_>,
        checker: &mut Checker,
        applied: &mut Applied,
    ) -> Result<(), String> {
        match target {
            Target::App(key) => applied.set_and_validate(entry, self, Self::check, APP[key].1),
            Target::Route(selector, key) => selector.routes.iter().try_for_each(|index| {
                applied.set_and_validate(entry, &mut self.routes[*index], |route| route.check(), ROUTE[key].1)
            }),
            Target::Extension(selector, key) => selector.routes.iter().try_for_each(|index| {
                let check = |route: &RouteSpec| [route.check(), route.check_filters(true)].concat();
                let set = |route: &mut RouteSpec, text: &str| extensions::set(route, key, text);
                applied.set_and_validate(entry, &mut self.routes[*index], check, set)
            }),
            Target::Property { scope, table, name } => {
                let properties = match name.as_str() {
                    "sasl.jaas.config" => jaas::properties(&entry.value)?,
                    name if names_brokers(name) && entry.value.trim().is_empty() => return Err("is empty".into()),
                    name => vec![(name, values::for_librdkafka(name, &entry.value)?)],
                };
                for (name, value) in properties {
                    let spell = |meant: &str| entry.kind.written(&format!("{table}.{meant}"));
                    checker.flaw(name, &value, spell).map_or(Ok(()), Err)?;
                    if entry.kind == Kind::Properties && CLASSIC_ONLY.contains(&name) {
                        self.set_for_classic_groups(name, &value);
                    } else {
                        self.set_property(scope, name, &value);
                    }
                    applied.properties.push((name.to_owned(), entry.place.clone()));
                }
                Ok(())
            }
        }
    }

    /// An existing value came from a weaker source, so it is replaced even if its scope is narrower.
    fn set_property(&mut self, scope: Scope<'_>, name: &str, value: &str) {
        let tables = match scope {
            Scope::All => {
                self.forget_property(name);
                vec![&mut self.properties]
            }
            Scope::Consumers => {
                self.routes.iter_mut().for_each(|route| route.properties.remove(name));
                vec![&mut self.consumer_properties]
            }
            Scope::Producer => vec![&mut self.producer_properties],
            Scope::Routes(selector) => {
                let chosen = self.routes.iter_mut().enumerate().filter(|(index, _)| selector.routes.contains(index));
                chosen.map(|(_, route)| &mut route.properties).collect()
            }
        };
        for table in tables {
            table.remove(name);
            table.set(name, value);
        }
    }

    pub(super) fn forget_property(&mut self, name: &str) {
        let of_routes = self.routes.iter_mut().map(|route| &mut route.properties);
        let of_app = [&mut self.properties, &mut self.consumer_properties, &mut self.producer_properties];
        of_routes.chain(of_app).for_each(|table| table.remove(name));
    }

    fn set_for_classic_groups(&mut self, name: &str, value: &str) {
        let shared = self.shared_by_consumers();
        let is_classic = |own: &_| !shared.clone().and(own).follows_kip_848();
        if self.routes.iter().all(|route| is_classic(&route.properties)) {
            return self.set_property(Scope::All, name, value);
        }
        for route in self.routes.iter_mut().filter(|route| is_classic(&route.properties)) {
            route.properties.remove(name);
            route.properties.set(name, value);
        }
    }
}

/// The order in which settings apply: first the few that others depend on, then by source, then from wide to narrow.
fn apply_order(kind: Kind, target: &Target<'_>) -> (bool, Kind, usize, usize) {
    let (early, narrowness, key) = match target {
        Target::App(_) => (false, 0, 0),
        Target::Route(selector, key) => (makes_a_queue(ROUTE[*key].0), selector.narrowness, *key),
        Target::Extension(selector, _) => (false, selector.narrowness, 0),
        Target::Property { scope, name, .. } => {
            let narrowness = match scope {
                Scope::All => 1,
                Scope::Consumers | Scope::Producer => 2,
                Scope::Routes(selector) => 3 + selector.narrowness,
            };
            (name == "group.protocol", narrowness, 0)
        }
    };
    (!early, kind, narrowness, key)
}
