//! The heap that a running app's insights take. The count is the whole process's, so this file has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use karafka_core::PartitionStatistics;
use karafka_core::prelude::*;
use karafka_testing::Harness;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.fetch_add(layout.size(), Relaxed);
        // SAFETY: promised by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: promised by the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The heap in use before and after a report of statistics.
async fn around_a_report(harness: &Harness) -> (usize, usize) {
    let before = IN_USE.load(Relaxed);
    harness.set_insights(0, |_| {}).await;
    (before, IN_USE.load(Relaxed))
}

#[tokio::test]
async fn insights_take_at_most_4_kb_a_partition_and_are_freed_when_they_expire() {
    const PARTITIONS: u16 = 200;
    let route = Route::each("t".repeat(249), |_: Message, _: Context| async { Ok(()) });
    let harness = Harness::builder(App::builder("shop").route(route)).partitions(PARTITIONS).start().await.unwrap();
    let (before, after) = around_a_report(&harness).await;
    let each = after.saturating_sub(before) / usize::from(PARTITIONS);
    assert!((size_of::<PartitionStatistics>()..=4096).contains(&each), "{each} bytes a partition");

    harness.lose().await;
    harness.advance(Duration::from_secs(5 * 60 + 1)).await;
    let (before, after) = around_a_report(&harness).await;
    let freed = before.saturating_sub(after) / usize::from(PARTITIONS);
    assert!(freed >= size_of::<PartitionStatistics>(), "{freed} of {each} bytes a partition were freed");
}
