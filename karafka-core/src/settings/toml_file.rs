//! Reads TOML into dotted keys.

use serde_json::{Number, Value};
use toml::de::{DeTable, DeValue};

use super::values::Parsed;
use super::{Entry, Kind, Settings, variables};
use crate::kafka::properties::shown_name;

/// What a web page or a word processor puts in place of a space or a quote.
const LOOKALIKES: [char; 5] = ['\u{a0}', '“', '”', '‘', '’'];

pub(crate) fn read(file: &str, text: &str) -> Settings {
    let mut settings = Settings::new();
    let lines_before = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let place = |offset| format!("{file}:{}", 1 + lines_before(offset));
    let mut leaves = Vec::new();
    match DeTable::parse(text) {
        Ok(table) => flatten(&[], table.get_ref(), &mut leaves),
        // The error's `Display` would quote the line, which may hold a password.
        Err(error) => {
            let offset = error.span().map_or(0, |span| span.start);
            let is_pasted = text.lines().nth(lines_before(offset)).is_some_and(|line| line.contains(LOOKALIKES));
            let advice = if is_pasted { "; the line has a no-break space or curly quotes, so retype it" } else { "" };
            settings.refuse(place(offset), format!("is not valid TOML: {}{advice}", error.message().trim()));
        }
    }
    leaves.sort_by_key(|leaf| leaf.offset);
    for Leaf { offset, path, value } in leaves {
        let key = path.join(".");
        let place = format!("{}: {}", place(offset), shown_name(&key));
        let (typed, text) = (value.as_ref().ok().cloned(), value.and_then(|value| text_of(&key, &value)));
        let entry = Entry::new(Kind::Toml, key, text.clone().unwrap_or_default(), place);
        settings.entries.push(Entry { path, typed, flaw: text.err(), ..entry });
    }
    settings
}

struct Leaf {
    offset: usize,
    path: Vec<String>,
    value: Parsed<Value>,
}

/// A dot in a quoted key and a nested table give the same key, so topics and properties need no quotes.
fn flatten(prefix: &[String], table: &DeTable<'_>, leaves: &mut Vec<Leaf>) {
    for (name, value) in table {
        let path = [prefix, &[name.get_ref().to_string()]].concat();
        match value.get_ref() {
            DeValue::Table(table) => flatten(&path, table, leaves),
            other => {
                let typed = typed(other, variables::quoting_for(&path.join(".")));
                leaves.push(Leaf { offset: value.span().start, path, value: typed });
            }
        }
    }
}

fn typed(value: &DeValue<'_>, quote: fn(&str) -> String) -> Parsed<Value> {
    const RANGE: &str = "is a number that is out of range";
    Ok(match value {
        DeValue::String(text) => variables::expand(text, quote)?.into(),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok().and_then(Number::from_i128).ok_or(RANGE)?.into()
        }
        DeValue::Float(number) => number.as_str().parse().ok().and_then(Number::from_f64).ok_or(RANGE)?.into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(items) => items.iter().map(|item| typed(item.get_ref(), quote)).collect::<Parsed<_>>()?,
        DeValue::Table(table) => {
            let fields =
                table.iter().map(|(name, value)| Ok((name.get_ref().to_string(), typed(value.get_ref(), quote)?)));
            Value::Object(fields.collect::<Parsed<_>>()?)
        }
    })
}

/// The value as the environment would give it.
fn text_of(key: &str, value: &Value) -> Parsed<String> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) | Value::Object(_) if key == "routes" => {
            Err("is not a list; write a table [routes.TOPIC] for each")
        }
        Value::Array(_) | Value::Object(_) => Err("must be text, a number, true or false, or a list of those"),
        other => Ok(other.to_string()),
    };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    Ok(items.iter().map(scalar).collect::<Result<Vec<_>, _>>()?.join(","))
}
