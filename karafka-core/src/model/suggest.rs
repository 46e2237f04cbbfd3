//! Finds the name that a misspelt one was meant to be.

/// Longer text is not a typo, and comparing it takes long.
const LONGEST: usize = 300;

/// The known name that is a few edits away from `given`, or else one that begins or ends with it. Case, and the choice
/// among `.`, `_` and `-`, don't count.
pub(crate) fn closest<T: AsRef<str>>(given: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    let fold = |name: &str| name.to_lowercase().replace(['_', '-'], ".");
    let given = (given.len() <= LONGEST).then(|| fold(given))?;
    let allowed = (given.len() / 3).clamp(1, 4);
    let (head, tail) = (format!("{given}."), format!(".{given}"));
    let distance = |name: &str| match strsim::osa_distance(&given, name) {
        edits if edits <= allowed => Some(edits),
        edits => (name.starts_with(&head) || name.ends_with(&tail)).then_some(edits),
    };
    let ranked = known.into_iter().filter_map(|name| Some((distance(&fold(name.as_ref()))?, name)));
    ranked.min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}
