//! The `mirror` example, on Kafka and PostgreSQL.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use karafka_tests::{Fixture, Writer, eventually};
use rdkafka::producer::BaseRecord;
use tokio_postgres::Client;

use crate::build;
use crate::postgres::Postgres;
use crate::process::{Server, consuming, refusal};

static MIRROR: LazyLock<PathBuf> = LazyLock::new(|| build("mirror"));

const KEYS: i64 = 20;

/// Records each write that is committed, since the rows alone wouldn't show one that came twice.
const AUDIT: &str = "
    CREATE TABLE audit (id serial, key text, value bigint);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO audit (key, value) VALUES (NEW.key, NEW.value::bigint); RETURN NULL; END';
    CREATE TRIGGER audit AFTER INSERT OR UPDATE ON mirror_rows FOR EACH ROW EXECUTE FUNCTION audit()";

/// The nth change: a key, and as its value `n` or a tombstone.
fn change(n: i64) -> (String, Option<i64>) {
    (format!("it's-{}", n % KEYS), (n % 7 != 3).then_some(n))
}

struct Scene {
    fixture: Fixture,
    sql: Client,
    postgres: Postgres,
}

impl Scene {
    async fn new(partitions: i32) -> Self {
        let postgres = Postgres::start();
        let sql = postgres.connect().await;
        sql.batch_execute(include_str!("../../../examples/mirror/schema.sql")).await.unwrap();
        sql.batch_execute(AUDIT).await.unwrap();
        Self { fixture: Fixture::new(partitions), sql, postgres }
    }

    fn write(&self, changes: Range<i64>) {
        let writer = Writer::new(&self.fixture.kafka.brokers(), &[]);
        for n in changes {
            let (key, value) = change(n);
            let value = value.map(|value| value.to_string());
            let partition = (n % KEYS) as i32 % self.fixture.partitions;
            let record = BaseRecord::to(&self.fixture.topic).partition(partition).key(key.as_bytes());
            writer.send(BaseRecord { payload: value.as_ref().map(String::as_bytes), ..record });
        }
        writer.flush();
    }

    fn mirror(&self, member_of: &Fixture) -> Command {
        let mut command = consuming(&MIRROR, member_of);
        command.env("KARAFKA_MIRROR_DATABASE_URL", &self.postgres.url).env("KARAFKA_ROUTES_ALL_MAX_MESSAGES", "30");
        command
    }

    fn start(&self, member_of: &Fixture) -> Server {
        Server::start(&mut self.mirror(member_of))
    }

    fn another_group(&self) -> Fixture {
        let Fixture { kafka, topic, group, partitions } = &self.fixture;
        Fixture { kafka: Arc::clone(kafka), topic: topic.clone(), group: format!("{group}-2"), partitions: *partitions }
    }

    async fn number(&self, query: &str) -> i64 {
        self.sql.query_one(query, &[]).await.unwrap().get(0)
    }

    async fn stored(&self) -> i64 {
        self.number("SELECT coalesce(sum(next_offset), 0)::bigint FROM mirror_offsets").await
    }

    /// Writes changes, and returns with each partition's transaction waiting, until the client is dropped.
    async fn hold_midway(&self, changes: Range<i64>) -> Client {
        let holder = self.postgres.connect().await;
        holder.batch_execute("BEGIN; SELECT FROM mirror_rows FOR UPDATE").await.unwrap();
        self.write(changes);
        let waiting = async || self.number("SELECT count(*) FROM pg_locks WHERE NOT granted").await;
        eventually("held transactions", async || (waiting().await == i64::from(self.fixture.partitions)).then_some(()))
            .await;
        holder
    }

    async fn assert_mirrors(&self, count: i64) {
        eventually("the stored offsets", async || (self.stored().await == count).then_some(())).await;
        let latest: BTreeMap<_, _> = (0..count).map(change).collect();
        let expected: BTreeMap<_, _> = latest.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        assert!(expected.len() < KEYS as usize, "some keys end with a tombstone");
        let rows = self.sql.query("SELECT key, value::bigint FROM mirror_rows", &[]).await.unwrap();
        assert_eq!(rows.iter().map(|row| (row.get(0), row.get(1))).collect::<BTreeMap<String, i64>>(), expected);
    }

    async fn assert_no_write_repeated_or_went_back(&self) {
        let query = "SELECT count(*) FROM audit a JOIN audit b ON a.key = b.key AND a.id < b.id AND a.value >= b.value";
        assert_eq!(self.number(query).await, 0);
        assert!(self.number("SELECT count(*) FROM audit").await > KEYS);
    }
}

#[tokio::test]
#[ignore = "needs Java and PostgreSQL; run tests/run"]
async fn after_a_kill_in_a_transaction_it_goes_on_from_the_databases_offsets_and_not_kafkas() {
    let scene = Scene::new(2).await;
    scene.write(0..200);
    let first = scene.start(&scene.fixture);
    scene.assert_mirrors(200).await;
    let holder = scene.hold_midway(200..400).await;
    first.kill();
    drop(holder);
    scene.assert_mirrors(200).await;

    let ahead = scene.another_group();
    for partition in 0..2 {
        ahead.kafka.commit(&ahead.group, &ahead.topic, partition, 200, b"").unwrap();
    }
    let mut second = scene.start(&ahead);
    scene.assert_mirrors(400).await;
    scene.assert_no_write_repeated_or_went_back().await;
    assert_eq!(second.terminate().await, Some(0));
}

#[tokio::test]
#[ignore = "needs Java and PostgreSQL; run tests/run"]
async fn a_frozen_former_owner_neither_locks_the_next_out_nor_undoes_its_work() {
    let scene = Scene::new(1).await;
    scene.write(0..100);
    let zombie = scene.start(&scene.fixture);
    scene.assert_mirrors(100).await;
    let holder = scene.hold_midway(100..200).await;
    zombie.signal("STOP");
    drop(holder);

    // With the next owner in another group, Kafka never tells the zombie: only the database stops it.
    let next = scene.start(&scene.another_group());
    scene.assert_mirrors(200).await;
    zombie.signal("CONT");
    scene.fixture.caught_up().await;
    scene.write(200..600);
    scene.assert_mirrors(600).await;
    scene.fixture.caught_up().await;
    scene.another_group().caught_up().await;
    scene.assert_mirrors(600).await;
    scene.assert_no_write_repeated_or_went_back().await;
    assert!(!next.has_logged("going back") && !zombie.has_logged("going back"));
}

#[tokio::test]
#[ignore = "needs Java and PostgreSQL; run tests/run"]
async fn it_reconnects_rewrites_what_a_failover_lost_and_stops_at_a_value_that_is_not_json() {
    let scene = Scene::new(1).await;
    scene.write(0..100);
    let mirror = Server::start(scene.mirror(&scene.fixture).env("KARAFKA_ROUTES_ALL_TIMEOUT", "2s"));
    scene.assert_mirrors(100).await;
    scene.sql.batch_execute("CREATE TABLE replica AS TABLE mirror_rows").await.unwrap();
    scene.write(100..200);
    scene.fixture.caught_up().await;

    let hang_up =
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = user AND pid <> pg_backend_pid()";
    scene.sql.batch_execute(hang_up).await.unwrap();
    scene.write(200..210);
    scene.assert_mirrors(210).await;

    // A failover, in which the next transaction hangs for so long that the consumer is recreated.
    let failover = "
        BEGIN; UPDATE mirror_offsets SET next_offset = 100;
        DELETE FROM mirror_rows; INSERT INTO mirror_rows TABLE replica";
    scene.sql.batch_execute(failover).await.unwrap();
    scene.write(210..211);
    mirror.logs("timed out after 2s").await;
    scene.sql.batch_execute("COMMIT").await.unwrap();
    scene.assert_mirrors(211).await;

    scene.fixture.write(&scene.fixture.topic, [(0, "bad", "{")]);
    scene.write(211..220);
    mirror.logs("invalid input syntax for type json").await;
    scene.assert_mirrors(211).await;
}

#[test]
fn a_bad_setting_is_named_and_its_password_is_not() {
    assert!(refusal(&MIRROR, &[("topic", "changes")]).contains("needs a value for database_url"));
    let said = refusal(&MIRROR, &[("topic", "changes"), ("database_url", "postgres://ann:secret@127.0.0.1:port")]);
    assert!(said.contains("database_url: ") && !said.contains("secret"), "{said}");
}
