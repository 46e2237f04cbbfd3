//! `topics plan` and `topics migrate`.

use clap::Subcommand;
use serde_json::json;

use super::arguments::Confirmation;
use super::console::Console;
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use crate::admin::TopicPlan;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show how the cluster differs from the declared topics
    Plan,
    /// Create topics, add partitions and change configs, as `plan` shows; nothing is deleted
    Migrate(Confirmation),
}

pub(super) async fn run(command: Command, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let admin = session.timed(session.app.admin());
    let plan = session.app.plan_topics(&admin).await?;
    show(&plan, console);

    let half_done = |error| {
        CliError::failed(format_args!("{error} (the changes before it were made; `topics plan` shows the rest)"))
    };
    let applied = match command {
        Command::Migrate(consent) if !plan.changes().is_empty() => match consent.require() {
            Ok(()) => admin.migrate(&plan).await.map(|()| true).map_err(half_done),
            Err(fault) => Err(fault),
        },
        _ => Ok(false),
    };
    let mut report = json!(plan);
    report["applied"] = json!(matches!(applied, Ok(true)));
    for (index, change) in plan.changes().iter().enumerate() {
        report["changes"][index]["warning"] = json!(change.warning());
    }
    console.json(report);
    if applied? {
        console.say("");
        console.say("The changes were made.");
    }
    match plan.problems() {
        [] => Ok(()),
        _ => Err(CliError::new(Exit::Incomplete, "the cluster differs from the code in ways that migrate cannot fix")),
    }
}

fn show(plan: &TopicPlan, console: &mut Console<'_>) {
    if plan.is_empty() {
        return console.say("The cluster has every topic as it is declared.");
    }
    let mut rows = Vec::new();
    for change in plan.changes() {
        rows.push([change.topic().to_string(), change.to_string()]);
        rows.extend(change.warning().map(|warning| [String::new(), format!("  warning: {warning}")]));
    }
    rows.extend(plan.problems().iter().map(|problem| [problem.topic().to_string(), format!("impossible: {problem}")]));
    console.table(&["TOPIC", "CHANGE"], rows);
}
