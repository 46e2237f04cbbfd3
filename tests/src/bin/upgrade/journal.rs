//! Follows the members' journal as it grows.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::PARTITIONS;
use crate::handovers::{Release, Replay};

pub(crate) struct Journal {
    file: BufReader<File>,
    /// A member may be in the middle of the last line.
    line: String,
    /// The members that have handled a message.
    pub(crate) workers: BTreeSet<String>,
    pub(crate) partitions: [Replay; PARTITIONS as usize],
}

impl Journal {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        File::create(path)?;
        let file = BufReader::new(File::open(path)?);
        Ok(Self { file, line: String::new(), workers: BTreeSet::new(), partitions: Default::default() })
    }

    pub(crate) fn read_on(&mut self) -> Result<()> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            self.apply(&line).with_context(|| format!("at the journal's line {line:?}"))?;
        }
        Ok(())
    }

    fn apply(&mut self, line: &str) -> Result<()> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [member, step, partition, ref rest @ ..] = words[..] else { bail!("it is too short") };
        if step == "handled" {
            self.workers.insert(member.to_owned());
        }
        let release = if member.starts_with("Old") { Release::Old } else { Release::New };
        let replay = self.partitions.get_mut(partition.parse::<usize>()?).context("there is no such partition")?;
        replay.step(release, step, rest.first().map(|offset| offset.parse()).transpose()?)
    }
}
