//! One of librdkafka's traps in each test. The simulator mixes them.

use super::*;
use crate::kafka::client::backend::Request;
use crate::kafka::client::outputs::REJOIN_PING;
use crate::kafka::properties::Properties;
use GroupProtocol::{Consumer, Cooperative, Eager};

const SECOND: Duration = Duration::from_secs(1);

fn partitions(topic: &str, numbers: impl IntoIterator<Item = i32>) -> Vec<TopicPartition> {
    numbers.into_iter().map(|number| TopicPartition::new(topic, number)).collect()
}

/// A member of generation 1, with partitions 0 and 1 of topic `a` and partition 0 of `b`.
struct Member {
    membership: GroupMembership,
    state: BackendState,
    now: Instant,
    out: Outputs,
}

impl Member {
    fn new(protocol: GroupProtocol) -> Self {
        let topics = vec![Topic::from("a"), Topic::from("b")];
        let group =
            Arc::new(SubscriptionGroup::new("g".into(), "g".into(), topics.clone()).with_topic_check_interval(SECOND));
        let (traits, now) = (ClientTraits { protocol, ..ClientTraits::of(&Properties::default()) }, Instant::now());
        let membership = GroupMembership::new(&group, traits, StaleRequests::None, now);
        let mut member = Self { membership, state: BackendState::default(), now, out: Outputs::default() };
        member.membership.subscribe(topics, &member.state, now, &mut member.out);
        member.joined("first", 1).assign([partitions("a", 0..2), partitions("b", [0])].concat());
        member.out = Outputs::default();
        member
    }

    fn joined(&mut self, id: &str, generation: i32) -> &mut Self {
        self.state.member = Some(GroupMetadata::new("g", id, generation));
        self
    }

    fn assign(&mut self, partitions: Vec<TopicPartition>) -> &mut Self {
        self.membership.on_assign(partitions, &self.state, self.now, &mut self.out);
        self
    }

    fn revoke(&mut self, partitions: Vec<TopicPartition>) -> &mut Self {
        self.membership.on_revoke(partitions, &self.state, self.now, &mut self.out);
        self.membership.announce_revocation(&mut self.out);
        self
    }

    fn release(&mut self) -> &mut Self {
        self.membership.release(&self.state, self.now, &mut self.out);
        self
    }

    fn wait(&mut self, seconds: u32) -> &mut Self {
        self.now += seconds * SECOND;
        self.membership.on_idle(&self.state, self.now, &mut self.out);
        self
    }

    fn may_commit(&mut self) -> bool {
        self.membership.begin_commit(&self.state, self.now).is_ok()
    }

    /// The notices since the last call, each as a word and its number of partitions.
    fn notices(&mut self) -> Vec<String> {
        let word = |notice| match notice {
            Notice::Assigned(partitions) => format!("assigned {}", partitions.len()),
            Notice::Revoked { partitions, lost: false } => format!("revoked {}", partitions.len()),
            Notice::Revoked { partitions, lost: true } => format!("lost {}", partitions.len()),
            Notice::SessionInDoubt { .. } => "in doubt".into(),
            Notice::SessionConfirmed => "confirmed".into(),
            Notice::Error { .. } => "error".into(),
            other => panic!("{other:?}"),
        };
        self.out.notices.drain(..).map(word).collect()
    }

    fn commands(&mut self) -> Vec<Command> {
        self.out.commands.drain(..).collect()
    }
}

#[test]
fn a_rebalance_waits_for_the_release_and_allows_the_last_commit() {
    let mut member = Member::new(Cooperative);
    assert_eq!(member.revoke(partitions("a", [1])).wait(1).notices(), ["revoked 1"]);
    assert!(member.may_commit() && member.commands().is_empty());
    assert_eq!(member.release().commands(), [Command::Unassign(partitions("a", [1]))]);
    assert_eq!(
        member.assign(Vec::new()).joined("first", 2).assign(partitions("b", [1])).notices(),
        ["assigned 0", "assigned 1"]
    );
}

#[test]
fn a_revocation_waits_for_metadata_only_so_long_and_a_loss_not_at_all() {
    let Member { mut membership, mut state, now, mut out } = Member::new(Eager);
    let all: Vec<_> = membership.assigned().iter().cloned().collect();
    membership.on_revoke(all.clone(), &state, now, &mut out);
    assert!(membership.revocation_awaits_metadata());
    membership.on_idle(&state, now + SECOND, &mut out);
    assert!(out.notices.is_empty());
    membership.on_idle(&state, now + METADATA_WAIT, &mut out);
    assert_eq!(out.notices.len(), 1);
    state.assignment_lost = true;
    membership.on_revoke(all, &state, now, &mut out);
    assert!(!membership.revocation_awaits_metadata());
}

#[test]
fn an_eviction_during_a_revocation_is_a_loss_until_the_member_is_readmitted() {
    let mut member = Member::new(Cooperative);
    assert_eq!(member.revoke(partitions("a", [1])).joined("", -1).wait(0).notices(), ["revoked 1", "lost 1"]);
    assert!(!member.release().assign(Vec::new()).may_commit() && member.membership.is_evicted());
    assert!(member.joined("second", 3).assign(Vec::new()).may_commit());
}

#[test]
fn a_revocation_that_was_not_polled_for_the_whole_poll_interval_is_a_loss() {
    assert_eq!(Member::new(Eager).revoke(partitions("a", [1])).wait(299).notices(), ["revoked 1"]);
    assert_eq!(Member::new(Eager).revoke(partitions("a", [1])).wait(300).notices(), ["revoked 1", "lost 1"]);
}

#[test]
fn a_member_that_librdkafka_has_taken_out_for_not_polling_may_not_commit() {
    let mut member = Member::new(Cooperative);
    let error = KafkaError::new(POLL_INTERVAL_EXCEEDED, "");
    assert!(member.membership.on_error(&error, &member.state, member.now, &mut member.out));
    assert!(!member.may_commit());
}

#[test]
fn a_premature_rejoin_loses_everything_and_recreates_the_backend() {
    for protocol in [Eager, Cooperative] {
        let mut member = Member::new(protocol);
        assert!(!member.revoke(partitions("a", [1])).joined("first", 2).may_commit());
        assert_eq!(member.wait(0).notices(), ["revoked 1", "error", "lost 3"]);
        assert_eq!(member.assign(partitions("a", [5])).notices(), [""; 0]);
        assert!(!member.membership.is_recreation_due(member.now));
        assert!(member.release().membership.is_recreation_due(Instant::now()));
    }
}

#[test]
fn a_readmitted_static_member_starts_the_partitions_that_it_kept_again() {
    let mut member = Member::new(Cooperative);
    assert_eq!(member.joined("second", 4).assign(partitions("b", [1])).notices(), ["assigned 3", "assigned 1"]);
    assert!(member.commands().contains(&Command::ForgetPosition(TopicPartition::new("a", 0))));
}

#[test]
fn a_readmitted_static_member_commits_nothing_before_its_assignment() {
    assert!(!Member::new(Cooperative).joined("second", 4).may_commit());
    let mut member = Member::new(Cooperative);
    assert_eq!(member.joined("second", 4).revoke(partitions("a", [1])).notices(), ["lost 1"]);
    assert!(member.release().membership.is_evicted() && member.assign(Vec::new()).may_commit());
}

#[test]
fn a_deleted_topic_costs_a_cooperative_member_only_that_topic() {
    let mut member = Member::new(Cooperative);
    member.state.assignment_lost = true;
    let vanished = member.membership.on_revoke(partitions("b", [0]), &member.state, member.now, &mut member.out);
    assert!(vanished == partitions("b", [0]) && member.may_commit());

    let mut member = Member::new(Cooperative);
    member.state.assignment_lost = true;
    assert_eq!(member.revoke([partitions("a", 0..2), partitions("b", [0])].concat()).notices(), ["lost 3"]);
    assert!(!member.may_commit());
}

#[test]
fn an_eager_member_gives_up_its_partitions_before_it_changes_its_subscription() {
    let (mut member, topics) = (Member::new(Eager), vec![Topic::from("c")]);
    member.membership.resubscribe(topics.clone(), &member.state, member.now, &mut member.out);
    assert_eq!((member.notices(), member.commands()), (vec!["revoked 3".to_owned()], Vec::new()));
    assert_eq!(member.release().commands(), [Command::Subscribe(topics)]);
}

#[test]
fn a_premature_rejoin_loses_nothing_that_was_given_up_for_a_new_subscription() {
    let mut member = Member::new(Eager);
    let all = Vec::from_iter(member.membership.assigned().iter().cloned());
    member.membership.resubscribe(vec![Topic::from("a")], &member.state, member.now, &mut member.out);
    assert_eq!(member.release().notices(), ["revoked 3"]);

    member.membership.on_revoke(all, &member.state, member.now, &mut member.out);
    assert_eq!(member.joined("first", 2).wait(0).notices(), ["lost 0"]);
    member.release();
    assert!(member.membership.is_recreation_due(member.now));
}

#[test]
fn what_is_assigned_after_a_new_subscription_can_be_lost_again() {
    let mut member = Member::new(Eager);
    let all = Vec::from_iter(member.membership.assigned().iter().cloned());
    member.membership.resubscribe(vec![Topic::from("a")], &member.state, member.now, &mut member.out);
    member.release().revoke(all).release().joined("first", 2).assign(partitions("a", 0..2)).notices();

    let notices = member.revoke(partitions("a", 0..2)).joined("first", 3).wait(0).notices();
    assert_eq!(notices, ["revoked 2", "error", "lost 2"]);
}

#[test]
fn a_cooperative_member_without_an_id_unsubscribes_before_it_changes_its_subscription() {
    let (mut member, topics) = (Member::new(Cooperative), vec![Topic::from("c")]);
    member.joined("", -1);
    member.membership.resubscribe(topics.clone(), &member.state, member.now, &mut member.out);
    assert_eq!(member.commands(), [Command::Unsubscribe, Command::Subscribe(topics)]);
}

#[test]
fn a_lost_heartbeat_makes_a_kip848_member_rejoin_once_its_coordinator_answers() {
    let mut member = Member::new(Consumer);
    let is_ping =
        |commands: &[Command]| matches!(commands, [Command::Send { id: REJOIN_PING, request: Request::Ping(_), .. }]);
    member.membership.on_heartbeat_lost(&member.state, member.now);
    assert!(is_ping(&member.wait(0).commands()));
    member.membership.on_rejoin_ping_answered(&Err(KafkaError::new(ErrorCode::TIMED_OUT, "")), member.now);
    assert!(member.wait(0).commands().is_empty() && is_ping(&member.wait(1).commands()));
    member.membership.on_rejoin_ping_answered(&Ok(Vec::new()), member.now);
    assert!(matches!(member.wait(0).commands()[..], [Command::Unsubscribe, Command::Subscribe(_)]));
}

#[test]
fn a_classic_lease_runs_from_the_first_commit_that_is_not_confirmed() {
    let mut member = Member::new(Cooperative);
    assert!(member.wait(100).may_commit() && member.wait(44).may_commit() && member.notices().is_empty());
    let refusal = |code| Err(KafkaError::new(code, ""));
    member.membership.on_commit_answered(&refusal(ErrorCode::UNKNOWN_MEMBER), member.now, &mut member.out);
    assert_eq!(member.wait(1).notices(), ["in doubt"]);
    member.membership.on_commit_answered(&refusal(ErrorCode::METADATA_TOO_LARGE), member.now, &mut member.out);
    assert_eq!(member.notices(), ["confirmed"]);
}

/// Whether a KIP-848 lease has expired at a second, after pings that were sent and answered at these.
fn has_expired(pongs: &[(u32, u32)], at: u32) -> bool {
    let mut member = Member::new(Consumer);
    let settings = SessionSettings { timeout: 45 * SECOND, heartbeat_interval: 5 * SECOND };
    member.membership.on_session_settings(Ok(settings), &mut member.out);
    for (sent, answered) in pongs {
        member
            .membership
            .on_pong(Pong { sent: member.now + *sent * SECOND, answered: member.now + *answered * SECOND });
    }
    member.wait(at).membership.is_session_in_doubt()
}

#[test]
fn a_kip848_lease_ends_a_heartbeat_before_the_session_counted_from_when_the_last_answered_ping_was_sent() {
    assert!(!has_expired(&[(10, 30)], 49) && has_expired(&[(10, 30)], 50));
}

#[test]
fn pings_count_however_late_they_are_read_but_none_revives_a_lease() {
    assert!(!has_expired(&[(30, 31), (60, 61), (90, 91)], 100));
    assert!(has_expired(&[(39, 40), (41, 42)], 43));
}

#[test]
fn a_kip848_member_whose_lease_has_expired_takes_a_revocation_for_a_loss() {
    assert_eq!(Member::new(Consumer).wait(5).revoke(partitions("a", [1])).notices(), ["in doubt", "lost 1"]);
}

#[test]
fn a_fencing_is_fatal_unless_a_stall_came_before() {
    let (mut member, fenced) = (Member::new(Cooperative), KafkaError::new(ErrorCode::FENCED_INSTANCE, "").into_fatal());
    let mut is_reported =
        |error: &KafkaError| member.membership.on_error(error, &member.state, member.now, &mut member.out);
    assert!(is_reported(&fenced) && is_reported(&KafkaError::new(ErrorCode::TIMED_OUT, "")) && !is_reported(&fenced));
    assert_eq!(member.notices(), ["error", "lost 3"]);
    member.release();
    assert!(
        !member.membership.is_recreation_due(member.now)
            && member.membership.is_recreation_due(member.now + FENCED_BACKOFF)
    );
}
