//! The benchmark: `tests/run bench [--runs N] [--peers] [WORKLOAD...]`.
//!
//! Kafka and each contender run in processes of their own, and the contenders take turns, so that
//! a ratio compares runs that met the same machine.

mod avro;
mod bare;
mod data;
mod framework;
mod ideal;
mod meter;
mod producer;
mod report;
mod trial;
mod waiting;
mod workloads;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use karafka_core::Reader;
use karafka_pro::{Start, TopicIterator};
use karafka_testing::Kafka;

use meter::Outcome;
use report::Row;
use trial::{Contender, Handler, Setup, Trial, Trouble};
use workloads::Workload;

const PEERS: &str = "target/peers";
const RESULTS: &str = "target/bench";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (mut runs, mut peers, mut filters) = (5, false, Vec::new());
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
            "--peers" => peers = true,
            _ => filters.push(argument),
        }
    }
    let mut workloads = workloads::all();
    if let Some(unknown) =
        filters.iter().find(|filter| workloads.iter().all(|workload| !workload.name.starts_with(*filter)))
    {
        let names: Vec<_> = workloads.iter().map(|workload| workload.name).collect();
        bail!(
            "no workload starts with {unknown:?}\nusage: tests/run bench [--runs N] [--peers] [WORKLOAD...]\nworkloads: {}",
            names.join(", ")
        );
    }
    workloads.retain(|workload| filters.is_empty() || filters.iter().any(|filter| workload.name.starts_with(filter)));
    ensure!(!peers || Command::new("tests/peers/build").status()?.success(), "tests/peers/build failed");
    let takes_part = |setup: &Setup| !matches!(&setup.contender, Contender::Peer(name, _) if !(peers && Path::new(PEERS).join(name).exists()));
    workloads.iter_mut().for_each(|workload| workload.entrants.retain(|(_, setup)| takes_part(setup)));

    let (kafka, mut rows) = (Kafka::builder().full_speed().start_or_use_env()?, Vec::new());
    std::fs::create_dir_all(RESULTS)?;
    for workload in &workloads {
        rows.extend(measure(&kafka, workload, runs)?);
        std::fs::write(Path::new(RESULTS).join("table.md"), report::table(&rows))?;
        std::fs::write(Path::new(RESULTS).join("chart.svg"), report::chart(&rows))?;
    }
    println!("{}\nThe table and a chart are in {RESULTS}.", report::table(&rows));
    Ok(())
}

fn measure(kafka: &Kafka, workload: &Workload, runs: usize) -> Result<Vec<Row>> {
    let row = |(name, setup): &(&'static str, Setup)| {
        let ours = !matches!(setup.contender, Contender::Bare | Contender::Ideal(_) | Contender::Peer(..));
        Row { workload: workload.name, name, ours, outcomes: Vec::new() }
    };
    let mut rows: Vec<_> = workload.entrants.iter().map(row).collect();
    let trial = |name: &str, setup, run| {
        let outcome = run_trial(kafka, setup).with_context(|| format!("{}, {name}", workload.name))?;
        eprintln!("{} {run}/{runs} {name}: {outcome}", workload.name);
        anyhow::Ok(outcome)
    };
    // Run 0 warms the broker up, and isn't counted. Its JIT takes a minute over transactions.
    for (index, (name, setup)) in workload.entrants.iter().enumerate() {
        let warm_ups = if setup.contender == Contender::Transactions { 3 } else { usize::from(index == 0) };
        (0..warm_ups).try_for_each(|_| trial(name, setup, 0).map(drop))?;
    }
    for run in 1..=runs {
        for ((name, setup), row) in workload.entrants.iter().zip(&mut rows) {
            row.outcomes.push(trial(name, setup, run)?);
        }
    }
    Ok(rows)
}

fn run_trial(kafka: &Kafka, setup: &Setup) -> Result<Outcome> {
    let group = format!("bench-{:x}", fastrand::u64(..));
    let paced = setup.handler == Handler::Latency;
    let has_input = !paced && setup.handler != Handler::Produce;
    let topic = if has_input { setup.data.write(kafka)? } else { format!("{group}-input") };
    let trial = Trial { setup: setup.clone(), brokers: kafka.brokers(), topic, group };
    let scratch = if paced { Some(trial.topic.clone()) } else { setup.sends().then(|| trial.output()) };
    scratch.iter().try_for_each(|topic| kafka.create_topic(topic, setup.data.partitions))?;
    setup.deferred.into_iter().try_for_each(|count| waiting::write(kafka, &trial, count))?;
    let fleet = trial.fleet_topic();
    fleet.iter().try_for_each(|topic| kafka.create_topic_with(topic, 2, &[("cleanup.policy", "compact")]))?;

    let child = command(&trial)?.stdout(Stdio::piped()).spawn()?;
    if paced {
        setup.data.write_paced(&trial.brokers, &trial.topic);
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "the contender ended with {}", output.status);
    let outcome = serde_json::from_slice(&output.stdout)?;
    check(kafka, &trial, &outcome)?;
    let deferral = setup.deferred.map(|_| trial.deferral_topic());
    scratch.iter().chain(&deferral).chain(&fleet).try_for_each(|topic| kafka.delete_topic(topic))?;
    Ok(outcome)
}

fn command(trial: &Trial) -> Result<Command> {
    let Contender::Peer(name, concurrency) = &trial.setup.contender else {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--trial").arg(serde_json::to_string(trial)?);
        return Ok(command);
    };
    let work = match trial.setup.handler {
        Handler::Nothing => "nothing".into(),
        Handler::Json => "json".into(),
        Handler::Avro(false) => format!("avro:{}", avro::definition(&[])),
        Handler::Forward => format!("forward:{}", trial.output()),
        Handler::Wait(millis) => format!("wait:{millis}"),
        other => bail!("a peer has no handler {other:?}"),
    };
    let mut command = Command::new(Path::new(PEERS).join(name));
    command.args([
        &trial.brokers,
        &trial.topic,
        &trial.group,
        &trial.setup.wanted().to_string(),
        &work,
        &concurrency.to_string(),
    ]);
    Ok(command)
}

/// That everything was handled, committed and sent on.
fn check(kafka: &Kafka, trial: &Trial, outcome: &Outcome) -> Result<()> {
    let (setup, wanted) = (&trial.setup, trial.setup.wanted());
    ensure!(outcome.handled == wanted, "it handled {} of {wanted} messages", outcome.handled);
    if setup.handler != Handler::Produce {
        let committed = kafka.committed_offsets(&trial.group, &trial.topic)?.into_values().sum::<i64>().unsigned_abs();
        // The first message's key is among those that fail.
        let nothing = setup.trouble == Trouble::FailingKeys || matches!(setup.contender, Contender::Ideal(_));
        ensure!(committed == if nothing { 0 } else { wanted }, "it committed {committed} of {wanted} messages");
    }
    if setup.sends() {
        let sent = count_committed(&trial.brokers, &trial.output())?;
        ensure!(sent == wanted, "it sent {sent} of {wanted} messages");
    }
    Ok(())
}

/// Offsets won't do, since aborted records and transactions' markers take some.
#[tokio::main]
async fn count_committed(brokers: &str, topic: &str) -> Result<u64> {
    let reader = Reader::builder().brokers(brokers).build()?;
    let (mut messages, mut count) = (TopicIterator::builder(reader).topic(topic, Start::Earliest).start().await?, 0);
    while let Some(message) = messages.next().await {
        count += message.map(|_| 1)?;
    }
    Ok(count)
}

fn contend(trial: &Trial) -> Result<()> {
    let outcome = match trial.setup.contender {
        _ if trial.setup.handler == Handler::Produce => producer::run(trial)?,
        Contender::Bare => bare::run(trial)?,
        Contender::Ideal(concurrency) => ideal::run(&trial.setup, concurrency)?,
        _ => framework::run(trial)?,
    };
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}
