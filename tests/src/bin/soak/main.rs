//! `tests/run soak`: consumer processes on real Kafka, under faults, judged by the history checker.

mod clock;
mod cut_off;
mod faults;
mod fleet;
mod journal;
mod leftovers;
mod member;
mod options;
mod outputs;
mod round;
mod tally;
mod tenures;
mod traffic;
mod verdict;
mod witness;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use karafka_testing::Kafka;
use tempfile::TempDir;

use options::{Options, SESSION, USAGE};
use round::Round;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match arguments.split_first() {
        Some((first, rest)) if first == member::FLAG => member::run(rest),
        Some((first, _)) if first == "--help" => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => match Options::parse(&arguments) {
            Ok(options) => soak(&options).map(|()| ExitCode::SUCCESS),
            Err(error) => {
                eprintln!("soak: {error:#}\n\n{USAGE}");
                return ExitCode::from(2);
            }
        },
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("soak: {error:#}");
        ExitCode::FAILURE
    })
}

fn soak(options: &Options) -> Result<()> {
    let began = Instant::now();
    eprintln!("seed {}; starting Kafka", options.seed);
    let mut kafka = Kafka::builder().brokers(options.brokers);
    if options.brokers == 1 {
        // Fencing the only broker leaves every partition without a leader. Kafka 4.3 and 4.4 then drop the markers of a
        // transaction that ends meanwhile: see docs/guides/transactions.md.
        kafka = kafka.config("broker.session.timeout.ms", "60000");
    }
    let kafka = kafka.config("group.consumer.session.timeout.ms", SESSION.as_millis().to_string()).start()?;
    let mut random = fastrand::Rng::with_seed(options.seed);
    let (mut messages, mut faults) = (0, 0);
    for (index, &protocol) in options.protocols.iter().enumerate() {
        let rounds_left = (options.protocols.len() - index) as u32;
        let folder = tempfile::Builder::new().prefix("karafka-soak-").tempdir()?;
        let round = Round {
            kafka: &kafka,
            options,
            protocol,
            folder: folder.path(),
            messages: options.messages.saturating_sub(messages) / u64::from(rounds_left),
            faults: (options.faults - faults) / rounds_left,
            soak_began: began,
            deadline: Instant::now() + options.time_limit.saturating_sub(began.elapsed()) / rounds_left,
        };
        let tally =
            round.run(&mut random).with_context(|| format!("{protocol}, with logs in {}", keep(folder, &kafka)))?;
        println!("{protocol}: {tally}");
        (messages, faults) = (messages + tally.messages, faults + tally.faults);
    }
    let cut = if faults < options.faults { ", cut short by the time limit" } else { "" };
    println!("clean: {messages} messages and {faults} faults in {:.0?}{cut}", began.elapsed());
    Ok(())
}

/// Keeps a failed round's folder, adds the brokers' logs to it, and returns its path.
fn keep(folder: TempDir, kafka: &Kafka) -> String {
    let folder = folder.keep();
    for broker in kafka.folder().into_iter().flat_map(std::fs::read_dir).flatten().flatten() {
        // Not everything there is a broker's folder.
        let _ = std::fs::copy(broker.path().join("server.log"), folder.join(broker.file_name()).with_extension("log"));
    }
    folder.display().to_string()
}
