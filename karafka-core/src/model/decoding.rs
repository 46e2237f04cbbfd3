//! What decoders share.

/// serde quotes the value that didn't fit, and errors reach the log and the status page.
pub(crate) fn without_value(error: impl ToString) -> String {
    let text = error.to_string();
    let quotes = ["invalid type", "invalid value", "unknown variant"].iter().any(|start| text.starts_with(start));
    match (text.find(['"', '`']), text.rfind(", expected ")) {
        (Some(value), Some(rest)) if quotes && value < rest => format!("{}{}", text[..value].trim_end(), &text[rest..]),
        _ => text,
    }
}

/// JSON as editors save it may begin with a byte order mark.
pub(crate) fn trim_json(bytes: &[u8]) -> &[u8] {
    let bytes = bytes.trim_ascii_start();
    bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes)
}
