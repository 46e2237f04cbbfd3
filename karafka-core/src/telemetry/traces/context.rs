//! W3C trace context, as record headers carry it.

use crate::model::message::Message;

pub(crate) const PARENT: &str = "traceparent";
pub(crate) const STATE: &str = "tracestate";

const SAMPLED: u8 = 1;
/// With `RANDOM`, the only other flag that is defined. One that we don't know must not be passed on.
const KNOWN_FLAGS: u8 = SAMPLED | 2;
const MAX_MEMBERS: usize = 32;
/// The maximum length of a `tracestate` member's key, and of its value.
const LONGEST_PART: usize = 256;

/// A valid `traceparent`, with its `tracestate` if that is valid too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TraceContext {
    pub(crate) trace: u128,
    pub(crate) span: u64,
    pub(crate) flags: u8,
    pub(crate) state: String,
}

impl TraceContext {
    pub(crate) fn of(message: &Message) -> Option<Self> {
        let context = Self::parse(message.header(PARENT)?.text()?)?;
        let states = message.headers().filter(|header| header.name() == STATE.as_bytes());
        let state =
            states.map(|header| header.text()).collect::<Option<Vec<_>>>().and_then(|all| normalise_state(&all));
        Some(Self { state: state.unwrap_or_default(), ..context })
    }

    fn parse(parent: &str) -> Option<Self> {
        let mut fields = parent.split('-');
        let mut field = |digits| {
            let is_hex = |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(|field| field.len() == digits).filter(is_hex)?, 16).ok()
        };
        let (version, trace, span, flags) = (field(2)?, field(32)?, field(16)? as u64, field(2)? as u8);
        // A later version may have more fields, and flags that mean something else in this one.
        let flags = match version {
            0 if fields.next().is_none() => flags,
            0 | 0xff => return None,
            _ => flags & SAMPLED,
        };
        (trace != 0 && span != 0).then(|| Self { trace, span, flags, state: String::new() })
    }

    pub(crate) fn parent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace, self.span, self.flags & KNOWN_FLAGS)
    }

    pub(crate) fn state(&self) -> Option<&str> {
        Some(self.state.as_str()).filter(|state| !state.is_empty())
    }
}

/// One list of all the headers' members, without blanks, if each is valid. Of those with one key, the first stays.
fn normalise_state(headers: &[&str]) -> Option<String> {
    let members = headers
        .iter()
        .flat_map(|state| state.split(','))
        .map(|member| member.trim_matches([' ', '\t']))
        .filter(|member| !member.is_empty());
    let mut members: Vec<_> = members.take(MAX_MEMBERS + 1).collect();
    let consists =
        |part: &str, legal: fn(u8) -> bool| (1..=LONGEST_PART).contains(&part.len()) && part.bytes().all(legal);
    let is_valid = |(key, value): (&str, &str)| {
        key.starts_with(|first: char| first.is_ascii_alphanumeric())
            && consists(key, |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'*' | b'/' | b'@'))
            && consists(value, |byte| matches!(byte, b' '..=b'~') && byte != b'=')
    };
    let valid =
        members.len() <= MAX_MEMBERS && members.iter().all(|member| member.split_once('=').is_some_and(is_valid));
    let mut keys = std::collections::HashSet::new();
    members.retain(|member| keys.insert(member.split('=').next()));
    valid.then(|| members.join(","))
}
