//! Records in the ledger what jobs have handled and marked.

use std::sync::Arc;

use super::PartitionProcessor;
use crate::model::message::{LaneId, Offset};
use crate::processing::engine::env::Env;
use crate::processing::engine::partition::{commit_mode::CommitMode, lanes::RunningJob};
use crate::routing::handler::{Job, OffsetMetadata, Signal};
use crate::telemetry::events::{ErrorKind, Event};

impl PartitionProcessor {
    /// Reads the marks of all running jobs, and reports jobs that have begun to hang.
    pub(super) fn collect_all_marks(&mut self, env: &Env) {
        let (mut lanes, running) = ((0..=u16::MAX).map(LaneId::new), self.running());
        for _ in 0..running {
            let Some(mut running) = lanes.find_map(|lane| self.lanes.take(lane)) else { return };
            if running.newly_hung(env) {
                let cause = format!(
                    "a handler call on lane {} has run for over {:?}",
                    running.job.lane, env.settings.hung_after
                );
                let error = self.error_at(ErrorKind::STUCK, cause, running.current_call(env).0);
                env.report(error, "give the route a timeout(), or raise hung_after()");
            }
            self.collect_marks(&mut running, env);
            self.lanes.put_back(running);
        }
    }

    pub(super) fn collect_marks(&mut self, running: &mut RunningJob, env: &Env) {
        if !running.job.is_current() || self.is_transactional() {
            return;
        }
        let (lane, (done, earlier, metadata)) = (running.job.lane, running.read_marks());
        self.metadata.adopt(metadata, &self.scope);
        earlier.into_iter().flatten().for_each(|mark| self.mark_earlier(lane, mark, env));
        if done > running.done() {
            self.lanes.succeeded(running);
            self.count_as_handled(lane, running.finish(done), env);
        }
    }

    /// Applies a mark of a message that an earlier job of the lane was given.
    fn mark_earlier(&mut self, lane: LaneId, offset: Offset, env: &Env) {
        match self.lanes.take_returned(lane, offset) {
            Some(covered) => self.count_as_handled(lane, &covered, env),
            None => self.policy.succeeded(self.mode.mark_buffered(lane, Some(offset))),
        }
    }

    /// Finishes a lane's messages, and with them all that the lane had left unmarked.
    pub(super) fn count_as_handled(&mut self, lane: LaneId, offsets: &[Offset], env: &Env) {
        if self.deferrals.is_none() && self.crashes.is_calm() && self.retries.is_empty() {
            self.ledger.finish(offsets);
        } else {
            offsets.iter().for_each(|offset| self.finish(*offset));
        }
        self.lanes.handled(offsets);
        if !self.is_transactional() {
            self.policy.succeeded(self.mode.mark_buffered(lane, None) + offsets.len() as u64);
        }
        env.source.emit(Event::Handled { partition: self.partition(), lane, offsets, unmarked: false });
    }

    /// Applies a mark that was made through the context of a job that has ended.
    pub(crate) fn late_mark(&mut self, job: &Job, offset: Offset, text: Option<Arc<str>>, env: &Env) {
        match self.lanes.job_on(job.lane) {
            _ if !job.is_current() => {}
            Some(running) if running.offsets().binary_search(&offset).is_ok() => {
                running.job.mark(offset, text.as_ref())
            }
            _ => {
                self.metadata.adopt(text.map(|text| OffsetMetadata { offset, text }), &self.scope);
                self.mark_earlier(job.lane, offset, env);
            }
        }
    }

    /// After a job's end, moves its unmarked messages to the lane's buffer, and frees its unfinished ones.
    pub(super) fn settle_offsets(&mut self, ended: &mut RunningJob, failed: bool, env: &Env) {
        let lane = ended.job.lane;
        if let CommitMode::Manual(manual) = &mut self.mode {
            let handled = ended.job.handled().max(ended.done());
            manual.buffer(lane, &ended.offsets()[..handled], ended.done());
            if let offsets @ [first, ..] = ended.finish(handled) {
                self.remember_age(*first);
                // A buffered message can still fail, so keep its retry count and don't refill the flood guard.
                self.ledger.finish(offsets);
                self.lanes.handled(offsets);
                env.source.emit(Event::Handled { partition: self.partition(), lane, offsets, unmarked: true });
            }
        }
        let (unfinished, is_manual) = (ended.unfinished(), self.mode.manual().is_some());
        self.ledger.take_back(unfinished);
        if is_manual || self.scope.route.handler.has_instances() {
            // A job that was recalled before its call has shown the consumer nothing.
            let broke_off = (failed || ended.job.has(Signal::OwnMarksOnly)) && !unfinished.is_empty();
            self.lanes.set_returned(lane, unfinished, is_manual && broke_off && self.handover.is_some());
        }
    }

    /// Makes a message done, whether it was handled, dropped, skipped or dead-lettered.
    #[inline]
    pub(super) fn finish(&mut self, offset: Offset) {
        let was_due = self.deferrals.as_mut().is_some_and(|deferrals| deferrals.finish(offset));
        // A filter may have dropped it from the ledger already. Its offset may be yet to be fetched, from another log.
        if !was_due || self.ledger.find(offset).is_some() {
            self.ledger.finish(&[offset]);
        }
        if !self.crashes.is_calm() {
            self.crashes.finished(offset);
            // The ledger can't tell a deferred suspect from one that is done.
            self.crashes.clear_suspects(Offset::new(0), |suspect| self.deferrals.is_none() || suspect != offset);
        }
        if !self.retries.is_empty() {
            self.forget_retry(offset);
        }
    }
}
