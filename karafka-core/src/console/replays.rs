//! Runs a [replay](crate::replay) inside the process that serves the console, under the same lock as the command line's.

use std::cell::LazyCell;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::commands::{Outcome, Request};
use super::letters::{LetterFilter, dlq_route};
use super::view::ReplayView;
use super::{FleetConsole, Result, RouteName, for_one_request, kafka};
use crate::app::{App, Handle};
use crate::fleet::control::{Action, Answer, Code, Control, Origin, Target};
use crate::fleet::log::{Link, Replica};
use crate::fleet::record::{Change, Kind};
use crate::fleet::replays::ReplayHandle;
use crate::fleet::report::{Presence, ReplayReport, ReplayState};
use crate::fleet::values::{Id, RouteId, Time, shortened};
use crate::kafka::reader::GroupClient;
use crate::model::failure::Failure;
use crate::model::message::{Message, Topic};
use crate::replay::{self, Counts, DlqRoute, Observer, Options, Plan, Progress, ReplayError, Stop, letters};
use crate::telemetry::events::Phase;

const LONGEST_NOTE: usize = 1000;

pub(crate) struct ReplayRequest {
    pub(crate) route: RouteName,
    pub(crate) filter: LetterFilter,
    pub(crate) again: bool,
    pub(crate) requeue: bool,
    pub(crate) despite_pauses: bool,
    pub(crate) rate: Option<NonZeroU32>,
    pub(crate) limit: Option<u64>,
}

impl ReplayRequest {
    fn text(&self) -> String {
        let which = self.limit.map_or("the letters".into(), |limit| format!("up to {}", letters(limit)));
        let flags =
            [(self.again, "again"), (self.requeue, "requeueing failures"), (self.despite_pauses, "despite pauses")];
        let flags = flags.into_iter().filter(|flag| flag.0).map(|flag| format!(", {}", flag.1));
        let conditions = self.filter.in_words().map(|condition| format!(" {condition}"));
        [format!("replay {which}")].into_iter().chain(conditions).chain(flags).collect()
    }
}

/// The stored pause that holds a dead letter's message.
fn pause_of<'a>(mut paused: impl Iterator<Item = &'a Target>, route: &DlqRoute, message: &Message) -> Option<String> {
    let ordering_key = LazyCell::new(|| route.spec.ordering_key(message));
    let holds = |Target { consumer_group, topic, partition, key }: &&Target| {
        consumer_group == route.group.consumer_group()
            && [message.topic(), &route.spec.topic].contains(&topic)
            && partition.is_none_or(|partition| partition == message.partition())
            && key.as_ref().is_none_or(|key| [message.key(), ordering_key.as_deref()].contains(&Some(key)))
    };
    paused.find(holds).map(Target::to_string)
}

/// The fleet's pauses as they change, or none for a replay that disregards them.
pub(crate) struct StoredPauses(Option<watch::Receiver<Replica<Control>>>);

impl StoredPauses {
    pub(crate) fn of(&self, route: &DlqRoute, message: &Message) -> Option<String> {
        let control = self.0.as_ref()?.borrow();
        pause_of(control.state.pauses_in_force(Time::now()).map(|(_, pause)| &pause.target), route, message)
    }

    /// Like [`of`](Self::of), by the pauses that are in force now.
    pub(crate) fn snapshot(&self) -> impl Fn(&DlqRoute, &Message) -> Option<String> + Sync + use<> {
        let mut paused = Vec::new();
        if let Some(control) = &self.0 {
            paused.extend(control.borrow().state.pauses_in_force(Time::now()).map(|(_, pause)| pause.target.clone()));
        }
        move |route, message| pause_of(paused.iter(), route, message)
    }
}

struct Reporting(ReplayHandle);

impl Observer for Reporting {
    fn warn(&mut self, warning: String) {
        self.0.send_modify(|report| report.note = Some(shortened(&warning, LONGEST_NOTE)));
    }

    fn progress(&mut self, _: std::fmt::Arguments<'_>) {}

    fn replayed(&mut self, _: &Topic, counts: &Counts) {
        self.0.send_modify(|it| {
            (it.chosen, it.replayed, it.requeued) = (counts.to_replay, counts.replayed, counts.requeued)
        });
    }
}

struct Replay {
    app: Arc<App>,
    handle: Handle,
    request: ReplayRequest,
    pauses: StoredPauses,
    report: ReplayHandle,
    stop: Stop,
}

impl Replay {
    async fn run(&self, route: DlqRoute) -> Result<()> {
        let client =
            for_one_request(self.app.dead_letter_reader()).for_group(route.progress_group(), Some(route.queue.clone()));
        let client = client.map_err(kafka)?;
        let (departure, mut updates) = (client.departure(), self.report.subscribe());
        let stops = async {
            tokio::select! {
                _ = updates.wait_for(|report| report.state == ReplayState::Stopping) => {}
                () = self.handle.stopping() => {}
            }
            self.stop.request();
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.plan_and_replay(client, route) => outcome,
            never = stops => never,
        };
        // The next replay would otherwise wait for this one's session to end.
        self.unless_stopping(departure).await;
        outcome
    }

    async fn plan_and_replay(&self, client: GroupClient, route: DlqRoute) -> Result<()> {
        let ReplayRequest { filter, again, requeue, rate, limit, .. } = &self.request;
        let mut reader = for_one_request(self.app.dead_letter_reader()).build().map_err(kafka)?;
        let mut observer = Reporting(self.report.clone());
        let pauses = &|route: &_, message: &_| self.pauses.of(route, message);
        let planning = async {
            Progress::lock(&client, &route, &reader).await?;
            let filter = &|message: &_, letter: &_| filter.matches(message, Some(letter));
            let request = replay::Request {
                filter,
                pauses: &self.pauses.snapshot(),
                again: *again,
                limit: limit.unwrap_or(u64::MAX),
            };
            Plan::make(client, route, request, &mut reader, &mut observer).await
        };
        let mut plans = tokio::select! {
            plan = planning => [plan.map_err(failed)?],
            _ = self.stop.requested() => return Ok(()),
        };
        Plan::check_pauses(&plans).map_err(failed)?;
        observer.replayed(&self.request.route.topic, &plans[0].counts);
        self.report.send_modify(|it| {
            it.state = if it.state == ReplayState::Starting { ReplayState::Running } else { it.state }
        });
        self.handle.member().report_soon();
        let options = Options {
            pauses,
            requeue: *requeue,
            pace: rate.map(|rate| (Duration::from_secs(1) / rate.get()).max(Duration::from_nanos(1))),
        };
        let errors = replay::run(&self.app, &mut plans, options, &self.stop, &mut reader, &mut observer).await;
        observer.replayed(&self.request.route.topic, &plans[0].counts);
        errors.into_iter().next().map_or(Ok(()), |error| Err(failed(error)))
    }

    /// Awaits a courtesy, for which a stop of the app has only a moment.
    async fn unless_stopping(&self, courtesy: impl Future<Output = ()>) {
        const MOMENT: Duration = Duration::from_millis(250);
        let out_of_time = async {
            self.handle.stopping().await;
            tokio::time::sleep(MOMENT).await;
        };
        tokio::select! {
            () = courtesy => {}
            () = out_of_time => {}
        }
    }

    /// Puts the outcome into the report, and returns it as the command's answer.
    fn conclude(&self, outcome: Result<()>) -> Answer {
        let ReplayReport { chosen, replayed, requeued, state, .. } = *self.report.borrow();
        let is_cut_short =
            self.stop.is_requested() && (replayed + requeued < chosen || state != ReplayState::Running && chosen == 0);
        let requeued = if requeued > 0 { format!(", and requeued {requeued}") } else { String::new() };
        let summary = format!("replayed {replayed} of {}{requeued}", letters(chosen));
        let (state, answer) = match &outcome {
            Err(error) => (
                ReplayState::Failed,
                Answer::new(error.code, format!("{summary}: {}", shortened(&error.text, LONGEST_NOTE))),
            ),
            Ok(()) if is_cut_short => {
                (ReplayState::Stopped, Answer::new(Code::Done, format!("{summary} before it was stopped")))
            }
            Ok(()) => (ReplayState::Done, Answer::new(Code::Done, summary)),
        };
        self.report.send_modify(|report| {
            report.state = state;
            report.note = outcome.err().map(|error| shortened(&error.text, LONGEST_NOTE)).or(report.note.take());
        });
        self.handle.member().report_soon();
        answer
    }
}

fn failed(error: ReplayError) -> Answer {
    match error {
        ReplayError::Kafka(_) | ReplayError::Read(_) => kafka(error),
        ReplayError::AlreadyRunning { .. } => Answer::new(Code::Busy, error.to_string()),
        ReplayError::Paused(_) | ReplayError::FailedAgain { .. } | ReplayError::Fatal(_) => {
            Answer::new(Code::Refused, error.to_string())
        }
    }
}

fn whole(route: &RouteId) -> Target {
    Target { consumer_group: route.consumer_group.clone(), topic: route.route.clone(), partition: None, key: None }
}

impl FleetConsole {
    /// Like an app, a replay doesn't begin before it knows the pauses.
    pub(crate) async fn pauses_for_replay(&self, despite_pauses: bool) -> Result<StoredPauses> {
        if despite_pauses {
            return Ok(StoredPauses(None));
        }
        let control = self.loaded_control().await;
        let cause = match &*control.borrow() {
            Replica { link: Link::Up | Link::Absent(_), .. } => None,
            Replica { heard, .. } if *heard > Time::default() => None,
            Replica { link, .. } => {
                Some(link.problem().unwrap_or("the fleet's topic has not been read yet").to_owned())
            }
        };
        let why =
            |cause| format!("the stored pauses are not known, since {cause}; try again, or replay despite pauses");
        cause.map_or(Ok(StoredPauses(Some(control))), |cause| Err(Answer::new(Code::FleetUnavailable, why(cause))))
    }

    /// Returns once the replay has begun. A stop of the app stops it, and waits for it.
    pub(crate) async fn replay(self: Arc<Self>, mut asked: ReplayRequest, origin: Origin) -> Result<Outcome> {
        let (app, stopped) = (self.app()?, || Answer::new(Code::Stopped, "the app is stopping"));
        let handle = self.running().filter(|it| it.phase() < Phase::Stopping).ok_or_else(stopped)?.clone();
        let (route, pauses) = (dlq_route(&app, &asked.route)?, self.pauses_for_replay(asked.despite_pauses).await?);
        asked.filter.narrow_to(&asked.route, &route);
        let (id, route_id) = (Id::random(), RouteId::new(&route.spec.topic, route.group.consumer_group()));
        let busy = || {
            Answer::new(
                Code::Busy,
                format!("a replay of {} is running already; stop it, or wait for it", route_id.route),
            )
        };
        let is_running = |it: &ReplayView| !it.replay.state.has_ended() && it.presence == Presence::Reporting;
        if self.view().await.replays.iter().any(|it| it.replay.route == route_id && is_running(it)) {
            return Err(busy());
        }
        let (state, started) = (ReplayState::Starting, Time::now());
        let report = ReplayReport {
            id: id.clone(),
            route: route_id.clone(),
            started,
            state,
            chosen: 0,
            replayed: 0,
            requeued: 0,
            note: None,
        };
        let report = handle.member().replays.add(report).ok_or_else(busy)?;
        let request = Request { target: whole(&route_id), route: route_id.clone(), text: asked.text(), origin };
        request.log();
        // A replay needs nothing of the fleet's topic, so it goes on unrecorded if that is away.
        _ = self.log.write(vec![Change::put(Kind::Command, &id, &request.command(None))]).await;
        handle.member().report_soon();

        let replay = Replay {
            stop: Stop::new(app.shutdown_timeout()),
            app,
            handle: handle.clone(),
            request: asked,
            pauses,
            report,
        };
        let (detail, replay_id) = (format!("the replay has begun in {}", handle.member().id), id.clone());
        handle.spawn("replay".into(), async move {
            let answer = replay.conclude(replay.run(route).await);
            replay.unless_stopping(self.record_answer(&replay_id, &answer)).await;
            Ok::<_, Failure>(())
        });
        request.outcome(id, Answer::new(Code::Done, detail))
    }

    pub(crate) async fn stop_replay(&self, replay: Id, origin: Origin) -> Result<Outcome> {
        let view = self.view().await;
        let unknown = || Answer::new(Code::NotOwner, "no process reports that replay");
        let found = view.replays.iter().find(|it| it.replay.id == replay).ok_or_else(unknown)?;
        let (route, action) = (found.replay.route.clone(), Action::StopReplay { replay });
        let request = Request { target: whole(&route), route, text: action.to_string(), origin };
        let (id, answer) = self.send_order(&request, &found.process, action).await?;
        request.outcome(id, answer)
    }
}
