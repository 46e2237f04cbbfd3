//! Reads a settings file in the encodings and with the line ends that editors save.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

const LARGEST_FILE: u64 = 4 << 20;

pub(crate) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot be read: {error}"))? as u64 > LARGEST_FILE {
        return Err("is over 4 MiB, which is too large for a file of settings".into());
    }
    decode(&bytes)
}

/// The text, with plain line ends and no byte order marks.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // A Western European domain makes the detector prefer Windows-1252. A byte order mark overrides its guess.
    let (text, encoding, is_malformed) = detector.guess(Some(b"fr"), Utf8Detection::Allow).decode(bytes);
    if text.contains('\0') {
        return Err("is not a text file, or is UTF-16 without a byte order mark; save it as UTF-8".into());
    } else if is_malformed {
        return Err(format!("is not valid {}; save it as UTF-8", encoding.name()));
    } else if ![UTF_8, UTF_16LE, UTF_16BE, WINDOWS_1252].contains(&encoding) {
        // The guess may be wrong, and would then change a password without a word.
        return Err(format!("looks like {}, not like UTF-8 or Windows-1252; save it as UTF-8", encoding.name()));
    }
    let text = text.trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n");
    // Concatenated files have a byte order mark where each began.
    Ok(text.split_inclusive('\n').map(|line| line.trim_start_matches('\u{feff}')).collect())
}

/// Escapes control characters, so that the text is safe to print on a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}
