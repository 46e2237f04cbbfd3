//! All output of the commands. Text is escaped here, so no command can forget to.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use super::error::{CliError, Exit};

pub(super) type Writer<'a> = Box<dyn Write + Send + 'a>;

/// A command calls both [`table`](Self::table) and [`json`](Self::json), and `--json` picks one.
pub(super) struct Console<'a> {
    stdout: Writer<'a>,
    stderr: Writer<'a>,
    json: bool,
    /// The error that ended writing to standard output.
    broken: Option<io::Error>,
}

impl<'a> Console<'a> {
    pub(super) fn new(stdout: Writer<'a>, stderr: Writer<'a>) -> Self {
        Self { stdout, stderr, json: false, broken: None }
    }

    pub(super) fn set_json(&mut self, json: bool) {
        self.json = json;
    }

    /// A line of the result, for people. `--json` leaves it out.
    pub(super) fn say(&mut self, line: impl Display) {
        if !self.json {
            self.print(&escape(&line.to_string()));
        }
    }

    /// A line for standard error: a warning, or progress.
    pub(super) fn note(&mut self, line: impl Display) {
        // There is nowhere left to report that this failed.
        let _ = writeln!(self.stderr, "{}", escape(&line.to_string())).and_then(|()| self.stderr.flush());
    }

    /// `--json` leaves it out.
    pub(super) fn table<const N: usize>(&mut self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        if self.json {
            return;
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape(&cell))));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        self.print(&table.trim_fmt());
    }

    /// The whole result, so a command calls it once. Only `--json` prints it.
    pub(super) fn json(&mut self, value: &impl Serialize) {
        if !self.json {
            return;
        }
        match serde_json::to_string_pretty(value) {
            // serde_json escapes only ASCII's control characters. Any line break that is left is its own formatting.
            Ok(text) => self.print(&replace(&text, |c| c != '\n', |c| format!("\\u{:04x}", u32::from(c)))),
            Err(error) => self.broken = Some(error.into()),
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

/// A cell for something that may be missing.
pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

fn escape(text: &str) -> String {
    replace(text, |_| true, |c| c.escape_default().to_string())
}

/// Escapes each terminal control or bidirectional override character for which `applies` is true.
fn replace(text: &str, applies: fn(char) -> bool, with: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if crate::telemetry::events::is_terminal_control(c) && applies(c) { safe += &with(c) } else { safe.push(c) }
    }
    safe
}
