//! Turns what jobs have handled and marked into entries of the ledger.

use std::sync::Arc;

use super::Owned;
use crate::engine::env::Env;
use crate::engine::lane::Running;
use crate::error::CommandError;
use crate::events::{ErrorKind, Event};
use crate::handler::{Activity, Job, OffsetMetadata, Signal};
use crate::message::{LaneId, Offset};

impl Owned {
    /// Reads the marks of all running jobs, and reports those that seem hung.
    pub(super) fn harvest(&mut self, env: &Env) {
        if self.running() == 0 {
            return;
        }
        for index in 0..self.lanes.len() {
            let Some(running) = &mut self.lanes[index].running else { continue };
            let (lane, progress) = (running.job.lane, running.job.handled().max(running.done));
            if progress > running.progress.0 || running.job.is(Activity::Queued) {
                (running.progress, running.reported_hung) = ((progress, env.instant()), false);
            }
            if running.is_hung(env) && !std::mem::replace(&mut running.reported_hung, true) {
                let offset = running.offsets.get(progress).copied();
                let cause = format!("a handler call on lane {lane} has run for over {:?}", env.settings.hung_after);
                let error =
                    offset.into_iter().fold(self.error(ErrorKind::STUCK, cause), |error, at| error.with_offset(at));
                env.source.report(error.with_consequence("give the route a timeout(), or raise hung_after()"));
            }
            self.harvest_lane(lane, env);
        }
    }

    pub(super) fn harvest_lane(&mut self, lane: LaneId, env: &Env) {
        let Some(mut running) = self.lanes[lane.index()].running.take() else { return };
        if running.job.is_current() && !self.is_transactional() {
            let (handled, marks, remark) = running.job.progress();
            let mut done = if self.scope.route.manual_offsets { 0 } else { handled };
            self.adopt(remark);
            for mark in marks {
                match running.offsets.binary_search(&mark) {
                    Ok(index) => done = done.max(index + 1),
                    Err(_) => self.mark_earlier(lane, mark, env),
                }
            }
            if done > running.done {
                let earlier = self.lanes[lane.index()].unmarked.mark_all();
                self.count_as_handled(lane, &running.offsets[running.done..done], earlier, env);
                running.done = done;
            }
        }
        self.lanes[lane.index()].running = Some(running);
    }

    /// A mark of a message that an earlier job of the lane was given.
    fn mark_earlier(&mut self, id: LaneId, offset: Offset, env: &Env) {
        let lane = &mut self.lanes[id.index()];
        let Ok(index) = lane.returned.binary_search(&offset) else {
            return self.policy.succeeded(lane.unmarked.mark(offset));
        };
        let (earlier, covered) = (lane.unmarked.mark_all(), lane.returned.drain(..=index).collect::<Vec<_>>());
        self.count_as_handled(id, &covered, earlier, env);
    }

    /// `earlier` is about how many buffered messages the same mark has covered.
    pub(super) fn count_as_handled(&mut self, lane: LaneId, offsets: &[Offset], earlier: u64, env: &Env) {
        offsets.iter().for_each(|offset| self.finish(*offset));
        self.highest_handled = self.highest_handled.max(offsets.last().copied());
        self.policy.succeeded(earlier + offsets.len() as u64);
        env.source.emit(Event::Handled { partition: self.partition(), lane, offsets, unmarked: false });
    }

    /// A mark through the context of a job that has ended.
    pub(in crate::engine) fn late_mark(&mut self, job: &Job, offset: Offset, text: Option<Arc<str>>, env: &Env) {
        let Some(lane) = self.lanes.get(job.lane.index()).filter(|_| job.is_current()) else { return };
        match &lane.running {
            Some(running) if running.offsets.binary_search(&offset).is_ok() => running.job.mark(offset, text.as_ref()),
            _ => {
                self.adopt(text.map(|text| OffsetMetadata { offset, text }));
                self.mark_earlier(job.lane, offset, env);
            }
        }
    }

    /// Puts each message of a job that has ended where it now belongs.
    pub(super) fn settle_offsets(&mut self, ended: &mut Running, failed: bool, env: &Env) {
        let (lane, manual) = (ended.job.lane, self.scope.route.manual_offsets);
        if manual {
            let (marked, handled) = (ended.done, ended.job.handled().max(ended.done));
            self.lanes[lane.index()].unmarked.push(&ended.offsets[..handled], marked);
            if let offsets @ [.., last] = &ended.offsets[marked..handled] {
                self.remember_age(offsets[0]);
                // Being buffered proves nothing: a message keeps its attempts, and earns no token.
                offsets.iter().for_each(|offset| self.ledger.finish(*offset));
                self.highest_handled = self.highest_handled.max(Some(*last));
                env.source.emit(Event::Handled { partition: self.partition(), lane, offsets, unmarked: true });
            }
            ended.done = handled;
        }
        let unfinished = &ended.offsets[ended.done..];
        unfinished.iter().for_each(|offset| self.ledger.take_back(*offset));
        if manual || self.scope.route.handler.has_instances() {
            let lane = &mut self.lanes[lane.index()];
            lane.returned = unfinished.to_vec();
            // A job that was recalled before its call has shown the instance nothing.
            let broke_off = (failed || ended.job.has(Signal::OwnMarksOnly)) && !unfinished.is_empty();
            lane.closed = manual && broke_off && self.leaving.is_some();
        }
    }

    /// The one way in which a message stops holding the ledger back.
    #[inline]
    pub(super) fn finish(&mut self, offset: Offset) {
        self.ledger.finish(offset);
        if !self.troubles.is_empty() {
            self.forget_trouble(offset);
        }
    }

    pub(super) fn forget_troubles_below(&mut self, offset: Offset) {
        self.troubles.within(Offset::new(0)..offset).into_iter().for_each(|offset| self.forget_trouble(offset));
    }

    pub(super) fn forget_trouble(&mut self, offset: Offset) {
        let Some(trouble) = self.troubles.remove(offset) else { return };
        self.leaving.iter_mut().for_each(|leaving| leaving.cleared(offset));
        if trouble.is_held() {
            self.dormant = false;
            self.scheduler.call(|scheduler| scheduler.released(offset));
        }
        if let Some(letter) = trouble.letter {
            self.letters_due.remove(&offset);
            self.letters_in_flight -= usize::from(letter.ticket.is_some());
            let refusal = || CommandError::Refused(format!("offset {offset} was dealt with in another way first"));
            letter.reply.into_iter().for_each(|reply| reply.send(Err(refusal())));
        }
    }
}

impl Running {
    pub(super) fn is_hung(&self, env: &Env) -> bool {
        env.instant() - self.progress.1 > env.settings.hung_after
    }
}
