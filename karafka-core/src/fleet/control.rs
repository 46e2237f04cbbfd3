//! The records that every process reads: pauses, limits, commands with their answers, and who is there.
//!
//! They are stored formats. A reader ignores fields that it doesn't know, so a later release may add some.

use std::collections::{BTreeMap, VecDeque};
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::record::{Change, Kind, State, Unreadable, update};
use super::report::HISTORY;
use super::values::{Bytes, Id, ProcessId, RouteId, Seconds, Time};
use crate::model::error::CommandError;
use crate::model::message::{Offset, Partition, Topic, TopicPartition};
use crate::routing::steering::{Limits, Rate, Steering};

/// How often a process says that it is still there.
pub(crate) const MEMBER_RENEWAL: Duration = Duration::from_secs(5 * 60);
const MOST_COMMANDS: usize = 500;
const MOST_ERASED: usize = 2000;
const COMMAND_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// A pause is erased this long after its end, so that one process with a wrong clock can't end it for all.
const PAUSE_GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// Covers clocks that differ, and records that are still on their way.
const GRACE: Duration = Duration::from_secs(60);

/// What a pause or a command is about: a topic, one of its partitions or one of its keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub(crate) consumer_group: String,
    /// Or the name of a route with a pattern, for all its topics.
    pub(crate) topic: Topic,
    pub(crate) partition: Option<Partition>,
    pub(crate) key: Option<Bytes>,
}

impl Target {
    pub(crate) fn topic_partition(&self) -> Option<TopicPartition> {
        self.partition.map(|partition| TopicPartition::new(&self.topic, partition))
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.partition, &self.key) {
            (_, Some(key)) => write!(f, "key {key} of {}", self.topic),
            (Some(partition), None) => write!(f, "{}/{partition}", self.topic),
            (None, None) => self.topic.fmt(f),
        }
    }
}

/// Who asked for something, by their own word, and when and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) time: Time,
    pub(crate) by: String,
    pub(crate) reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pause {
    #[serde(flatten)]
    pub(crate) target: Target,
    /// `None` until a resume.
    pub(crate) until: Option<Time>,
    #[serde(flatten)]
    pub(crate) origin: Origin,
}

impl Pause {
    pub(crate) fn end(&self) -> Time {
        self.until.unwrap_or(Time::NEVER)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Throttle {
    pub(crate) count: NonZeroU32,
    #[serde(rename = "per_seconds")]
    pub(crate) per: Seconds,
}

impl std::fmt::Display for Throttle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.count, humantime::format_duration(*self.per))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RouteLimits {
    #[serde(flatten)]
    pub(crate) route: RouteId,
    pub(crate) concurrency: Option<NonZeroU16>,
    pub(crate) throttle: Option<Throttle>,
    #[serde(flatten)]
    pub(crate) origin: Origin,
}

impl RouteLimits {
    /// A topic's name has no colon.
    pub(crate) fn id_of(route: &RouteId) -> String {
        format!("{}:{}", route.route, route.consumer_group)
    }
}

/// An entry in the list of what operators have asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Command {
    /// What it does, in words.
    pub(crate) text: String,
    #[serde(flatten)]
    pub(crate) target: Target,
    #[serde(flatten)]
    pub(crate) origin: Origin,
    /// `None` if whoever gave the command carries it out too.
    pub(crate) order: Option<Order>,
}

/// Asks one run of one process to do something. No other ever does it, so it is done once at most.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) process: ProcessId,
    /// It isn't begun after this time.
    pub(crate) expires: Time,
    #[serde(flatten)]
    pub(crate) action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(crate) enum Action {
    /// Ends a handler's pause.
    Resume,
    Retry {
        waiting: bool,
    },
    /// `from` is where the partition was when the effect of the seek was worked out.
    Seek {
        to: Offset,
        from: Option<Offset>,
    },
    Skip {
        offset: Offset,
    },
    DeadLetter {
        offset: Offset,
    },
    StopReplay {
        replay: Id,
    },
    /// One of a later release.
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Resume => f.write_str("resume"),
            Self::Retry { waiting: false } => f.write_str("retry now"),
            Self::Retry { waiting: true } => f.write_str("retry now, waiting messages too"),
            Self::Seek { to, .. } => write!(f, "seek to offset {to}"),
            Self::Skip { offset } => write!(f, "skip offset {offset}"),
            Self::DeadLetter { offset } => write!(f, "dead-letter offset {offset}"),
            Self::StopReplay { .. } => f.write_str("stop the replay"),
            Self::Unknown => f.write_str("a command of a later release"),
        }
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Code {
    Done,
    /// There was nothing to do.
    Unchanged,
    BadRequest,
    NotOwner,
    OutOfRange,
    Kafka,
    Stopped,
    Timeout,
    Expired,
    FleetUnavailable,
    Busy,
    #[serde(other)]
    Refused,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub(crate) struct Answer {
    pub(crate) code: Code,
    /// What was done, or why not.
    pub(crate) text: String,
    pub(crate) time: Time,
    /// Where a seek began and where it landed.
    pub(crate) moved: Option<Move>,
}

impl Answer {
    pub(crate) fn new(code: Code, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), time: Time::now(), moved: None }
    }

    pub(crate) fn into_result(self) -> Result<Self, Self> {
        if matches!(self.code, Code::Done | Code::Unchanged) { Ok(self) } else { Err(self) }
    }
}

impl From<CommandError> for Answer {
    fn from(error: CommandError) -> Self {
        let code = match error {
            CommandError::NotOwner(_) => Code::NotOwner,
            CommandError::OutOfRange { .. } => Code::OutOfRange,
            CommandError::Refused(_) | CommandError::Superseded(_) | CommandError::ForeignMessage { .. } => {
                Code::Refused
            }
            CommandError::Kafka(_) => Code::Kafka,
            CommandError::Stopped => Code::Stopped,
        };
        Self::new(code, error.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Move {
    pub(crate) from: Offset,
    pub(crate) to: Offset,
}

impl Move {
    /// The messages that a move forward leaves unhandled, at most, if so many remained below `end`.
    pub(crate) fn skips(self, end: Option<Offset>, remaining: Option<u64>) -> u64 {
        let unfinished = end.zip(remaining).map(|(end, remaining)| remaining.saturating_add(self.to.since(end)));
        self.to.since(self.from).min(unfinished.unwrap_or(u64::MAX))
    }

    /// `skips` is what [`skips`](Self::skips) gave.
    pub(crate) fn in_words(self, skips: u64) -> String {
        let Self { from, to } = self;
        let (verb, count) = match to.since(from) {
            _ if to < from => ("repeats", from.since(to)),
            offsets if skips < offsets => ("skips up to", skips),
            offsets => ("skips", offsets),
        };
        format!("from offset {from} to {to}, which {verb} {count} message{}", if count == 1 { "" } else { "s" })
    }
}

/// Says that a process has records among the reports, so that others can erase them once it is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub(crate) time: Time,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Control {
    pub(crate) pauses: BTreeMap<Id, Pause>,
    pub(crate) limits: BTreeMap<String, RouteLimits>,
    pub(crate) commands: BTreeMap<Id, Command>,
    /// By the command's id.
    pub(crate) answers: BTreeMap<Id, Answer>,
    pub(crate) members: BTreeMap<ProcessId, Membership>,
    /// The ids of the last pauses and limits whose tombstones were read, which tells those from ones that are lost.
    pub(crate) erased: VecDeque<String>,
}

impl State for Control {
    fn apply(&mut self, kind: Kind, id: &str, value: Option<&[u8]>) -> Result<(), Unreadable> {
        if value.is_none() && matches!(kind, Kind::Pause | Kind::Limits) {
            self.erased.truncate(MOST_ERASED);
            self.erased.push_front(id.to_owned());
        }
        match kind {
            Kind::Pause => update(&mut self.pauses, id, value),
            Kind::Limits => update(&mut self.limits, id, value),
            Kind::Command => update(&mut self.commands, id, value),
            Kind::Answer => update(&mut self.answers, id, value),
            Kind::Member => update(&mut self.members, id, value),
            Kind::Report | Kind::History => Err(Unreadable::Foreign),
        }
    }
}

impl Control {
    pub(crate) fn pauses_in_force(&self, now: Time) -> impl Iterator<Item = (&Id, &Pause)> {
        self.pauses.iter().filter(move |(_, pause)| pause.end() > now)
    }

    pub(crate) fn steering(&self, consumer_group: &str, now: Time) -> Steering {
        let mut steering = Steering::default();
        for (_, pause) in self.pauses_in_force(now).filter(|(_, pause)| pause.target.consumer_group == consumer_group) {
            let (pauses, end) = (steering.pauses.entry(pause.target.topic.clone()).or_default(), pause.end().into());
            let (pauses, target) = (Arc::make_mut(pauses), &pause.target);
            let latest: &mut SystemTime = match (&target.key, target.partition) {
                (Some(key), _) => pauses.keys.entry(key.to_vec()).or_insert(end),
                (None, Some(partition)) => pauses.partitions.entry(partition).or_insert(end),
                (None, None) => pauses.whole.get_or_insert(end),
            };
            *latest = end.max(*latest);
        }
        for limits in self.limits.values().filter(|limits| limits.route.consumer_group == consumer_group) {
            let throttle = limits.throttle.map(|Throttle { count, per }| Rate { count, per: *per });
            steering.limits.insert(limits.route.route.clone(), Limits { concurrency: limits.concurrency, throttle });
        }
        steering
    }

    /// Tombstones for all that has served its time, which is what bounds the topic.
    pub(crate) fn garbage(&self, now: Time) -> Vec<Change> {
        let pauses = self.pauses.iter().filter(|(_, pause)| pause.end() < now - PAUSE_GRACE);
        let mut garbage = Vec::from_iter(pauses.map(|(id, _)| Change::erase(Kind::Pause, id)));

        let mut commands = Vec::from_iter(self.commands.iter().map(|(id, command)| (command.origin.time, id)));
        commands.sort_unstable_by(|one, other| other.cmp(one));
        for (rank, (time, id)) in commands.into_iter().enumerate() {
            if time < now - if rank < MOST_COMMANDS { COMMAND_LIFETIME } else { GRACE } {
                garbage.extend([Kind::Command, Kind::Answer].map(|kind| Change::erase(kind, id)));
            }
        }
        let orphans = self.answers.iter().filter(|(id, it)| it.time < now - GRACE && !self.commands.contains_key(id));
        garbage.extend(orphans.map(|(id, _)| Change::erase(Kind::Answer, id)));

        for (id, _) in self.members.iter().filter(|(_, it)| it.time < now - HISTORY - MEMBER_RENEWAL - GRACE) {
            garbage.extend([Kind::Report, Kind::History, Kind::Member].map(|kind| Change::erase(kind, id)));
        }
        garbage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAUSE: &str = r#"{"consumer_group":"shop","topic":"orders","partition":null,"key":{"hex":"ff00"},"until":1798700000.5,"time":1798690000.0,"by":"ann","reason":"INC-42"}"#;
    const LIMITS: &str = r#"{"route":"orders","consumer_group":"shop","concurrency":8,"throttle":{"count":5,"per_seconds":0.5},"time":1798690000.0,"by":"ann","reason":null}"#;
    const COMMAND: &str = r#"{"text":"seek to the start","consumer_group":"shop","topic":"orders","partition":3,"key":null,"time":1798690000.0,"by":"ann","reason":null,"order":{"process":"shop-0:9f3a1c07","expires":1798690010.0,"action":"seek","to":0,"from":41}}"#;
    const ANSWER: &str = r#"{"code":"done","text":"it moved","time":1798690000.25,"moved":{"from":43,"to":0}}"#;

    fn control(records: &[(Kind, &str, &str)]) -> Control {
        let mut control = Control::default();
        records.iter().for_each(|(kind, id, json)| control.apply(*kind, id, Some(json.as_bytes())).unwrap());
        control
    }

    fn json(value: Option<&impl Serialize>) -> String {
        serde_json::to_string(value.unwrap()).unwrap()
    }

    #[test]
    fn the_manuals_records_are_read_and_written_byte_for_byte() {
        let records = [
            (Kind::Pause, "a", PAUSE),
            (Kind::Limits, "a", LIMITS),
            (Kind::Command, "a", COMMAND),
            (Kind::Answer, "a", ANSWER),
        ];
        let Control { pauses, limits, commands, answers, .. } = &control(&records);
        let id = Id::from("a");
        let written = [json(pauses.get(&id)), json(limits.get("a")), json(commands.get(&id)), json(answers.get(&id))];
        assert_eq!(written, [PAUSE, LIMITS, COMMAND, ANSWER]);

        let steering = control(&records).steering("shop", Time::default());
        assert_eq!(steering.pauses["orders"].keys[&b"\xff\x00"[..]], SystemTime::from(Time::from(1_798_700_000.5)));
        assert_eq!(steering.limits["orders"].throttle.map(|rate| rate.per), Some(Duration::from_millis(500)));
        assert_eq!(control(&records).steering("audit", Time::default()), Steering::default());
    }

    #[test]
    fn a_later_releases_fields_actions_and_codes_are_read_as_far_as_they_are_known() {
        let command = COMMAND.replace(r#""action":"seek""#, r#""action":"rewind","speed":2"#);
        let (pause, answer) = (PAUSE.replace(r#""by""#, r#""ticket":7,"by""#), ANSWER.replace("done", "vetoed"));
        let read = control(&[(Kind::Command, "a", &command), (Kind::Pause, "a", &pause), (Kind::Answer, "a", &answer)]);
        let id = Id::from("a");
        assert_eq!(read.commands[&id].order.as_ref().unwrap().action, Action::Unknown);
        assert_eq!((json(read.pauses.get(&id)), read.answers[&id].code), (PAUSE.into(), Code::Refused));
    }

    #[test]
    fn only_what_has_served_its_time_is_garbage() {
        let endless = PAUSE.replace("1798700000.5", "null");
        let mut control = control(&[
            (Kind::Pause, "ends", PAUSE),
            (Kind::Pause, "endless", &endless),
            (Kind::Limits, "orders:shop", LIMITS),
            (Kind::Command, "c", COMMAND),
            (Kind::Member, "m", r#"{"time":1798690000}"#),
        ]);
        let erased = |control: &Control, seconds: f64| {
            let garbage = control.garbage((1_798_690_000.0 + seconds).into());
            Vec::from_iter(garbage.into_iter().map(|change| change.key["karafka:fleet:1:".len()..].to_owned()))
        };
        assert_eq!(erased(&control, 3600.0), [""; 0]);
        assert_eq!(erased(&control, 4000.0), ["report:m", "history:m", "member:m"]);
        assert_eq!(erased(&control, 100_000.0), erased(&control, 4000.0), "a clock may be a day ahead");
        assert_eq!(erased(&control, 1e9), ["pause:ends", "command:c", "answer:c", "report:m", "history:m", "member:m"]);

        let later = COMMAND.replace(r#""time":1798690000.0"#, r#""time":1798690001"#);
        (0..MOST_COMMANDS)
            .for_each(|id| control.apply(Kind::Command, &id.to_string(), Some(later.as_bytes())).unwrap());
        assert_eq!(erased(&control, 100.0), ["command:c", "answer:c"]);
    }
}
