//! Signals during a replay. It runs in a process of its own, so that they reach no other test.

use std::process::Command;
use std::time::Duration;

use super::*;

const SETUP: &str = "REPLAY_TO_SIGNAL";

/// The other process: this test binary, told to run only the test that is running.
async fn replay_until_signalled(setup: &str) {
    let [brokers, group, topic, queue, signal] = setup.split(' ').collect::<Vec<_>>()[..] else { panic!("{setup}") };
    let route = Route::each_with(topic, signal.to_owned(), |signal, message: Message, ctx: Context| async move {
        if message.offset() == 2 {
            Command::new("sh").args(["-c", &format!("kill -{signal} {}", std::process::id())]).status()?;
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
        let Office { fixture, queue } = &office;
        let setup = format!("{} {} {} {queue} {signal}", fixture.kafka.brokers(), fixture.group, fixture.topic);
        let name = "replay::stopping::a_signal_stops_a_replay_and_the_next_goes_on_from_there";
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.args([name, "--exact", "--ignored"]).env(SETUP, setup).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        assert_eq!(office.replayed("").await, [2, 3]);
    }
}
