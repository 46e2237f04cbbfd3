//! Choosing a route's topics with regular expressions.

use std::fmt;

use karafka_core::extension::MatchTopics;
use karafka_core::{InvalidSetting, Route, Topic};
use regex::bytes::{Regex, RegexBuilder};

/// The topics of a route that is given [`matching`](crate::RouteExt::matching).
///
/// Expressions have the syntax of the `regex` crate, and must match a topic's whole name.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let tenants = TopicPattern::new(r"events\..+").except(r".+\.retry");
/// let events = Route::each("events", |_: Message, _: Context| async { Ok(()) }).matching(tenants);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TopicPattern {
    wanted: String,
    unwanted: Vec<String>,
}

impl TopicPattern {
    /// The topics whose whole name matches `regex`.
    pub fn new(regex: impl Into<String>) -> Self {
        Self { wanted: regex.into(), unwanted: Vec::new() }
    }

    /// Leaves out those whose whole name matches `regex`. It may be called several times.
    pub fn except(mut self, regex: impl Into<String>) -> Self {
        self.unwanted.push(regex.into());
        self
    }

    pub(crate) fn install(self, route: Route) -> Route {
        let compiled = whole_name(&self.wanted).and_then(|wanted| {
            let unwanted = self.unwanted.iter().map(|regex| whole_name(regex)).collect::<Result<_, _>>()?;
            Ok(Compiled { wanted, unwanted, source: self })
        });
        match compiled {
            Ok(compiled) => route.topic_matcher(compiled),
            Err(reason) => route.refuse(InvalidSetting::new("matching", reason)),
        }
    }
}

impl From<&str> for TopicPattern {
    fn from(regex: &str) -> Self {
        Self::new(regex)
    }
}

impl From<String> for TopicPattern {
    fn from(regex: String) -> Self {
        Self::new(regex)
    }
}

fn whole_name(regex: &str) -> Result<Regex, String> {
    if regex.is_empty() {
        return Err("is empty, and so matches no topic; .+ matches all".into());
    }
    // Topics' names are ASCII, and so `(?i)` needs no Unicode tables.
    let compile = |text: &str| RegexBuilder::new(text).unicode(false).build();
    // Compile it unwrapped first, or `a)|(b` would be accepted by closing the group that wraps it.
    compile(regex).and_then(|_| compile(&format!(r"\A(?:{regex})\z"))).map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("{regex:?} is not a regular expression: {cause}")
    })
}

struct Compiled {
    wanted: Regex,
    unwanted: Vec<Regex>,
    source: TopicPattern,
}

impl MatchTopics for Compiled {
    fn matches(&self, topic: &Topic) -> bool {
        let name = topic.as_bytes();
        self.wanted.is_match(name) && !self.unwanted.iter().any(|regex| regex.is_match(name))
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source.wanted)?;
        self.source.unwanted.iter().try_for_each(|regex| write!(f, " except {regex}"))
    }
}
