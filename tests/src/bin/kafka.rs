//! Starts one Kafka broker, prints its address, and stops it on SIGINT or SIGTERM.
//!
//! With `--until-stdin-closes` it also stops at the end of its input, so that it goes with the
//! script that started it even if that is killed. `--full-speed` makes it fit for benchmarks.

use std::io;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, bail};
use karafka_testing::Kafka;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match serve().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn serve() -> anyhow::Result<()> {
    let (mut watch_stdin, mut builder) = (false, Kafka::builder());
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--until-stdin-closes" => watch_stdin = true,
            "--full-speed" => builder = builder.full_speed(),
            other => bail!("unknown argument {other:?}; usage: kafka [--until-stdin-closes] [--full-speed]"),
        }
    }

    eprintln!("Starting Apache Kafka; the first run downloads it");
    let started = Instant::now();
    let kafka = builder.start()?;
    let mut interrupt = signal(SignalKind::interrupt()).context("listening for SIGINT")?;
    let mut terminate = signal(SignalKind::terminate()).context("listening for SIGTERM")?;
    eprintln!(
        "Kafka {} is ready after {:.1?}; its logs are in {}",
        kafka.version().unwrap_or_default(),
        started.elapsed(),
        kafka.folder().unwrap_or_default().display()
    );
    println!("{}", kafka.brokers());

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        () = end_of_stdin(), if watch_stdin => {}
    }
    Ok(())
}

/// Reads on a plain thread, as the runtime would wait for one of its own when it shuts down.
async fn end_of_stdin() {
    let (ended, end) = oneshot::channel();
    std::thread::spawn(move || ended.send(io::copy(&mut io::stdin(), &mut io::sink())));
    let _ = end.await;
}
