//! Reads a settings file: UTF-8, or UTF-16 with a byte order mark, with any line ends.

use std::fs::File;
use std::io::Read;
use std::path::Path;

const LARGEST_FILE: u64 = 4 << 20;

pub(crate) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot be read: {error}"))? as u64 > LARGEST_FILE {
        return Err("is over 4 MiB, which is too large for a file of settings".into());
    }
    decode(&bytes)
}

/// The text, with plain line ends and no byte order marks. No encoding is guessed: most bytes are valid in every legacy
/// one, and a wrong guess would change a password without a word.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n");
    if text.contains('\0') {
        return Err("is not a text file, or is UTF-16 without a byte order mark; save it as UTF-8".into());
    } else if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        let advice = r"if it is ISO-8859-1 or Windows-1252, save it as UTF-8 or use \uXXXX escapes";
        return Err(format!("is not valid {} in line {line}; {advice}", encoding.name()));
    }
    // Concatenated files have a byte order mark where each began.
    Ok(text.split_inclusive('\n').map(|line| line.trim_start_matches('\u{feff}')).collect())
}
