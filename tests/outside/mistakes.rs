//! Likely mistakes. `tests/install` checks that the compiler's errors have each text below.

use std::rc::Rc;
use std::sync::Arc;

use karafka_core::prelude::*;

struct Pool;

struct Totals;

impl Consumer for Totals {
    async fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
        Ok(())
    }
}

// Says: this function must be async and return `Result<(), Failure>`
// Says: `?` makes a `Failure` of any other error
fn another_error() -> Route {
    Route::each("orders", async |_, _| std::fs::remove_file("lock"))
}

// Says: it returns `Result<(), karafka_core::Failure>`
// Says: code that blocks goes in `Route::each_blocking`
fn not_async() -> Route {
    Route::each("orders", |_, _| Ok::<(), Failure>(()))
}

// Says: found function signature `fn(karafka_core::Context, karafka_core::Message) -> _`
fn swapped() -> Route {
    async fn handle(_: Context, _: Message) -> Result<(), Failure> {
        Ok(())
    }
    Route::each("orders", handle)
}

// Says: future is not `Send` as this value is used across an await
fn not_send() -> Route {
    Route::each("orders", |message, ctx| async move {
        let _kept = Rc::new(message);
        Ok(ctx.commit().await?)
    })
}

// Says: to pass state, use `each_with`
fn captures(pool: Arc<Pool>) -> Route {
    Route::each("orders", async move |_, _| {
        let _borrowed = &pool;
        Ok(())
    })
}

// Says: an `Arc` makes any state `Clone`
fn state_without_clone() -> Route {
    Route::batch_with("orders", Pool, async |_, _, _| Ok(()))
}

// Says: this function must be async and return `Result<_, Failure>`
fn factory_without_result() -> Route {
    Route::consumer("orders", async |_| Totals)
}

// Says: an async `Consumer` goes in `Route::consumer`
fn async_consumer_on_a_thread() -> Route {
    Route::blocking_consumer("orders", |_| Ok(Totals))
}

fn main() {}
