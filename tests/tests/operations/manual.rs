//! The manual's links resolve, its snippets are compiled, and its references list what the code has.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use karafka_core::AppBuilder;
use karafka_core::prelude::*;
use regex::Regex;

use crate::cli::{run, run_with};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

fn read(path: impl AsRef<Path>) -> String {
    let path = root().join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The files below a folder that have this extension, with their paths from the root.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(root().join(folder)).unwrap().map(|entry| folder.join(entry.unwrap().file_name()));
    let ours = paths.filter(|path| !path.ends_with("target") && !path.to_string_lossy().starts_with('.'));
    let found = ours.flat_map(|path| if root().join(&path).is_dir() { files(&path, extension) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|end| end == extension)).collect()
}

/// The first group of each match. There must be one, or a check of them couldn't fail.
#[track_caller]
fn matches(pattern: &str, text: &str) -> Vec<String> {
    let found = any_matches(pattern, text);
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

fn any_matches(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

fn anchors(page: &Path) -> Vec<String> {
    let keeps = |letter: &char| letter.is_alphanumeric() || matches!(letter, ' ' | '-' | '_');
    let anchor = |heading: &String| String::from_iter(heading.to_lowercase().chars().filter(keeps)).replace(' ', "-");
    any_matches(r"(?m)^#+ (.*)$", &prose(page)).iter().map(anchor).collect()
}

#[track_caller]
fn assert_names(page: &str, names: impl IntoIterator<Item = String>) {
    let code = matches(r"`([^`]+)`", &prose(Path::new(page)));
    let words = BTreeSet::from_iter(code.iter().flat_map(|span| span.split([' ', '=', '[', ','])));
    let missing = BTreeSet::from_iter(names.into_iter().filter(|name| !words.contains(&**name)));
    assert!(missing.is_empty(), "{page} lacks {missing:?}");
}

fn app() -> AppBuilder {
    App::builder("shop").brokers("localhost:1").route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }))
}

#[test]
fn every_link_resolves() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in files(Path::new(""), "md") {
        for link in any_matches(r"\]\(([^)\s]+)\)", &prose(&page)).iter().filter(|link| !link.starts_with("https://")) {
            let (path, anchor) = link.split_once('#').map_or((&**link, None), |(path, anchor)| (path, Some(anchor)));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            links += 1;
            if !root().join(&target).exists() || anchor.is_some_and(|it| !anchors(&target).contains(&it.to_owned())) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(links > 100 && broken.is_empty(), "of {links} links, these are broken: {broken:#?}");
}

#[test]
fn every_page_with_rust_in_it_is_a_doctest() {
    let doctests = matches(r#"include_str!\("\.\./\.\./([^"]+)"\)"#, &read("tests/src/docs.rs"));
    let pages = files(Path::new(""), "md").into_iter().filter(|page| read(page).contains("```rust"));
    let others = pages.filter(|page| !doctests.iter().any(|tested| page == Path::new(tested)));
    assert_eq!(Vec::from_iter(others), [Path::new("docs/tutorial.md")]);
}

#[test]
fn the_tutorial_has_the_code_of_its_example() {
    let code = |path| read(path).split_once("\n\n").unwrap().1.to_owned();
    let example = [code("examples/billing/src/main.rs"), code("examples/billing/examples/kafka.rs")];
    assert_eq!(matches(r"(?s)```rust\n(.*?)```", &read("docs/tutorial.md")).join("\n"), example.join("\n"));
}

#[test]
fn the_settings_reference_has_every_key_property_and_feature() {
    let page = "docs/reference/settings.md";
    assert_names(page, matches(r#"(?m)^    \("([a-z_.]+)", "#, &read("karafka-core/src/app/settings/keys.rs")));
    let pro = String::from_iter(files(Path::new("karafka-pro/src"), "rs").into_iter().map(read));
    assert_names(page, matches(r#"\bSetting::\w+\(\s*"([a-z_.]+)""#, &pro));
    let lists = matches(r"\.settings\(\[([^\]]+)\]", &pro).concat();
    assert_names(page, matches(r#""([a-z_.]+)""#, &lists));

    let defaults = read("karafka-core/src/kafka/properties/defaults.rs");
    let defaults = defaults.split("#[cfg(test)]").next().unwrap();
    assert_names(page, matches(r#"(?m)(?:properties\.set|^ +)\("([a-z.]+)", "#, defaults));

    for manifest in ["karafka-core/Cargo.toml", "karafka-testing/Cargo.toml"] {
        let features = matches(r"(?m)^([a-z][a-z-]*) = \[", &read(manifest)).into_iter();
        assert_names(page, features.filter(|name| name != "default"));
    }
}

#[tokio::test]
async fn the_defaults_in_the_settings_reference_are_the_real_ones() {
    let (page, real) = (read("docs/reference/settings.md"), run(&app(), "info --json").await.json()["settings"].take());
    let row_with_default = Regex::new(r"(?m)^\| `(\w+)` \| `?([\d,]+(?: \w+)?|Earliest)`? \|").unwrap();
    let mut checked = 0;
    for (heading, prefix) in [("## The app", ""), ("## A route", "routes.orders.")] {
        let table = page.split(heading).nth(1).unwrap().split("\n## ").next().unwrap();
        for row in row_with_default.captures_iter(table) {
            let setting = format!("{prefix}{}={}", &row[1], row[2].replace(',', "").replace("Earliest", "earliest"));
            let described = run_with(&app(), &["info", "--json", "--set", &setting]).await.json();
            assert_eq!(described["settings"], real, "{setting} is not the default");
            checked += 1;
        }
    }
    assert!(checked >= 15, "only {checked} defaults were found");
}

#[test]
fn the_metrics_reference_has_every_kind_of_error() {
    let sources = ["karafka-core/src", "karafka-pro/src"].into_iter().flat_map(|folder| files(Path::new(folder), "rs"));
    let pattern = r#"(?m)^    pub const \w+: (?:Self = Self|ErrorKind = ErrorKind::new)\("([a-z_]+\.[a-z_.]+)"\);"#;
    assert_names("docs/reference/metrics.md", matches(pattern, &String::from_iter(sources.map(read))));
}

#[tokio::test]
async fn the_command_line_reference_has_every_command_and_option() {
    let (mut names, mut commands) = (Vec::new(), vec![String::new()]);
    while let Some(command) = commands.pop() {
        let help = run(&app(), &format!("{command} --help")).await.ended(0, "").stdout;
        names.extend(any_matches(r"(?m)^ +(?:-\w, )?(--[a-z-]+)", &help));
        let listed = help.split("Commands:").nth(1).and_then(|list| list.split("\n\n").next()).unwrap_or_default();
        for name in any_matches(r"(?m)^  ([a-z-]+)", listed).into_iter().filter(|name| name != "help") {
            commands.push(format!("{command} {name}"));
            names.push(name);
        }
    }
    assert!(names.contains(&"--requeue-failed".to_owned()), "{names:?}");
    assert_names("docs/reference/cli.md", names.into_iter().filter(|name| !["--help", "--version"].contains(&&**name)));
}
