//! Reads TOML into dotted keys.

use toml::de::{DeTable, DeValue};

use super::{Entry, Kind, Settings};
use crate::kafka::properties::shown_name;

/// What a web page or a word processor puts in place of a space or a quote.
const LOOKALIKES: [char; 5] = ['\u{a0}', '“', '”', '‘', '’'];

pub(crate) fn read(file: &str, text: &str) -> Settings {
    let mut settings = Settings::new();
    let lines_before = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let place = |offset| format!("{file}:{}", 1 + lines_before(offset));
    let mut leaves = Vec::new();
    match DeTable::parse(text) {
        Ok(table) => flatten("", table.get_ref(), &mut leaves),
        // The error's `Display` would quote the line, which may hold a password.
        Err(error) => {
            let offset = error.span().map_or(0, |span| span.start);
            let is_pasted = text.lines().nth(lines_before(offset)).is_some_and(|line| line.contains(LOOKALIKES));
            let advice = if is_pasted { "; the line has a no-break space or curly quotes, so retype it" } else { "" };
            settings.refuse(place(offset), format!("is not valid TOML: {}{advice}", error.message().trim()));
        }
    }
    leaves.sort_by_key(|leaf| leaf.offset);
    for Leaf { offset, key, value } in leaves {
        let place = format!("{}: {}", place(offset), shown_name(&key));
        match value {
            Some(value) => settings.entries.push(Entry { kind: Kind::Toml, key, value, place }),
            None if key == "routes" => settings.refuse(place, "is not a list; write a table [routes.TOPIC] for each"),
            None => settings.refuse(place, "must be text, a number, true or false, or a list of those"),
        }
    }
    settings
}

struct Leaf {
    offset: usize,
    key: String,
    value: Option<String>,
}

/// A dot in a quoted key and a nested table come out the same, so topics and properties need no quotes.
fn flatten(prefix: &str, table: &DeTable<'_>, leaves: &mut Vec<Leaf>) {
    for (name, value) in table {
        let (offset, key) = (value.span().start, format!("{prefix}{}", name.get_ref()));
        let value = match value.get_ref() {
            DeValue::Table(table) => {
                flatten(&format!("{key}."), table, leaves);
                continue;
            }
            DeValue::Array(items) => {
                items.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>().map(|items| items.join(","))
            }
            other => scalar(other),
        };
        leaves.push(Leaf { offset, key, value });
    }
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string()),
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
