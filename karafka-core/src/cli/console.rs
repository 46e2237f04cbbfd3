//! All output of the commands. Text is escaped here, so no command can forget to.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use comfy_table::{Table, presets};
use serde_json::Value;

use super::error::{CliError, Exit};
use crate::replay::Observer;
use crate::telemetry::events::text::{is_terminal_control, printable};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub(super) type Writer<'a> = Box<dyn Write + Send + 'a>;

/// A command calls both [`table`](Self::table) and [`json`](Self::json), and `--json` picks one.
pub(super) struct Console<'a> {
    stdout: Writer<'a>,
    stderr: Writer<'a>,
    pub(super) as_json: bool,
    last_progress: Option<Instant>,
    /// The error that ended writing to standard output.
    broken: Option<io::Error>,
}

impl<'a> Console<'a> {
    pub(super) fn new(stdout: Writer<'a>, stderr: Writer<'a>) -> Self {
        Self { stdout, stderr, as_json: false, last_progress: None, broken: None }
    }

    /// A line of the result, for people. `--json` leaves it out.
    pub(super) fn say(&mut self, line: impl Display) {
        if !self.as_json {
            self.print(&printable(&line.to_string()));
        }
    }

    /// A line for standard error: a warning, or progress.
    pub(super) fn note(&mut self, line: impl Display) {
        // There is nowhere left to report that this failed.
        let _ = writeln!(self.stderr, "{}", printable(&line.to_string())).and_then(|()| self.stderr.flush());
    }

    /// `--json` leaves it out.
    pub(super) fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = impl AsRef<[String]>>) {
        if self.as_json {
            return;
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        table.add_rows(rows.into_iter().map(|row| Vec::from_iter(row.as_ref().iter().map(|cell| printable(cell)))));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        self.print(&table.trim_fmt());
    }

    /// The whole result, so a command calls it once. Only `--json` prints it.
    pub(super) fn json(&mut self, value: Value) {
        // serde_json escapes only ASCII's control characters. Any line break that is left is its own formatting.
        let is_unsafe = |c| is_terminal_control(c) && c != '\n';
        let escape = |c| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { String::from(c) };
        if self.as_json {
            self.print(&format!("{value:#}").chars().map(escape).collect::<String>());
        }
    }

    fn print(&mut self, text: &str) {
        if self.broken.is_none() {
            self.broken = writeln!(self.stdout, "{text}").and_then(|()| self.stdout.flush()).err();
        }
    }

    /// Reports how the command ended.
    pub(super) fn finish(mut self, outcome: Result<(), CliError>) -> Exit {
        // A closed pipe, as with `| head`, is not a failure.
        let unwritten = self.broken.take().filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        let unwritten = unwritten.map(|error| CliError::failed(format_args!("cannot write the output: {error}")));
        let Some(fault) = outcome.err().or(unwritten) else { return Exit::Done };
        fault.lines.iter().for_each(|line| self.note(line));
        fault.exit
    }
}

impl Observer for Console<'_> {
    fn warn(&mut self, warning: String) {
        self.note(format_args!("warning: {warning}"));
    }

    fn progress(&mut self, line: fmt::Arguments<'_>) {
        if self.last_progress.get_or_insert_with(Instant::now).elapsed() >= PROGRESS_INTERVAL {
            self.last_progress = Some(Instant::now());
            self.note(line);
        }
    }
}

/// A cell for something that may be missing.
pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
