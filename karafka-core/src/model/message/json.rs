//! Reading a message's value as JSON.

use serde::Deserialize;

use super::Message;
use crate::model::decoding::{trim_json, without_value};
use crate::model::failure::Failure;

impl Message {
    /// Decodes the value as JSON. A byte order mark and white space around it are ignored.
    ///
    /// # Errors
    /// A permanent failure that names this message, if it is a tombstone or isn't a JSON `T`.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        self.json_opt()?.ok_or_else(|| self.undecodable("JSON", "it is a tombstone; json_opt() allows those"))
    }

    /// Like [`json`](Self::json), but a tombstone is `None`.
    ///
    /// # Errors
    /// A permanent failure that names this message, if its value isn't a JSON `T`.
    pub fn json_opt<'a, T: Deserialize<'a>>(&'a self) -> Result<Option<T>, Failure> {
        let Some(payload) = self.payload() else { return Ok(None) };
        let explain = |error| match payload {
            [0, _, _, _, _, ..] => {
                "it looks like a schema registry's framing, which SchemaRegistry::decode reads".into()
            }
            _ => without_value(error),
        };
        // Checking all the UTF-8 at once spares serde_json a check of each name and string.
        let json = trim_json(payload);
        let decoded = str::from_utf8(json).map_or_else(|_| serde_json::from_slice(json), serde_json::from_str);
        decoded.map(Some).map_err(|error| self.undecodable("JSON", explain(error)))
    }
}

#[cfg(test)]
mod tests {
    use crate::{FailureKind, Message, Offset, TopicPartition};

    fn message(payload: Option<&[u8]>) -> Message {
        let builder = Message::builder(TopicPartition::new("orders", 0), Offset::new(22));
        payload.into_iter().fold(builder, |builder, payload| builder.payload(payload)).build()
    }

    #[test]
    fn byte_order_marks_and_white_space_change_nothing() {
        for payload in [&b"[1,2]"[..], b"\xEF\xBB\xBF[1,2]", b" \r\n[1,\r\n2]\r\n ", b"\xEF\xBB\xBF\r\n [1,2]\t"] {
            assert_eq!(message(Some(payload)).json::<Vec<u8>>().unwrap(), [1, 2]);
        }
    }

    #[test]
    fn an_error_says_what_did_not_fit_and_where_without_quoting_it() {
        let error = |payload: &str| message(Some(payload.as_bytes())).json::<Result<u8, ()>>().unwrap_err().to_string();
        for (payload, says) in [
            (r#"{"Ok":"a, expected b"}"#, "invalid type: string, expected u8 at line 1 column 21"),
            (r#"{"Ok":4111}"#, "invalid value: integer, expected u8 at line 1 column 10"),
            (r#"{"Ok":null}"#, "invalid type: null, expected u8 at line 1 column 10"),
            (r#""private""#, "unknown variant, expected `Ok` or `Err` at line 1 column 9"),
        ] {
            assert_eq!(error(payload), format!("cannot read the value as JSON: {says}"));
        }
    }

    #[test]
    fn a_tombstone_is_told_apart_from_bad_json() {
        assert_eq!(message(None).json_opt::<u8>().unwrap(), None);
        assert!(message(None).json::<u8>().unwrap_err().to_string().contains("tombstone"));
        for payload in [&b""[..], b"{", b"\xff"] {
            let failure = message(Some(payload)).json_opt::<u8>().unwrap_err();
            assert_eq!(failure.kind(), FailureKind::Permanent);
            assert!(failure.to_string().starts_with("cannot read the value as JSON"));
            assert_eq!(failure.culprit().map(|at| at.offset().get()), Some(22));
            assert!(!failure.to_string().contains("tombstone"));
        }
    }
}
