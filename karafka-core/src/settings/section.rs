//! Reads a section of the settings into the user's own type. The type says how to read each value, so the
//! environment's text serves as well as TOML's typed values.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde_json::Value;

use super::{Entry, Settings, values};
use crate::kafka::properties::shown_name;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::suggest::closest;

pub(crate) const REGISTRY: &str = "schema_registry";
const TABLES: [&str; 5] = ["consumer_kafka", "kafka", "producer_kafka", "routes", REGISTRY];
/// The first words of the framework's other keys. In the environment, `[commit]` would have `commit_interval`.
const FIRST_WORDS: &str =
    "brokers commit concurrency consumer fleet http hung memory name producer revoke schema shutdown statistics";

/// The sections that have been read. Clones share them, so it doesn't matter which one an app was given.
#[derive(Clone)]
pub(super) struct Claims(Vec<Arc<Mutex<BTreeSet<String>>>>);

impl Default for Claims {
    fn default() -> Self {
        Self(vec![Arc::default()])
    }
}

impl Claims {
    pub(super) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

impl Settings {
    /// Reads a table of the app's own, such as `[billing]`, with `KARAFKA_BILLING_*` and `billing.*` over it. From then
    /// on `build()` leaves its keys alone. A key that `T` lacks is an error, and a `Duration` is written as `2m 30s`.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use karafka_core::settings::Settings;
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Billing { url: String, timeout: Duration }
    ///
    /// let settings = Settings::new().set("billing.url", "http://localhost:3000").set("billing.timeout", "5s");
    /// let billing: Billing = settings.section("billing")?;
    /// assert_eq!(billing.timeout, Duration::from_secs(5));
    /// # Ok::<(), karafka_core::BuildError>(())
    /// ```
    ///
    /// Read each section before the app or a producer is built, from the `Settings` that they get or from a clone.
    /// Otherwise `build()` refuses the section's keys as unknown.
    ///
    /// Ask for an `Option` if the whole table may be absent. In a variable or in `--set`, a list is separated by
    /// commas. The command line's `info` doesn't show these sections.
    ///
    /// # Reserved names
    /// A section can't have the name of one of the framework's tables: `kafka`, `consumer_kafka`, `producer_kafka`,
    /// `routes`, `fleet`, `http` and `schema_registry`. Nor can it have the first word of another key, since their
    /// variables would clash: `brokers`, `commit`, `concurrency`, `consumer`, `hung`, `memory`, `name`, `producer`,
    /// `revoke`, `schema`, `shutdown` and `statistics`.
    ///
    /// # Errors
    /// A reserved name, a source that could not be read, or the first key that is missing, unknown or invalid. The
    /// error says where the key was set.
    pub fn section<T: DeserializeOwned>(&self, name: &str) -> Result<T, BuildError> {
        let spelled = super::environment::spell(name).replace('.', "_");
        if TABLES.into_iter().chain(FIRST_WORDS.split(' ')).any(|ours| ours == spelled) {
            return Err(InvalidSetting::new(name, "begins some of the framework's keys; choose another name").into());
        }
        self.sections.0.iter().for_each(|claims| _ = claims.lock().insert(name.to_owned()));
        self.read_section(name)
    }

    pub(crate) fn read_section<T: DeserializeOwned>(&self, name: &str) -> Result<T, BuildError> {
        BuildError::check(self.invalid.clone())?;
        let items = self.entries.iter().filter_map(|entry| Item { entry, rest: &entry.path }.within(name));
        let node = Node { name: name.to_owned(), items: items.collect() };
        let Error { place, reason } = match node.read(std::marker::PhantomData) {
            Ok(section) => return Ok(section),
            Err(error) => error,
        };
        Err(InvalidSetting::new(place.unwrap_or_else(|| name.to_owned()), reason).into())
    }

    pub(crate) fn is_in_a_section(&self, entry: &Entry) -> bool {
        let is_in = |name: &str| Item { entry, rest: &entry.path }.within(name).is_some();
        is_in(REGISTRY) || self.sections.0.iter().any(|claims| claims.lock().iter().any(|name| is_in(name)))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
struct Error {
    place: Option<String>,
    reason: String,
}

impl Error {
    fn at(entry: &Entry, reason: impl Display) -> Self {
        Self { place: Some(entry.place.clone()), reason: reason.to_string() }
    }
}

impl de::Error for Error {
    fn custom<T: Display>(reason: T) -> Self {
        Self { place: None, reason: reason.to_string() }
    }

    /// serde's own would quote the value, which may be a secret.
    fn invalid_type(_: de::Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::custom(format_args!("is not {expected}"))
    }

    fn invalid_value(unexpected: de::Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::invalid_type(unexpected, expected)
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::custom(format_args!("is not one of {}", expected.join(", ")))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom(format_args!("needs a value for {field}"))
    }
}

/// An entry, with the parts of its key that lie below a node.
#[derive(Clone, Copy)]
struct Item<'a> {
    entry: &'a Entry,
    rest: &'a [String],
}

impl Item<'_> {
    fn within(self, name: &str) -> Option<Self> {
        let spelled = self.entry.kind.spell(name);
        let parts = Vec::from_iter(spelled.split('.'));
        let (head, rest) = self.rest.split_at_checked(parts.len())?;
        head.iter().eq(parts).then_some(Self { rest, ..self })
    }
}

/// A key, with the entries at it and below it.
struct Node<'a> {
    name: String,
    items: Vec<Item<'a>>,
}

impl<'a> Node<'a> {
    /// The entry that wins, if this is a value and no table.
    fn leaf(&self) -> Option<&'a Entry> {
        self.items.iter().max_by_key(|item| item.entry.kind).filter(|item| item.rest.is_empty()).map(|item| item.entry)
    }

    /// Names this key in an error that names none yet.
    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        let place = self.leaf().map_or_else(|| shown_name(&self.name), |entry| entry.place.clone());
        seed.deserialize(self).map_err(|error| Error { place: error.place.or(Some(place)), ..error })
    }

    fn text(&self) -> Result<Text<'a>, Error> {
        let entry = self.leaf().ok_or_else(|| de::Error::custom("must be a value, and not a table"))?;
        if let Some(item) = self.items.iter().find(|item| !item.rest.is_empty()) {
            return Err(Error::at(item.entry, "is not a setting"));
        }
        entry.flaw.as_ref().map_or(Ok(Text(&entry.value)), |flaw| Err(Error::at(entry, flaw)))
    }

    /// `fields` are a struct's, or `None` for a map.
    fn table(self, fields: Option<&[&str]>) -> Result<Table<'a>, Error> {
        let mut children = BTreeMap::<String, Node<'a>>::new();
        for item in self.items {
            let Some((first, rest)) = item.rest.split_first() else {
                let key = fields.unwrap_or_default().first().map(|field| format!("{}.{field}", self.name));
                let advice = key.map(|key| format!(", with keys such as {}", item.entry.kind.written(&key)));
                return Err(Error::at(item.entry, format_args!("must be a table{}", advice.unwrap_or_default())));
            };
            let fitting = fields.unwrap_or_default().iter().filter_map(|field| Some((*field, item.within(field)?)));
            // An environment variable can't tell `a_b` from `a.b`.
            let (name, item) = match (fitting.min_by_key(|(_, item)| item.rest.len()), fields) {
                (Some(fitting), _) => fitting,
                (None, None) => (first.as_str(), Item { rest, ..item }),
                (None, Some(fields)) => {
                    item.entry.flaw.as_ref().map_or(Ok(()), |flaw| Err(Error::at(item.entry, flaw)))?;
                    let meant = closest(&item.rest.join("."), fields).map(|field| format!("{}.{field}", self.name));
                    let advice = meant.map(|key| format!("; did you mean {}?", item.entry.kind.written(&key)));
                    return Err(Error::at(item.entry, format_args!("is not a setting{}", advice.unwrap_or_default())));
                }
            };
            let child = || Node { name: format!("{}.{name}", self.name), items: Vec::new() };
            children.entry(name.to_owned()).or_insert_with(child).items.push(item);
        }
        Ok(Table { children: children.into_iter(), value: None })
    }
}

macro_rules! as_text {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.text()?.$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Node<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(entry) = self.leaf() else { return self.deserialize_map(visitor) };
        match &entry.typed {
            Some(Value::Array(_)) => self.deserialize_seq(visitor),
            Some(Value::Bool(flag)) => visitor.visit_bool(*flag),
            Some(Value::Number(number)) if number.is_f64() => self.deserialize_f64(visitor),
            Some(Value::Number(number)) if number.is_u64() => self.deserialize_u64(visitor),
            Some(Value::Number(_)) => self.deserialize_i64(visitor),
            _ => self.text()?.deserialize_any(visitor),
        }
    }

    as_text!(deserialize_bool deserialize_f32 deserialize_f64 deserialize_char deserialize_str deserialize_string);
    as_text!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    as_text!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.items.is_empty() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Some(list @ Entry { typed: Some(Value::Array(items)), .. }) = self.leaf() {
            let elements = Vec::from_iter(items.iter().map(|item| entries_of(list, Vec::new(), item)));
            let nodes = elements.iter().map(|entries| Node {
                name: self.name.clone(),
                items: entries.iter().map(|entry| Item { entry, rest: &entry.path }).collect(),
            });
            return SeqDeserializer::new(nodes).deserialize_any(visitor);
        }
        let items = self.text()?.0.split(',').map(str::trim).filter(|item| !item.is_empty());
        SeqDeserializer::new(items.map(Text)).deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.table(None)?)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, name: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        if name != "Duration" || self.leaf().is_none() {
            return visitor.visit_map(self.table(Some(fields))?);
        }
        let duration = values::duration(self.text()?.0.trim()).map_err(de::Error::custom)?;
        SeqDeserializer::new([duration.as_secs(), duration.subsec_nanos().into()].into_iter()).deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.leaf() {
            Some(_) => visitor.visit_enum(self.text()?.0.trim().into_deserializer()),
            None => visitor.visit_enum(MapAccessDeserializer::new(self.table(None)?)),
        }
    }

    serde::forward_to_deserialize_any!(bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any);
}

impl IntoDeserializer<'_, Error> for Node<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The entries of what is at `path` in an element of a list.
fn entries_of(list: &Entry, path: Vec<String>, value: &Value) -> Vec<Entry> {
    if let Value::Object(table) = value {
        let below = |(name, value): (_, _)| entries_of(list, [&path[..], std::slice::from_ref(name)].concat(), value);
        return table.iter().flat_map(below).collect();
    }
    let place = path.iter().fold(list.place.clone(), |place, name| format!("{place}.{}", shown_name(name)));
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let flaw = value.is_array().then(|| "must be a value, and not a list".into());
    vec![Entry { path, typed: Some(value.clone()), flaw, ..Entry::new(list.kind, list.key.clone(), text, place) }]
}

struct Table<'a> {
    children: btree_map::IntoIter<String, Node<'a>>,
    value: Option<Node<'a>>,
}

impl<'de> MapAccess<'de> for Table<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((name, value)) = self.children.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(Text(&name)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().ok_or_else(|| <Error as de::Error>::custom("has no value"))?.read(seed)
    }
}

/// A value that is read as whatever type is asked for.
struct Text<'a>(&'a str);

macro_rules! parsed {
    ($parse:path => $visit:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit($parse(self.0.trim()).map_err(<Error as de::Error>::custom)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Text<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.0)
    }

    parsed!(values::flag => visit_bool: deserialize_bool);
    parsed!(values::number => visit_f64: deserialize_f32 deserialize_f64);
    parsed!(values::count => visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    parsed!(values::count => visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_enum(self.0.into_deserializer())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf option unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Text<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
