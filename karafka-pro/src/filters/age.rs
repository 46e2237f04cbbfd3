//! Filters that go by a message's timestamp. A message without one passes both.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::extension::{Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter, Setting, Verdict};
use karafka_core::{InvalidSetting, Message};

#[derive(Clone, Copy)]
pub(crate) struct Delay(pub(crate) Duration);

impl FilterPolicy for Delay {
    fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
        vec![Setting::duration("delay", self.0, |age| Arc::new(Self(age)) as _)]
    }

    fn start(&self) -> MakeFilter {
        let delay = *self;
        Box::new(move |_| Box::new(delay))
    }

    fn delay(&self) -> Duration {
        self.0
    }
}

impl Filter for Delay {
    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        match message.timestamp().map(|written| written.checked_add(self.0)) {
            Some(Some(due)) if due > cx.now().wall() => Verdict::HoldUntil(due),
            Some(None) => Verdict::Hold(Duration::MAX),
            _ => Verdict::Pass,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Expiry(pub(crate) Duration);

impl Expiry {
    /// The time until the message expires, if it ever does.
    fn left(self, message: &Message, cx: &FilterContext<'_>) -> Option<Duration> {
        Some(message.timestamp()?.checked_add(self.0)?.duration_since(cx.now().wall()).unwrap_or_default())
    }
}

impl FilterPolicy for Expiry {
    fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
        vec![Setting::duration("expire_after", self.0, |age| Arc::new(Self(age)) as _)]
    }

    fn start(&self) -> MakeFilter {
        let expiry = *self;
        Box::new(move |_| Box::new(expiry))
    }

    fn check(&self, route: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        let reason = match route.policies::<Delay>().map(|delay| delay.0).max() {
            _ if self.0.is_zero() => "must be more than zero".to_owned(),
            Some(delay) if self.0 <= delay => {
                format!("must be longer than the delay of {delay:?}, or every message expires while it waits")
            }
            _ => return Vec::new(),
        };
        vec![InvalidSetting::new("expire_after", reason)]
    }
}

impl Filter for Expiry {
    fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        if self.keep(message, cx) { Verdict::Pass } else { Verdict::Drop }
    }

    fn keep(&mut self, message: &Message, cx: &FilterContext<'_>) -> bool {
        self.left(message, cx) != Some(Duration::ZERO)
    }

    fn keep_for(&mut self, message: &Message, cx: &FilterContext<'_>) -> Option<Duration> {
        self.left(message, cx)
    }
}
