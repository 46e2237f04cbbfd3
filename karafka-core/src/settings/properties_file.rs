//! Reads a `.properties` file.

use java_properties::{LineContent, PropertiesIter};

use super::{Entry, Kind, Settings, java};
use crate::properties::{known_names, shown_name};
use crate::suggest::closest;

struct Line {
    number: usize,
    name: String,
    value: String,
}

pub(super) fn read(file: &str, text: &str) -> Settings {
    let mut settings = Settings::new();
    // A space behind a backslash would keep the next line from being joined.
    let trimmed: Vec<_> = text.lines().map(str::trim).collect();
    // The mark makes the parser read UTF-8. It drops a last line that ends in a backslash.
    let text = format!("\u{feff}{}\n\n", trimmed.join("\n"));
    let is_comment =
        |number: usize| trimmed.get(number.wrapping_sub(1)).is_some_and(|line| line.starts_with(['#', '!']));

    let mut lines = Vec::new();
    for line in PropertiesIter::new(text.as_bytes()) {
        match line.map(|line| (line.line_number(), line.consume_content())) {
            Ok((number, LineContent::KVPair(name, value))) => {
                lines.retain(|earlier: &Line| earlier.name != name.trim());
                lines.push(Line { number, name: name.trim().into(), value: value.trim().into() });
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

    let beside = |name: &str| lines.iter().find(|line| line.name == name).map(|line| line.value.as_str());
    for Line { number, name, value } in &lines {
        // What doesn't look like a property may be a piece of a secret that was wrapped.
        let is_a_property = (name.contains('.') && !value.is_empty()) || known_names().any(|known| known == name);
        let place = format!("{file}:{number}");
        let place = if is_a_property { format!("{place}: {}", shown_name(name)) } else { place };
        match java::translate(name, value, &beside) {
            Ok(keys) if keys.is_empty() => tracing::debug!("{place} is of no use to this client, and is ignored"),
            Ok(_) if !is_a_property => settings.refuse(place, stray(name)),
            Ok(keys) => {
                let entry = |(key, value)| Entry { kind: Kind::Properties, key, value, place: place.clone() };
                settings.entries.extend(keys.into_iter().map(entry));
            }
            Err(reason) => settings.refuse(place, reason),
        }
    }
    settings
}

fn stray(name: &str) -> String {
    let advice = closest(name, known_names()).map(|meant| format!(". Or did you mean {meant}?")).unwrap_or_default();
    format!("is not a property and its value; if it continues the line above, end that with a backslash{advice}")
}
