//! Files as people save them.

use super::*;
use crate::settings::text::decode;

const PROPERTIES: &str = "# Saved in C:\\users\\zoë\nbootstrap.servers=localhost:1,localhost:2\n\
    sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\n\
    \x20 username=\"zoë\" \\\n  password=\"pä€ß\";\nclient.rack=west\n";
const TOML: &str = "# Zoë's\nbrokers = [\"localhost:1\", \"localhost:2\"]\n[kafka]\nsasl.username = \"zoë\"\n\
    \"sasl.password\" = 'pä€ß'\nclient.rack = \"west\"\n";
const MEANT: [&str; 4] =
    ["bootstrap.servers=localhost:1,localhost:2", "sasl.username=zoë", "sasl.password=pä€ß", "client.rack=west"];

fn as_saved(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let (windows, marked) = (text.replace('\n', "\r\n"), format!("\u{feff}{text}"));
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    vec![
        ("plain", text.into()),
        ("a byte order mark", marked.clone().into()),
        ("two files joined", format!("\u{feff}# first\n{marked}").into()),
        ("CRLF", windows.clone().into()),
        ("CR", text.replace('\n', "\r").into()),
        ("no last line end", text.trim_end().into()),
        ("an end-of-file character", format!("{windows}\u{1a}").into()),
        ("trailing spaces", text.replace('\n', " \t\n").into()),
        ("indented", text.replace('\n', "\n\t ").into()),
        ("UTF-16", utf16(&format!("\u{feff}{windows}"), u16::to_le_bytes)),
        ("UTF-16, big-endian", utf16(&marked, u16::to_be_bytes)),
    ]
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    for (text, read) in [(PROPERTIES, properties as fn(&str) -> Settings), (TOML, toml)] {
        for (how, bytes) in as_saved(text) {
            let mut found = shared_properties(read(&decode(&bytes).unwrap()));
            found.sort_by_key(|line| MEANT.iter().position(|meant| meant == line));
            assert_eq!(found, MEANT, "{how}");
        }
    }
}

#[test]
fn properties_may_be_spaced_and_separated_in_each_of_javas_ways() {
    for line in ["client.rack = west", "client.rack: west", "client.rack west", "\u{a0}client.rack=\u{a0}west\\"] {
        assert_eq!(shared_properties(properties(&format!("client.rack=east\n{line}")))[1..], ["client.rack=west"]);
    }
}

#[test]
fn each_documented_encoding_is_read() {
    for bytes in [
        &b"a=\xC3\xA4\xE2\x82\xAC"[..],
        b"\xEF\xBB\xBFa=\xC3\xA4\xE2\x82\xAC",
        b"\xFF\xFEa\0=\0\xE4\0\xAC\x20",
        b"\xFE\xFF\0a\0=\0\xE4\x20\xAC",
    ] {
        assert_eq!(decode(bytes).as_deref(), Ok("a=ä€"), "{}", bytes.escape_ascii());
    }
}

#[test]
fn what_cannot_be_decoded_is_refused_by_name() {
    for (bytes, name) in [
        (&b"a\0=\0b\0"[..], "UTF-16 without a byte order mark"),
        (b"\0a\0=\0\xE4", "UTF-16 without a byte order mark"),
        (b"a=\x83p\x83X\x83\x8F\x81[\x83h", "not valid UTF-8 in line 1"),
        (b"a=\xE4\x80", "if it is ISO-8859-1 or Windows-1252, save it as UTF-8"),
        (b"a=b\r\n\r# Zo\xEB\nc=d", "not valid UTF-8 in line 3"),
        (b"\xFE\xED\xFE\xED\0\0\0\x02", "not a text file"),
        (b"\xFF\xFEa\0b", "not valid UTF-16LE"),
        (b"\xEF\xBB\xBFa=\xFF", "not valid UTF-8"),
    ] {
        assert!(decode(bytes).is_err_and(|error| error.contains(name)), "{name}: {:?}", decode(bytes));
    }
}

#[test]
fn a_backslash_that_could_mean_two_things_is_refused() {
    assert_eq!(shared_properties(properties(r"sasl.password=a\\b\=c\:\u00e4"))[1..], [r"sasl.password=a\b=c:ä"]);
    for text in [r"sasl.password=a\b", r"ssl.ca.location=C:\temp\new.pem", "sasl.password=a\\\nsasl.username=ann"] {
        let error = shop().settings(properties(text)).build().unwrap_err().to_string();
        assert!(error.contains("client.properties:1") && error.contains(r"write it as \\"), "{error}");
    }
}

#[test]
fn quotes_and_spaces_that_only_look_right_are_named() {
    for (settings, cause) in [
        (properties(r#"sasl.password="secret""#), "is in quotes"),
        (properties("enable.auto.commit='false'"), "is in quotes"),
        (toml("concurrency\u{a0}= 1"), "no-break space"),
        (toml("hung_after = “1s”"), "curly quotes"),
    ] {
        let error = shop().settings(settings).build().unwrap_err().to_string();
        assert!(error.contains(":1: ") && error.contains(cause), "{error}");
    }
}
