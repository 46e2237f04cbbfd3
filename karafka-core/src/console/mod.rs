//! What an operator can see and do, whether through the page, HTTP or the command line. Nothing here knows which.
//!
//! A process without a fleet topic is a fleet of one, so all of it works there too.

pub(crate) mod commands;
pub(crate) mod history;
pub(crate) mod input;
mod lags;
pub(crate) mod letters;
pub(crate) mod messages;
pub(crate) mod partitions;
mod replays;
pub(crate) mod scan;
pub(crate) mod search;
pub(crate) mod seek;
pub(crate) mod skips;
pub(crate) mod view;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use replays::ReplayRequest;
use tokio::sync::watch;

use crate::app::{App, Handle};
use crate::fleet::control::{Answer, Code, Control};
use crate::fleet::log::{FleetLog, Link, Replica};
use crate::fleet::values::{RouteId, Time};
use crate::kafka::reader::ReaderBuilder;
use crate::model::message::Topic;
use crate::model::subscription::SubscriptionGroup;
use crate::routing::RouteSpec;
use lags::Lags;
use view::{Sources, View};

/// How long a page waits for the reports or the brokers, before it gets what is known so far.
const PAGE_PATIENCE: Duration = Duration::from_secs(2);

/// An error says what went wrong in the form in which a command is answered.
pub(crate) type Result<T> = std::result::Result<T, Answer>;

enum Host {
    Running(Handle),
    /// A command that runs once. It reads the fleet's topic for as long as it has the set of tasks.
    #[cfg(feature = "cli")]
    CommandLine {
        app: Arc<App>,
        _reading: tokio::task::JoinSet<()>,
    },
}

pub(crate) struct FleetConsole {
    host: Host,
    log: FleetLog,
    lags: Lags,
    patience: Duration,
}

impl FleetConsole {
    pub(crate) fn of(handle: Handle) -> Self {
        if let Err(error) = handle.member().start(&handle) {
            tracing::error!(target: "karafka", "the console takes no commands: {error}");
        }
        Self {
            log: handle.member().log.clone(),
            host: Host::Running(handle),
            lags: Lags::default(),
            patience: PAGE_PATIENCE,
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn of_command_line(app: Arc<App>, patience: Duration) -> Self {
        let (log, reading) = app.fleet_log();
        let host = Host::CommandLine { app, _reading: tokio::task::JoinSet::from_iter([reading]) };
        Self { host, log, lags: Lags::default(), patience }
    }

    /// This process, if it is one of the fleet.
    fn running(&self) -> Option<&Handle> {
        match &self.host {
            Host::Running(handle) => Some(handle),
            #[cfg(feature = "cli")]
            Host::CommandLine { .. } => None,
        }
    }

    fn app(&self) -> Result<Arc<App>> {
        match &self.host {
            Host::Running(handle) => handle.app().ok_or_else(|| Answer::new(Code::Stopped, "the app has stopped")),
            #[cfg(feature = "cli")]
            Host::CommandLine { app, .. } => Ok(Arc::clone(app)),
        }
    }

    /// Waits a while for the first read.
    async fn loaded_control(&self) -> watch::Receiver<Replica<Control>> {
        let mut control = self.log.control();
        _ = tokio::time::timeout(self.patience, control.wait_for(|control| control.link != Link::Loading))
            .await
            .is_ok();
        control
    }

    pub(crate) async fn view(&self) -> View {
        let (mut control, mut reports) = (self.log.control(), self.log.reports());
        let loaded = async {
            _ = control.wait_for(|control| control.link != Link::Loading).await.is_ok();
            _ = reports.wait_for(|reports| reports.link != Link::Loading).await.is_ok();
        };
        _ = tokio::time::timeout(self.patience, loaded).await;
        let own = match self.running() {
            Some(handle) => Some(Arc::new(handle.member().report(handle).await)),
            None => None,
        };
        let (app, problems) = (self.app().ok(), self.running().map(|handle| handle.member().problems()));
        let (control, reports, topic) = (control.borrow().clone(), reports.borrow().clone(), self.log.topic().cloned());
        let routes = Vec::from_iter(app.iter().flat_map(|app| app.routes().map(view::unreported)));
        let mut sources =
            Sources { now: Time::now(), topic, control, reports, own, routes, problems, lags: Default::default() };
        let view = View::new(&sources);
        let Some(app) = app.filter(|_| sources.topic.is_some() && view.is_complete) else { return view };
        sources.lags = self.lags.of(&app, view.routes_that_lack_owners(), self.patience).await;
        if sources.lags.is_empty() { view } else { View::new(&sources) }
    }
}

#[cfg(feature = "cli")]
impl Drop for FleetConsole {
    fn drop(&mut self) {
        if self.running().is_none() {
            self.log.close();
        }
    }
}

/// Names a route as an operator does: by a topic that it takes or by its name, and by its group if that is needed.
#[derive(Clone, Debug)]
pub(crate) struct RouteName {
    pub(crate) topic: Topic,
    pub(crate) consumer_group: Option<String>,
}

impl RouteName {
    /// The only one of the routes that take the topic which is in the group.
    fn pick<T>(&self, takers: impl Iterator<Item = T>, group_of: impl Fn(&T) -> &str) -> Result<Option<T>> {
        let mut found =
            Vec::from_iter(takers.filter(|it| self.consumer_group.as_ref().is_none_or(|name| group_of(it) == name)));
        if found.len() > 1 {
            let groups = Vec::from_iter(found.iter().map(group_of));
            return Err(Answer::new(
                Code::Refused,
                format!("{} is consumed in the groups {groups:?}: name one", self.topic),
            ));
        }
        Ok(found.pop())
    }

    /// The route as this process has it, with its handler and its settings.
    fn in_app<'a>(&self, app: &'a App) -> Result<(&'a SubscriptionGroup, &'a RouteSpec)> {
        let takers = app.routes().filter(|(_, route)| route.topic == self.topic || route.takes_topic(&self.topic));
        let why = || format!("this process has no route for {self}; ask one that has, or use the command line");
        self.pick(takers, |(group, _)| group.consumer_group())?.ok_or_else(|| Answer::new(Code::NotOwner, why()))
    }
}

impl std::fmt::Display for RouteName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.topic)?;
        self.consumer_group.iter().try_for_each(|group| write!(f, " in group {group:?}"))
    }
}

fn id_of((group, route): (&SubscriptionGroup, &RouteSpec)) -> RouteId {
    RouteId::new(&route.topic, group.consumer_group())
}

/// A reader for one operator's request. Each of its reads waits for the last fetch of the one before.
pub(crate) fn for_one_request(reader: ReaderBuilder) -> ReaderBuilder {
    reader.memory_budget(16 << 20).kafka("fetch.wait.max.ms", 10)
}

fn kafka(error: impl ToString) -> Answer {
    Answer::new(Code::Kafka, error.to_string())
}

fn bad_request(why: impl Into<String>) -> Answer {
    Answer::new(Code::BadRequest, why)
}
