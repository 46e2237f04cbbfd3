//! The whole fleet at one moment, put together from its processes' reports. It does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::history::{self, Point};
use super::id_of;
use super::partitions::{MOST_PARTITIONS, NO_OWNER, PartitionView, Trouble, partitions_of};
use crate::admin::PartitionLag;
use crate::fleet::control::{Answer, Command, Control, Pause, RouteLimits};
use crate::fleet::log::{Link, Replica};
use crate::fleet::report::{
    DeadLetterReport, ErrorReport, HISTORY, History, OutageReport, Presence, Process, ReplayReport, Report, Reports,
    RouteReport,
};
use crate::fleet::values::{Id, ProcessId, RouteId, Seconds, Time};
use crate::model::message::Topic;
use crate::model::subscription::SubscriptionGroup;
use crate::routing::RouteSpec;

/// How long a process stays listed after its last report.
const SILENT_LISTED_FOR: Duration = Duration::from_secs(10 * 60);
const STOPPED_LISTED_FOR: Duration = Duration::from_secs(60);
/// A partition whose first unfinished message is younger than this has caught up.
const CAUGHT_UP: Duration = Duration::from_secs(5);
const MOST_ERRORS: usize = 100;
const MOST_DEAD_LETTERS: usize = 10;
const MOST_COMMANDS: usize = 100;

pub(super) struct Sources {
    pub(super) now: Time,
    pub(super) topic: Option<Topic>,
    pub(super) control: Replica<Control>,
    pub(super) reports: Replica<Reports>,
    /// This process's, which is newer than the topic's.
    pub(super) own: Option<Arc<Report>>,
    /// What this process has found wrong with the topic.
    pub(super) problems: Option<Vec<String>>,
    /// This app's, which are listed even if no process reports them.
    pub(super) routes: Vec<RouteReport>,
    pub(super) lags: BTreeMap<RouteId, Arc<[PartitionLag]>>,
}

pub(super) fn unreported((group, route): (&SubscriptionGroup, &RouteSpec)) -> RouteReport {
    RouteReport {
        id: id_of((group, route)),
        dead_letter_queue: route.give_up().and_then(|rule| rule.topic.clone()),
        concurrency: route.strategy().and_then(|strategy| strategy.concurrency()),
        manually_assigned: route.kind.fixed().is_some(),
        rate: 0.0,
        drain: None,
        outage: None,
        topics: BTreeMap::new(),
    }
}

/// A route as one process has reported it.
pub(super) struct Account<'a> {
    pub(super) process: &'a Process,
    pub(super) presence: Presence,
    pub(super) route: &'a RouteReport,
}

#[derive(Debug, Serialize)]
pub(crate) struct ProcessView {
    #[serde(flatten)]
    pub(crate) process: Process,
    pub(crate) presence: Presence,
    pub(crate) partitions: usize,
    pub(crate) rate: f64,
    pub(crate) remaining: u64,
    /// False for one that only serves the console.
    pub(crate) consumes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "state", content = "seconds", rename_all = "snake_case")]
pub(crate) enum CatchUp {
    CaughtUp,
    /// The time that its slowest process needs.
    CatchingUp(Seconds),
    /// It is too early to say.
    Unknown,
    /// Some process's backlog isn't shrinking.
    NotCatchingUp,
    /// A partition with a backlog is paused, stuck or without an owner.
    HeldUp,
}

impl std::fmt::Display for CatchUp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::CaughtUp => f.write_str("caught up"),
            Self::CatchingUp(time) => {
                write!(f, "in {}", humantime::format_duration(Duration::from_secs(time.as_secs().max(1))))
            }
            Self::Unknown => f.write_str("not known yet"),
            Self::NotCatchingUp => f.write_str("not catching up"),
            Self::HeldUp => f.write_str("held up"),
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct RouteView {
    #[serde(flatten)]
    pub(crate) id: RouteId,
    pub(crate) topics: Vec<Topic>,
    pub(crate) processes: usize,
    pub(crate) partitions: usize,
    pub(crate) rate: f64,
    pub(crate) remaining: u64,
    pub(crate) waiting: u64,
    pub(crate) deferred: u64,
    pub(crate) catch_up: CatchUp,
    /// That of the process where it began first.
    pub(crate) outage: Option<OutageReport>,
    pub(crate) processes_in_outage: usize,
    pub(crate) dead_letter_queue: Option<Topic>,
    pub(crate) concurrency: Option<usize>,
    pub(crate) limits: Option<RouteLimits>,
}

fn catch_up(accounts: &[&Account<'_>], partitions: &[PartitionView]) -> CatchUp {
    let is_behind = |it: &&PartitionView| {
        let is_recent = it.report.lag_time.is_some_and(|age| *age < CAUGHT_UP) && !it.is_held_up();
        let left = if it.trouble == Trouble::Paused { it.report.remaining } else { it.report.backlog() };
        left != Some(0) && !is_recent
    };
    let mut backlogs = BTreeMap::<_, u64>::new();
    let mut worst = if partitions.is_empty() { CatchUp::Unknown } else { CatchUp::CaughtUp };
    for partition in partitions.iter().filter(is_behind) {
        match (partition.report.backlog(), partition.owners.first()) {
            _ if partition.is_held_up() => return CatchUp::HeldUp,
            (Some(backlog), Some(owner)) => {
                backlogs.entry(owner).and_modify(|sum| *sum = sum.saturating_add(backlog)).or_insert(backlog)
            }
            _ => {
                worst = CatchUp::Unknown;
                continue;
            }
        };
    }
    let of_process = |account: &&Account<'_>| {
        let backlog = *backlogs.get(&account.process.id)? as f64;
        Some(match account.route.drain {
            None => CatchUp::Unknown,
            Some(drain) if drain > 0.0 => CatchUp::CatchingUp((backlog / drain).into()),
            Some(_) => CatchUp::NotCatchingUp,
        })
    };
    accounts.iter().filter_map(of_process).fold(worst, CatchUp::max)
}

/// The figures come from other processes, and may be anything.
fn total(figures: impl Iterator<Item = u64>) -> u64 {
    figures.fold(0, u64::saturating_add)
}

impl RouteView {
    fn new(route: &RouteReport, accounts: &[Account<'_>], partitions: &[PartitionView], control: &Control) -> Self {
        let live = Vec::from_iter(accounts.iter().filter(|account| account.presence == Presence::Reporting));
        let outages = live.iter().filter_map(|account| account.route.outage.as_ref());
        let mut topics = Vec::from_iter(partitions.iter().map(|partition| partition.topic.clone()));
        topics.dedup();
        Self {
            id: route.id.clone(),
            topics,
            processes: live.len(),
            partitions: partitions.len(),
            rate: live.iter().fold(0.0, |sum, account| sum + account.route.rate),
            remaining: total(partitions.iter().filter_map(|it| it.report.remaining)),
            waiting: total(partitions.iter().map(|it| it.report.waiting)),
            deferred: total(partitions.iter().map(|it| it.report.deferred)),
            catch_up: catch_up(&live, partitions),
            processes_in_outage: outages.clone().count(),
            outage: outages.min_by_key(|outage| outage.since).cloned(),
            dead_letter_queue: route.dead_letter_queue.clone(),
            concurrency: route.concurrency,
            limits: control.limits.get(&RouteLimits::id_of(&route.id)).cloned(),
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct PauseView {
    pub(crate) id: Id,
    #[serde(flatten)]
    pub(crate) pause: Pause,
}

#[derive(Debug, Serialize)]
pub(crate) struct CommandView {
    pub(crate) id: Id,
    #[serde(flatten)]
    pub(crate) command: Command,
    pub(crate) answer: Option<Answer>,
}

#[derive(Debug, Serialize)]
pub(crate) struct ReplayView {
    #[serde(flatten)]
    pub(crate) replay: ReplayReport,
    pub(crate) process: ProcessId,
    pub(crate) presence: Presence,
}

#[derive(Debug, Serialize)]
pub(crate) struct View {
    pub(crate) time: Time,
    /// `None` for a process on its own.
    pub(crate) topic: Option<Topic>,
    /// Whether the topic has been read up to its end.
    pub(crate) is_complete: bool,
    pub(crate) problems: Vec<String>,
    pub(crate) served_by: Option<ProcessId>,
    /// Those in trouble first.
    pub(crate) processes: Vec<ProcessView>,
    pub(crate) routes: Vec<RouteView>,
    /// By route, topic and number. There may be too many to send.
    #[serde(skip)]
    pub(crate) partitions: Vec<PartitionView>,
    /// These four are newest first.
    pub(crate) pauses: Vec<PauseView>,
    pub(crate) commands: Vec<CommandView>,
    pub(crate) replays: Vec<ReplayView>,
    pub(crate) recent_errors: Vec<ErrorReport>,
    pub(crate) recent_dead_letters: Vec<DeadLetterReport>,
    #[serde(skip)]
    histories: Vec<Arc<History>>,
}

impl View {
    pub(super) fn new(sources: &Sources) -> Self {
        let (now, control) = (sources.now, &sources.control.state);
        // While the reports can't be read, nobody can be said to have gone silent.
        let is_current = sources.reports.link == Link::Up && sources.reports.behind.is_none();
        let heard = if is_current { now } else { sources.reports.heard };
        let mut latest = sources.reports.state.latest.clone();
        latest.extend(sources.own.iter().map(|own| (own.process.id.clone(), Arc::clone(own))));
        let mut reports = Vec::from_iter(latest.values().map(|report| (&**report, report.presence(heard))));
        reports.retain(|(report, _)| heard.since(report.process.reported) < HISTORY);
        reports.sort_by_key(|(report, _)| report.process.reported);

        let mut accounts =
            BTreeMap::<_, (_, Vec<_>)>::from_iter(sources.routes.iter().map(|it| (&it.id, (it, Vec::new()))));
        for (report, presence) in &reports {
            for route in &report.routes {
                let (newest, accounts) = accounts.entry(&route.id).or_insert((route, Vec::new()));
                *newest = route;
                accounts.push(Account { process: &report.process, presence: *presence, route });
            }
        }
        let (mut routes, mut partitions) = (Vec::new(), Vec::new());
        for (id, (route, accounts)) in &accounts {
            let lags = sources.lags.get(id).map_or(&[][..], |lags| lags);
            let expects_owners =
                sources.topic.is_some() && sources.reports.heard > Time::default() && !route.manually_assigned;
            let room = MOST_PARTITIONS.saturating_sub(partitions.len());
            let own = partitions_of(route, accounts, expects_owners.then_some(lags), room, control, now);
            routes.push(RouteView::new(route, accounts, &own, control));
            partitions.extend(own);
        }

        let is_own = |report: &Report| sources.own.as_ref().is_some_and(|own| own.process.id == report.process.id);
        let listed_for = |presence| if presence == Presence::Stopped { STOPPED_LISTED_FOR } else { SILENT_LISTED_FOR };
        let listed = reports
            .iter()
            .filter(|(it, presence)| is_own(it) || heard.since(it.process.reported) < listed_for(*presence));
        let mut processes = Vec::from_iter(listed.map(|(report, presence)| process_view(report, *presence)));
        processes.sort_by_cached_key(|it| (it.presence, it.process.live, it.process.ready, it.process.id.clone()));

        let pauses = control.pauses_in_force(now).map(|(id, pause)| PauseView { id: id.clone(), pause: pause.clone() });
        let commands = control.commands.iter().map(|(id, command)| CommandView {
            id: id.clone(),
            command: command.clone(),
            answer: control.answers.get(id).cloned(),
        });
        let replays = reports.iter().flat_map(|(report, presence)| {
            let view = |replay: &ReplayReport| ReplayView {
                replay: replay.clone(),
                process: report.process.id.clone(),
                presence: *presence,
            };
            report.replays.iter().map(view)
        });
        let dead_letters = reports.iter().flat_map(|(report, _)| &report.dead_letters);
        Self {
            time: now,
            topic: sources.topic.clone(),
            is_complete: sources.control.link == Link::Up && sources.reports.link == Link::Up,
            problems: problems(sources),
            served_by: sources.own.as_ref().map(|own| own.process.id.clone()),
            processes,
            routes,
            partitions,
            pauses: newest(pauses, usize::MAX, |it| it.pause.origin.time),
            commands: newest(commands, MOST_COMMANDS, |it| it.command.origin.time),
            replays: newest(replays, MOST_COMMANDS, |it| it.replay.started),
            recent_errors: fold_errors(reports.iter().flat_map(|(report, _)| &report.errors)),
            recent_dead_letters: newest(dead_letters, MOST_DEAD_LETTERS, |it| it.time).into_iter().cloned().collect(),
            histories: sources.reports.state.histories.values().cloned().collect(),
        }
    }

    pub(super) fn routes_that_lack_owners(&self) -> Vec<RouteId> {
        let unowned = self.partitions.iter().filter(|it| it.report.state == NO_OWNER).map(|it| &it.route);
        let unreported = self.routes.iter().filter(|route| route.partitions == 0).map(|route| &route.id);
        let mut routes = Vec::from_iter(unowned.chain(unreported));
        routes.dedup();
        routes.into_iter().cloned().collect()
    }

    /// The last hour of some routes together.
    pub(crate) fn history(&self, is_wanted: impl Fn(&RouteId) -> bool) -> Vec<Point> {
        let routes = self.histories.iter().flat_map(|history| &history.routes);
        history::points(routes.filter(|route| is_wanted(&route.id)), self.time)
    }
}

fn newest<T>(items: impl Iterator<Item = T>, most: usize, time: impl Fn(&T) -> Time) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| Reverse(time(item)));
    items.truncate(most);
    items
}

fn process_view(report: &Report, presence: Presence) -> ProcessView {
    let partitions = report.routes.iter().flat_map(|route| route.topics.values()).flat_map(|topic| &topic.partitions);
    ProcessView {
        process: report.process.clone(),
        presence,
        partitions: partitions.clone().count(),
        rate: report.routes.iter().fold(0.0, |sum, route| sum + route.rate),
        remaining: total(partitions.filter_map(|partition| partition.remaining)),
        consumes: !report.routes.is_empty(),
    }
}

fn problems(Sources { topic, control, reports, problems, .. }: &Sources) -> Vec<String> {
    let Some(topic) = topic else { return Vec::new() };
    let mut all = problems.clone().unwrap_or_else(|| control.problem(topic).into_iter().collect());
    all.extend(reports.problem(topic).filter(|_| control.link.problem().is_none()));
    if all.is_empty() && [&control.link, &reports.link].contains(&&Link::Loading) {
        all.push(format!("the fleet's topic {topic} has not been read yet"));
    }
    all.extend([&control.passed, &reports.passed].into_iter().flat_map(|passed| passed.problems(topic)));
    all.dedup();
    all
}

/// The same error in several processes is one.
fn fold_errors<'a>(errors: impl Iterator<Item = &'a ErrorReport>) -> Vec<ErrorReport> {
    let mut folded = BTreeMap::<_, (&ErrorReport, u64, usize, Time)>::new();
    for error in errors {
        let key = (&error.kind, &error.consumer_group, &error.topic, &error.error);
        let (last, count, partitions, first_seen) = folded.entry(key).or_insert((error, 0, 0, error.first_seen));
        *last = if error.last_seen > last.last_seen { error } else { last };
        (*count, *partitions) = (count.saturating_add(error.count), partitions.saturating_add(error.partitions));
        *first_seen = error.first_seen.min(*first_seen);
    }
    let rows = newest(folded.into_values(), MOST_ERRORS, |row| row.0.last_seen).into_iter();
    rows.map(|(last, count, partitions, first_seen)| ErrorReport { count, partitions, first_seen, ..last.clone() })
        .collect()
}
