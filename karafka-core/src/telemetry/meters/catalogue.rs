//! Every metric's name, unit and help text. Dashboards and alerts depend on the names and labels.

use metrics::{Counter, Gauge, Histogram, Label, Unit};

pub(super) struct Metric {
    name: &'static str,
    unit: Unit,
    help: &'static str,
}

impl Metric {
    pub(super) fn counter(&self, labels: &Labels) -> Counter {
        metrics::describe_counter!(self.name, self.unit, self.help);
        metrics::counter!(target: "karafka", self.name, labels.0.clone())
    }

    pub(super) fn histogram(&self, labels: &Labels) -> Histogram {
        metrics::describe_histogram!(self.name, self.unit, self.help);
        metrics::histogram!(target: "karafka", self.name, labels.0.clone())
    }

    pub(super) fn gauge(&self, labels: &Labels) -> ScopedGauge {
        metrics::describe_gauge!(self.name, self.unit, self.help);
        ScopedGauge(metrics::gauge!(target: "karafka", self.name, labels.0.clone()))
    }
}

#[derive(Clone)]
pub(super) struct Labels(Vec<Label>);

impl Labels {
    pub(super) fn of_group(consumer_group: &str) -> Self {
        Self(Vec::new()).and("group", consumer_group)
    }

    pub(super) fn and(&self, name: &'static str, value: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([Label::new(name, value.to_string())]).collect())
    }
}

/// A gauge that stops reporting when it is dropped. The `metrics` crate can't unregister a gauge, so it is left at NaN,
/// which no alert's comparison matches and which the built-in endpoint leaves out.
pub(super) struct ScopedGauge(Gauge);

impl ScopedGauge {
    /// An unknown value is written too, or an exporter would retire the series as idle.
    pub(super) fn set(&self, value: impl Into<Option<f64>>) {
        self.0.set(value.into().unwrap_or(f64::NAN));
    }
}

impl Drop for ScopedGauge {
    fn drop(&mut self) {
        self.set(None);
    }
}

macro_rules! metrics {
    ($($constant:ident: $name:literal, $unit:ident, $help:literal;)*) => {
        $(pub(super) const $constant: Metric = Metric { name: $name, unit: Unit::$unit, help: $help };)*
    };
}

metrics! {
    FETCHED: "karafka_messages_fetched_total", Count, "Messages taken into memory, repeats included.";
    FETCHED_BYTES: "karafka_fetched_bytes_total", Bytes, "The keys, values and headers of the messages fetched.";
    HANDLED: "karafka_messages_handled_total", Count, "Messages that a handler got through.";
    FILTERED: "karafka_messages_filtered_total", Count, "Messages that a filter dropped.";
    SKIPPED: "karafka_messages_skipped_total", Count, "Messages that a skip rule or an operator discarded.";
    DEAD_LETTERS: "karafka_dead_letters_total", Count, "Messages that a dead letter topic acknowledged.";
    DEFERRED: "karafka_messages_deferred_total", Count, "Messages that moved from their partition to a deferral topic.";
    RETRIES: "karafka_retries_total", Count, "Times that a message was set to wait for another attempt.";
    JOB_TIME: "karafka_job_duration_seconds", Seconds, "The time from handing messages to a lane to the job's end.";
    FAILED_JOBS: "karafka_jobs_failed_total", Count, "Jobs that failed, panicked or timed out.";
    COMMITS: "karafka_commits_total", Count, "Commits of a partition that the broker acknowledged.";
    FAILED_COMMITS: "karafka_commits_failed_total", Count, "Commits of a partition that were refused or got no answer.";
    PAUSES: "karafka_pauses_total", Count, "Times that a partition's fetching stopped, or its reason changed.";
    REBALANCES: "karafka_rebalances_total", Count, "Times that partitions were assigned, revoked or lost.";
    ERRORS: "karafka_errors_total", Count, "Errors reported, by kind.";

    PARTITIONS: "karafka_partitions", Count, "Partitions that this process owns, by state.";
    PAUSED: "karafka_partitions_paused", Count, "Partitions that are not being fetched, by reason.";
    JOBS: "karafka_jobs_running", Count, "Jobs that are running, hooks included.";
    OUTAGE: "karafka_outage_seconds", Seconds, "How long the route has had an outage, or 0.";
    NEXT_PROBE: "karafka_outage_next_probe_seconds", Seconds, "The time until the route's next probe, in an outage.";
    HELD: "karafka_memory_held_bytes", Bytes, "What the messages that a client holds count for in its budget.";
    BUDGET: "karafka_memory_budget_bytes", Bytes, "A client's part of the memory budget for messages that it holds.";

    LAG: "karafka_partition_lag_messages", Count, "The offsets from the partition's commit to its end.";
    LAG_TIME: "karafka_partition_lag_seconds", Seconds, "The age of the partition's first message that is not done.";
    REMAINING: "karafka_partition_remaining_messages", Count, "The partition's lag, less what is done beyond the commit.";
    COMMITTED: "karafka_partition_committed_offset", Count, "The partition's last acknowledged commit.";
    PARTITION_HELD: "karafka_partition_held_bytes", Bytes, "What the partition's messages count for in the budget.";
    FAILING: "karafka_partition_failing_seconds", Seconds, "How long the first failing message has been failing.";
    WAITING: "karafka_partition_waiting_messages", Count, "Messages in the partition that wait on purpose.";
    IN_STORE: "karafka_partition_deferred_messages", Count, "The partition's messages in the deferral topic.";
    STUCK: "karafka_partition_stuck", Count, "1 if the partition will not move until somebody acts, else 0.";
}
