//! The architecture page's map of core's files is also the order in which they may import each other.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn mapped_modules() -> Vec<String> {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let map = page.split("Under `karafka-").find(|part| part.starts_with("core/src`")).expect("the page has the map");
    let paths = map.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let names = paths.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.map(|path| path.trim_end_matches(".rs").trim_end_matches('/').to_owned()).collect()
}

/// Without comments and unit tests.
fn code_in(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return entries.filter(|path| !path.ends_with("tests")).map(|path| code_in(&path)).collect();
    }
    let text =
        if path.extension().is_some_and(|end| end == "rs") { fs::read_to_string(path).unwrap() } else { String::new() };
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn each_of_cores_modules_is_on_the_map_and_imports_only_from_below() {
    let (map, mut modules, mut upward) = (mapped_modules(), 0, Vec::new());
    let place = |name: &str| map.iter().position(|mapped| mapped == name);
    for entry in fs::read_dir(root().join("karafka-core/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        modules += 1;
        assert!(place(module).is_some(), "{module} is not on the map");
        for after in code_in(&path).split("crate::").skip(1) {
            let imported = after.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap();
            assert!(place(imported).is_some(), "{module} must import {imported:?} from the module that has it");
            if place(imported) < place(module) {
                upward.push((module.to_owned(), imported.to_owned()));
            }
        }
    }
    upward.sort();
    upward.dedup();
    assert_eq!(upward, []);
    assert_eq!(modules, map.len(), "the map names a module that is gone, or one twice");
}
