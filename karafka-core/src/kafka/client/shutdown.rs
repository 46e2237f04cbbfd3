//! The steps by which a backend leaves its group and closes before a deadline, without I/O.

use std::time::{Duration, Instant};

use super::backend::{BackendState, Command, Request};
use super::membership::GroupMembership;
use super::outputs::{FINAL_REWIND, Outputs};
use super::settings::{ClientTraits, GroupProtocol};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::model::protocol::{Answer, Answers, Notice};

/// The longest wait for the last metadata refresh, and for a new member's id.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// How often the backend's state is read. It sends no event for most of what is awaited here.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The most that the time between two polls counts against a recreation's deadline.
const LONGEST_GAP: Duration = Duration::from_millis(500);

enum Step {
    /// A last commit that went to a recreated topic would make the next owner skip messages.
    CheckingTopics {
        recreated: Vec<TopicPartition>,
    },
    /// Offset 0 is being committed in its place.
    Rewinding {
        recreated: Vec<TopicPartition>,
        answer: Option<Answer>,
    },
    /// A classic group that has given out a member id holds its rebalances until that member joins or
    /// leaves, or a session has passed. Only a member that has received its id can leave.
    AwaitingMemberId,
    /// A classic member that is closed while librdkafka is still giving up its partitions never
    /// tells the group, which then waits out its session.
    Unsubscribing,
    Closing,
}

/// What the rest of the client knows at one moment.
pub(super) struct Conditions {
    pub(super) backend: BackendState,
    pub(super) is_cut_off: bool,
    pub(super) is_committing: bool,
    pub(super) is_refreshing_metadata: bool,
}

pub(super) enum Progress {
    /// The backend has new commands. Carry them out, poll it, and call again.
    Advanced,
    Waiting,
    /// `left` says that the group was told.
    Done {
        left: bool,
    },
}

pub(super) struct Shutdown {
    traits: ClientTraits,
    step: Step,
    /// When the step is given up on.
    step_deadline: Instant,
    deadline: Instant,
    polled_at: Instant,
    /// A fatal error has ended this step.
    has_failed: bool,
    /// Errors for the client's user.
    reports: Vec<Notice>,
}

impl Shutdown {
    pub(super) fn new(traits: ClientTraits, now: Instant, deadline: Instant) -> Self {
        let step = Step::CheckingTopics { recreated: Vec::new() };
        let step_deadline = now + SHORT_WAIT.min(deadline.saturating_duration_since(now) / 4);
        Self { traits, step, step_deadline, deadline, polled_at: now, has_failed: false, reports: Vec::new() }
    }

    /// Replaces the deadline, as when a client that is being recreated is closed for good.
    pub(super) fn set_deadline(&mut self, now: Instant, deadline: Instant) {
        self.skip_unpolled_time(now);
        self.deadline = deadline;
        self.step_deadline = match self.step {
            Step::Unsubscribing | Step::Closing => deadline,
            _ => self.step_deadline.min(deadline),
        };
    }

    /// Between the calls of a public client the backend works on, but may be waiting for our next step. So only part
    /// of a long gap counts: there are calls enough for every step, and a dead broker is given up on after ten.
    pub(super) fn skip_unpolled_time(&mut self, now: Instant) -> &mut Self {
        let unpolled = now.saturating_duration_since(std::mem::replace(&mut self.polled_at, now) + LONGEST_GAP);
        (self.deadline, self.step_deadline) = (self.deadline + unpolled, self.step_deadline + unpolled);
        self
    }

    pub(super) fn next_poll(&self, now: Instant) -> Instant {
        self.step_deadline.min(now + POLL_INTERVAL)
    }

    /// Whether the topics are still of interest.
    pub(super) fn follows_topics(&self) -> bool {
        matches!(self.step, Step::CheckingTopics { .. })
    }

    pub(super) fn take_report(&mut self) -> Option<Notice> {
        self.reports.pop()
    }

    /// Takes in a notice, and returns it if the client's user still needs it: only answers.
    pub(super) fn filter(&mut self, notice: Notice) -> Option<Notice> {
        match (notice, &mut self.step) {
            (Notice::Recreated(partitions), Step::CheckingTopics { recreated }) => recreated.extend(partitions),
            (Notice::Answer { request: FINAL_REWIND, result }, Step::Rewinding { answer, .. }) => {
                *answer = Some(result)
            }
            (Notice::Error { error, .. }, _) => self.has_failed |= error.is_fatal(),
            (answer @ Notice::Answer { .. }, _) => return Some(answer),
            _ => {}
        }
        None
    }

    /// All notices must have been [filtered](Self::filter).
    pub(super) fn advance(
        &mut self,
        Conditions { backend, is_cut_off, is_committing, is_refreshing_metadata }: Conditions,
        membership: &mut GroupMembership,
        now: Instant,
        out: &mut Outputs,
    ) -> Progress {
        let (is_late, left) = (now >= self.step_deadline, self.deadline.saturating_duration_since(now));
        match &mut self.step {
            Step::CheckingTopics { .. } if is_refreshing_metadata && !is_cut_off && !is_late => {
                return Progress::Waiting;
            }
            Step::CheckingTopics { recreated } if recreated.is_empty() => self.leave(membership, now, out),
            // Two commits in flight can land in the wrong order.
            Step::CheckingTopics { .. } if is_committing && !is_late => return Progress::Waiting,
            Step::CheckingTopics { recreated } => {
                let (recreated, answer) = (std::mem::take(recreated), membership.begin_commit(&backend, now).err());
                if answer.is_none() {
                    let start = |partition: &TopicPartition| (partition.clone(), Commit::new(Offset::new(0)));
                    out.send(FINAL_REWIND, Request::Commit(recreated.iter().map(start).collect()));
                }
                self.enter(Step::Rewinding { recreated, answer: answer.map(Err) }, now + left / 2);
            }
            Step::Rewinding { answer: None, .. } if !is_late => return Progress::Waiting,
            Step::Rewinding { recreated, answer } => {
                let silence = || Err(KafkaError::new(ErrorCode::TIMED_OUT, "the broker did not answer"));
                let answers = Answers::new(answer.take().unwrap_or_else(silence));
                self.reports.extend(recreated.drain(..).rev().map(|partition| report_rewind(partition, &answers)));
                self.leave(membership, now, out);
            }
            Step::AwaitingMemberId
                if backend.has_no_member_id() && !backend.has_fatal_error && !is_cut_off && !is_late =>
            {
                return Progress::Waiting;
            }
            Step::AwaitingMemberId => {
                out.command(Command::Unsubscribe);
                self.enter(Step::Unsubscribing, self.deadline);
            }
            Step::Unsubscribing if membership.is_abandoned() => self.leave(membership, now, out),
            Step::Unsubscribing => {
                let is_classic_member = self.traits.protocol != GroupProtocol::Consumer
                    && backend.member.is_some()
                    && !backend.has_no_member_id();
                if (is_classic_member || !membership.assigned().is_empty()) && !self.has_failed && !is_late {
                    // During a rebalance librdkafka puts it off until a coordinator answers, so it is repeated.
                    out.command(Command::Unsubscribe);
                    return Progress::Waiting;
                }
                self.close(out);
            }
            Step::Closing if backend.is_closed || self.has_failed || is_late => {
                return Progress::Done { left: backend.is_closed };
            }
            Step::Closing => return Progress::Waiting,
        }
        Progress::Advanced
    }

    fn enter(&mut self, step: Step, step_deadline: Instant) {
        (self.step, self.step_deadline, self.has_failed) = (step, step_deadline, false);
    }

    /// An unsubscribe leaves the group, so a static member sends none. After a premature rejoin,
    /// librdkafka would put it off for ever.
    fn leave(&mut self, membership: &mut GroupMembership, now: Instant, out: &mut Outputs) {
        if membership.is_abandoned() {
            membership.unassign_all(out);
        } else if !membership.subscription().is_empty() && !self.traits.static_member {
            let wait = SHORT_WAIT.min(self.deadline.saturating_duration_since(now) / 2);
            return self.enter(Step::AwaitingMemberId, now + wait);
        }
        self.close(out);
    }

    fn close(&mut self, out: &mut Outputs) {
        out.command(Command::Close);
        self.enter(Step::Closing, self.deadline);
    }
}

fn report_rewind(partition: TopicPartition, answers: &Answers) -> Notice {
    let error = KafkaError::new(ErrorCode::OFFSET_OUT_OF_RANGE, "its topic was deleted and recreated");
    let error = match answers.of(&partition) {
        Ok(_) => error.advise("the next owner reads it from 0"),
        Err(why) => error.advise(format_args!("reset the group's offset, which could not be moved to 0: {why}")),
    };
    Notice::Error { error, partition: Some(partition) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::client::CLOSE_TIMEOUT;
    use crate::kafka::properties::Properties;

    #[test]
    fn a_recreation_that_is_not_polled_keeps_its_time_and_a_stop_brings_its_own() {
        let (now, second) = (Instant::now(), Duration::from_secs(1));
        let mut shutdown = Shutdown::new(ClientTraits::of(&Properties::default()), now, now + 5 * second);
        let later = now + 60 * second;
        assert!(shutdown.skip_unpolled_time(later).step_deadline > later && shutdown.deadline > later + 4 * second);
        shutdown.close(&mut Outputs::default());
        shutdown.set_deadline(later, later + 10 * second);
        assert_eq!(shutdown.step_deadline, later + 10 * second);
    }

    #[test]
    fn a_recreation_that_is_polled_rarely_ends_after_ten_calls() {
        let now = Instant::now();
        let mut shutdown = Shutdown::new(ClientTraits::of(&Properties::default()), now, now + CLOSE_TIMEOUT);
        let mut calls = (1..).map(|minute| now + minute * Duration::from_secs(60));
        assert_eq!(calls.position(|at| shutdown.skip_unpolled_time(at).deadline <= at), Some(9));
    }
}
