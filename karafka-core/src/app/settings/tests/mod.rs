//! Checks the values that each source yields. These tests need the builder's private fields, where secrets are
//! visible.

mod files;
mod keys;
mod vendors;

use crate::settings::{Settings, properties_file, toml_file};
use crate::{App, AppBuilder, Context, Message, Route};

fn route(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Ok(()) })
}

fn shop() -> AppBuilder {
    App::builder("shop").brokers("localhost:9092").route(route("orders"))
}

fn toml(text: &str) -> Settings {
    toml_file::read("karafka.toml", text)
}

fn properties(text: &str) -> Settings {
    properties_file::read("client.properties", text)
}

fn env(variables: &[(&str, &str)]) -> Settings {
    Settings::new().env_from(variables.iter().copied())
}

/// With its settings applied, which must be valid.
#[track_caller]
fn settled(mut app: AppBuilder) -> AppBuilder {
    app.clone().into_plan(false).map(drop).unwrap();
    app.apply_settings();
    app
}

#[track_caller]
fn assert_has(app: &AppBuilder, expected: &[(&str, &str)]) {
    drop(settled(app.clone()));
    let lines = app.describe();
    let found = |key: &str| lines.iter().find(|(known, _)| known == key).map_or("", |(_, value)| value.as_str());
    assert_eq!(expected.iter().map(|(key, _)| (*key, found(key))).collect::<Vec<_>>(), expected);
}

/// The properties for all clients, secrets and all.
#[track_caller]
fn shared_properties(settings: Settings) -> Vec<String> {
    let app = settled(shop().settings(settings));
    app.properties.in_effect().map(|(name, value)| format!("{name}={value}")).collect()
}
