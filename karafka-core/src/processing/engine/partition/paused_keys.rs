//! The keys that an operator has paused, as one partition sees them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use crate::model::message::{Message, Offset};
use crate::routing::RouteSpec;
use crate::routing::steering::Pauses;

#[derive(Default)]
pub(crate) struct PausedKeys {
    /// Those of its topic and of its route that name any key.
    pauses: Vec<Arc<Pauses>>,
    /// The messages that went to the deferral topic for a pause, each with when it is due there.
    deferred: BTreeMap<Offset, SystemTime>,
}

impl PausedKeys {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.pauses.is_empty()
    }

    /// If the keys have changed, returns the deferred messages to look at again.
    pub(crate) fn replace(&mut self, mut pauses: Vec<Arc<Pauses>>, now: SystemTime) -> Option<Vec<Offset>> {
        pauses.retain(|pauses| !pauses.keys.is_empty());
        if self.pauses.iter().map(|it| &it.keys).eq(pauses.iter().map(|it| &it.keys)) {
            return None;
        }
        self.pauses = pauses;
        // One that was due has come back since, and may be deferred for another reason by now.
        Some(std::mem::take(&mut self.deferred).into_iter().filter(|(_, due)| *due > now).map(|it| it.0).collect())
    }

    /// The end of the pause that holds a message, by its own key or by the one that it keeps its order by.
    #[cold]
    pub(crate) fn until(&self, message: &Message, route: &RouteSpec, now: SystemTime) -> Option<SystemTime> {
        let ordering_key = route.ordering_key(message);
        let keys = [message.key(), ordering_key.as_deref()].into_iter().flatten();
        let ends = keys.flat_map(|key| self.pauses.iter().filter_map(move |pauses| pauses.keys.get(key)));
        ends.max().copied().filter(|end| *end > now)
    }

    pub(crate) fn set_deferred(&mut self, offset: Offset, due: SystemTime) {
        self.deferred.insert(offset, due);
    }
}
