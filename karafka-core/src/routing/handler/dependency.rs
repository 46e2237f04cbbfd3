//! Tells a job that was cut short while it waited for the schema registry from one whose message is at fault.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Job;
use crate::model::failure::{Failure, FailureKind};

tokio::task_local! {
    pub(super) static JOB: Arc<Job>;
}

/// Runs a job's handler. A timeout that ends a wait for the registry is an outage, and spends no attempt.
pub(crate) async fn watch(job: &Arc<Job>, call: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    JOB.scope(Arc::clone(job), call).await.map_err(|failure| match failure.kind() {
        FailureKind::Retryable if job.registry_waits.load(SeqCst) > 0 => {
            Failure::unavailable(format!("{failure}, while it waited for the schema registry"))
        }
        _ => failure,
    })
}

/// A wait that is dropped stays counted.
pub(crate) async fn wait_for_registry<T>(answer: impl Future<Output = T>) -> T {
    _ = JOB.try_with(|job| job.registry_waits.fetch_add(1, SeqCst));
    let answer = answer.await;
    _ = JOB.try_with(|job| job.registry_waits.fetch_sub(1, SeqCst));
    answer
}
