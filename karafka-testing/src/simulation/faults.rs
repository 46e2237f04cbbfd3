//! What happens to a simulated group between two stretches of time.

use std::time::Duration;

use karafka_core::driver::{GroupProtocol, Machine};
use karafka_core::{Offset, Topic, TopicPartition};
use tokio::time::sleep;

use super::director::{Director, SESSION_TIMEOUT, SLACK};
use super::plan::{Subscription, TOPIC, pick};
use super::script::FOR_EVER;
use crate::history::{Fact, Guarantee, Violation};

const MOST_MEMBERS: usize = 4;
pub(super) const MOST_PARTITIONS: i32 = 6;
/// The longest that a classic member sends no commit, and so can't notice that it is cut off.
const LONGEST_WITHOUT_COMMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Command {
    Pause,
    Resume,
    RetryNow,
    Seek,
    Skip,
    DeadLetter,
}

impl Director<'_> {
    /// One burst of traffic, or one fault.
    pub(super) async fn disturb(&mut self) -> Result<(), Violation> {
        let members = self.cluster.lock().members();
        let (Some(&member), wait) = (self.random.choice(&members), Duration::from_millis(self.random.u64(..3000)))
        else {
            self.start_member();
            return Ok(());
        };
        let note = |member, what: &str| self.writer.note(member, None, what);
        match self.random.usize(..27) {
            0..3 if members.len() < MOST_MEMBERS => self.start_member(),
            3 | 4 => self.stop_member(member),
            5 => {
                note(member, "crashes");
                self.cluster.lock().crash(member, wait);
            }
            6 => {
                note(member, "is thrown out of its group");
                self.cluster.lock().evict(member, wait);
            }
            7 | 8 => {
                note(0, "partitions are dealt anew");
                self.cluster.lock().shuffle();
            }
            9 => self.toggle_outage(),
            10 if self.random.usize(..3) == 0 => self.wind_down(member, Machine::quiet),
            11 => self.change_topic(),
            12 | 13 if self.scripted.is_some() => self.operate(member),
            14 => self.cluster.lock().report_statistics(|_| {}),
            15 if self.random.usize(..3) == 0 => return self.cut_off(member).await,
            16 => self.disturb_rebalance(member, wait).await,
            17 if self.may_lose_records() && self.random.usize(..2) == 0 => self.lose_records(wait).await,
            _ => {
                let count = self.random.usize(1..40);
                self.write(count);
            }
        }
        Ok(())
    }

    /// Begins a rebalance, and in the middle of it evicts a member or changes a topic.
    async fn disturb_rebalance(&mut self, member: u32, unaware_for: Duration) {
        self.cluster.lock().shuffle();
        let latency = self.cluster.lock().conditions.latency;
        sleep(Duration::from_millis(self.random.u64(..=3 * latency + 5))).await;
        if self.random.bool() {
            self.cluster.lock().rejoin_early();
        } else {
            self.writer.note(member, None, "is thrown out of its group during a rebalance");
            self.cluster.lock().evict(member, pick(&mut self.random, [Duration::ZERO, unaware_for / 30, unaware_for]));
        }
    }

    /// Cuts a member off from its coordinator, under traffic. It must call no handler once its session can have ended.
    async fn cut_off(&mut self, member: u32) -> Result<(), Violation> {
        let (began, seconds) = (self.writer.elapsed(), pick(&mut self.random, [2, 9, 9, 32]));
        self.writer.note(member, None, format!("is cut off for {seconds} s"));
        if self.random.bool() {
            self.cluster.lock().shuffle();
        }
        self.cluster.lock().cut_off(member, Duration::from_secs(seconds));
        for _ in 0..seconds {
            self.write(2);
            sleep(Duration::from_secs(1) - SLACK).await;
        }
        // A transaction is fenced by the group itself, and a route with assigned partitions has no session.
        let Some((plan, _)) = &self.scripted else { return Ok(()) };
        let is_kip848 = self.cluster.lock().settings.protocol == GroupProtocol::Consumer;
        if plan.subscription == Subscription::Assigned || (plan.variant.transactional && !is_kip848) {
            return Ok(());
        }
        let limit = began + SESSION_TIMEOUT + SLACK + if is_kip848 { Duration::ZERO } else { LONGEST_WITHOUT_COMMIT };
        self.writer.read(|history| {
            let late = history.entries().iter().rev().take_while(|entry| entry.at > limit);
            let mut calls =
                late.filter(|entry| matches!(&entry.fact, Fact::Started { offsets, .. } if !offsets.is_empty()));
            calls.find(|entry| entry.member == member).map_or(Ok(()), |call| {
                let what = format!("a member that was cut off at {began:?} went on calling handlers\n{call}");
                Err(Violation::new(Guarantee::Order, what))
            })
        })
    }

    /// A user's app may rightly stop or skip when that happens, and a transaction's outputs go by offset.
    fn may_lose_records(&self) -> bool {
        self.scripted.as_ref().is_some_and(|(plan, _)| !plan.variant.transactional)
    }

    /// Truncates a log, recreates the topic, or deletes the commits.
    async fn lose_records(&mut self, wait: Duration) {
        let (partition, topic) = (self.any_partition(), Topic::from(TOPIC));
        // Only a commit's metadata says which topic it belongs to.
        let has_metadata = self.cluster.lock().conditions.metadata_limit.is_none();
        match self.random.usize(..4) {
            0 if has_metadata => {
                let (count, away_for) =
                    (self.cluster.lock().partitions_of(&topic), pick(&mut self.random, [SLACK, wait]));
                self.writer.note(0, None, format!("the topic is deleted for {away_for:?}"));
                self.cluster.lock().delete(&topic, wait / 4);
                sleep(away_for).await;
                if away_for <= wait / 4 - (wait / 4).min(SLACK) {
                    self.cluster.lock().create_unnoticed(&topic, count);
                } else {
                    self.cluster.lock().grow(&topic, count);
                }
            }
            1 => self.cluster.lock().expire_commits(Duration::ZERO, true),
            _ => {
                let mut cluster = self.cluster.lock();
                let log = &cluster.logs[&partition];
                let end = self.random.i64(log.start.get().max(log.end.get() - 60)..=log.end.get());
                cluster.elect_leader(&partition, end.into());
            }
        }
        if let Some((_, script)) = &self.scripted {
            script.lock().killer.take_if(|killer| !self.writer.is_in_log(killer));
        }
        // The history tells the new messages from the old by their timestamps.
        sleep(SLACK).await;
        let count = self.random.usize(..100);
        self.write(count);
    }

    /// Begins an outage of the brokers or of sends alone, or ends the one under way.
    fn toggle_outage(&mut self) {
        let mut cluster = self.cluster.lock();
        let conditions = &mut cluster.conditions;
        let (was_bad, whole) = (conditions.outage || conditions.sends_fail, self.random.bool());
        (conditions.outage, conditions.sends_fail) = (false, !was_bad && !whole);
        if !was_bad && whole {
            cluster.begin_outage();
        }
        self.writer.note(
            0,
            None,
            if was_bad {
                "the outage ends"
            } else if whole {
                "the brokers go away"
            } else {
                "sends begin to fail"
            },
        );
    }

    fn any_partition(&mut self) -> TopicPartition {
        let topic = &self.topics[self.random.usize(..self.topics.len())];
        TopicPartition::new(topic, self.random.i32(0..self.cluster.lock().partitions_of(topic)))
    }

    fn change_topic(&mut self) {
        let partition = self.any_partition();
        let mut cluster = self.cluster.lock();
        let count = cluster.partitions_of(partition.topic());
        if count < MOST_PARTITIONS && self.random.bool() {
            self.writer.note(0, None, format!("{} gets one more partition", partition.topic()));
            cluster.grow(partition.topic(), count + 1);
        } else {
            let below = self.random.i64(0..=cluster.logs[&partition].end.get());
            cluster.expire(&partition, below.into());
        }
    }

    /// An operator's command for one of a member's partitions. Nobody waits for the reply.
    fn operate(&mut self, member: u32) {
        use Command::*;
        let (Some((_, script)), mut cluster) = (&self.scripted, self.cluster.lock()) else { return };
        let Some((_, machine)) = cluster.machines().find(|((owner, _), _)| *owner == member) else { return };
        let owned: Vec<_> =
            machine.partitions().into_iter().filter(|status| self.topics.contains(status.partition.topic())).collect();
        let Some(status) = self.random.choice(owned) else { return };
        let (partition, handle) = (&status.partition, machine.partition(status.partition.clone()));
        let near_front = Offset::new(status.done_until.map_or(0, Offset::get) + self.random.i64(0..3));
        let command = pick(&mut self.random, [Pause, Resume, Resume, RetryNow, Seek, Skip, DeadLetter]);
        self.writer.note(member, Some(partition), format!("the operator says {command:?}, near offset {near_front}"));
        drop(match command {
            Pause => {
                script.lock().paused.insert((member, partition.clone()));
                self.writer.write(member, partition, Fact::Hindered);
                handle.pause_for(FOR_EVER)
            }
            Resume => handle.resume(),
            RetryNow => handle.retry_now(),
            Seek => handle.seek(Offset::new(near_front.get() + self.random.i64(-20..10))),
            Skip | DeadLetter => {
                script.lock().guilty.insert((partition.clone(), near_front.get()));
                self.writer.write(member, partition, Fact::Failed { offset: near_front.get() });
                if command == Skip { handle.skip(near_front) } else { handle.dead_letter(near_front) }
            }
        });
    }
}
