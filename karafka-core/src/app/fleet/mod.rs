//! A running app's part in its [fleet](crate::fleet): it applies the stored pauses, carries out its orders, reports, and
//! erases old records.
//!
//! All that runs on a thread of its own. So it takes nothing from the handlers' runtime, and goes on if they block it.

mod orders;
mod rules;
mod setup;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use super::{Handle, RecentError};
use crate::fleet::Fleet;
use crate::fleet::control::{Answer, Control, MEMBER_RENEWAL, Membership};
use crate::fleet::log::{FleetLog, Link, Replica};
use crate::fleet::record::{Change, Kind};
use crate::fleet::replays::Replays;
use crate::fleet::report::{ErrorReport, Process, Report, SAMPLE_INTERVAL, STOPPED};
use crate::fleet::reporter::{Reporter, history_record, name_of, report_record};
use crate::fleet::values::{ProcessId, Time, shortened};
use crate::model::message::{Offset, Topic};
use crate::producer::{Logs, Pending};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Source};
use crate::telemetry::run_error::RunError;
use rules::Rules;

/// How long a stop waits for the report that says so.
const FAREWELL: Duration = Duration::from_secs(1);
/// A rebalance is many events, and one report covers those of this long.
const SETTLE: Duration = Duration::from_millis(50);
/// How often a problem that lasts is reported again.
const REMINDER: Duration = Duration::from_secs(60);
const WRITE_BACK_RETRY: Duration = Duration::from_secs(10);
/// How soon a topic that isn't compacted is looked at again. One that is gets a look with each renewal.
const LAYOUT_RETRY: Duration = Duration::from_secs(10);
const MOST_ERRORS: usize = 20;
const WAITS: &str = "the app joins its groups once it has read the stored pauses";

/// What the member's thread takes with it.
struct Unstarted {
    /// Keeps the log's replicas up to date.
    reading: Pending<()>,
    logs: Arc<dyn Logs>,
}

/// The problems that the log's link doesn't show.
#[derive(Default)]
struct Problems {
    write: Option<String>,
    layout: Option<String>,
}

pub(crate) struct Member {
    pub(crate) id: ProcessId,
    pub(crate) log: FleetLog,
    pub(crate) replays: Replays,
    settings: Fleet,
    started: Time,
    source: Source,
    reporter: Mutex<Reporter>,
    problems: Mutex<Problems>,
    /// The [`Report::applied`], or -1 until the listeners have been told of the pauses.
    applied: AtomicI64,
    /// Asks for a report before its time.
    changed: Arc<Notify>,
    unstarted: Mutex<Option<Unstarted>>,
    /// Set when the app has ended. The thread holds the only receiver.
    ending: watch::Sender<bool>,
    /// Disconnects when the thread has ended.
    ended: Mutex<Option<crossbeam_channel::Receiver<()>>>,
}

impl Member {
    /// Does nothing after the first call.
    pub(crate) fn start(self: &Arc<Self>, app: &Handle) -> Result<(), RunError> {
        let Some(Unstarted { reading, logs }) = self.unstarted.lock().take() else { return Ok(()) };
        let failed = |error| RunError::System(format!("cannot start the fleet's thread: {error}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(failed)?;
        let (member, app, (alive, ended)) = (Arc::clone(self), app.clone(), crossbeam_channel::bounded(0));
        let mut ending = self.ending.subscribe();
        *self.ended.lock() = Some(ended);
        let run = async move {
            let duties = async {
                tokio::join!(member.obey(&app), member.keep_reporting(&app), member.sweep(), member.watch_link(logs))
            };
            tokio::select! {
                () = reading => {}
                _ = duties => {}
                _ = ending.wait_for(|is_ending| *is_ending) => {}
            }
            _ = tokio::time::timeout(FAREWELL, member.say_farewell(&app)).await;
            drop(alive);
            member.log.close();
        };
        std::thread::Builder::new()
            .name("karafka-fleet".into())
            .spawn(move || runtime.block_on(run))
            .map_err(failed)?;
        Ok(())
    }

    /// Blocks until the last report is written, for a second at most.
    pub(super) fn leave(&self, deadline: Instant) {
        self.ending.send_replace(true);
        drop(self.unstarted.lock().take());
        if let Some(ended) = self.ended.lock().take() {
            _ = ended.recv_deadline(deadline.min(Instant::now() + FAREWELL));
        }
    }

    pub(crate) fn report_soon(&self) {
        self.changed.notify_one();
    }

    /// Why the app hasn't joined its groups, if the stored pauses are the reason.
    pub(super) fn reason_to_wait(&self) -> Option<String> {
        let topic = self.log.topic().filter(|_| self.applied.load(SeqCst) < 0)?;
        let cause = self.log.control().borrow().link.problem().map(str::to_owned);
        Some(format!("{WAITS}: {}", cause.unwrap_or_else(|| format!("it is reading {topic}"))))
    }

    /// What is wrong with the fleet's topic. None of it keeps a running app from its work.
    pub(crate) fn problems(&self) -> Vec<String> {
        let link = self.log.topic().and_then(|topic| self.log.control().borrow().problem(topic));
        let Problems { write, layout } = &*self.problems.lock();
        link.or(write.clone()).into_iter().chain(layout.clone()).collect()
    }

    fn report_error(&self, cause: &str, consequence: &str) {
        self.source.report(ErrorEvent::new(ErrorKind::FLEET, cause.to_owned()).with_consequence(consequence));
    }

    /// Passes pauses and limits to the listeners, and begins each order once.
    async fn obey(self: &Arc<Self>, app: &Handle) {
        let mut control = self.log.control();
        let is_known = control.wait_for(|control| matches!(control.link, Link::Up | Link::Absent(_)));
        let patience = self.settings.start_anyway_after.unwrap_or(Duration::MAX);
        if tokio::time::timeout(patience, is_known).await.is_err() {
            let cause = format!("the stored pauses could not be read in {patience:?}");
            self.report_error(&cause, "the app starts without them, as fleet.start_anyway_after says");
        }
        let (mut rules, mut begun, mut writing) = (Rules::default(), BTreeSet::new(), None::<JoinHandle<()>>);
        loop {
            {
                let (control, now) = (control.borrow_and_update(), Time::now());
                let Control { commands, answers, .. } = &control.state;
                let is_new = rules.update(&control, &self.id, now) || self.applied.load(SeqCst) < 0;
                if is_new {
                    app.steer(|group| rules.steering(group, now));
                }
                let lost = rules.lost();
                if !lost.is_empty() && writing.as_ref().is_none_or(JoinHandle::is_finished) {
                    writing = Some(tokio::spawn(Arc::clone(self).write_back(lost)));
                }
                self.applied.store(control.next.get(), SeqCst);
                if is_new {
                    self.report_soon();
                }
                begun.retain(|id| commands.contains_key(id));
                for (id, command) in commands.iter().filter(|(id, _)| !answers.contains_key(id)) {
                    if command.order.as_ref().is_some_and(|order| order.process == self.id) && begun.insert(id.clone())
                    {
                        tokio::spawn(Arc::clone(self).answer(app.clone(), id.clone(), command.clone()));
                    }
                }
            }
            // The log holds the sender.
            _ = control.changed().await;
        }
    }

    async fn write_back(self: Arc<Self>, lost: Vec<Change>) {
        let cause = format!("the fleet's topic was made anew, and lacks {} of its pauses and limits", lost.len());
        match self.log.write(lost).await {
            Ok(_) => self.report_error(&cause, "this process has written them back"),
            Err(error) => {
                self.report_error(&format!("{cause}; {error}"), "this process obeys them, and tries again");
                tokio::time::sleep(WRITE_BACK_RETRY).await;
            }
        }
    }

    /// The process as it is now.
    pub(crate) async fn report(&self, app: &Handle) -> Report {
        // The listeners answer in order, so those that do have taken in what was applied before.
        let applied = Offset::new(self.applied.load(SeqCst).max(0));
        let snapshot = app.snapshot().await;
        let (mut reporter, now) = (self.reporter.lock(), Time::now());
        let process = Process {
            id: self.id.clone(),
            pid: std::process::id(),
            version: self.settings.version.clone(),
            karafka_version: env!("CARGO_PKG_VERSION").into(),
            started: self.started,
            reported: now,
            phase: name_of(snapshot.status.phase),
            live: snapshot.health.live,
            ready: snapshot.health.ready,
            problems: snapshot.health.problems.iter().take(MOST_ERRORS).map(|it| shortened(it, 1000)).collect(),
        };
        Report {
            process,
            interval: self.settings.report_interval.into(),
            applied: if snapshot.status.unresponsive.is_empty() { applied } else { Offset::default() },
            routes: reporter.routes(&snapshot, now),
            errors: app.recent_errors().into_iter().map(error_report).collect(),
            dead_letters: app.recent_dead_letters(),
            replays: self.replays.reports(),
        }
    }

    async fn keep_reporting(&self, app: &Handle) {
        loop {
            let mut report = self.report(app).await;
            report.errors.truncate(MOST_ERRORS);
            let history = self.reporter.lock().sample(report.process.reported);
            let history = history.map(|history| history_record(&self.id, history));
            let written = self.publish([report_record(report)].into_iter().chain(history).collect()).await;
            let problem = written.err().filter(|_| self.log.control().borrow().link == Link::Up).map(|it| it.text);
            let before = std::mem::replace(&mut self.problems.lock().write, problem.clone());
            if let (None, Some(problem)) = (before, problem) {
                self.report_error(&problem, "the app goes on, and the console shows this process as silent");
            }

            let now = Time::now();
            let next_sample = (now.rounded_down(SAMPLE_INTERVAL) + SAMPLE_INTERVAL).since(now);
            let wait = self.settings.report_interval.min(next_sample);
            if tokio::time::timeout(wait, self.changed.notified()).await.is_ok() {
                tokio::time::sleep(SETTLE).await;
            }
        }
    }

    /// Writes among the reports, after the record that lets others erase those.
    async fn publish(&self, changes: Vec<Change>) -> Result<(), Answer> {
        let (mut control, time) = (self.log.control(), Time::now());
        let renewed = control
            .wait_for(|control| control.link != Link::Loading)
            .await
            .map(|control| control.state.members.get(&self.id).map(|membership| membership.time));
        if renewed.ok().flatten().is_none_or(|renewed| time.since(renewed) >= MEMBER_RENEWAL) {
            self.log.write(vec![Change::put(Kind::Member, &self.id, &Membership { time })]).await?;
        }
        self.log.write(changes).await.map(drop)
    }

    async fn say_farewell(&self, app: &Handle) {
        let is_known =
            |control: &Replica<Control>| control.link == Link::Up && control.state.members.contains_key(&self.id);
        if is_known(&self.log.control().borrow()) {
            let mut report = self.report(app).await;
            report.errors.truncate(MOST_ERRORS);
            report.process.phase = STOPPED.into();
            _ = self.log.write(vec![report_record(report)]).await;
        }
    }

    /// Every process does this, at random times, and the first to find garbage spares the others.
    async fn sweep(&self) {
        loop {
            tokio::time::sleep(self.settings.report_interval.mul_f64(6.0 + 12.0 * fastrand::f64())).await;
            let garbage = self.log.control().borrow().state.garbage(Time::now());
            // The reports go first, or nothing would be left to say that they are there. A failure leaves it all for next time.
            let (reports, control): (Vec<_>, Vec<_>) = garbage.into_iter().partition(Change::is_report);
            if self.log.write(reports).await.is_ok() {
                _ = self.log.write(control).await;
            }
        }
    }

    /// Reports the link's problems, and looks now and then whether the topic is compacted.
    async fn watch_link(&self, logs: Arc<dyn Logs>) {
        let Some(topic) = self.log.topic() else { return };
        let (mut control, mut next_look, mut reported) = (self.log.control(), Instant::now(), None);
        loop {
            let (link, problem) = {
                let control = control.borrow_and_update();
                (control.link.clone(), control.problem(topic))
            };
            if let Some(problem) = problem {
                next_look = Instant::now();
                if reported.is_none_or(|at: Instant| at.elapsed() >= REMINDER) {
                    let consequence = match link {
                        Link::Up => "pauses and commands reach the app late",
                        Link::Down(_) if self.applied.load(SeqCst) < 0 => WAITS,
                        _ => "the app goes on with the pauses that it knows, and takes no commands from the fleet",
                    };
                    self.report_error(&problem, consequence);
                    reported = Some(Instant::now());
                }
            } else if link == Link::Up {
                reported.take().into_iter().for_each(|_| self.report_soon());
                if Instant::now() >= next_look {
                    let is_right = self.check_layout(&*logs, topic).await;
                    next_look = Instant::now() + if is_right { MEMBER_RENEWAL } else { LAYOUT_RETRY };
                }
            }
            _ = control.changed().await;
        }
    }

    /// Returns whether nothing is known to be wrong. Without the right to read the topic's configs, nothing is known.
    async fn check_layout(&self, logs: &dyn Logs, topic: &Topic) -> bool {
        if let Ok(Some(layout)) = logs.describe(topic).await {
            let problem = (layout.cleanup_policy.trim() != "compact").then(|| {
                format!("the fleet's topic {topic} must have cleanup.policy=compact; `topics migrate` sets it")
            });
            let before = std::mem::replace(&mut self.problems.lock().layout, problem.clone());
            if let (None, Some(problem)) = (before, problem) {
                self.report_error(&problem, "retention will end its pauses");
            }
        }
        self.problems.lock().layout.is_none()
    }
}

fn error_report(error: RecentError) -> ErrorReport {
    ErrorReport {
        kind: error.kind.to_string(),
        consumer_group: error.consumer_group,
        topic: error.partition.as_ref().map(|partition| partition.topic().clone()),
        partition: error.partition.map(|partition| partition.partition()),
        offset: error.offset,
        error: error.error,
        consequence: error.consequence,
        count: error.count,
        partitions: error.partitions,
        first_seen: error.first_seen.into(),
        last_seen: error.last_seen.into(),
    }
}
