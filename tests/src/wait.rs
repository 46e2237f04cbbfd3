//! Waiting on conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// How long a test waits for something that should happen. It is far more than any needs, so that
/// a busy machine fails none.
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `look` finds something, and returns it.
pub async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(Instant::now() < deadline, "waited {TIMEOUT:?} in vain for: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Waits until `holds` does.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, async || holds().then_some(())).await;
}

/// Waits until `look` gives `expected`. A failure shows what it gave instead.
pub async fn until_eq<T: PartialEq + Debug>(what: &str, expected: T, mut look: impl FnMut() -> T) {
    let deadline = Instant::now() + TIMEOUT;
    while look() != expected && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(look(), expected, "waiting for: {what}");
}
