//! The command line.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub(crate) const USAGE: &str = "\
usage: tests/run soak [--NAME VALUE]...
  --messages N      in all, divided among the protocols (100000)
  --faults N        likewise (44)
  --seed N          picks the traffic and the faults (random)
  --time-limit S    seconds after which traffic and faults end early (1800)
  --protocol LIST   cooperative,eager,static,kip-848, one after the other (all)
  --mode LIST       one-lane,virtual-partitions,parallel-keys,transactional,deferral,
                    a topic for each (all)
  --kinds LIST      kill,term,freeze,crash-loop,reset,lose-responses,black-hole,
                    freeze-broker,restart-broker,move-leaders,add-partitions (all)
  --interval S      the fewest seconds from one fault to the next (2)
  --partitions N    of each topic at the start (6)
  --brokers N       3, or 1 without restart-broker and move-leaders (3)
  --debug LIST      librdkafka's debug contexts, such as cgrp, for the members' logs (none)";

/// How long the group waits for a silent member, under every protocol.
pub(crate) const SESSION: Duration = Duration::from_secs(2);
pub(crate) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// An enum whose variants have names on the command line.
macro_rules! choices {
    ($name:ident { $($variant:ident = $text:literal),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($variant),+ }

        impl $name {
            const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $text),+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = anyhow::Error;

            fn from_str(text: &str) -> Result<Self> {
                match text {
                    $($text => Ok(Self::$variant),)+
                    _ => bail!("{text:?} is none of {}", [$($text),+].join(", ")),
                }
            }
        }
    };
}

choices!(Protocol { Cooperative = "cooperative", Eager = "eager", Static = "static", Kip848 = "kip-848" });
choices!(Mode {
    OneLane = "one-lane",
    VirtualPartitions = "virtual-partitions",
    ParallelKeys = "parallel-keys",
    Transactional = "transactional",
    Deferral = "deferral"
});
choices!(Fault {
    Kill = "kill",
    Term = "term",
    Freeze = "freeze",
    CrashLoop = "crash-loop",
    Reset = "reset",
    LoseResponses = "lose-responses",
    BlackHole = "black-hole",
    FreezeBroker = "freeze-broker",
    RestartBroker = "restart-broker",
    MoveLeaders = "move-leaders",
    AddPartitions = "add-partitions"
});

impl Protocol {
    pub(crate) fn group(self) -> String {
        format!("soak-{self}")
    }

    pub(crate) fn topic(self, mode: Mode) -> String {
        format!("{self}.{mode}")
    }

    pub(crate) fn dead_letter_topic(self) -> String {
        format!("{self}.dlq")
    }

    pub(crate) fn deferral_topic(self) -> String {
        format!("{self}.deferred")
    }

    /// Where the transactional route writes. It has one partition, so its order is the order of commits.
    pub(crate) fn output_topic(self) -> String {
        format!("{self}.output")
    }
}

pub(crate) struct Options {
    pub(crate) messages: u64,
    pub(crate) faults: u32,
    pub(crate) seed: u64,
    pub(crate) time_limit: Duration,
    pub(crate) protocols: Vec<Protocol>,
    pub(crate) modes: Vec<Mode>,
    pub(crate) kinds: Vec<Fault>,
    pub(crate) interval: Duration,
    pub(crate) partitions: u16,
    pub(crate) brokers: usize,
    pub(crate) debug: String,
}

impl Options {
    pub(crate) fn parse(arguments: &[String]) -> Result<Self> {
        let mut options = Self {
            messages: 100_000,
            faults: 44,
            seed: fastrand::u64(..1_000_000),
            time_limit: Duration::from_secs(1800),
            protocols: Protocol::ALL.to_vec(),
            modes: Mode::ALL.to_vec(),
            kinds: Fault::ALL.to_vec(),
            interval: Duration::from_secs(2),
            partitions: 6,
            brokers: 3,
            debug: String::new(),
        };
        for pair in arguments.chunks(2) {
            let [name, value] = pair else { bail!("{} needs a value", pair[0]) };
            options.set(name, value).with_context(|| format!("{name} {value}"))?;
        }
        let harms_brokers = options.kinds.iter().any(|kind| matches!(kind, Fault::RestartBroker | Fault::MoveLeaders));
        ensure!(
            options.brokers == 3 || (options.brokers == 1 && !harms_brokers),
            "--brokers is 3, or 1 with --kinds that has neither restart-broker nor move-leaders"
        );
        ensure!(options.partitions > 0, "--partitions is at least 1");
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let seconds = || value.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into()));
        match name {
            "--messages" => self.messages = value.parse()?,
            "--faults" => self.faults = value.parse()?,
            "--seed" => self.seed = value.parse()?,
            "--time-limit" => self.time_limit = seconds()?,
            "--protocol" => self.protocols = list(value)?,
            "--mode" => self.modes = list(value)?,
            "--kinds" => self.kinds = list(value)?,
            "--interval" => self.interval = seconds()?,
            "--partitions" => self.partitions = value.parse()?,
            "--brokers" => self.brokers = value.parse()?,
            "--debug" => self.debug = value.into(),
            _ => bail!("there is no such flag"),
        }
        Ok(())
    }
}

fn list<T: std::str::FromStr<Err = anyhow::Error> + PartialEq>(text: &str) -> Result<Vec<T>> {
    let items: Vec<T> = text.split(',').map(str::parse).collect::<Result<_>>()?;
    ensure!((1..items.len()).all(|index| !items[..index].contains(&items[index])), "it names one twice");
    Ok(items)
}
