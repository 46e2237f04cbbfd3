//! The options that choose dead letters.

use std::time::SystemTime;

use clap::Args;

use crate::cli::error::CliError;
use crate::cli::loaded_app::LoadedApp;
use crate::cli::selection::Selection;
use crate::console::input;
use crate::console::letters::LetterFilter;
use crate::replay::DlqRoute;

#[derive(Args)]
#[command(next_help_heading = "Choosing letters (every option that is given must hold)")]
pub(super) struct Criteria {
    /// From this source partition; may be repeated
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// With this source offset, or in a range such as 100-200, ends included; may be repeated
    #[arg(long, value_name = "N[-M]", value_parser = offsets)]
    offset: Vec<(i64, i64)>,
    /// Dead-lettered at or after this time, such as 2025-03-01T14:30:00Z or '90m ago'
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    since: Option<SystemTime>,
    /// Dead-lettered before this time
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    until: Option<SystemTime>,
    /// With exactly this key; may be repeated
    #[arg(long, value_name = "TEXT")]
    key: Vec<String>,
    /// Whose error contains this text
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
    #[command(flatten)]
    routes: Selection,
}

impl Criteria {
    /// The chosen routes that have a dead letter queue. It is an error if there is none.
    pub(super) fn routes(&self, session: &LoadedApp) -> Result<Vec<DlqRoute>, CliError> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since >= until) {
            return Err(CliError::usage("--since must be earlier than --until"));
        }
        let routes: Vec<_> = self.routes.pick(&session.app)?.into_iter().filter_map(DlqRoute::new).collect();
        if routes.is_empty() {
            return Err(CliError::usage("none of these routes has a dead letter queue; `info` lists the routes"));
        }
        Ok(routes)
    }

    /// Whether routes were chosen explicitly. If not, `dlq list` shows other apps' dead letters too.
    pub(super) fn names_routes(&self) -> bool {
        self.routes != Selection::default()
    }

    pub(super) fn filter(&self) -> LetterFilter {
        LetterFilter {
            partitions: self.partition.clone(),
            offsets: self.offset.clone(),
            since: self.since,
            until: self.until,
            keys: self.key.iter().map(|key| key.as_str().into()).collect(),
            error: self.error.clone(),
            ..LetterFilter::default()
        }
    }
}

fn offsets(text: &str) -> Result<(i64, i64), &'static str> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let range = from.trim().parse().ok().zip(to.trim().parse().ok());
    range.filter(|(from, to)| from <= to).ok_or("expected an offset such as 41, or a rising range such as 100-200")
}
