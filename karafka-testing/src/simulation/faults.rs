//! What happens to a simulated group between two stretches of time.

use std::time::Duration;

use karafka_core::{Offset, TopicPartition};

use super::director::Director;
use super::plan::pick;
use super::script::FOR_EVER;
use crate::history::Fact;

const MOST_MEMBERS: usize = 4;
const MOST_PARTITIONS: i32 = 6;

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
    pub(super) fn disturb(&mut self) {
        let members = self.world.lock().members();
        let (Some(&member), wait) = (self.random.choice(&members), Duration::from_millis(self.random.u64(..3000)))
        else {
            return self.start_member();
        };
        let note = |member, what: &str| self.pen.note(member, None, what);
        match self.random.usize(..24) {
            0..3 if members.len() < MOST_MEMBERS => self.start_member(),
            3 | 4 => self.stop_member(member),
            5 => {
                note(member, "crashes");
                self.world.lock().crash(member, wait);
            }
            6 => {
                note(member, "is thrown out of its group");
                self.world.lock().evict(member, wait);
            }
            7 | 8 => {
                note(0, "partitions are dealt anew");
                self.world.lock().shuffle();
            }
            9 => self.change_weather(),
            10 if self.random.usize(..3) == 0 => {
                self.world
                    .lock()
                    .machines()
                    .filter(|((owner, _), _)| *owner == member)
                    .for_each(|(_, machine)| machine.quiet());
            }
            11 => self.change_topic(),
            12 | 13 if self.scripted.is_some() => self.operate(member),
            14 => self.world.lock().report_statistics(|_| {}),
            _ => {
                let count = self.random.usize(1..40);
                self.write(count);
            }
        }
    }

    /// Begins an outage of the brokers or of sends alone, or ends the one under way.
    fn change_weather(&mut self) {
        let weather = &mut self.world.lock().weather;
        let (was_bad, whole) = (weather.outage || weather.sends_fail, self.random.bool());
        (weather.outage, weather.sends_fail) = (!was_bad && whole, !was_bad && !whole);
        self.pen.note(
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
        TopicPartition::new(topic, self.random.i32(0..self.world.lock().partitions_of(topic)))
    }

    fn change_topic(&mut self) {
        let partition = self.any_partition();
        let mut world = self.world.lock();
        let count = world.partitions_of(partition.topic());
        if count < MOST_PARTITIONS && self.random.bool() {
            self.pen.note(0, None, format!("{} gets one more partition", partition.topic()));
            world.grow(partition.topic(), count + 1);
        } else {
            let below = self.random.i64(0..=world.logs[&partition].end.get());
            world.expire(&partition, below.into());
        }
    }

    /// An operator's command for one of a member's partitions. Nobody waits for the reply.
    fn operate(&mut self, member: u32) {
        use Command::*;
        let (Some((_, script)), mut world) = (&self.scripted, self.world.lock()) else { return };
        let Some((_, machine)) = world.machines().find(|((owner, _), _)| *owner == member) else { return };
        let owned: Vec<_> =
            machine.partitions().into_iter().filter(|status| self.topics.contains(status.partition.topic())).collect();
        let Some(status) = self.random.choice(owned) else { return };
        let (partition, handle) = (&status.partition, machine.partition(status.partition.clone()));
        let near_front = Offset::new(status.done_until.map_or(0, Offset::get) + self.random.i64(0..3));
        let command = pick(&mut self.random, [Pause, Resume, Resume, RetryNow, Seek, Skip, DeadLetter]);
        self.pen.note(member, Some(partition), format!("the operator says {command:?}, near offset {near_front}"));
        drop(match command {
            Pause => {
                script.lock().paused.insert((member, partition.clone()));
                self.pen.write(member, partition, Fact::Hindered);
                handle.pause_for(FOR_EVER)
            }
            Resume => handle.resume(),
            RetryNow => handle.retry_now(),
            Seek => handle.seek(Offset::new(near_front.get() + self.random.i64(-20..10))),
            Skip | DeadLetter => {
                script.lock().guilty.insert((partition.clone(), near_front.get()));
                self.pen.write(member, partition, Fact::Failed { offset: near_front.get() });
                if command == Skip { handle.skip(near_front) } else { handle.dead_letter(near_front) }
            }
        });
    }
}
