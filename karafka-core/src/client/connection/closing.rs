//! Ending a connection by a deadline.

use std::time::{Duration, Instant};

use super::Connection;
use crate::protocol::Notice;

/// How long closing waits for a classic group to give a new member its id.
const FIRST_JOIN_PATIENCE: Duration = Duration::from_secs(1);

impl Connection {
    /// Leaves the group and frees the client. It returns by `deadline`, and says whether the
    /// group was told.
    pub(crate) fn close(mut self, deadline: Instant) -> bool {
        // Or it would subscribe again.
        self.discovery = None;
        self.release();
        // An unsubscribe leaves the group, and a static member means to keep its place. One that was
        // overtaken would put the unsubscribe off for ever.
        if self.is_abandoned() {
            self.decline(false);
        } else if self.is_subscribed() && !self.settings.traits.static_member {
            self.await_id(deadline);
            // During a rebalance it is put off until a coordinator answers, so it is asked for again.
            self.serve_until(deadline, |connection| connection.client.unsubscribe().is_err() || connection.may_close());
        }
        let left =
            self.client.begin_close().is_ok() && self.serve_until(deadline, |connection| connection.client.is_closed());
        let (alive, ended) = crossbeam_channel::bounded::<()>(0);
        // If no thread can be had, the client is dropped here, without a deadline.
        let _ = std::thread::Builder::new().name("karafka-close".into()).spawn(move || drop((self, alive)));
        let _ = ended.recv_deadline(deadline);
        left
    }

    /// A classic group that has given out an id holds its rebalances until that member joins or
    /// leaves, or a session has passed. Only a member that has received its id can leave.
    fn await_id(&mut self, deadline: Instant) {
        let now = Instant::now();
        let patience = FIRST_JOIN_PATIENCE.min(deadline.saturating_duration_since(now) / 2);
        self.serve_until(now + patience, |connection| {
            connection.outage.is_some() || connection.client.handle().fatal_error().is_some() || !connection.has_no_id()
        });
    }

    /// A classic member that is closed while librdkafka is still giving its partitions up never
    /// tells the group, which then waits out its session.
    fn may_close(&self) -> bool {
        self.feeds.partitions().next().is_none()
            && (self.settings.traits.broker_assigns || self.client.standing().is_none_or(|(_, has_id)| !has_id))
    }

    fn serve_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) -> bool {
        self.serve_noting(deadline, done, drop)
    }

    /// Serves events once the partitions are finished with, so any that is asked for is given back.
    pub(super) fn serve_noting(
        &mut self,
        deadline: Instant,
        done: impl Fn(&Self) -> bool,
        mut note: impl FnMut(Notice),
    ) -> bool {
        loop {
            let seen = self.doorbell.rings();
            while let Some(notice) = self.poll() {
                note(notice);
                self.release();
            }
            let now = Instant::now();
            if done(self) || now >= deadline {
                return done(self);
            }
            self.doorbell.wait(seen, deadline.min(now + Duration::from_millis(20)));
        }
    }
}
