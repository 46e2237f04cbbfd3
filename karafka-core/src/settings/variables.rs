//! Puts environment variables, and what Java's config providers would, into the values of a file. Only `${` begins one, since a password may have a `$`.

use std::env::{self, VarError};
use std::path::Path;

use super::values::Parsed;
use crate::model::failure::Failure;

const PLAIN: &str = "write $${ for a plain ${";

/// `quote` is applied to each variable's value, unless that is the whole text.
pub(super) fn expand(text: &str, quote: fn(&str) -> String) -> Parsed<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some((inside, after)) = after.split_once('}').filter(|_| !before.ends_with('$')) {
            let (value, is_whole) = (lookup(inside)?, text.trim().len() == inside.len() + "${}".len());
            expanded.extend([before, &if is_whole { value } else { quote(&value) }]);
            rest = after;
        } else {
            expanded.extend([before.strip_suffix('$').unwrap_or(before), "${"]);
            rest = after;
        }
    }
    Ok(expanded + rest)
}

fn lookup(inside: &str) -> Parsed<String> {
    if let Some((provider @ ("file" | "dir" | "directory"), place)) =
        inside.split_once(':').filter(|_| !inside.contains(":-"))
    {
        let (path, key) =
            place.rsplit_once(':').ok_or_else(|| format!("must be written ${{{provider}:PATH:KEY}}; {PLAIN}"))?;
        return provided(provider, path, key).map_err(|why| format!("needs {key:.100?} from {path:.300?}: {why}"));
    }
    // Java's provider of variables is written `${env:NAME}`.
    let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
    let name = name.strip_prefix("env:").unwrap_or(name);
    if !name.starts_with(|c: char| !c.is_ascii_digit()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        return Err(format!("has a ${{…}} that is not the name of an environment variable; {PLAIN}"));
    }
    // A secret that was made from a file often ends in a newline.
    match (env::var(name).map(|value| value.trim_end_matches(['\r', '\n']).to_owned()), default) {
        (Err(VarError::NotUnicode(_)), _) => {
            Err(format!("needs the environment variable {name:.100}, which is not UTF-8"))
        }
        (Ok(value), _) if !value.is_empty() => Ok(value),
        (_, Some(default)) => Ok(default.to_owned()),
        (_, None) => Err(format!("needs the environment variable {name:.100}, which is not set or is empty; {PLAIN}")),
    }
}

/// A property of a file, or the content of a file in a folder.
fn provided(provider: &str, path: &str, key: &str) -> Result<String, Failure> {
    if provider != "file" {
        return Ok(std::fs::read_to_string(Path::new(path).join(key))?.trim_end_matches(['\r', '\n']).to_owned());
    }
    // The byte order mark makes the parser read UTF-8.
    let text = format!("\u{feff}{}", std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'));
    let mut all = java_properties::read(text.as_bytes()).map_err(|_| "it is no .properties file")?;
    Ok(all.remove(key).ok_or("it has no such property")?)
}

/// How a variable's value is written into a property. In a JAAS line it stands between quotes.
pub(super) fn quoting_for(key: &str) -> fn(&str) -> String {
    if key.ends_with("sasl.jaas.config") {
        |value| value.replace('\\', r"\\").replace('"', "\\\"").replace('\'', r"\'")
    } else {
        str::to_owned
    }
}
