//! Finds the setting that a key names, or suggests the one that was meant.

use std::collections::BTreeSet;

use super::extensions;
use super::keys::{ADDED_IN_CODE, APP, ONLY_IN_CODE, ROUTE};
use crate::app::AppBuilder;
use crate::kafka::properties::{known_names, shown_name};
use crate::model::suggest::closest;
use crate::settings::{Entry, Kind};

const SCOPES: [(&str, Scope<'_>); 3] =
    [("kafka", Scope::All), ("consumer_kafka", Scope::Consumers), ("producer_kafka", Scope::Producer)];

/// A way to name routes in a key.
pub(super) struct Selector {
    /// `*`, a topic, or `topic@group`.
    name: String,
    /// Within one kind of source, the narrower selector wins.
    pub(super) narrowness: usize,
    pub(super) routes: Vec<usize>,
    /// The keys that any of the routes' extensions has.
    extension_keys: Vec<String>,
    has_skip_rule: bool,
}

impl Selector {
    fn keys(&self) -> impl Iterator<Item = &str> {
        ROUTE.iter().map(|(name, _)| *name).chain(self.extension_keys.iter().map(String::as_str))
    }

    /// Both ways to give up have a `max_retries`.
    fn suggest(&self, key: &str) -> Option<String> {
        let unused = if self.has_skip_rule { "dead_letter_queue.max_retries" } else { "skip.max_retries" };
        let exact = |name: &&str| *name != unused || key.starts_with(&unused[..4]);
        let own = self.keys().filter(exact).map(str::to_owned);
        closest(key, own.chain(known_names().map(|name| format!("kafka.{name}"))))
    }
}

/// The clients that a property is for.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    All,
    Consumers,
    Producer,
    Routes(&'a Selector),
}

pub(super) enum Target<'a> {
    /// An index into [`APP`].
    App(usize),
    /// An index into [`ROUTE`].
    Route(&'a Selector, usize),
    /// A key of an extension.
    Extension(&'a Selector, &'a str),
    /// A librdkafka property, and the key that stands in front of its name.
    Property { scope: Scope<'a>, table: String, name: String },
}

/// Selectors use the group names from the code, so that a key still matches when a setting renames a group.
pub(super) fn selectors(app: &AppBuilder) -> Vec<Selector> {
    let new = |name, narrowness| Selector {
        name,
        narrowness,
        routes: Vec::new(),
        extension_keys: Vec::new(),
        has_skip_rule: false,
    };
    let mut selectors = vec![new("*".into(), 0)];
    for (index, route) in app.routes.iter().enumerate() {
        let names = ["*".into(), route.topic.to_string(), format!("{}@{}", route.topic, app.group_of(route))];
        for (narrowness, name) in names.into_iter().enumerate() {
            let place = selectors.iter().position(|selector| selector.name == name).unwrap_or(selectors.len());
            selectors.extend((place == selectors.len()).then(|| new(name, narrowness)));
            let selector = &mut selectors[place];
            selector.routes.push(index);
            selector.extension_keys.extend(extensions::list(route).into_iter().map(|(key, _)| key));
            selector.has_skip_rule |= route.give_up().is_some_and(|rule| rule.topic.is_none());
        }
    }
    selectors
}

pub(super) fn resolve<'a>(entry: &Entry, selectors: &'a [Selector]) -> Result<Target<'a>, String> {
    let (kind, key) = (entry.kind, entry.key.as_str());
    if key == "brokers" {
        return Ok(Target::Property { scope: Scope::All, table: "kafka".into(), name: "bootstrap.servers".into() });
    }
    if let Some(index) = APP.iter().position(|(name, _)| kind.spell(name) == key) {
        return Ok(Target::App(index));
    }
    if let Some(property) = SCOPES.iter().find_map(|(table, scope)| property(kind, key, *scope, table)) {
        return Ok(property);
    }
    match key.strip_prefix("routes.") {
        Some(rest) => of_route(kind, rest, selectors)?.ok_or_else(|| unknown_of_route(kind, rest, selectors)),
        None => Err(unknown(kind, key, selectors)),
    }
}

/// What follows `table` in a key.
fn within<'k>(kind: Kind, key: &'k str, table: &str) -> Option<&'k str> {
    key.strip_prefix(&kind.spell(table))?.strip_prefix('.')
}

fn property<'a>(kind: Kind, key: &str, scope: Scope<'a>, table: &str) -> Option<Target<'a>> {
    let name = within(kind, key, table)?;
    // A few property names have an underscore, which an environment variable can't tell from a dot.
    let name = known_names().find(|known| kind.spell(known) == name).unwrap_or(name);
    Some(Target::Property { scope, table: table.into(), name: name.into() })
}

/// Topic names can have dots too, so each route's name is tried as a prefix. The longest match wins.
fn of_route<'a>(kind: Kind, rest: &str, selectors: &'a [Selector]) -> Result<Option<Target<'a>>, String> {
    let fit = |selector: &'a Selector| {
        let key = within(kind, rest, &selector.name)?;
        let target = match selector.keys().enumerate().find(|(_, name)| kind.spell(name) == key) {
            Some((index, _)) if index < ROUTE.len() => Target::Route(selector, index),
            Some((_, name)) => Target::Extension(selector, name),
            None => {
                let table = format!("routes.{}.kafka", selector.name);
                property(kind, &format!("routes.{rest}"), Scope::Routes(selector), &table)?
            }
        };
        Some((key.len(), selector, target))
    };
    let mut fitting: Vec<_> = selectors.iter().filter_map(fit).collect();
    fitting.sort_by_key(|(left, ..)| *left);
    match &fitting[..] {
        [(left, one, _), (as_much, other, _), ..] if left == as_much => {
            Err(format!("could mean the routes of {:?} or of {:?}; set it in a TOML file", one.name, other.name))
        }
        _ => Ok(fitting.into_iter().next().map(|(.., target)| target)),
    }
}

fn no_such_setting(kind: Kind, meant: Option<String>) -> String {
    let advice = meant.map(|key| format!("; did you mean {}?", kind.written(&key)));
    format!("is not a setting{}", advice.unwrap_or_default())
}

fn unknown(kind: Kind, key: &str, selectors: &[Selector]) -> String {
    if matches!(key, "group.id" | "group_id") {
        return no_such_setting(kind, Some("consumer_group".into()));
    }
    let is_key = |name: &str| kind.spell(name) == key;
    let unplaced = known_names().find(|name| is_key(name)).map(|name| format!("kafka.{name}"));
    let of_routes = ROUTE.iter().find(|(name, _)| is_key(name)).map(|(name, _)| format!("routes.*.{name}"));
    let own = || closest(key, APP.iter().map(|(name, _)| *name).chain(["brokers"])).map(str::to_owned);
    // The typo may be in the name of a table.
    let in_a_table = || {
        let properties = SCOPES.iter().flat_map(|(table, _)| known_names().map(move |name| format!("{table}.{name}")));
        let routes = selectors.iter().flat_map(|at| ROUTE.iter().map(|(name, _)| format!("routes.{}.{name}", at.name)));
        closest(key, properties.chain(routes))
    };
    match of_routes.or(unplaced).or_else(own).or_else(in_a_table) {
        None if key.contains('.') => {
            "is not a setting; if it is the app's own, read it with Settings::section first".into()
        }
        meant => no_such_setting(kind, meant),
    }
}

fn unknown_of_route(kind: Kind, rest: &str, selectors: &[Selector]) -> String {
    let before_a_key = selectors[0].keys().filter_map(|name| rest.strip_suffix(&kind.spell(name))?.strip_suffix('.'));
    let topic = before_a_key.chain(rest.split_once(".kafka.").map(|(topic, _)| topic)).min_by_key(|topic| topic.len());
    let known = selectors.iter().filter_map(|selector| Some((selector, within(kind, rest, &selector.name)?)));
    if let Some((selector, key)) = known.min_by_key(|(_, key)| key.len()) {
        if ONLY_IN_CODE
            .iter()
            .any(|name| kind.spell(name) == key || within(kind, key, name).is_some_and(|_| *name != "skip"))
        {
            return "can be set only in code, since the handler is written for it".into();
        }
        let is_part = |name: &&str| kind.spell(name) == key || within(kind, key, name).is_some();
        if let Some(name) = ADDED_IN_CODE.into_iter().rfind(is_part) {
            let is_its = |key: &&str| key.split('.').next() == Some(name);
            let keys = BTreeSet::from_iter(selector.keys().filter(is_its));
            return match Vec::from_iter(keys).join(" and ") {
                none if none.is_empty() => format!("the route has no {name}, which can be added only in code"),
                keys => format!("is not a setting; of {name}, all but {keys} can be set only in code"),
            };
        }
        let (route, meant) = (&selector.name, selector.suggest(key));
        // With a route for `orders`, the key may still be meant for one of `orders.eu`.
        if meant.is_some() || topic.is_none() {
            return no_such_setting(kind, meant.map(|key| format!("routes.{route}.{key}")));
        }
    }
    let names = |narrowness| selectors.iter().filter(move |at| at.narrowness == narrowness).map(|at| at.name.as_str());
    let topic = topic.or_else(|| rest.rsplit_once('.').map(|(topic, _)| topic)).unwrap_or(rest);
    let spelled: Vec<_> = names(1).chain(names(2)).map(|name| (kind.spell(name), name)).collect();
    let meant = closest(topic, spelled.iter().map(|(spelled, _)| spelled));
    match spelled.iter().find(|(spelled, _)| Some(spelled) == meant) {
        Some((_, name)) => format!("names no route; did you mean {}?", shown_name(name)),
        None => {
            let listed = names(if topic.contains('@') { 2 } else { 1 }).take(20).map(shown_name);
            format!("names no route; there are: {}", listed.collect::<Vec<_>>().join(", "))
        }
    }
}
