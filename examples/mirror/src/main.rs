//! Mirrors a change stream into PostgreSQL: a row for each key, with its latest JSON value. A
//! tombstone deletes the row. Offsets are stored in the transaction that changes the rows, so each
//! change takes effect once, whatever crashes.
//!
//! ```sh
//! export KARAFKA_MIRROR_DATABASE_URL=postgres://mirror@localhost/shop
//! psql "$KARAFKA_MIRROR_DATABASE_URL" --file examples/mirror/schema.sql
//! cargo run -p mirror -- server --brokers localhost:9092 --set mirror.topic=customers
//! ```
//!
//! Every command needs the settings `mirror.topic` and `mirror.database_url`. To copy the program, turn on the feature
//! `cli` of `karafka-core`.
//!
//! # How it works
//!
//! Each batch is one database transaction. The transaction locks the partition's row in `mirror_offsets`, applies the
//! changes from that offset on, and stores the next offset. `start_from_with` reads the row on each assignment, so the
//! group's commit serves only to show lag.
//!
//! | If | Then |
//! |---|---|
//! | A former owner is still at work | Both owners take turns at the lock, and each skips what the other has applied. |
//! | A process freezes while it has the lock | PostgreSQL ends its session after 5 s. |
//! | The database is down | The batch is retried without limit, on a new connection. |
//! | A failover loses transactions | The partition's next batch finds a lower offset than before, and seeks back. |
//! | The database is empty | The program reads from the log's start, whatever the group has committed. |
//! | A change has no key, or isn't JSON | The change blocks its partition until an operator skips it. |
//!
//! # Limits
//!
//! - Offsets below the stored one are ignored. To read a topic again, or after the topic is recreated, stop the program
//!   and delete the topic's rows from both tables.
//! - Each partition has a connection of its own, without TLS. For TLS, replace `NoTls` in `Database::connect`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, cli};
use parking_lot::Mutex;
use tokio_postgres::{Client, Config, NoTls, Transaction};

/// It also locks the row, so that a partition's transactions take turns, whichever process runs them.
const LOCK_OFFSET: &str = "
    INSERT INTO mirror_offsets AS stored VALUES ($1, $2, 0)
    ON CONFLICT (topic, partition) DO UPDATE SET next_offset = stored.next_offset RETURNING next_offset";
const READ_OFFSET: &str = "SELECT next_offset FROM mirror_offsets WHERE topic = $1 AND partition = $2";
const STORE_OFFSET: &str = "UPDATE mirror_offsets SET next_offset = $3 WHERE topic = $1 AND partition = $2";
const APPLY: &str = "
    WITH changes AS (SELECT * FROM unnest($2::text[], $3::text[]) AS change (key, value)),
    deleted AS (DELETE FROM mirror_rows WHERE topic = $1 AND key IN (SELECT key FROM changes WHERE value IS NULL))
    INSERT INTO mirror_rows SELECT $1, key, value::jsonb FROM changes WHERE value IS NOT NULL
    ON CONFLICT (topic, key) DO UPDATE SET value = excluded.value";

struct Database {
    config: Config,
    /// Each partition's offset, as last seen there. It is kept here, as a timeout replaces a [`Mirror`].
    seen: Mutex<BTreeMap<i32, i64>>,
}

impl Database {
    async fn connect(&self) -> Result<Client, Failure> {
        let (client, connection) = self.config.connect(NoTls).await?;
        tokio::spawn(async { connection.await.inspect_err(|error| tracing::warn!(?error, "PostgreSQL hung up")) });
        // A process that freezes in a transaction would otherwise lock the partition's next owner out.
        client.batch_execute("SET idle_in_transaction_session_timeout = '5s'").await?;
        Ok(client)
    }

    async fn next_offset(self: Arc<Self>, at: TopicPartition) -> Result<Option<SeekTarget>, Failure> {
        let (topic, partition) = (at.topic().as_str(), at.partition().get());
        let row = self.connect().await?.query_opt(READ_OFFSET, &[&topic, &partition]).await?;
        // Not `None`, which means the group's commit: an empty database needs the whole topic.
        let next = row.map_or(Ok(0), |row| row.try_get(0))?;
        self.seen.lock().insert(partition, next);
        Ok(Some(place(next)))
    }
}

/// A database that has nothing yet takes what the log still has.
fn place(next: i64) -> SeekTarget {
    if next == 0 { SeekTarget::Start } else { next.into() }
}

/// The writer of one partition.
struct Mirror {
    database: Arc<Database>,
    client: Client,
}

impl Mirror {
    async fn open(database: Arc<Database>, _: Lane) -> Result<Self, Failure> {
        Ok(Self { client: database.connect().await?, database })
    }
}

impl Consumer for Mirror {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        if self.client.is_closed() {
            self.client = self.database.connect().await?;
        }
        let lane = ctx.lane();
        let (topic, partition) = (lane.topic().as_str(), lane.partition().get());
        let transaction = self.client.transaction().await?;
        let next: i64 = transaction.query_one(LOCK_OFFSET, &[&topic, &partition]).await?.try_get(0)?;

        if Some(&next) < self.database.seen.lock().get(&partition) {
            tracing::warn!(topic, partition, next, "the database has lost changes, as in a failover; going back");
            transaction.rollback().await?;
            ctx.seek(place(next)).await?;
            self.database.seen.lock().insert(partition, next);
            return Ok(());
        }
        // What lies below is applied already: by a commit whose answer was lost, by a former owner
        // that was still at work, or by the new owner, if it is we who have been replaced.
        let changes = &batch[batch.partition_point(|message| message.offset().get() < next)..];
        let next = changes.last().map_or(next, |last| last.offset().get() + 1);
        apply(&transaction, topic, changes).await?;
        transaction.execute(STORE_OFFSET, &[&topic, &partition, &next]).await?;
        transaction.commit().await?;
        self.database.seen.lock().insert(partition, next);
        Ok(())
    }
}

async fn apply(transaction: &Transaction<'_>, topic: &str, changes: &[Message]) -> Result<(), Failure> {
    // One statement can't change a row twice, and only a key's last change matters.
    let mut latest = BTreeMap::new();
    for change in changes {
        let key = change.key().ok_or("a change needs a key").permanent().at(change)?;
        let value = change.payload().map(|_| change.text()).transpose()?;
        latest.insert(str::from_utf8(key).permanent().at(change)?, value);
    }
    let (keys, values): (Vec<_>, Vec<_>) = latest.into_iter().unzip();
    match transaction.execute(APPLY, &[&topic, &keys, &values]).await {
        Ok(_) => Ok(()),
        // Class 22 is bad data, such as a value that isn't JSON.
        Err(error) if error.code().is_some_and(|state| state.code().starts_with("22")) => Err(error).permanent(),
        Err(error) => Err(error.into()),
    }
}

/// The table `[mirror]` of the settings.
#[derive(serde::Deserialize)]
struct Options {
    topic: String,
    database_url: String,
}

fn app(settings: &Settings) -> Result<AppBuilder, Failure> {
    let Options { topic, database_url } = settings.section("mirror")?;
    let config = database_url.parse().map_err(|error| format!("mirror.database_url: {error}"))?;
    let database = Arc::new(Database { config, seen: Mutex::default() });
    // No dead letter queue: without one of its changes, the mirror would be wrong and look right.
    let route = Route::consumer_with(topic, Arc::clone(&database), Mirror::open)
        .start_from_with(database, Database::next_offset)
        .timeout(Duration::from_secs(30));
    Ok(App::builder("mirror").route(route))
}

#[tokio::main]
async fn main() -> ExitCode {
    let command = cli::Command::parse();
    match app(&command.settings()) {
        Ok(app) => command.run(app).await,
        Err(error) => cli::invalid_settings(error),
    }
}
