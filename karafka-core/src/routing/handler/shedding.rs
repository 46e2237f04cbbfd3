//! Lets an async per-message job give its later messages back while one call waits.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use super::Job;
use crate::model::time::after;

/// Watches the calls of one job. It does nothing for a call that never waits.
pub(super) struct Shedder<'a> {
    job: &'a Arc<Job>,
    messages: usize,
    /// The index of the last call that waited.
    waited_on: Option<usize>,
    alarm: Option<Pin<Box<Sleep>>>,
    shed: bool,
}

impl<'a> Shedder<'a> {
    pub(super) fn new(job: &'a Arc<Job>, messages: usize) -> Self {
        Self { job, messages, waited_on: None, alarm: None, shed: false }
    }

    /// Drives the call for the message at `index`.
    #[inline]
    pub(super) fn watch<F: Future>(&mut self, index: usize, mut call: Pin<&mut F>) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            let poll = call.as_mut().poll(cx);
            if poll.is_pending() {
                self.waiting(index, cx);
            }
            poll
        })
    }

    /// Whether the job must end after its current call, as the later messages are no longer its own.
    #[inline]
    pub(super) fn has_shed(&self) -> bool {
        self.shed
    }

    pub(super) fn has_waited(&self) -> bool {
        self.waited_on.is_some()
    }

    fn waiting(&mut self, index: usize, cx: &mut Context<'_>) {
        let first_wait = self.waited_on.replace(index) != Some(index);
        let Some(timeout) = self.job.sheds_after.filter(|_| !self.shed && index + 1 < self.messages) else { return };
        if timeout.is_zero() || self.has_lasted(timeout, first_wait, cx) {
            self.shed = true;
            self.job.shed_after(index);
        }
    }

    fn has_lasted(&mut self, timeout: Duration, first_wait: bool, cx: &mut Context<'_>) -> bool {
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)));
        if first_wait {
            alarm.as_mut().reset(after(Instant::now().into_std(), timeout).into());
        }
        alarm.as_mut().poll(cx).is_ready()
    }
}
