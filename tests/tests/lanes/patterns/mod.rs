//! Routes whose topics match a pattern.

mod choosing;
mod kafka;
mod lifetime;

use karafka_core::prelude::*;
use karafka_tests::Log;

/// A route that notes each message as its own name, the topic and the value, and refuses the value `bad`.
fn noting(name: &'static str, seen: &Log<String>) -> Route {
    Route::each_with(name, seen.clone(), move |seen, message: Message, _: Context| async move {
        let value = message.text()?;
        seen.push(format!("{name} {} {value}", message.topic()));
        if value == "bad" { Err(Failure::permanent("it makes no sense")) } else { Ok(()) }
    })
}
