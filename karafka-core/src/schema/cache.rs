//! Keeps what the registry has said. One request serves all who wait for it, and an outage is never kept.

use std::hash::Hash;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use moka::Expiry;
use moka::policy::EvictionPolicy;

use crate::model::failure::{Failure, FailureKind};
use crate::routing::handler::dependency::wait_for_registry;

/// The least that an entry counts for, which bounds their number.
const LEAST_WEIGHT: usize = 4096;
/// How long it is remembered that a schema is unknown or unusable.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(10);
const MOST_SLOTS: usize = 16;
const LARGEST_IN_A_SLOT: usize = 64 << 10;

/// With the bytes of schema text behind it. A failure here is permanent.
type Entry<V> = Result<(Arc<V>, usize), Failure>;

struct RefusalsExpire;

impl<K, V> Expiry<K, Entry<V>> for RefusalsExpire {
    fn expire_after_create(&self, _: &K, entry: &Entry<V>, _: Instant) -> Option<Duration> {
        entry.is_err().then_some(REFUSAL_LIFETIME)
    }
}

pub(super) struct Cache<K, V>(moka::future::Cache<K, Entry<V>>);

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Send + Sync + 'static> Cache<K, V> {
    pub(super) fn new(bytes: usize) -> Self {
        // A schema that is larger than the whole cache is still kept, alone.
        let most = bytes.clamp(LEAST_WEIGHT, u32::MAX as usize);
        let weigh = move |_: &K, entry: &Entry<V>| entry.as_ref().map_or(0, |it| it.1).clamp(LEAST_WEIGHT, most) as u32;
        let builder = moka::future::Cache::builder().max_capacity(most as u64).weigher(weigh);
        Self(builder.eviction_policy(EvictionPolicy::lru()).expire_after(RefusalsExpire).build())
    }

    #[inline]
    pub(super) async fn get<Fut>(&self, key: K, load: impl FnOnce() -> Fut) -> Result<Arc<V>, Failure>
    where
        Fut: Future<Output = Result<(V, usize), Failure>> + Send + 'static,
    {
        self.entry(key, load).await.map(|(value, _)| value)
    }

    #[inline]
    async fn entry<Fut>(&self, key: K, load: impl FnOnce() -> Fut) -> Entry<V>
    where
        Fut: Future<Output = Result<(V, usize), Failure>> + Send + 'static,
    {
        match self.0.get(&key).await {
            Some(entry) => entry,
            // Boxed, so that a handler's future doesn't grow by the size of a request.
            None => Box::pin(self.load(key, load())).await,
        }
    }

    pub(super) async fn forget(&self, key: &K) {
        self.0.invalidate(key).await;
    }

    /// The request is a task of its own, so that it gets its answer even if each caller gives up sooner.
    async fn load(&self, key: K, load: impl Future<Output = Result<(V, usize), Failure>> + Send + 'static) -> Entry<V> {
        let runtime = tokio::runtime::Handle::try_current().map_err(Failure::unavailable)?;
        let entry = async {
            match load.await {
                Err(outage) if outage.kind() != FailureKind::Permanent => Err(outage),
                loaded => Ok(loaded.map(|(value, size)| (Arc::new(value), size))),
            }
        };
        let cache = self.0.clone();
        let request = runtime.spawn(async move { cache.try_get_with(key, entry).await });
        wait_for_registry(request).await.map_err(Failure::unavailable)?.map_err(Arc::unwrap_or_clone)?
    }
}

/// A cache of what never changes. The first few entries also get slots, from which threads read without writing anything
/// that they share.
pub(super) struct ReadCache<K, V> {
    cache: Cache<K, V>,
    slots: Vec<OnceLock<(K, Arc<V>)>>,
}

impl<K: Copy + Eq + Hash + Send + Sync + 'static, V: Send + Sync + 'static> ReadCache<K, V> {
    pub(super) fn new(bytes: usize) -> Self {
        // A slot is never given up, so all of them together may hold only a small part of the size.
        let count = (bytes / (16 * LARGEST_IN_A_SLOT)).min(MOST_SLOTS);
        Self { cache: Cache::new(bytes), slots: std::iter::repeat_with(OnceLock::new).take(count).collect() }
    }

    #[inline]
    pub(super) async fn read<T, Fut>(
        &self,
        key: K,
        load: impl FnOnce() -> Fut,
        read: impl FnOnce(&V) -> T,
    ) -> Result<T, Failure>
    where
        Fut: Future<Output = Result<(V, usize), Failure>> + Send + 'static,
    {
        if let Some((_, value)) = self.slots.iter().map_while(OnceLock::get).find(|(known, _)| *known == key) {
            return Ok(read(value));
        }
        let (value, size) = self.cache.entry(key, load).await?;
        let mut slots = self.slots.iter().filter(|_| size <= LARGEST_IN_A_SLOT);
        slots.any(|slot| slot.get_or_init(|| (key, Arc::clone(&value))).0 == key);
        Ok(read(&value))
    }
}
