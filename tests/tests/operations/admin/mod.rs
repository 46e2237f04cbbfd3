//! The admin API.

mod groups;
mod migration;
mod outages;
mod topics;

use karafka_core::admin::Admin;
use karafka_core::prelude::*;
use karafka_tests::{Fixture, PATIENCE};

fn admin(fixture: &Fixture) -> Admin {
    Admin::builder().brokers(fixture.kafka.brokers()).build().unwrap().with_timeout(PATIENCE)
}

/// A route whose handler does nothing.
pub(crate) fn idle(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Ok(()) })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let said = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(said.contains(words), "{words:?} is missing from: {said}");
}
