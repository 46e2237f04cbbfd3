//! Asks the brokers about the partitions that no process reports, whose backlog goes on growing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::id_of;
use crate::admin::{Admin, AdminError, PartitionLag};
use crate::app::App;
use crate::fleet::values::RouteId;
use crate::model::message::Topic;
use crate::routing::RouteSpec;

const LIFETIME: Duration = Duration::from_secs(5);

struct Entry {
    admin: Admin,
    /// When the last answer came. `None` while one is awaited.
    answered: Option<Instant>,
    lags: Arc<[PartitionLag]>,
}

#[derive(Default)]
pub(super) struct Lags(Arc<Mutex<BTreeMap<RouteId, Entry>>>);

/// A route's topic, or those that its pattern matches now.
pub(super) async fn topics_of(route: &RouteSpec, admin: &Admin) -> Result<Vec<Topic>, AdminError> {
    if route.kind.pattern().is_none() {
        return Ok(vec![route.topic.clone()]);
    }
    Ok(admin.topics().await?.into_iter().filter(|topic| route.takes_topic(topic)).collect())
}

impl Lags {
    /// What is known of these routes, after waiting up to `patience` for what is out of date. A route whose brokers
    /// refuse has nothing.
    pub(super) async fn of(
        &self,
        app: &App,
        wanted: Vec<RouteId>,
        patience: Duration,
    ) -> BTreeMap<RouteId, Arc<[PartitionLag]>> {
        self.0.lock().retain(|id, _| wanted.contains(id));
        let mut requests = Vec::new();
        for (group, route) in app.routes().filter(|route| wanted.contains(&id_of(*route))) {
            let (id, mut entries) = (id_of((group, route)), self.0.lock());
            let is_new = !entries.contains_key(&id);
            let new = || Entry { admin: app.admin_of(group), answered: None, lags: Arc::default() };
            let entry = entries.entry(id.clone()).or_insert_with(new);
            if is_new || entry.answered.take_if(|at| at.elapsed() >= LIFETIME).is_some() {
                let (admin, route, entries) = (entry.admin.clone(), route.clone(), Arc::clone(&self.0));
                requests.push(tokio::spawn(async move {
                    let lags = async { admin.lag(&id.consumer_group, topics_of(&route, &admin).await?).await }.await;
                    if let Some(entry) = entries.lock().get_mut(&id) {
                        (entry.answered, entry.lags) = (Some(Instant::now()), lags.unwrap_or_default().into());
                    }
                }));
            }
        }
        let deadline = tokio::time::Instant::now() + patience;
        for request in requests {
            _ = tokio::time::timeout_at(deadline, request).await;
        }
        self.0.lock().iter().map(|(id, entry)| (id.clone(), Arc::clone(&entry.lags))).collect()
    }
}
