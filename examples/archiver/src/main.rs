//! Archives a topic as files of JSON lines, which it closes by size or by age. With manual offsets,
//! nothing is committed before its file is on disk, and each message ends up in exactly one file.
//!
//! ```sh
//! mkdir archive
//! cargo run -p archiver -- server --brokers localhost:9092 \
//!     --set archiver.topic=events --set archiver.folder=archive
//! ```
//!
//! `archiver.file_bytes` and `archiver.file_age` set the limits, by default 64 MiB and 5 minutes.
//! A file is also finished at a stop, and when a rebalance revokes its partition. Every command needs the settings
//! `archiver.topic` and `archiver.folder`. Of the framework, the program needs only `karafka-core`, with `cli`.
//!
//! # The files
//!
//! Each partition's files go to `FOLDER/TOPIC/PARTITION`. A line is one message. Bytes are written as a string if they
//! are UTF-8, and otherwise as an array of numbers:
//!
//! ```json
//! {"headers":[["raw",[255]]],"key":null,"offset":41,"payload":"tea","timestamp":1798187278760}
//! ```
//!
//! # How it works
//!
//! 1. Lines go to a hidden draft file. Their messages aren't marked yet, so they hold the commit back.
//! 2. The draft is synced and renamed, the folder is synced, and only then is the file's last message marked.
//! 3. A file is named for the offset after the previous file's last, and the rename never replaces a file. So if a
//!    partition has two owners for a moment, only one of them can add the next file.
//! 4. A new consumer instance, as after any failure, removes drafts and skips the messages that the files cover.
//!
//! # Limits
//!
//! - All processes must share the folder. Whatever moves files away must leave each partition's newest file.
//! - Offsets that the folder covers are ignored, so a recreated topic needs a new folder.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant, UNIX_EPOCH};

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, cli};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const DRAFT_PREFIX: &str = ".draft-";

#[derive(Clone, Copy)]
struct Limits {
    bytes: u64,
    age: Duration,
}

/// A file that is still being written. Dropping it removes it.
struct Draft {
    file: BufWriter<NamedTempFile>,
    bytes: u64,
    begun: Instant,
    last: Position,
}

/// The writer of one partition's folder.
struct Archiver {
    folder: PathBuf,
    limits: Limits,
    /// The offset after the last one in a finished file, and so the next file's name.
    next: i64,
    draft: Option<Draft>,
}

impl Archiver {
    /// Also runs after each failure, so it is the only recovery that there is.
    fn open(root: &Path, limits: Limits, lane: &Lane) -> Result<Self, Failure> {
        let folder = root.join(lane.topic().as_str()).join(lane.partition().to_string());
        fs::create_dir_all(&folder)?;
        let mut newest = None;
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DRAFT_PREFIX)) {
                fs::remove_file(path)?;
            } else if path.extension().is_some_and(|extension| extension == "jsonl") {
                newest = newest.max(Some(path));
            }
        }
        // The folders may be new, and the last owner may have died before it synced the newest name.
        folder.ancestors().take(3).try_for_each(sync)?;
        let next = match newest {
            Some(path) => last_offset(&path).map_err(|error| format!("{}: {error}", path.display()))? + 1,
            None => 0,
        };
        Ok(Self { folder, limits, next, draft: None })
    }

    fn append(&mut self, message: &Message) -> Result<&Draft, Failure> {
        let draft = match &mut self.draft {
            Some(draft) => draft,
            none => {
                // Unlike a temporary file's own, these permissions follow the umask.
                let mut builder = tempfile::Builder::new();
                let file = builder.prefix(DRAFT_PREFIX).make_in(&self.folder, |path| File::create_new(path))?;
                none.insert(Draft {
                    file: BufWriter::new(file),
                    bytes: 0,
                    begun: Instant::now(),
                    last: message.position(),
                })
            }
        };
        let line = line(message);
        draft.file.write_all(line.as_bytes())?;
        draft.bytes += line.len() as u64;
        draft.last = message.position();
        Ok(draft)
    }

    fn finish_file(&mut self, ctx: &Context) -> Result<(), Failure> {
        let Some(draft) = self.draft.take() else { return Ok(()) };
        let file = draft.file.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.as_file().sync_all()?;
        // A former owner that is still at work wants the same name. Only one of us gets it, and the
        // other fails and starts again from what the folder has.
        let path = self.folder.join(format!("{:020}.jsonl", self.next));
        file.persist_noclobber(&path).map_err(|refused| format!("{}: {}", path.display(), refused.error))?;
        sync(&self.folder)?;
        self.next = draft.last.offset().get() + 1;
        Ok(ctx.mark_as_consumed(draft.last)?) // and with it all that came before
    }
}

impl BlockingConsumer for Archiver {
    fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        for message in batch {
            if message.offset().get() < self.next {
                ctx.mark_as_consumed(message)?; // its file was finished, but the commit never followed
            } else if self.append(message)?.bytes >= self.limits.bytes {
                self.finish_file(ctx)?;
            }
        }
        Ok(())
    }

    fn tick(&mut self, ctx: &Context) -> Result<(), Failure> {
        let is_old = self.draft.as_ref().is_some_and(|draft| draft.begun.elapsed() >= self.limits.age);
        if is_old { self.finish_file(ctx) } else { Ok(()) }
    }

    fn revoked(&mut self, revocation: Revocation, ctx: &Context) -> Result<(), Failure> {
        // The next owner of a lost partition is writing these messages already.
        if revocation.is_lost() { Ok(()) } else { self.finish_file(ctx) }
    }

    fn shutdown(&mut self, ctx: &Context) -> Result<(), Failure> {
        self.finish_file(ctx)
    }
}

/// Bytes become a string if they are UTF-8, and otherwise an array of numbers.
fn line(message: &Message) -> String {
    let bytes = |bytes: &[u8]| str::from_utf8(bytes).map_or_else(|_| json!(bytes), |text| json!(text));
    let headers = message.headers().map(|header| json!([bytes(header.name()), header.value().map(bytes)]));
    let since_epoch = message.timestamp().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let line = json!({
        "offset": message.offset().get(),
        "timestamp": since_epoch.map(|time| time.as_millis()),
        "key": message.key().map(bytes),
        "headers": headers.collect::<Value>(),
        "payload": message.payload().map(bytes),
    });
    format!("{line}\n")
}

fn last_offset(file: &Path) -> Result<i64, Failure> {
    let line = BufReader::new(File::open(file)?).lines().try_fold(String::new(), |_, line| line)?;
    Ok(serde_json::from_str::<Value>(&line)?["offset"].as_i64().ok_or("its last line has no offset")?)
}

/// Makes the names in a folder durable.
fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// The table `[archiver]` of the settings.
#[derive(serde::Deserialize)]
struct Options {
    topic: String,
    folder: PathBuf,
    file_bytes: Option<NonZeroU64>,
    file_age: Option<Duration>,
}

fn app(settings: &Settings) -> Result<AppBuilder, Failure> {
    let Options { topic, folder, file_bytes, file_age } = settings.section("archiver")?;
    // If a volume isn't mounted, making its folder would archive to the wrong disk.
    if !folder.is_dir() {
        return Err(format!("archiver.folder: {} is not a folder", folder.display()).into());
    }
    let limits = Limits {
        bytes: file_bytes.map_or(64 << 20, NonZeroU64::get),
        age: file_age.unwrap_or(Duration::from_secs(300)),
    };
    let route = Route::blocking_consumer(topic, move |lane| Archiver::open(&folder, limits, &lane));
    Ok(App::builder("archiver").route(route.manual_offsets().tick_interval(Duration::from_secs(1))))
}

#[tokio::main]
async fn main() -> ExitCode {
    let command = cli::Command::parse();
    match app(&command.settings()) {
        Ok(app) => command.run(app).await,
        Err(error) => cli::invalid_settings(error),
    }
}
