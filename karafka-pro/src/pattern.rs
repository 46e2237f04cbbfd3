//! Choosing a route's topics with regular expressions.

use std::fmt;

use karafka_core::extension::MatchTopics;
use karafka_core::{InvalidSetting, Route, Topic};
use regex::bytes::{Regex, RegexBuilder};

/// The topics of a route that is given [`matching`](crate::RouteExt::matching).
///
/// Expressions have the syntax of the `regex` crate, and must match a topic's whole name, so `events` doesn't match
/// `events.a`. `build()` refuses an invalid or empty expression.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let tenants = TopicPattern::new(r"events\..+").except(r".+\.retry");
/// let events = Route::each("events", |_: Message, _: Context| async { Ok(()) }).matching(tenants);
/// ```
///
/// Each process lists the cluster's topics every [`discovery_interval`](Route::discovery_interval), and subscribes to
/// the matching topics by name. So a new topic is consumed after at most that interval and one rebalance, in classic
/// and KIP-848 groups alike. While nothing matches, the app is ready and stays out of the group. A handler's
/// [`insights`](karafka_core::Context::insights) have the partition's commit and end from the first call on.
///
/// # Topics that are left out
///
/// - The dead letter and deferral topics of all the app's routes, whose messages would otherwise go round in circles,
///   and the fleet's topic. A route that names such a topic still consumes it.
/// - Topics that begin with `__`, which are Kafka's own.
/// - Topics that a route of the same consumer group names, or that an earlier pattern of that group matches.
/// - Topics that the client may not describe, since brokers don't list them.
///
/// These rules hold across subscription groups, and when `server --topic` leaves some routes to another process. A
/// topic that your handler writes to is not left out unless you name it in [`except`](Self::except).
///
/// # Deleted topics
///
/// A topic that is deleted or recreated is dealt with as on any route, except that a deletion is not an error. The
/// topic's messages, insights and gauges are freed, and the other topics go through an ordinary rebalance.
///
/// # The route's name and the topics' names
///
/// | Where | The route's name | A matching topic's name |
/// |---|---|---|
/// | Settings | As in `routes.events.max_messages` | Not used |
/// | Status, and commands for a partition | Not used | As for any topic |
/// | The label `topic` of metrics | Counters and sums, over all its topics | Each partition's gauges |
/// | `--topic` of `server`, `lag` and `dlq` | The whole route | Refused |
/// | `--topic` of `offsets reset` | All its topics | That topic |
///
/// # Limits
///
/// - With [`InitialOffset::Latest`](karafka_core::InitialOffset::Latest), a topic that is created while a process runs
///   is read from its start. A topic that exists when the process starts, and that the group has never read, is read
///   from its end.
/// - Don't turn `allow.auto.create.topics` on, or the client recreates deleted topics.
/// - librdkafka keeps a little state for each topic that it has consumed, for as long as the client lives.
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
