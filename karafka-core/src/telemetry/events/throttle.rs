//! Keeps one kind of log line from flooding.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(30);
const LINES_PER_WINDOW: usize = 20;

/// What was written of one kind of line since `opened`.
pub(super) struct Throttle {
    opened: Instant,
    lines: Vec<String>,
    suppressed: u64,
}

impl Throttle {
    pub(super) fn new(now: Instant) -> Self {
        Self { opened: now, lines: Vec::new(), suppressed: 0 }
    }

    /// Returns the line if it may be written, with the number that were suppressed since the last one.
    pub(super) fn admit(&mut self, now: Instant, line: impl FnOnce() -> String) -> Option<(String, u64)> {
        if self.is_over(now) {
            self.opened = now;
            self.lines.clear();
        }
        let line = (self.lines.len() < LINES_PER_WINDOW).then(line).filter(|line| !self.lines.contains(line));
        let Some(line) = line else {
            self.suppressed += 1;
            return None;
        };
        self.lines.push(line.clone());
        Some((line, self.take_suppressed()))
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        now.duration_since(self.opened) >= WINDOW
    }

    /// How many suppressed lines have not been reported yet.
    pub(super) fn take_suppressed(&mut self) -> u64 {
        std::mem::take(&mut self.suppressed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        let written = (0..100).filter_map(|number| throttle.admit(start, || format!("error {}", number / 2))).count();
        assert_eq!(written, LINES_PER_WINDOW);
        assert_eq!(throttle.admit(start + WINDOW, || "error 0".into()), Some(("error 0".into(), 61)));
    }
}
