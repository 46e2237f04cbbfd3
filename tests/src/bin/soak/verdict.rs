//! Runs every check on a round's entries, and keeps the evidence of the first that fails.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use karafka_core::TopicPartition;
use karafka_testing::{Entry, History};

use crate::options::Mode;
use crate::outputs::{self, Output};
use crate::round::Round;

/// `late_call` is what [`cut_off`](crate::cut_off) found, if anything.
pub(crate) fn judge(
    round: &Round<'_>,
    entries: &[Entry],
    outputs: &[Output],
    late_call: Option<(Entry, Duration)>,
) -> Result<()> {
    let topic = round.protocol.topic(Mode::Transactional);
    let (transactional, others): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| entry.partition.as_ref().is_some_and(|at| at.topic().as_str() == topic));
    if let Err(violation) = History::from_iter(others.into_iter().cloned()).check() {
        let partition = violation.evidence().first().and_then(|entry| entry.partition.as_ref());
        return fail(round, entries, partition, &violation.to_string());
    }
    if let Err((partition, what)) = outputs::check(&transactional, outputs) {
        return fail(round, entries, Some(&partition), &what);
    }
    late_call.map_or(Ok(()), |(call, after)| {
        let what = format!("a member called a handler {after:.1?} after it was cut off, beyond its session\n{call}");
        fail(round, entries, call.partition.as_ref(), &what)
    })
}

fn fail(round: &Round<'_>, entries: &[Entry], partition: Option<&TopicPartition>, what: &str) -> Result<()> {
    let concerns_it = |entry: &&Entry| entry.partition.is_none() || entry.partition.as_ref() == partition;
    let mut file = BufWriter::new(File::create(round.folder.join("history.txt"))?);
    entries.iter().filter(concerns_it).try_for_each(|entry| writeln!(file, "{entry}"))?;
    file.flush()?;
    bail!("{what}\nhistory.txt, among the logs, has all that happened to this partition")
}
