//! Exactly-once processing from Kafka to Kafka.

mod pool;

use std::time::Duration;

use karafka_core::{InvalidSetting, Route};

use pool::Pool;

/// Commits each job's records, and its offsets, in one Kafka transaction. Dead letters are transactional too. Readers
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
}

impl Transactions {
    /// Transactional ids begin with `id_prefix`, which is what an ACL must allow. The rest is
    /// unique to each producer of each process, so all processes can share one prefix.
    pub fn new(id_prefix: impl Into<String>) -> Self {
        Self { id_prefix: id_prefix.into(), producers: 32, timeout: Duration::from_secs(30) }
    }

    /// The most transactions that the route has open at once in this process. Each takes a producer, with its own
    /// threads and connections, made when it is first needed. With fewer producers than partitions, slow jobs can delay
    /// others. Default: 32.
    pub fn producers(self, count: usize) -> Self {
        Self { producers: count, ..self }
    }

    /// How long a transaction may be open before the broker aborts it. After a crash, readers of
    /// its topics and the partition's next owner wait that long. One handler call must take less,
    /// and longer jobs are cut short. Default: 30 s.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit, ..self }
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
