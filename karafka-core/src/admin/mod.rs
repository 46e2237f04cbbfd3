//! Topics and consumer groups.
//!
//! ```no_run
//! use karafka_core::SeekTarget;
//! use karafka_core::admin::{Admin, OffsetReset, TopicSpec};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let admin = Admin::builder().brokers("localhost:9092").build()?;
//! admin.create_topic(&TopicSpec::new("orders", 12).config("retention.ms", 86_400_000)).await?;
//! admin.reset_offsets("shop", &[OffsetReset::to("orders", SeekTarget::End)]).await?;
//! for row in admin.lag("shop", ["orders"]).await? {
//!     println!("{}: {:?}", row.partition, row.lag);
//! }
//! # Ok(()) }
//! ```

#[cfg(feature = "cli")]
mod access;
mod builder;
mod call;
mod configs;
mod error;
mod groups;
mod migration;
mod pool;
mod reset;
mod topics;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::AdminBuilder;
pub use error::AdminError;
pub use groups::PartitionLag;
pub use migration::{TopicChange, TopicPlan, TopicProblem};
pub use reset::{OffsetMove, OffsetReset, ResetPlan};
pub use topics::Watermarks;

use crate::kafka::client::ClientTraits;
pub use crate::kafka::cluster::{ConfigChange, Member, PartitionInfo, TopicConfig, TopicInfo, TopicSpec};
use crate::kafka::ffi::NativeAdmin;
use crate::kafka::oauth::TokenProvider;
use crate::kafka::properties::Properties;
use pool::ClientPool;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

/// Administers a cluster. Get one from [`App::admin`](crate::App::admin), or from
/// [`Admin::builder`].
///
/// An `Admin` connects on first use, and its calls need a tokio runtime. Clones share connections, and dropping it, or
/// a call, never blocks.
///
/// Besides the errors that it names, any call can end in [`Unreachable`](AdminError::Unreachable),
/// [`Authentication`](AdminError::Authentication), [`TimedOut`](AdminError::TimedOut),
/// [`Invalid`](AdminError::Invalid) or [`Kafka`](AdminError::Kafka). The [module](self) has an example.
///
/// # Deadlines
/// Each call has 15 s, or the time that [`with_timeout`](Self::with_timeout) gives it. Within that time, the call
/// retries through a lost connection or a change of leader or coordinator. A request that is safe to repeat is sent
/// again on a new connection after 5 s without an answer, and then at doubling intervals.
///
/// After the deadline, or when a call's future is dropped, a request that had been sent may still be carried out. A
/// request that was waiting for a connection is dropped with its client.
///
/// A call that changes a topic returns once a broker shows the change, and waits 5 s at most for that. Other brokers
/// may take a moment longer.
///
/// # Connections
/// Up to eight requests run at once, among all clones. A connection closes after a minute without use.
///
/// # Panics
/// A call panics if it is polled outside a tokio runtime, or in one without timers.
#[derive(Clone)]
pub struct Admin {
    pool: Arc<ClientPool>,
    read_committed: bool,
    timeout: Duration,
}

impl Admin {
    /// Starts the settings of an `Admin` that belongs to no app.
    pub fn builder() -> AdminBuilder {
        AdminBuilder { access: Default::default() }
    }

    /// `properties` must be valid consumer properties.
    pub(crate) fn new(properties: Properties, tokens: Option<TokenProvider>) -> Self {
        let read_committed = ClientTraits::of(&properties).read_committed;
        Self { pool: Arc::new(ClientPool::new(properties, tokens)), read_committed, timeout: DEFAULT_TIMEOUT }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn properties(&self) -> &Properties {
        &self.pool.properties
    }

    /// A clone with this timeout for each call, capped at 30 minutes. Until then a call retries through an outage.
    /// Default: 15 s.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(NativeAdmin::LONGEST_WAIT), ..self.clone() }
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin")
            .field("brokers", &self.pool.properties.brokers())
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
