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
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Transactions {
    id_prefix: String,
    producers: usize,
    timeout: Duration,
    commit_interval: Duration,
}

impl Transactions {
    /// Transactional ids begin with `id_prefix`, which is what an ACL must allow. The rest is
    /// unique to each producer of each process, so all processes can share one prefix.
    pub fn new(id_prefix: impl Into<String>) -> Self {
        let (timeout, commit_interval) = (Duration::from_secs(30), Duration::from_millis(100));
        Self { id_prefix: id_prefix.into(), producers: 32, timeout, commit_interval }
    }

    /// The most transactions that the route has open at once in this process. Each takes a producer, with its own
    /// threads and connections, made when it is first needed. A few serve all partitions, but one that is slow or failing
    /// takes its own. With fewer producers than such partitions, they delay the others. Default: 32.
    pub fn producers(self, count: usize) -> Self {
        Self { producers: count, ..self }
    }

    /// How long a transaction may be open before the broker aborts it. After a crash, readers of
    /// its topics and the partition's next owner wait that long. One handler call must take less,
    /// and longer jobs are cut short. Default: 30 s.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit, ..self }
    }

    /// For how long a busy route's jobs share one transaction, across its partitions. Readers see the records only after
    /// that. It commits sooner when no job has more to do. With zero, each job has its own, which is several times slower
    /// and never calls a handler again for another's failure. At most a quarter of the timeout. Default: 100 ms.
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
