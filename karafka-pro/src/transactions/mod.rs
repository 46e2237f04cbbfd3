//! Exactly-once processing from Kafka to Kafka.

mod pool;

use std::time::Duration;

use karafka_core::{InvalidSetting, Route};

use pool::Pool;

/// Commits jobs' records, and their offsets, in one Kafka transaction. Dead letters are transactional too. Readers
/// with `isolation.level=read_committed` then see each output exactly once.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// async fn copy(batch: Batch, ctx: Context) -> Result<(), Failure> {
///     ctx.producer().send_all(batch.iter().map(|message| Record::to("copies").content_of(message))).await?;
///     Ok(())
/// }
///
/// let with_defaults = Route::batch("orders", copy).transactional("shop");
/// let tuned = Route::batch("orders", copy).transactional(Transactions::new("shop").timeout(Duration::from_secs(10)));
/// ```
///
/// Only what goes through `ctx.producer()` during the call is in the transaction. A handler can still be called twice
/// for one message, so its other effects must be idempotent. A message counts as done when its transaction commits. A
/// busy route's jobs share transactions, as [`commit_interval`](Self::commit_interval) describes.
///
/// # When a job fails
///
/// - If the handler fails, panics or times out, its records are aborted, and the position stays where it was in spite
///   of any marks. The messages before the one at fault run again in a job of their own. If the failure names no
///   message, the marked messages do. A consumer instance is recreated.
/// - If a record is rejected or not acknowledged, the transaction can only abort, even if the handler goes on. The
///   rejection of a record that wasn't awaited counts as its message's failure.
/// - If a record fits its topic only when compressed, its transaction may abort. From then on, the process's
///   transactions write to that topic with gzip, or with zstd for dead letters that need it.
/// - A dead letter is sent once all messages before it are done, in a transaction that commits the offset after it. An
///   operator's command for a later message waits until then.
///
/// # Pauses and seeks
///
/// - A job that pauses or sees `stopping` with messages left may have sent records for messages that it didn't mark, so
///   its records are aborted. After the pause, the marked messages run again alone. If a per-message handler has marked
///   its message, the job commits.
/// - The same goes for a job that seeks, and the partition moves once what the job had handled or marked is committed.
///   So a batch that seeks ahead must first mark the messages whose records are to stay.
/// - An operator's seek aborts what the partition has in a transaction, unless that transaction is already committing.
/// - Starting positions, seeks and skipped messages are committed in transactions too, since a plain commit that
///   arrived late would undo a transaction's commit. After a start or a seek, no job runs until the position is
///   committed.
///
/// # Rebalances and stops
///
/// When the partition is revoked or the app stops, a job that ends within the deadline commits. If another job has made
/// its transaction abort, it first runs again, unless it was too slow to wait for. At the deadline, or if the
/// assignment is lost, the transaction aborts.
///
/// A member that was dropped from its group and wakes up can't commit, because the group rejects the offsets of an old
/// generation.
///
/// # When a transaction fails
///
/// - A failed transaction or a fenced producer is reported as `transaction.error`. The transaction's jobs run again,
///   which doesn't count as an attempt. The last job of each partition first waits for the route's backoff, or for only
///   50 ms at first if a rebalance was the cause.
/// - After a lost connection, the producer reconnects. A producer that doesn't finish a step in time is replaced, with
///   a `transaction.error`. For sending a job's offsets, the limit is a third of the [`timeout`](Self::timeout) plus
///   5 s. For other steps it is the timeout plus 6 s.
/// - A commit that gets no answer is tried three times in all. If the outcome is still unknown, the partition goes on
///   from the group's commit, which the broker gives out only once the transaction is decided. The count of attempts
///   then starts again.
///
/// # Limits
///
/// - Input and output must be on one cluster, of Kafka 2.5 or later. On an older cluster, no handler is called.
/// - Partitions that are assigned together look up their commits together. So after a crash, all of them may wait for
///   one partition's transaction to time out.
/// - `ctx.commit()` is refused. A consumer's hooks send outside any transaction, and can't mark.
/// - `build()` refuses transactions together with lanes, manual offsets, deferral, `start_from`,
///   [`assign`](crate::RouteExt::assign), `isolation.level=read_uncommitted`, `acks=1` or `retries=0`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Transactions {
    id_prefix: String,
    producers: usize,
    timeout: Duration,
    commit_interval: Duration,
}

impl Transactions {
    /// Transactional ids begin with `id_prefix`, which is what a prefixed ACL must allow. A random number for the
    /// process and a number for the producer follow, so all processes can share one prefix.
    pub fn new(id_prefix: impl Into<String>) -> Self {
        let (timeout, commit_interval) = (Duration::from_secs(30), Duration::from_millis(100));
        Self { id_prefix: id_prefix.into(), producers: 32, timeout, commit_interval }
    }

    /// The most transactions that the route has open at once in this process. From 1 to 1,024. Default: 32.
    ///
    /// Each open transaction takes a producer with its own threads and connections, which is created when it is first
    /// needed. A few producers serve all partitions, but a slow or failing partition takes its own. With fewer
    /// producers than such partitions, they delay the others.
    pub fn producers(self, count: usize) -> Self {
        Self { producers: count, ..self }
    }

    /// How long a transaction may be open before the broker aborts it. From a second to a day. Default: 30 s.
    ///
    /// After a crash, readers of the transaction's topics and the partition's next owner wait up to this long, and up
    /// to 10 s more with Kafka's defaults.
    ///
    /// # Long jobs
    ///
    /// One handler call must take less than the timeout. Once a job has taken half of it, a per-message handler's job
    /// commits after the current message, and a batch that then fails is halved. A message that outlasts the timeout on
    /// its own is stuck unless its call fails, so give the route a [`timeout`](Route::timeout) too.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit, ..self }
    }

    /// For how long a busy route's jobs share one transaction, across its partitions in this process. At most a quarter
    /// of the timeout. Default: 100 ms.
    ///
    /// Jobs share because a transaction costs five requests or more. The transaction commits after this interval, or as
    /// soon as no job has more to do, and readers see its records only then. Meanwhile the jobs go on in the next
    /// transaction, which commits only if the one before it has.
    ///
    /// Sharing means that a handler may be called again because of another partition's message. With zero, each job has
    /// its own transaction, which rules that out but is several times slower.
    ///
    /// # When a job fails
    ///
    /// - If the job has sent nothing, the transaction goes on without it.
    /// - If the job has sent something, the transaction aborts. The other jobs in it run again at once, which doesn't
    ///   count as an attempt, and their consumer instances are recreated.
    /// - A rejected record fails the other jobs' sends too. Each job with a failed send runs again in a transaction of
    ///   its own, and only a failure there counts.
    ///
    /// # When a call is slow
    ///
    /// - If a call outlasts the interval, the commit waits for it, but the other partitions' jobs don't. After its
    ///   current message, a per-message handler's job goes on in the next transaction.
    /// - If a call holds other partitions' commit back for 1 s, the transaction aborts and their jobs run again without
    ///   it. The slow call's later sends fail. Its job runs again once the call has returned, which doesn't count as an
    ///   attempt.
    ///
    /// # When jobs stop sharing
    ///
    /// - If a partition keeps others waiting with calls of over 0.5 s, or makes a transaction abort, each of its jobs
    ///   has its own transaction for the next 5 s. The same holds while the partition has a message to retry.
    /// - If aborts waste over a tenth of the route's time, every job has its own transaction until that time is made
    ///   up.
    ///
    /// # Pauses and ticks
    ///
    /// - If a job pauses its partition after sending for a message that it didn't mark, the transaction aborts. The
    ///   partition's earlier jobs in that transaction then run again only after the pause.
    /// - When a consumer's `tick` is due, the partition's transaction commits first, so that the hook sees nothing that
    ///   could still be aborted.
    pub fn commit_interval(self, interval: Duration) -> Self {
        Self { commit_interval: interval, ..self }
    }

    pub(crate) fn install(self, route: Route) -> Route {
        self.check()
            .fold(route, Route::refuse)
            .transaction_source(move |producer| Pool::new(self.clone(), producer.clone()))
    }

    fn check(&self) -> impl Iterator<Item = InvalidSetting> + use<> {
        let (prefix, timeouts) = (&self.id_prefix, Duration::from_secs(1)..=Duration::from_secs(24 * 3600));
        [
            (prefix.trim().is_empty(), "the id prefix must not be empty"),
            (prefix.len() > 200, "the id prefix must be at most 200 bytes long"),
            (prefix.contains(char::is_control), "the id prefix must have no control characters"),
            (!(1..=1024).contains(&self.producers), "producers must be from 1 to 1024"),
            (!timeouts.contains(&self.timeout), "the timeout must be from a second to a day"),
            (
                timeouts.contains(&self.timeout) && self.commit_interval > self.timeout / 4,
                "the commit interval must be at most a quarter of the timeout",
            ),
        ]
        .into_iter()
        .filter(|(wrong, _)| *wrong)
        .map(|(_, reason)| InvalidSetting::new("transactional", reason))
    }
}

impl From<&str> for Transactions {
    fn from(id_prefix: &str) -> Self {
        Self::new(id_prefix)
    }
}

impl From<String> for Transactions {
    fn from(id_prefix: String) -> Self {
        Self::new(id_prefix)
    }
}
