//! The `archiver` example.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use karafka_tests::{Fixture, Writer, until, until_eq};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::build;
use crate::process::{Server, consuming, refusal};

static ARCHIVER: LazyLock<PathBuf> = LazyLock::new(|| build("archiver"));

struct Scene {
    fixture: Fixture,
    root: TempDir,
}

impl Scene {
    fn new() -> Self {
        Self { fixture: Fixture::new(1), root: TempDir::new().unwrap() }
    }

    /// Each line is a little over 1,000 bytes, so that a file of `n` thousand holds `n`.
    fn write(&self, count: usize) {
        self.fixture.write(&self.fixture.topic, (0..count).map(|_| (0, "key", "x".repeat(950))));
    }

    fn archiver(&self, lines_in_a_file: usize) -> Command {
        let mut command = consuming(&ARCHIVER, &self.fixture);
        command
            .env("KARAFKA_ARCHIVER_FOLDER", self.root.path())
            .env("KARAFKA_ARCHIVER_FILE_BYTES", (lines_in_a_file * 1000).to_string());
        command
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join(&self.fixture.topic).join("0")
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn has_draft(&self) -> bool {
        self.names().iter().any(|name| !name.ends_with(".jsonl"))
    }

    fn files(&self) -> Vec<Vec<Value>> {
        let text = |name: &String| fs::read_to_string(self.folder().join(name)).unwrap();
        let lines = |text: String| text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        self.names().iter().filter(|name| name.ends_with(".jsonl")).map(text).map(lines).collect()
    }

    fn sizes(&self) -> Vec<usize> {
        self.files().iter().map(Vec::len).collect()
    }

    fn assert_has_each_once(&self, count: i64) {
        let offsets: Vec<_> = self.files().concat().iter().map(|line| line["offset"].as_i64().unwrap()).collect();
        assert_eq!(offsets, Vec::from_iter(0..count));
        assert_eq!(self.fixture.committed(0), Some(count));
        assert!(!self.has_draft(), "{:?}", self.names());
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn files_close_by_size_and_a_kill_before_their_commit_repeats_no_line() {
    let scene = Scene::new();
    scene.write(25);
    let first = Server::start(scene.archiver(10).env("KARAFKA_COMMIT_INTERVAL", "1h"));
    until("two files and a draft", || scene.sizes() == [10, 10] && scene.has_draft()).await;
    first.kill();
    assert_eq!(scene.fixture.committed(0), Some(0));

    // With another size, files that were merely written again would overlap.
    scene.write(5);
    let mut second = Server::start(&mut scene.archiver(3));
    until_eq("the commit, short of the draft", Some(29), || scene.fixture.committed(0)).await;
    until("the draft", || scene.has_draft()).await;
    assert_eq!(second.terminate().await, Some(0));
    assert_eq!(scene.sizes(), [10, 10, 3, 3, 3, 1]);
    assert_eq!(scene.names()[..2], ["00000000000000000000.jsonl", "00000000000000000010.jsonl"]);
    scene.assert_has_each_once(30);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_file_closes_by_age_and_keeps_any_bytes() {
    let scene = Scene::new();
    let headers = OwnedHeaders::new().insert(Header { key: "none", value: None::<&str> });
    let headers = headers.insert(Header { key: "raw", value: Some(b"\xff") });
    let writer = Writer::new(&scene.fixture.kafka.brokers(), &[]);
    writer.send(BaseRecord::to(&scene.fixture.topic).timestamp(1).payload(&b"two\nlines"[..]).headers(headers));
    writer.send(BaseRecord::to(&scene.fixture.topic).timestamp(2).key(&b"\xc3\x28"[..]));
    writer.flush();

    let _archiver = Server::start(scene.archiver(1000).env("KARAFKA_ARCHIVER_FILE_AGE", "1s"));
    scene.fixture.caught_up().await;
    let headers = json!([["none", null], ["raw", [255]]]);
    let expected = [
        json!({"offset": 0, "timestamp": 1, "key": null, "headers": headers, "payload": "two\nlines"}),
        json!({"offset": 1, "timestamp": 2, "key": [195, 40], "headers": [], "payload": null}),
    ];
    assert_eq!(scene.files().concat(), expected);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn if_a_former_owner_finishes_the_file_first_it_goes_on_after_that() {
    let scene = Scene::new();
    scene.write(5);
    let archiver = Server::start(&mut scene.archiver(10));
    until("the draft", || scene.has_draft()).await;
    let theirs: String = (0..3).map(|offset| format!("{}\n", json!({"offset": offset}))).collect();
    fs::write(scene.folder().join("00000000000000000000.jsonl"), theirs).unwrap();

    scene.write(18);
    scene.fixture.caught_up().await;
    archiver.logs("File exists").await;
    assert_eq!(scene.sizes(), [3, 10, 10]);
    scene.assert_has_each_once(23);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_rebalance_finishes_the_file() {
    let scene = Scene::new();
    scene.write(5);
    // An eager rebalance takes the partition away, whichever member gets it next.
    let eager = [("PARTITION_ASSIGNMENT_STRATEGY", "range"), ("HEARTBEAT_INTERVAL_MS", "100")];
    let eager = eager.map(|(name, value)| (format!("KARAFKA_CONSUMER_KAFKA_{name}"), value));
    let _first = Server::start(scene.archiver(10).envs(eager.clone()));
    until("the draft", || scene.has_draft()).await;
    let _second = Server::start(scene.archiver(10).envs(eager).env_remove("KARAFKA_CONSUMER_KAFKA_GROUP_INSTANCE_ID"));
    scene.fixture.caught_up().await;
    scene.assert_has_each_once(5);
}

#[test]
fn a_missing_folder_and_a_bad_limit_are_named() {
    let root = TempDir::new().unwrap();
    let root = root.path().to_str().unwrap();
    assert!(
        refusal(&ARCHIVER, &[("topic", "a"), ("folder", &format!("{root}/gone"))]).contains("gone is not a folder")
    );
    assert!(refusal(&ARCHIVER, &[("topic", "a"), ("folder", root), ("file_bytes", "0")]).contains("file_bytes: "));
}
