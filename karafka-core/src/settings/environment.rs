//! Reads `KARAFKA_*` variables.

use std::ffi::OsStr;

use super::{Entry, Kind, Settings};
use crate::kafka::properties::shown_name;

const PREFIX: &str = "KARAFKA_";

/// Variables that other parts of the framework read.
const NOT_SETTINGS: [&str; 2] = ["KARAFKA_BROKER_VERSION", "KARAFKA_CACHE"];

pub(crate) fn read(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Settings {
    let mut settings = Settings::new();
    for (name, value) in variables {
        let name = name.as_ref().to_string_lossy();
        let Some(key) = name.strip_prefix(PREFIX).filter(|_| !NOT_SETTINGS.contains(&&*name)) else { continue };
        let place = shown_name(&name);
        // A secret that was made from a file often ends in a newline.
        match value.as_ref().to_str().map(str::trim) {
            None => settings.refuse(place, "is not UTF-8"),
            Some(value) if value.is_empty() || links_a_service(&name, value) => {}
            Some(value) => {
                settings.entries.push(Entry::new(Kind::Environment, spell(key), value.into(), place));
            }
        }
    }
    // Sort, because the order of a process's variables is arbitrary.
    settings.entries.sort_by(|one, other| one.key.cmp(&other.key));
    settings
}

/// Whether Kubernetes injected the variable, as it does for a Service named `karafka` or `karafka-*`.
fn links_a_service(name: &str, value: &str) -> bool {
    let words: Vec<_> = name.split('_').collect();
    let of_a_port =
        |words: &[&str]| matches!(words, ["PORT", port, "TCP" | "UDP" | "SCTP"] if port.parse::<u16>().is_ok());
    let of_a_service = words.windows(2).any(|words| matches!(words, ["SERVICE", "HOST" | "PORT"]));
    (of_a_service && words.get(1) != Some(&"ROUTES"))
        || words.windows(3).any(of_a_port)
        || (name.ends_with("_PORT") && value.contains("://"))
}

/// A key as it is compared: in lower case, with a dot wherever a variable's name has underscores.
pub(crate) fn spell(key: &str) -> String {
    let key = key.to_ascii_lowercase().replace('@', ".at.").replace('*', "all");
    key.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(".")
}

/// The variable that sets a key.
pub(crate) fn variable(key: &str) -> String {
    format!("{PREFIX}{}", spell(key).replace('.', "_").to_ascii_uppercase())
}
