//! Many keys of a partition at once.

mod batches;
mod failures;
mod metadata;
mod restarts;
mod scheduling;
mod waiting;

use karafka_pro::ParallelKeys;

fn keys(concurrency: usize) -> ParallelKeys {
    ParallelKeys::by_key().concurrency(concurrency)
}
