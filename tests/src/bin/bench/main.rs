//! The benchmark: `tests/run bench [--runs N] [WORKLOAD...]`.
//!
//! Kafka and each contender run in processes of their own, and the contenders take turns, so that
//! a ratio compares runs that met the same machine.

mod bare;
mod data;
mod framework;
mod meter;
mod report;
mod trial;
mod workloads;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use karafka_testing::Kafka;

use data::Topics;
use meter::Outcome;
use trial::{Contender, Trial};
use workloads::Workload;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (mut runs, mut filters) = (5, Vec::new());
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--trial" => return contend(&serde_json::from_str(&arguments.next().context("--trial needs a value")?)?),
            "--runs" => {
                runs = arguments
                    .next()
                    .and_then(|runs| runs.parse().ok())
                    .filter(|runs| *runs > 0)
                    .context("--runs needs a number above 0")?
            }
            _ => filters.push(argument),
        }
    }
    let all = workloads::all();
    if let Some(unknown) = filters.iter().find(|filter| all.iter().all(|workload| !workload.name.starts_with(*filter)))
    {
        let names: Vec<_> = all.iter().map(|workload| workload.name).collect();
        bail!(
            "no workload starts with {unknown:?}\nusage: tests/run bench [--runs N] [WORKLOAD...]\nworkloads: {}",
            names.join(", ")
        );
    }
    let kafka = Kafka::builder().full_speed().start_or_use_env()?;
    let (mut topics, mut table) = (Topics::new(&kafka), String::from(report::HEADER));
    for workload in
        all.iter().filter(|at| filters.is_empty() || filters.iter().any(|filter| at.name.starts_with(filter)))
    {
        table += &report::rows(workload, &measure(&kafka, &mut topics, workload, runs)?);
    }
    println!("{table}");
    Ok(())
}

/// The outcomes of each contender, in the workload's order.
fn measure(kafka: &Kafka, topics: &mut Topics<'_>, workload: &Workload, runs: usize) -> Result<Vec<Vec<Outcome>>> {
    let mut outcomes = vec![Vec::new(); workload.entrants.len()];
    // Run 0 warms the broker up, and isn't counted.
    for run in 0..=runs {
        for (entrant, outcomes) in
            workload.entrants.iter().zip(&mut outcomes).take(if run == 0 { 1 } else { usize::MAX })
        {
            let trial = Trial {
                contender: entrant.contender,
                handler: workload.handler,
                brokers: kafka.brokers(),
                topic: topics.get(entrant.data)?,
                group: format!("bench-{:x}", fastrand::u64(..)),
                data: entrant.data,
            };
            let outcome = run_trial(kafka, &trial).with_context(|| format!("{}, {}", workload.name, entrant.name))?;
            eprintln!("{} {run}/{runs} {}: {outcome}", workload.name, entrant.name);
            outcomes.extend((run > 0).then_some(outcome));
        }
    }
    Ok(outcomes)
}

fn run_trial(kafka: &Kafka, trial: &Trial) -> Result<Outcome> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.arg("--trial").arg(serde_json::to_string(trial)?).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the contender ended with {}", output.status);
    let outcome: Outcome = serde_json::from_slice(&output.stdout)?;
    ensure!(
        outcome.handled == trial.data.messages,
        "it handled {} of {} messages",
        outcome.handled,
        trial.data.messages
    );
    let committed: i64 = kafka.committed_offsets(&trial.group, &trial.topic)?.into_values().sum();
    ensure!(committed.unsigned_abs() == outcome.handled, "it committed {committed} of {} messages", outcome.handled);
    Ok(outcome)
}

fn contend(trial: &Trial) -> Result<()> {
    let outcome = match trial.contender {
        Contender::Bare => bare::run(trial)?,
        _ => framework::run(trial)?,
    };
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}
