//! Signals during a replay. It runs in a process of its own, so that they reach no other test.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use karafka_tests::until;

use super::*;

const SETUP: &str = "REPLAY_TO_SIGNAL";

/// The other process: this test binary, told to run only the test that is running. Dropping it kills it.
struct Other(Child);

impl Other {
    fn start(Office { fixture, queue }: &Office, test: &str, signal: &str) -> Self {
        let setup = format!("{} {} {} {queue} {signal}", fixture.kafka.brokers(), fixture.group, fixture.topic);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&format!("replay::stopping::{test}"), "--exact", "--ignored", "--nocapture"]).env(SETUP, setup);
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }

    async fn passes(mut self) {
        until("the other process ends", || self.0.try_wait().unwrap().is_some()).await;
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        // They fail only for a child that has ended.
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn parts(setup: &str) -> [&str; 5] {
    Vec::from_iter(setup.split(' ')).try_into().unwrap()
}

fn send(signal: &str, process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]).status().unwrap().success());
}

async fn replay_until_signalled(setup: &str) {
    let [brokers, group, topic, queue, signal] = parts(setup);
    let route =
        Route::each_with(topic, signal.to_owned(), |signal: String, message: Message, ctx: Context| async move {
            if message.offset() == 2 {
                send(&signal, std::process::id());
                // One handler winds down without having done its work, and the other hangs.
                if signal == "TERM" { ctx.stopping().await } else { std::future::pending().await }
            }
            Ok(())
        });
    let route = route.dead_letter_queue(DeadLetterQueue::new(queue));
    let app = App::builder(group).brokers(brokers).shutdown_timeout(Duration::from_millis(500)).route(route);
    dlq(app, "replay --yes --requeue-failed").await.exits(5, &["Replayed 1 of 3", "A signal stopped"]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_signal_stops_a_replay_and_the_next_goes_on_from_there() {
    if let Ok(setup) = std::env::var(SETUP) {
        return replay_until_signalled(&setup).await;
    }
    for signal in ["TERM", "INT"] {
        let office = Office::new();
        office.post(1..=3);
        Other::start(&office, "a_signal_stops_a_replay_and_the_next_goes_on_from_there", signal).passes().await;
        assert_eq!(office.replayed("").await, [2, 3]);
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_frozen_replay_gives_way_to_the_next_and_stops_when_it_wakes() {
    if let Ok(setup) = std::env::var(SETUP) {
        let [brokers, group, topic, queue, _] = parts(&setup);
        let route = Route::each(topic, async |_: Message, _: Context| {
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok(())
        });
        let app = App::builder(group).brokers(brokers).route(route.dead_letter_queue(DeadLetterQueue::new(queue)));
        dlq(app, "replay --yes").await.exits(1, &["lost its place"]);
        return;
    }
    let office = Office::new();
    office.post(0..1000);
    let progress = || office.fixture.kafka.committed(&office.progress_group(), &office.queue, 0).unwrap();
    let frozen = Other::start(&office, "a_frozen_replay_gives_way_to_the_next_and_stops_when_it_wakes", "-");
    until("the first replay has begun", || progress().is_some()).await;
    send("STOP", frozen.0.id());
    assert_eq!(office.replayed("").await.last(), Some(&999));
    send("CONT", frozen.0.id());
    frozen.passes().await;
    assert_eq!(progress(), Some(1000), "its stale progress is not stored");
}
