//! `tests/run simulate [SUITE] FROM TO` runs the seeds from FROM up to TO. `tests/run simulate
//! [SUITE] SEED [--trace]` runs one, and prints what happened in it.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use karafka_core::Failure;
use karafka_testing::Simulation;
use karafka_tests::SUITES;

/// After this many bad seeds, more would say nothing new.
const ENOUGH: u64 = 10;

fn main() -> ExitCode {
    let (flags, mut numbers): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument == "--trace");
    let named = SUITES.iter().find(|(name, _)| numbers.first().is_some_and(|first| first == name));
    numbers.drain(..usize::from(named.is_some()));
    let simulation = named.unwrap_or(&SUITES[0]).1();
    let numbers: Result<Vec<u64>, _> = numbers.iter().map(|number| number.parse()).collect();
    let clean = match (numbers.as_deref(), flags.is_empty()) {
        (Ok(&[seed]), quiet) => one(&simulation, seed, !quiet),
        (Ok(&[from, to]), true) if from < to => many(&simulation, from, to),
        _ => {
            eprintln!("usage: tests/run simulate [SUITE] FROM TO\n       tests/run simulate [SUITE] SEED [--trace]");
            let names = Vec::from_iter(SUITES.iter().map(|(name, _)| *name));
            eprintln!("SUITE is one of {}, and by default the first", names.join(", "));
            return ExitCode::from(2);
        }
    };
    if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn one(simulation: &Simulation, seed: u64, trace: bool) -> bool {
    let report = simulation.run(seed);
    let history = if trace { report.history().to_string() } else { String::new() };
    // The reader may be `head`.
    let _ = writeln!(std::io::stdout(), "{history}{report}");
    report.violation().is_none()
}

fn many(simulation: &Simulation, from: u64, to: u64) -> bool {
    let began = Instant::now();
    let (next, finished, bad) = (AtomicU64::new(from), AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| *seed < to && bad.load(Relaxed) < ENOUGH)
        {
            let complaint = match Failure::catch(|| simulation.run(seed)) {
                Ok(report) => report.violation().map(|_| report.to_string()),
                Err(panic) => Some(format!("seed {seed}: {panic}")),
            };
            if let Some(complaint) = complaint {
                bad.fetch_add(1, Relaxed);
                println!("{complaint}\n");
            }
            if (finished.fetch_add(1, Relaxed) + 1).is_multiple_of(10_000) {
                eprintln!("{} of {} seeds", finished.load(Relaxed), to - from);
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let (finished, bad) = (finished.into_inner(), bad.into_inner());
    println!(
        "{finished} seeds, {bad} bad, {:.0} a second on {threads} threads",
        finished as f64 / began.elapsed().as_secs_f64()
    );
    bad == 0
}
