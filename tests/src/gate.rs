//! Holding a handler until the test lets it go.

use std::time::Duration;

use tokio::sync::watch;

/// Holds handlers up until the test opens it.
#[derive(Clone, Debug, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    /// Lets everybody through, from now on.
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    /// Whether it has been opened.
    pub fn is_open(&self) -> bool {
        *self.0.borrow()
    }

    /// How many are waiting at it. A cancelled handler no longer is.
    pub fn waiting(&self) -> usize {
        self.0.receiver_count()
    }

    /// Waits until it is open.
    pub async fn pass(&self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }

    /// Blocks the thread until it is open.
    pub fn pass_blocking(&self) {
        let open = self.0.subscribe();
        while !*open.borrow() {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
