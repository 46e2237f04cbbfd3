//! What can befall a harness's transactional routes.

use std::time::Duration;

use super::Harness;
use crate::simulated_cluster::TransactionFault;

impl Harness {
    /// Makes the next transaction fail: a job's, a dead letter's, or that of a commit alone. Each
    /// further call is for the transaction after.
    pub fn fail_next_transaction(&self, fault: TransactionFault) {
        self.cluster.lock().transactions.faults.push_back(fault);
    }

    /// Like [`lose`](Self::lose), but the app goes on as the owner for `time` before it notices, as
    /// one does that was frozen.
    pub async fn lose_unnoticed(&self, time: Duration) {
        {
            let mut cluster = self.cluster.lock();
            cluster.withheld = cluster.logs.keys().cloned().collect();
            cluster.members().into_iter().for_each(|member| cluster.evict(member, time));
        }
        self.settle().await;
    }
}
