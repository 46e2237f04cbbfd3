//! The consumer that is upgraded. `tests/upgrade` also builds this file against the earlier
//! release, so it may use only that release's API.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use karafka_core::Event;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;

/// Messages with this key fail until the folder has a file of this name.
pub(crate) const WAITING: &str = "waiting";
/// The file to which all members append, which puts their lines in one order.
pub(crate) const JOURNAL: &str = "journal";

struct Member {
    name: String,
    journal: File,
    folder: PathBuf,
}

impl Member {
    fn record(&self, step: std::fmt::Arguments<'_>) {
        // A panic would count as the handler's failure, and leave a gap in the journal.
        if let Err(error) = (&self.journal).write_all(format!("{} {step}\n", self.name).as_bytes()) {
            eprintln!("cannot write the journal: {error}");
            std::process::exit(1);
        }
    }
}

/// The group and the topic are named after the protocol. It stops in good order when its input ends.
#[tokio::main(worker_threads = 2)]
pub(crate) async fn run(arguments: &[String]) -> Result<()> {
    let [name, brokers, protocol, folder] = arguments else { bail!("a member takes NAME BROKERS PROTOCOL FOLDER") };
    let folder = PathBuf::from(folder);
    let journal = File::options().append(true).open(folder.join(JOURNAL))?;
    let member = Arc::new(Member { name: name.clone(), journal, folder });
    let route = Route::each_with(protocol, Arc::clone(&member), handle)
        .parallel_keys(ParallelKeys::by_key())
        .backoff(Backoff::fixed(Duration::from_millis(500)));
    let mut app = App::builder(protocol).brokers(brokers).commit_interval(Duration::from_millis(200)).route(route);
    app = app.consumer_kafka("group.protocol", protocol);
    if protocol == "classic" {
        app = app.consumer_kafka("heartbeat.interval.ms", 200);
    }
    let app = app.on_event(move |event| {
        if let Event::Assigned { partitions, .. } = event {
            partitions.iter().for_each(|at| member.record(format_args!("assigned {}", at.partition())));
        }
    });
    let running = app.build()?.start().await?;
    let handle = running.handle();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        handle.stop();
    });
    Ok(running.handle().stopped().await?)
}

/// The text that it stores with a mark is the message's offset.
async fn handle(member: Arc<Member>, message: Message, ctx: Context) -> Result<(), Failure> {
    let (partition, offset) = (message.partition(), message.offset());
    member.record(format_args!("sees {partition} {}", ctx.offset_metadata().unwrap_or_default()));
    if message.key() == Some(WAITING.as_bytes()) && !member.folder.join(WAITING).exists() {
        return Err("this key waits".into());
    }
    member.record(format_args!("handled {partition} {offset}"));
    Ok(ctx.mark_with_metadata(&message, &offset.to_string())?)
}
