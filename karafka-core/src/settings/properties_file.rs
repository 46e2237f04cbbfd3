//! Reads a `.properties` file.

use java_properties::{LineContent, PropertiesIter};

use super::{Entry, Kind, Settings, java, java_registry, variables};
use crate::kafka::properties::{known_names, shown_name};
use crate::model::suggest::closest;

const QUOTED: &str = "is in quotes, which would be a part of the value; remove them";

struct Line {
    number: usize,
    name: String,
    value: String,
    /// Why its variables could not be put in.
    unexpanded: Option<String>,
}

pub(crate) fn read(file: &str, text: &str) -> Settings {
    let mut settings = Settings::new();
    // A space behind a backslash would keep the next line from being joined.
    let trimmed: Vec<_> = text.lines().map(str::trim).collect();
    // The byte order mark makes the parser read UTF-8. The blank lines keep it from dropping a last line that ends in
    // a backslash.
    let text = format!("\u{feff}{}\n\n", trimmed.join("\n"));
    let is_comment =
        |number: usize| trimmed.get(number.wrapping_sub(1)).is_some_and(|line| line.starts_with(['#', '!']));

    let mut lines = Vec::new();
    for line in PropertiesIter::new(text.as_bytes()) {
        match line.map(|line| (line.line_number(), line.consume_content())) {
            Ok((number, LineContent::KVPair(name, value))) => {
                lines.retain(|earlier: &Line| earlier.name != name.trim());
                let expanded = variables::expand(value.trim(), variables::quoting_for(name.trim()));
                let unexpanded = expanded.clone().err();
                lines.push(Line { number, name: name.trim().into(), value: expanded.unwrap_or(value), unexpanded });
            }
            Ok((_, LineContent::Comment(_))) => {}
            // The parser looks for escapes in comments too, and trips on `C:\users`.
            Err(error) if error.line_number().is_some_and(is_comment) => {}
            Err(error) => settings.refuse(
                format!("{file}:{}", error.line_number().unwrap_or_default()),
                r"has a \u that is no character's code; write the character itself, or a backslash as \\",
            ),
        }
    }

    let lookup = |name: &str| lines.iter().find(|line| line.name == name).map(|line| line.value.as_str());
    for Line { number, name, value, unexpanded } in &lines {
        // Don't quote a name that doesn't look like a property: it may be a piece of a secret that wrapped onto this
        // line.
        let is_a_property = (name.contains('.') && !value.is_empty()) || known_names().any(|known| known == name);
        let place = format!("{file}:{number}");
        let place = if is_a_property { format!("{place}: {}", shown_name(name)) } else { place };
        let written = trimmed.get(number.wrapping_sub(1)..).unwrap_or_default();
        let ambiguity = misused_backslash(name, written).or_else(|| is_quoted(value).then_some(QUOTED));
        let flaw = ambiguity.map(str::to_owned).or(unexpanded.clone());
        let entry = |(key, value)| Entry::new(Kind::Properties, key, value, place.clone());
        // Only an app that uses the registry hears of what is wrong with its properties.
        if let Some(keys) = java_registry::translate(name, value, &lookup) {
            let flaw = flaw.or(keys.clone().err());
            let keys = keys.unwrap_or_else(|_| vec![java_registry::key("unusable", "")]);
            settings.entries.extend(keys.into_iter().map(|key| Entry { flaw: flaw.clone(), ..entry(key) }));
            continue;
        }
        match (java::translate(name, value), flaw) {
            (Ok(keys), _) if keys.is_empty() => tracing::debug!("{place} is of no use to this client, and is ignored"),
            (Ok(_), _) if !is_a_property => settings.refuse(place, stray(name)),
            (_, Some(reason)) | (Err(reason), None) => settings.refuse(place, reason),
            (Ok(keys), None) => settings.entries.extend(keys.into_iter().map(entry)),
        }
    }
    settings
}

/// Finds a backslash that Java would drop and librdkafka's tools would keep, so that the value is ambiguous.
/// `written` has the file's lines, starting at the property's.
fn misused_backslash(name: &str, written: &[&str]) -> Option<&'static str> {
    let has_java_escapes = name == "sasl.jaas.config" || written.first()?.contains("-----BEGIN");
    for (index, line) in written.iter().enumerate() {
        let line = line.replace(r"\\", "");
        let is_dropped = |after: &str| !after.is_empty() && !after.starts_with(['u', ':', '=', '#', '!', ' ']);
        if !has_java_escapes && line.split('\\').skip(1).any(is_dropped) {
            return Some(r"has a backslash, which begins an escape in such a file; write it as \\");
        }
        let next = written.get(index + 1).filter(|_| line.ends_with('\\'))?;
        let is_a_name = |name: &str| name.contains('.') && name.chars().all(|c| c.is_ascii_lowercase() || c == '.');
        if next.split_once('=').is_some_and(|(name, _)| is_a_name(name.trim())) {
            return Some(r"ends in a backslash, which joins the next property to it; remove that, or write it as \\");
        }
    }
    None
}

fn is_quoted(value: &str) -> bool {
    value.len() > 1 && ['"', '\''].iter().any(|quote| value.starts_with(*quote) && value.ends_with(*quote))
}

fn stray(name: &str) -> String {
    let advice = closest(name, known_names()).map(|meant| format!(". Or did you mean {meant}?")).unwrap_or_default();
    format!("is not a property and its value; if it continues the line above, end that with a backslash{advice}")
}
