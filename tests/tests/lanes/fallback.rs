//! A partitioner that doesn't know a key, on a route that has no strategy to keep the order.

use karafka_core::Source;
use karafka_core::extension::{Groups, Split};
use karafka_core::prelude::*;
use karafka_testing::Harness;

struct Clueless;

impl Split for Clueless {
    fn split(&mut self, _: &[Message], _: &Source) -> Groups {
        Groups::fallback()
    }
}

#[tokio::test]
async fn the_app_stops_before_a_key_can_run_on_two_lanes() {
    let harness =
        Harness::new(Route::each("orders", |_: Message, _: Context| async { Ok(()) }).partitioner(|_| Clueless)).await;
    harness.send(Record::to("orders").key("a")).await;
    let error = harness.stop().await.unwrap_err().to_string();
    assert!(error.contains("doesn't know some keys"), "{error}");
    harness.assert_committed(0, 0);
}
