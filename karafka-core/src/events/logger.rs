//! Writes events to `tracing`, without floods.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{ErrorEvent, ErrorKind, Event, Source};
use crate::extension::Observe;

const WINDOW: Duration = Duration::from_secs(30);
const LINES_PER_WINDOW: usize = 20;
const LONGEST_LINE: usize = 2000;

#[derive(Default)]
pub(super) struct Logger {
    silent: bool,
    windows: Mutex<BTreeMap<ErrorKind, Window>>,
}

/// What was written of one kind of error since `opened`.
struct Window {
    opened: Instant,
    lines: Vec<String>,
    suppressed: u64,
}

impl Window {
    /// If the line may be written, how many were left out since the last one.
    fn admit(&mut self, now: Instant, line: impl FnOnce() -> String) -> Option<(String, u64)> {
        if now.duration_since(self.opened) >= WINDOW {
            self.opened = now;
            self.lines.clear();
        }
        let line = (self.lines.len() < LINES_PER_WINDOW).then(line).filter(|line| !self.lines.contains(line));
        let Some(line) = line else {
            self.suppressed += 1;
            return None;
        };
        self.lines.push(line.clone());
        Some((line, std::mem::take(&mut self.suppressed)))
    }
}

impl Logger {
    pub(super) fn silent() -> Self {
        Self { silent: true, ..Self::default() }
    }

    fn error(&self, error: &ErrorEvent, group: &str) {
        let (kind, now) = (error.kind(), Instant::now());
        let fresh = || Window { opened: now, lines: Vec::new(), suppressed: 0 };
        let admitted =
            self.windows.lock().entry(kind).or_insert_with(fresh).admit(now, || one_line(&error.to_string()));
        let Some((line, suppressed)) = admitted else { return };
        if !tracing::dispatcher::has_been_set() {
            // Without a subscriber a stall would be silent. A closed stderr is no reason to panic.
            let _ = writeln!(std::io::stderr(), "karafka [{kind}] {line}");
        } else if matches!(kind, ErrorKind::FATAL | ErrorKind::STUCK) {
            tracing::error!(target: "karafka", %kind, group, suppressed, "{line}");
        } else {
            tracing::warn!(target: "karafka", %kind, group, suppressed, "{line}");
        }
    }
}

impl Observe for Logger {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        if self.silent {
            return;
        }
        let group = source.subscription_group().map_or("", |group| group.consumer_group());
        match *event {
            Event::Error(error) => self.error(error, group),
            Event::Assigned { partitions } if !partitions.is_empty() => {
                tracing::info!(target: "karafka", group, ?partitions, "assigned")
            }
            Event::Revoked { partitions, lost } => {
                tracing::info!(target: "karafka", group, ?partitions, lost, "revoked")
            }
            Event::PhaseChanged { phase } => tracing::info!(target: "karafka", group, ?phase, "phase changed"),
            Event::Positioned { partition, offset, cause } => {
                tracing::debug!(target: "karafka", group, %partition, %offset, ?cause, "positioned")
            }
            Event::Paused { partition, reason, .. } => {
                tracing::debug!(target: "karafka", group, %partition, ?reason, "paused")
            }
            Event::Resumed { partition } => tracing::debug!(target: "karafka", group, %partition, "resumed"),
            Event::Committed { partition, commit } => {
                tracing::debug!(target: "karafka", group, %partition, offset = %commit.offset(), "committed");
            }
            _ => {}
        }
    }
}

/// Error texts quote messages, so they may hold line breaks and terminal escapes.
fn one_line(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars().take(LONGEST_LINE) {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let start = Instant::now();
        let mut window = Window { opened: start, lines: Vec::new(), suppressed: 0 };
        let written = (0..100).filter_map(|number| window.admit(start, || format!("error {}", number / 2))).count();
        assert_eq!(written, LINES_PER_WINDOW);
        assert_eq!(window.admit(start + WINDOW, || "error 0".into()), Some(("error 0".into(), 61)));
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(one_line("a\nb\x1b[0m é"), "a\\nb\\u{1b}[0m é");
    }
}
