//! An operator's commands. Each is recorded in the fleet's topic, with its answer.
//!
//! A pause or a limit is stored state, which the console writes itself. The rest are orders to a partition's owner.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::partitions::PartitionView;
use super::view::View;
use super::{FleetConsole, Result, RouteName, bad_request};
use crate::fleet::control::{Action, Answer, Code, Command, Order, Origin, Pause, RouteLimits, Target, Throttle};
use crate::fleet::log::{Link, Replica};
use crate::fleet::record::{Change, Kind};
use crate::fleet::report::{Presence, Reports};
use crate::fleet::values::{Bytes, Id, ProcessId, RouteId, Time};
use crate::model::message::{Offset, Partition};
use crate::telemetry::events::one_line;

/// An owner begins an order within this long, or not at all.
const ORDER_LIFETIME: Duration = Duration::from_secs(10);
/// That, and the 10 s that a skip waits for a running handler.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the processes get to say that a pause or a limit is in force.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
/// After an owner has said that it no longer is one, the time for the reports to name the next.
const REBALANCE: Duration = Duration::from_secs(1);
/// Every process reads all pauses before it starts.
const MOST_PAUSES: usize = 1000;
const LONGEST_KEY: usize = 1024;
const LONGEST_REMARK: usize = 500;

impl Origin {
    pub(crate) fn new(by: &str, reason: Option<&str>) -> Result<Self> {
        if [Some(by), reason].into_iter().flatten().any(|text| text.chars().count() > LONGEST_REMARK) {
            return Err(bad_request(format!("a name or a reason has {LONGEST_REMARK} characters at most")));
        }
        Ok(Self { time: Time::now(), by: by.to_owned(), reason: reason.map(str::to_owned) })
    }
}

/// What an operator has named. At most one of `partition` and `key` is set.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    pub(crate) route: RouteName,
    pub(crate) partition: Option<Partition>,
    pub(crate) key: Option<Bytes>,
}

/// A command whose target is known to exist, with what it does in words.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) route: RouteId,
    pub(crate) target: Target,
    pub(crate) text: String,
    pub(crate) origin: Origin,
}

#[derive(Debug, Serialize)]
pub(crate) struct Outcome {
    pub(crate) id: Id,
    #[serde(flatten)]
    pub(crate) target: Target,
    /// What was asked for.
    pub(crate) done: String,
    /// False if there was nothing to do.
    pub(crate) changed: bool,
    /// What came of it.
    pub(crate) detail: String,
    /// Where a seek began and where it landed.
    pub(crate) from: Option<Offset>,
    pub(crate) to: Option<Offset>,
    /// The processes that haven't said that a pause or a limit is in force.
    pub(crate) unconfirmed: Vec<ProcessId>,
}

impl Request {
    /// Limits are a route's, whichever of its topics was named.
    pub(crate) fn for_whole_route(mut self) -> Self {
        self.target.topic = self.route.route.clone();
        self
    }

    pub(super) fn command(&self, order: Option<Order>) -> Command {
        Command { text: self.text.clone(), target: self.target.clone(), origin: self.origin.clone(), order }
    }

    pub(super) fn outcome(self, id: Id, answer: Answer) -> Result<Outcome> {
        let Answer { code, text, moved, .. } = answer.into_result()?;
        let (from, to) = moved.map(|moved| (moved.from, moved.to)).unzip();
        let (target, done, changed) = (self.target, self.text, code == Code::Done);
        Ok(Outcome { id, target, done, changed, detail: text, from, to, unconfirmed: Vec::new() })
    }

    pub(super) fn log(&self) {
        let line = format!("{} for {}, asked by {}", self.text, self.target, self.origin.by);
        tracing::info!(target: "karafka", "an operator's command: {}", one_line(&line));
    }
}

pub(crate) fn pause_text(length: Option<Duration>) -> String {
    length.map_or("pause".into(), |length| format!("pause for {}", humantime::format_duration(length)))
}

/// A limit that is `None` stays as it is, and one that is `Some(None)` goes back to the route's own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewLimits {
    pub(crate) concurrency: Option<Option<NonZeroU16>>,
    pub(crate) throttle: Option<Option<Throttle>>,
}

impl NewLimits {
    pub(crate) fn text(self) -> Result<String> {
        fn part(name: &str, limit: Option<Option<impl ToString>>) -> Option<String> {
            Some(format!("{name} to {}", limit?.map_or("the route's own".into(), |limit| limit.to_string())))
        }
        let parts = Vec::from_iter(
            [part("concurrency", self.concurrency), part("throttle", self.throttle)].into_iter().flatten(),
        );
        if parts.is_empty() {
            Err(bad_request("give a concurrency, a throttle or both"))
        } else {
            Ok(format!("set {}", parts.join(" and ")))
        }
    }
}

impl FleetConsole {
    /// Finds what the operator means, among this app's routes and those that any process reports.
    pub(crate) async fn request(&self, subject: Subject, text: String, origin: Origin) -> Result<Request> {
        let (app, view, Subject { route: name, partition, key }) = (self.app()?, self.view().await, subject);
        if key.as_ref().is_some_and(|key| !(1..=LONGEST_KEY).contains(&key.len())) {
            return Err(bad_request(format!("a key to pause has from 1 to {LONGEST_KEY} bytes")));
        }
        let takes =
            |id: &RouteId| app.routes().any(|route| super::id_of(route) == *id && route.1.takes_topic(&name.topic));
        let takers = view
            .routes
            .iter()
            .filter(|it| it.id.route == name.topic || it.topics.contains(&name.topic) || takes(&it.id));
        let route = name.pick(takers, |route| &route.id.consumer_group)?.map(|route| route.id.clone());
        let consumer_group = route.as_ref().map(|route| route.consumer_group.clone()).unwrap_or_default();
        let target = Target { consumer_group, topic: name.topic.clone(), partition, key };
        // Until the reports have been read, and before a topic exists, a partition is taken on trust.
        let is_listed =
            view.topic.is_none() || (view.is_complete && view.partitions.iter().any(|it| it.topic == name.topic));
        let is_lacking = partition.is_some() && is_listed && !view.partitions.iter().any(|it| it.is(&target));
        let is_lacking = is_lacking && !self.is_alone_and_stalled().await;
        match route {
            Some(route) if !is_lacking => Ok(Request { route, target, text, origin }),
            _ if view.topic.is_none() => Err(not_owner(&view, &target)),
            Some(_) => Err(Answer::new(Code::NotOwner, format!("there is no partition {target}"))),
            None => Err(Answer::new(Code::NotOwner, format!("no process of the fleet has a route for {name}"))),
        }
    }

    /// A listener that doesn't answer lists no partitions, whichever it has.
    async fn is_alone_and_stalled(&self) -> bool {
        match self.running().filter(|_| self.log.topic().is_none()) {
            Some(handle) => !handle.status().await.unresponsive.is_empty(),
            None => false,
        }
    }

    /// Records a command that ends here without a change.
    pub(super) async fn conclude(&self, request: Request, answer: Answer) -> Result<Outcome> {
        let id = Id::random();
        if self.require_control().is_ok() {
            let command = Change::put(Kind::Command, &id, &request.command(None));
            _ = self.log.write(vec![command, Change::put(Kind::Answer, &id, &answer)]).await;
        }
        request.outcome(id, answer)
    }

    /// The pauses in force that have just this target, and those of the same route that have another.
    fn pauses(&self, Request { route, target, .. }: &Request) -> (Vec<Change>, Vec<Target>) {
        let control = self.log.control();
        let (control, mut same, mut others) = (control.borrow(), Vec::new(), Vec::new());
        for (id, Pause { target: other, .. }) in control.state.pauses_in_force(Time::now()) {
            if other == target {
                same.push(Change::erase(Kind::Pause, id));
            } else if other.consumer_group == route.consumer_group
                && [&route.route, &target.topic].contains(&&other.topic)
            {
                others.push(other.clone());
            }
        }
        (same, others)
    }

    /// It takes the place of an earlier pause of the same target.
    pub(crate) async fn pause(&self, request: Request, length: Option<Duration>) -> Result<Outcome> {
        let (id, control) = (Id::random(), self.log.control());
        let (earlier, others) = {
            let (control, is_same) = (control.borrow(), |pause: &Pause| pause.target == request.target);
            let same = control.state.pauses.iter().filter(|(_, pause)| is_same(pause));
            let others = control.state.pauses_in_force(Time::now()).filter(|(_, pause)| !is_same(pause));
            (Vec::from_iter(same.map(|(id, _)| Change::erase(Kind::Pause, id))), others.count())
        };
        if others >= MOST_PAUSES {
            let why = format!("the fleet has {MOST_PAUSES} pauses, which is the most; resume some");
            return self.conclude(request, Answer::new(Code::Refused, why)).await;
        }
        let until = length.map(|length| Time::now() + length).filter(|until| *until < Time::NEVER);
        let pause = Pause { target: request.target.clone(), until, origin: request.origin.clone() };
        let end = until.map_or("it is resumed".into(), |until| until.to_string());
        let detail = format!("{} is paused until {end}", request.target);
        self.store(
            request,
            id.clone(),
            [Change::put(Kind::Pause, &id, &pause)].into_iter().chain(earlier).collect(),
            detail,
        )
        .await
    }

    /// Ends the stored pause of just this target. For a partition, it ends a handler's pause too.
    pub(crate) async fn resume(&self, request: Request) -> Result<Outcome> {
        let ((stored, others), target) = (self.pauses(&request), &request.target);
        let is_whole = |other: &&Target| other.partition.is_none() && other.key.is_none();
        let rest = match &others[..] {
            [] => String::new(),
            [only] => format!("; {only} stays paused"),
            [first, more @ ..] => format!("; {first} and {} more stay paused", more.len()),
        };
        if !stored.is_empty() {
            let detail = format!("the pause of {target} has ended{rest}");
            let outcome = self.store(request.clone(), Id::random(), stored, detail).await?;
            let is_paused = |it: &PartitionView| it.is(target) && it.pause.is_none() && it.report.state == "paused";
            if outcome.unconfirmed.is_empty() && self.view().await.partitions.iter().any(is_paused) {
                let both = |second: &str| format!("{}; {second}", outcome.detail);
                let detail = match self.order(request, Action::Resume).await {
                    Ok(Outcome { detail, .. }) | Err(Answer { code: Code::Refused, text: detail, .. }) => both(&detail),
                    Err(failure) => return Err(Answer { text: both(&failure.text), ..failure }),
                };
                return Ok(Outcome { detail, ..outcome });
            }
            Ok(outcome)
        } else if let Some(whole) = others.iter().find(is_whole) {
            let answer = Answer::new(Code::Refused, format!("{target} is paused with all of {whole}; resume that"));
            self.conclude(request, answer).await
        } else if target.partition.is_some() {
            self.order(request, Action::Resume).await
        } else {
            self.require_control()?;
            let answer = Answer::new(Code::Unchanged, format!("{target} is not paused{rest}"));
            self.conclude(request, answer).await
        }
    }

    pub(crate) async fn limit(&self, request: Request, new: NewLimits) -> Result<Outcome> {
        let request = request.for_whole_route();
        let id = RouteLimits::id_of(&request.route);
        let old = self.log.control().borrow().state.limits.get(&id).map(|old| (old.concurrency, old.throttle));
        let (concurrency, throttle) = old.unwrap_or_default();
        let (concurrency, throttle) = (new.concurrency.unwrap_or(concurrency), new.throttle.unwrap_or(throttle));
        let limits =
            RouteLimits { route: request.route.clone(), concurrency, throttle, origin: request.origin.clone() };
        let change = if (concurrency, throttle) == (None, None) {
            Change::erase(Kind::Limits, &id)
        } else {
            Change::put(Kind::Limits, &id, &limits)
        };
        let or_own = |limit: Option<String>| limit.unwrap_or_else(|| "the route's own".into());
        let (concurrency, throttle) =
            (or_own(concurrency.map(|it| it.to_string())), or_own(throttle.map(|it| it.to_string())));
        let detail = format!(
            "in each process, the concurrency of {} is {concurrency} and its throttle is {throttle}",
            request.target
        );
        self.store(request, Id::random(), vec![change], detail).await
    }

    /// What is stored must be known before it is changed.
    fn require_control(&self) -> Result<()> {
        let unavailable = |why: &str| Err(Answer::new(Code::FleetUnavailable, why));
        match &self.log.control().borrow().link {
            Link::Up => Ok(()),
            link => unavailable(link.problem().unwrap_or("the fleet's topic has not been read yet; try again")),
        }
    }

    /// Changes the stored state, and waits for the route's processes to say that they have taken that in.
    async fn store(&self, request: Request, id: Id, changes: Vec<Change>, detail: String) -> Result<Outcome> {
        self.require_control()?;
        request.log();
        // The command comes first, so that nothing takes effect unrecorded.
        let changes = [Change::put(Kind::Command, &id, &request.command(None))].into_iter().chain(changes);
        let unsure = |error: Answer| Answer { text: format!("{error}; it may have been stored all the same"), ..error };
        let next = self.log.write(changes.collect()).await.map_err(unsure)?;

        // A process on its own must confirm even if it has not reported yet.
        let alone = self.running().filter(|_| self.log.topic().is_none()).map(|handle| &handle.member().id);
        let behind = |reports: &Replica<Reports>| {
            let live =
                reports.state.latest.values().filter(|report| report.presence(Time::now()) == Presence::Reporting);
            let takers = live.filter(|report| report.may_run(&request.route));
            let mut applied = BTreeMap::from_iter(alone.map(|id| (id, Offset::default())));
            applied.extend(takers.map(|report| (&report.process.id, report.applied)));
            let behind = applied.iter().filter(|(_, applied)| **applied < next).map(|(id, _)| (*id).clone());
            (Vec::from_iter(behind), applied.len(), reports.link == Link::Up)
        };
        let mut reports = self.log.reports();
        let is_confirmed =
            reports.wait_for(|reports| matches!(behind(reports), (behind, _, true) if behind.is_empty()));
        _ = tokio::time::timeout(CONFIRM_TIMEOUT, is_confirmed).await.is_ok();
        let (unconfirmed, takers, is_known) = behind(&reports.borrow());
        let confirmation = match (unconfirmed.len(), takers) {
            (1.., _) if self.log.topic().is_none() => {
                let answer = Answer::new(Code::Timeout, "a listener has not answered; it may still be carried out");
                self.record_answer(&id, &answer).await;
                return Err(answer);
            }
            _ if self.log.topic().is_none() => "that holds in this process, until it restarts".into(),
            _ if !is_known => "it is stored, and the processes' reports can't be read".into(),
            (0, 0) => "no process runs the route now, and any that starts will apply it".into(),
            (0, all) => format!("{all} of {all} processes have confirmed that"),
            (behind, all) => format!("only {} of {all} processes have confirmed that so far", all - behind),
        };
        let answer = Answer::new(Code::Done, format!("{detail}; {confirmation}"));
        self.record_answer(&id, &answer).await;
        Ok(Outcome { unconfirmed, ..request.outcome(id, answer)? })
    }

    pub(super) async fn record_answer(&self, id: &Id, answer: &Answer) {
        if let Err(error) = self.log.write(vec![Change::put(Kind::Answer, id, answer)]).await {
            tracing::warn!(target: "karafka", "a command's answer is not recorded: {}", one_line(&error.text));
        }
    }

    /// Has a partition's owner do something once. If the partition has moved on meanwhile, the next owner is asked.
    pub(crate) async fn order(&self, request: Request, action: Action) -> Result<Outcome> {
        let (deadline, mut asked) = (Instant::now() + ORDER_LIFETIME, None);
        loop {
            let view = self.view().await;
            let owners = view.partitions.iter().find(|it| it.is(&request.target)).map_or(&[][..], |it| &it.owners);
            let owner = match (owners, view.served_by.as_ref().filter(|_| view.topic.is_none())) {
                ([], None) => {
                    let refusal = not_owner(&view, &request.target);
                    return self.conclude(request, refusal).await;
                }
                ([only], _) | ([], Some(only)) => only,
                ([one, other, ..], _) => {
                    let why = format!(
                        "both {one} and {other} say that they own {}; wait for the group to settle",
                        request.target
                    );
                    return self.conclude(request, Answer::new(Code::Refused, why)).await;
                }
            };
            if asked.replace(owner.clone()).as_ref() != Some(owner) {
                let (id, answer) = self.send_order(&request, owner, action.clone()).await?;
                if answer.code != Code::NotOwner || view.topic.is_none() {
                    return request.outcome(id, answer);
                }
            }
            if Instant::now() >= deadline {
                return Err(not_owner(&view, &request.target));
            }
            tokio::time::sleep(REBALANCE).await;
        }
    }

    pub(super) async fn send_order(
        &self,
        request: &Request,
        process: &ProcessId,
        action: Action,
    ) -> Result<(Id, Answer)> {
        let (id, deadline) = (Id::random(), Instant::now() + ANSWER_TIMEOUT);
        let order = Order { process: process.clone(), expires: Time::now() + ORDER_LIFETIME, action };
        let own = self.running().filter(|handle| handle.member().id == *process);
        let (mut control, expires) = (self.log.control(), order.expires);
        let answer = async {
            if let Some(handle) = own.filter(|_| self.require_control().is_err()) {
                // The fleet's topic must not stand between an operator and the process that they have reached.
                request.log();
                return Ok(handle.member().execute(handle, &request.target, &order).await);
            }
            own.is_none().then(|| request.log());
            self.log.write(vec![Change::put(Kind::Command, &id, &request.command(Some(order)))]).await?;
            let answered = control.wait_for(|control| control.state.answers.contains_key(&id)).await;
            Ok(answered
                .map_or_else(|_| Answer::new(Code::Stopped, "the app has stopped"), |it| it.state.answers[&id].clone()))
        };
        let silence = |_| {
            let why = format!(
                "{process} has not answered in {ANSWER_TIMEOUT:?}. It begins nothing after {expires}, and may have by then"
            );
            Answer::new(Code::Timeout, why + "; see the list of commands")
        };
        let answer: Result<Answer> = timeout_at(deadline, answer).await.map_err(silence)?;
        Ok((id, answer?))
    }
}

pub(super) fn not_owner(view: &View, target: &Target) -> Answer {
    match (&view.topic, view.problems.first().filter(|_| !view.is_complete)) {
        (None, _) => {
            let remedy = "send the command to the process whose /status lists it, or set fleet.topic";
            Answer::new(Code::NotOwner, format!("this process does not own {target}; {remedy}"))
        }
        (Some(_), Some(problem)) => {
            Answer::new(Code::FleetUnavailable, format!("the owner of {target} is not known: {problem}"))
        }
        (Some(_), None) => {
            Answer::new(Code::NotOwner, format!("no process owns {target} now; try again after the rebalance"))
        }
    }
}
