//! Settings from outside the code: a vendor's `.properties` file, TOML and the environment.
//!
//! ```no_run
//! use karafka_core::prelude::*;
//! use karafka_core::settings::Settings;
//!
//! # fn main() -> Result<(), karafka_core::BuildError> {
//! let settings = Settings::new().properties_file("client.properties").toml_file("karafka.toml").env();
//! let orders = Route::each("orders", |_: Message, _: Context| async { Ok(()) });
//! let app = App::builder("shop").route(orders).settings(settings).build()?;
//! # Ok(())
//! # }
//! ```

pub(crate) mod environment;
pub(crate) mod jaas;
mod java;
mod java_registry;
pub(crate) mod properties_file;
mod section;
pub(crate) mod text;
pub(crate) mod toml_file;
pub(crate) mod values;
mod variables;

use std::ffi::OsStr;
use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

#[cfg(feature = "__schema-registry")]
pub(crate) use section::REGISTRY;

use crate::kafka::properties::shown_name;
use crate::model::error::InvalidSetting;
use crate::telemetry::events::text::printable;

/// Settings for [`AppBuilder::settings`](crate::AppBuilder::settings).
///
/// The kind of source decides which value wins, whatever the order of the calls: defaults, then
/// code, [`.properties` files](Self::properties_file), [TOML files](Self::toml_file),
/// [the environment](Self::env), and last [`set`](Self::set). Of two sources of one kind, the later wins.
///
/// In a file, `${NAME}` stands for that environment variable, `${NAME:-text}` has a default, and `$${` is a plain `${`.
///
/// Each source is read when it is added. What is wrong with it comes out of
/// [`build`](crate::AppBuilder::build), with its file and line or its variable. `Debug` shows no values.
#[derive(Clone, Default)]
#[must_use = "pass it to AppBuilder::settings"]
pub struct Settings {
    pub(crate) entries: Vec<Entry>,
    pub(crate) invalid: Vec<InvalidSetting>,
    sections: section::Claims,
}

/// The kinds of source, the weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Properties,
    Toml,
    Environment,
    Set,
}

/// One key and its value, as a source gave them.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    /// As [`Kind::spell`] writes it.
    pub(crate) key: String,
    pub(crate) value: String,
    /// The file and line or the variable, for error messages. It holds no secret.
    pub(crate) place: String,
    /// Why the value can't be used. That is an error only for whoever reads the key.
    pub(crate) flaw: Option<String>,
    /// The parts of the key. In TOML, one may have a dot.
    path: Vec<String>,
    /// The value with its type, if the source has types.
    typed: Option<serde_json::Value>,
}

impl Entry {
    fn new(kind: Kind, key: String, value: String, place: String) -> Self {
        Self { path: key.split('.').map(str::to_owned).collect(), kind, key, value, place, flaw: None, typed: None }
    }
}

impl Settings {
    /// No settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads Kafka client properties, in the Java client's spelling or librdkafka's, such as the
    /// file that a Kafka vendor hands out. The file must exist.
    ///
    /// Java's class names in `partition.assignment.strategy` are translated. Of a list with both eager and cooperative
    /// strategies, only the eager ones are kept, since librdkafka can't offer both kinds at once.
    ///
    /// A `partitioner.class` of your own is refused. Choose each record's partition in the handler instead.
    pub fn properties_file(self, path: impl AsRef<Path>) -> Self {
        self.file(path.as_ref(), properties_file::read)
    }

    /// Reads a TOML file, which must exist.
    ///
    /// ```toml
    /// brokers = "localhost:9092"
    /// memory_budget = "512 MiB"
    ///
    /// [kafka]
    /// client.rack = "eu-west-1a"
    ///
    /// [routes.orders]
    /// timeout = "2m 30s"
    /// ```
    pub fn toml_file(self, path: impl AsRef<Path>) -> Self {
        self.file(path.as_ref(), toml_file::read)
    }

    /// Reads the process's `KARAFKA_*` variables, such as `KARAFKA_BROKERS` and
    /// `KARAFKA_ROUTES_ORDERS_TIMEOUT`. Empty ones, and those that Kubernetes adds for a Service,
    /// are passed over.
    pub fn env(self) -> Self {
        self.env_from(std::env::vars_os())
    }

    /// Like [`env`](Self::env), with these names and values in place of the process's.
    pub fn env_from(self, variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        self.and(environment::read(variables))
    }

    /// Sets one key, in TOML's dotted spelling: `brokers`, `kafka.client.rack` or
    /// `routes.orders.max_messages`.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        let key = key.as_ref().trim().replace(['"', '\''], "");
        let place = format!("set {}", shown_name(&key));
        self.entries.push(Entry::new(Kind::Set, key, value.to_string(), place));
        self
    }

    /// Where to serve HTTP, from `http.address`. `None` if that is absent or invalid.
    pub fn http_address(&self) -> Option<SocketAddr> {
        values::address(self.value_of("http.address")?).ok()
    }

    /// The token for commands over HTTP, from `http.token`. `None` if that is absent or invalid.
    pub fn http_token(&self) -> Option<&str> {
        values::token(self.value_of("http.token")?).ok()
    }

    /// The token that may read over HTTP and give no commands, from `http.read_token`. `None` if that is absent or invalid.
    pub fn http_read_token(&self) -> Option<&str> {
        values::token(self.value_of("http.read_token")?).ok()
    }

    /// Appends `later`. Its entries win only over those from the same or a weaker kind of source.
    pub(crate) fn and(mut self, later: Self) -> Self {
        self.entries.extend(later.entries);
        self.invalid.extend(later.invalid);
        self.sections.extend(later.sections);
        self
    }

    pub(crate) fn without_routes(mut self) -> Self {
        self.entries.retain(|entry| !entry.key.starts_with("routes."));
        self
    }

    fn file(mut self, path: &Path, read: fn(&str, &str) -> Self) -> Self {
        let name = printable(&path.to_string_lossy());
        match text::read(path) {
            Ok(text) => self = self.and(read(&name, &text)),
            Err(reason) => self.refuse(name, reason),
        }
        self
    }

    pub(crate) fn refuse(&mut self, place: impl Into<String>, reason: impl Into<String>) {
        self.invalid.push(InvalidSetting::new(place, reason));
    }

    pub(crate) fn value_of(&self, key: &str) -> Option<&str> {
        let given = self.entries.iter().filter(|entry| entry.key == entry.kind.spell(key));
        given.max_by_key(|entry| entry.kind).map(|entry| entry.value.trim())
    }
}

impl Kind {
    /// Normalises a dotted key, or a part of one, for comparison with this kind of source's keys.
    pub(crate) fn spell(self, key: &str) -> String {
        if self == Self::Environment { environment::spell(key) } else { key.to_owned() }
    }

    /// A whole key, as a user would write it in this kind of source.
    pub(crate) fn written(self, key: &str) -> String {
        match self {
            Self::Environment => environment::variable(key),
            Self::Properties => key.strip_prefix("kafka.").unwrap_or(key).to_owned(),
            Self::Toml | Self::Set => printable(key),
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places: Vec<_> = self.entries.iter().map(|entry| &entry.place).collect();
        f.debug_struct("Settings").field("given", &places).field("invalid", &self.invalid).finish()
    }
}
