//! Logins, rotation, other brokers, and groups with other clients in them.

mod brokers;
mod causes;
mod clouds;
mod kerberos;
mod migration;
mod oidc;
mod ordinary;
mod rotation;

use std::process::Command;

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_tests::{Fixture, Log, Peer};

fn properties_file(text: &str) -> Settings {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Settings::new().properties_file(&file)
}

/// Copies each message to a topic of its own, and notes its offset.
struct Copier {
    copies: String,
    handled: Log<i64>,
}

impl Copier {
    fn new(fixture: &Fixture) -> Self {
        Self { copies: fixture.another_topic("copies", 1), handled: Log::default() }
    }

    fn route(&self, fixture: &Fixture) -> Route {
        let copy = async |(copies, handled): (String, Log<i64>), message: Message, ctx: Context| {
            ctx.producer().send(Record::to(copies)).await?;
            handled.push(message.offset().get());
            Ok(())
        };
        Route::each_with(&fixture.topic, (self.copies.clone(), self.handled.clone()), copy)
    }

    /// Waits until all is committed. Nothing may be lost or repeated.
    async fn has_copied_all(&self, fixture: &Fixture) {
        fixture.caught_up().await;
        let [written, copied] = [&fixture.topic, &self.copies].map(|topic| fixture.kafka.end_offset(topic, 0).unwrap());
        assert_eq!((self.handled.all(), copied), (Vec::from_iter(0..written), written));
    }
}

/// The program `member`, for a login that reads its process's environment.
fn member(brokers: &str, [group, topic]: [&str; 2], properties: &[String], variables: &[(&str, &str)]) -> Peer {
    let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
    command.args([brokers, group, topic, "commit-ms=50"]).args(properties);
    Peer::start(command.env("AWS_EC2_METADATA_DISABLED", "true").envs(variables.iter().copied()))
}
