//! A group's lag as `kafka-consumer-groups` reports it: a check that shares no code with the framework.

use super::{Kafka, KafkaTool};
use crate::error::{BrokerError, Result};
use crate::probe::names;

/// What [`Kafka::describe_group`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The partitions that the group has committed or is assigned, by topic and then by number.
    pub partitions: Vec<PartitionLag>,
    /// The table as the tool printed it.
    pub output: String,
}

/// One row of a [`GroupDescription`]. A value that the tool shows as `-` is `None`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionLag {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// The committed offset.
    pub offset: Option<i64>,
    /// The offset that the partition's next message will get.
    pub log_end: Option<i64>,
    /// The log end less the committed offset.
    pub lag: Option<i64>,
}

impl GroupDescription {
    /// The row of one partition.
    pub fn partition(&self, topic: &str, partition: i32) -> Option<&PartitionLag> {
        self.partitions.iter().find(|row| row.topic == topic && row.partition == partition)
    }

    /// The sum of all lags; `None` if there are no rows or the lag of any is unknown, so that
    /// `Some(0)` means caught up.
    pub fn total_lag(&self) -> Option<i64> {
        if self.partitions.is_empty() {
            return None;
        }
        self.partitions.iter().map(|row| row.lag).sum()
    }
}

impl Kafka {
    /// Runs `kafka-consumer-groups --describe` and parses its table. It starts a JVM, so poll
    /// [`committed`](Self::committed) instead.
    ///
    /// # Errors
    /// If there is no such group, and as [`tool`](Self::tool).
    pub fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        names::check_group(group)?;
        let args = ["--describe", &format!("--group={group}")];
        let (output, errors) = self.run_tool(KafkaTool::ConsumerGroups, args)?;
        // The tool exits with 0 after most errors.
        let mut lines = output.lines().chain(errors.lines());
        let failed = lines.any(|line| line.starts_with("Error: "));
        match parse(&output) {
            Some(partitions) if !failed => Ok(GroupDescription { partitions, output }),
            _ => Err(BrokerError::Program {
                program: "kafka-consumer-groups".into(),
                outcome: format!("did not describe group {group}"),
                remedy: "check that the group exists".into(),
                output: output + &errors,
            }),
        }
    }
}

/// The rows of the table, or `None` if one can't be read.
fn parse(output: &str) -> Option<Vec<PartitionLag>> {
    let mut lines =
        output.lines().filter(|line| !line.trim().is_empty()).skip_while(|line| !line.starts_with("GROUP "));
    let Some(header) = lines.next() else {
        return Some(Vec::new());
    };
    // A group's name may hold spaces, so words are counted from where the next column begins.
    // Java pads by UTF-16 units.
    let indent = header.find("TOPIC")?;
    let titles: Vec<_> = header[indent..].split_whitespace().collect();
    let mut rows = Vec::new();
    for line in lines {
        let rest: Vec<u16> = line.encode_utf16().skip(indent).collect();
        let rest = String::from_utf16_lossy(&rest);
        let cell = |title| {
            let column = titles.iter().position(|known| *known == title)?;
            rest.split_whitespace().nth(column)
        };
        let number = |title| match cell(title)? {
            "-" => Some(None),
            digits => digits.parse().ok().map(Some),
        };
        // A member that is assigned nothing has a row too.
        if cell("PARTITION")? == "-" {
            continue;
        }
        rows.push(PartitionLag {
            topic: cell("TOPIC")?.to_owned(),
            partition: cell("PARTITION")?.parse().ok()?,
            offset: number("CURRENT-OFFSET")?,
            log_end: number("LOG-END-OFFSET")?,
            lag: number("LAG")?,
        });
    }
    rows.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    Some(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "
Consumer group 'my grüp' has no active members.

GROUP    TOPIC   PARTITION  CURRENT-OFFSET  LOG-END-OFFSET  LAG  CONSUMER-ID
my grüp  orders  1          -               4               -    a
my grüp  orders  0          7               10              3    -
my grüp  -       -          -               -               -    b
";

    #[test]
    fn rows_are_sorted_and_dashes_are_unknown() {
        let rows = parse(TABLE).unwrap();
        let rows: Vec<_> = rows.iter().map(|r| (r.topic.as_str(), r.partition, r.offset, r.log_end, r.lag)).collect();
        assert_eq!(rows, [("orders", 0, Some(7), Some(10), Some(3)), ("orders", 1, None, Some(4), None)]);
    }

    #[test]
    fn a_broken_row_is_not_skipped() {
        assert_eq!(parse(&TABLE.replace("10 ", "1x ")), None);
    }

    #[test]
    fn unknown_lag_is_not_zero() {
        for partitions in [vec![], parse(TABLE).unwrap()] {
            let output = String::new();
            assert_eq!(GroupDescription { partitions, output }.total_lag(), None);
        }
    }
}
