//! Deferral and schedules on a real broker.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::PartitionState;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Journal, Log, eventually, until, until_eq};

use super::{DAY, MINUTE};
use crate::support::*;

const SETUP: &str = "KARAFKA_TEST_WAITING_MEMBER";
const KILLS: &str = "waits::kafka::nothing_is_lost_early_or_out_of_order_through_kills_and_rebalances";

fn compacted(fixture: &Fixture, suffix: &str, partitions: i32) -> String {
    let topic = format!("{}.{suffix}", fixture.topic);
    fixture.kafka.create_topic_with(&topic, partitions, &[("cleanup.policy", "compact")]).unwrap();
    topic
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis().try_into().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_topic_that_is_missing_too_small_or_not_compacted_is_named_and_nothing_is_passed() {
    let fixture = Fixture::new(2);
    fixture.fill(1, 1);
    let (missing, plain) = (format!("{}.missing", fixture.topic), fixture.another_topic("plain", 2));
    let small = compacted(&fixture, "small", 1);
    for (topic, says) in [(&plain, "cleanup.policy=delete"), (&small, "no partition 1"), (&missing, "does not exist")] {
        let (calls, journal) = (Calls::default(), Journal::default());
        let route = calls.route_for(&fixture.topic, |_, _| async { Err(Failure::retry_after(DAY)) });
        let running = start(fixture.app().route(route.defer(Defer::to(topic))).observer(journal.clone())).await;
        let is_stalled = |it: &karafka_core::PartitionStatus| {
            it.state == PartitionState::Stalled && it.error.as_ref().is_some_and(|error| error.contains(says))
        };
        eventually(says, async || running.handle().status().await.partitions.into_iter().find(is_stalled)).await;
        assert!(journal.errors(Defer::ERROR).iter().any(|error| error.to_string().contains(says)));
        assert!(calls.len() == 0 && fixture.committed(1) <= Some(0));
        if *topic == missing {
            compacted(&fixture, "missing", 2);
            fixture.caught_up().await;
        }
        running.stop().await.unwrap();
    }
}

/// A message's value is a time. One whose key begins with `s` is scheduled for then, and another is put off until then.
/// The member writes a line for each call: what it did, the key, the message's time, and the time now.
async fn be_a_member(setup: &str) {
    let [brokers, group, topic, file] = setup.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{setup}") };
    let (file, schedule) =
        (Arc::new(File::options().append(true).open(file).unwrap()), Schedule::on(format!("{topic}.schedule")));
    let state = (schedule.clone(), format!("{topic}.out"), file);
    let handle = async |(schedule, out, file): (Schedule, String, Arc<File>), message: Message, ctx: Context| {
        let (key, millis) = (str::from_utf8(message.key().unwrap())?, message.text()?.parse::<u64>()?);
        let note = |what| (&*file).write_all(format!("{what} {key} {millis} {}\n", now()).as_bytes());
        let due = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        if key.starts_with('s') && *message.topic() != *out {
            let record = Record::to(out).content_of(&message);
            schedule.send_at(ctx.producer(), &format!("{key} {millis}"), due, record).await?;
        } else if !key.starts_with('s') && SystemTime::now() < due {
            note("put-off")?;
            return Err(Failure::retry_at(due));
        } else {
            note("done")?;
        }
        Ok(())
    };
    let orders = Route::each_with(topic, state.clone(), handle).parallel_keys(ParallelKeys::by_key());
    let app = App::builder(group).brokers(brokers).commit_interval(millis(50));
    let app = app.consumer_kafka("session.timeout.ms", 3000).consumer_kafka("heartbeat.interval.ms", 100);
    let app = app.route(orders.defer(Defer::to(format!("{topic}.deferred")).after(Duration::ZERO)));
    let _running =
        start(app.route(Route::each_with(format!("{topic}.out"), state, handle)).route(schedule.dispatcher())).await;
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await.unwrap();
}

/// Dropping it kills the process.
struct Member(Child);

impl Drop for Member {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn nothing_is_lost_early_or_out_of_order_through_kills_and_rebalances() {
    if let Ok(setup) = std::env::var(SETUP) {
        return be_a_member(&setup).await;
    }
    let (fixture, file) = (Fixture::new(4), tempfile::NamedTempFile::new().unwrap());
    // Scheduled records keep their order within one of the schedule's partitions.
    let _topics =
        [compacted(&fixture, "deferred", 4), compacted(&fixture, "schedule", 1), fixture.another_topic("out", 1)];
    let setup = format!("{} {} {} {}", fixture.kafka.brokers(), fixture.group, fixture.topic, file.path().display());
    let start_member = || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([KILLS, "--exact", "--include-ignored"]).env(SETUP, &setup);
        Member(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    };
    let lines = |what: &str| {
        let text = std::fs::read_to_string(file.path()).unwrap();
        let fields = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.strip_prefix(what));
        let parse = |it: Vec<&str>| (it[0].to_owned(), it[1].parse::<u64>().unwrap(), it[2].parse::<u64>().unwrap());
        Vec::from_iter(fields.map(|line| parse(line.split_whitespace().collect())))
    };
    let mut members = std::collections::VecDeque::from([start_member(), start_member()]);
    fixture.caught_up().await;

    // 40 keys, each with a message every 800 ms.
    let (first, key) = (now() + 8000, |n: u64| format!("{}{}", if n % 40 < 8 { 's' } else { 'd' }, n % 40));
    fixture.write(&fixture.topic, (0..1000).map(|n| ((n % 4) as i32, key(n), (first + 20 * n).to_string())));
    fixture.caught_up().await;
    while now() < first + 20_000 {
        members.push_back(start_member());
        tokio::time::sleep(2 * SECOND).await;
        members.pop_front();
        tokio::time::sleep(4 * SECOND).await;
    }
    let distinct = || std::collections::BTreeSet::from_iter(lines("done").into_iter().map(|(_, due, _)| due)).len();
    until_eq("the messages that are done", 1000, distinct).await;

    // A kill may repeat a key's last messages, but none is passed over.
    let mut last = BTreeMap::new();
    for (key, due, at) in lines("done") {
        assert!(at >= due, "{key} ran {} ms early", due - at);
        let before = last.insert(key.clone(), due);
        assert!(due < before.map_or(first + 800, |before| before + 801), "{key}: {due} follows {before:?}");
    }
    assert!(last.values().all(|due| *due >= first + 19_200), "a key ends on an older message: {last:?}");
    // Had a message come back before its time, it would have been put off again, long before that.
    let mut put_off = BTreeMap::<_, u32>::new();
    lines("put-off").into_iter().for_each(|(_, due, _)| *put_off.entry(due).or_default() += 1);
    assert!(!put_off.is_empty() && put_off.values().all(|times| *times == 1), "{put_off:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_recurring_record_is_sent_each_second_by_a_dispatcher_on_a_real_topic() {
    let (fixture, runs) = (Fixture::new(1), Log::default());
    let (schedule, ticks) = (Schedule::on(compacted(&fixture, "schedule", 3)), fixture.another_topic("ticks", 1));
    let cron = Cron::new("* * * * * *", "Asia/Tokyo").unwrap();
    let state = (schedule.clone(), cron, ticks.clone());
    let declare = Route::each_with(
        &fixture.topic,
        state,
        async |(schedule, cron, ticks): (Schedule, Cron, String), _: Message, ctx: Context| {
            schedule.send_every(ctx.producer(), "tick", &cron, Record::to(ticks)).await?;
            Ok(())
        },
    );
    fixture.fill(0, 2);
    let listen = Route::each_with(&ticks, runs.clone(), async |runs: Log<(u64, u64)>, tick: Message, _: Context| {
        runs.push((tick.header("schedule_at").and_then(|header| header.text()).unwrap().parse()?, now()));
        Ok(())
    });
    let running = start(fixture.app().route(declare).route(schedule.dispatcher()).route(listen)).await;
    until("three ticks", || runs.len() >= 3).await;
    running.stop().await.unwrap();
    let runs = runs.all();
    assert!(runs.is_sorted_by(|one, next| one.0 < next.0), "{runs:?}");
    assert!(runs.iter().all(|(due, at)| due.is_multiple_of(1000) && due <= at), "{runs:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_cancellation_behind_an_open_transaction_counts() {
    use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

    let (fixture, producers, sent) = (Fixture::new(1), Log::default(), Log::default());
    let (topic, mail) = (compacted(&fixture, "schedule", 1), fixture.another_topic("mail", 1));
    let lend = Route::each_with(&fixture.topic, producers.clone(), async |all: Log<_>, _: Message, ctx: Context| {
        all.push(ctx.producer().clone());
        Ok(())
    });
    let listen = Route::each_with(&mail, sent.clone(), async |sent: Log<String>, mail: Message, _: Context| {
        sent.push(mail.text()?.to_owned());
        Ok(())
    });
    let schedule = Schedule::on(&topic);
    let running = start(fixture.app().route(lend).route(listen).route(schedule.dispatcher())).await;
    fixture.fill(0, 1);
    until("a producer", || !producers.is_empty()).await;
    let mut config = rdkafka::ClientConfig::new();
    config.set("bootstrap.servers", fixture.kafka.brokers()).set("transactional.id", &topic);
    let (other, producer): (BaseProducer, _) = (config.create().unwrap(), producers.all().remove(0));
    other.init_transactions(MINUTE).unwrap();

    let due = SystemTime::now() + 5 * SECOND;
    for id in ["cancelled", "kept"] {
        schedule.send_at(&producer, id, due, Record::to(&mail).key("ada").payload(id)).await.unwrap();
    }
    other.begin_transaction().unwrap();
    other.send(BaseRecord::to(&topic).key("any").payload("thing")).unwrap();
    other.flush(MINUTE).unwrap();
    schedule.cancel(&producer, "cancelled").await.unwrap();
    let was_in_time = SystemTime::now() < due;
    tokio::time::sleep(due.duration_since(SystemTime::now()).unwrap_or_default() + 2 * SECOND).await;
    other.abort_transaction(MINUTE).unwrap();
    until("the record that is kept", || sent.all().contains(&"kept".to_owned())).await;
    running.stop().await.unwrap();
    assert!(sent.len() == 1 || !was_in_time, "{:?}", sent.all());
}

/// The broker's cleaner runs every 15 seconds.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn messages_and_their_attempts_outlast_compaction() {
    let (fixture, done) = (Fixture::new(1), Log::default());
    let topic = format!("{}.deferred", fixture.topic);
    let eager = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    fixture.kafka.create_topic_with(&topic, 1, &eager).unwrap();
    // Each message fails twice. The even ones then succeed, and the odd ones wait for the second owner.
    let app = |is_second: bool| {
        let route =
            Route::each_with(&fixture.topic, done.clone(), move |done: Log<_>, message: Message, ctx: Context| {
                let (offset, attempt) = (message.offset().get(), ctx.attempt());
                std::future::ready(match attempt {
                    ..3 => Err("not yet".into()),
                    _ if offset % 2 == 1 && !is_second => Err(Failure::retry_after(DAY)),
                    _ => {
                        done.push((offset, attempt));
                        Ok(())
                    }
                })
            });
        let route = route.backoff(Backoff::fixed(millis(300))).flood_guard(karafka_core::FloodGuard::off());
        fixture.app().route(route.defer(Defer::to(&topic).after(Duration::ZERO)))
    };
    fixture.write(&fixture.topic, (0..20).map(|n| (0, format!("key {n}"), "order".to_owned())));
    let first = start(app(false)).await;
    let deferred = async |running: &karafka_core::Running| {
        running.handle().status().await.partitions.first().map(|it| it.deferred)
    };
    eventually("half to be done", async || (done.len() == 10 && deferred(&first).await == Some(10)).then_some(()))
        .await;
    first.stop().await.unwrap();

    // What is left: the odd ones' copies and postponements, and tombstones for those of the even ones.
    eventually("compaction", async || {
        fixture.write(&topic, [(0, "karafka:deferred:1:other:0:0:0:0:1:other".to_owned(), String::new())]);
        tokio::time::sleep(SECOND).await;
        let mut reader = karafka_core::Reader::builder().brokers(fixture.kafka.brokers()).build().unwrap();
        let (end, mut ours) = (fixture.kafka.end_offset(&topic, 0).unwrap(), 0);
        reader.read(&karafka_core::TopicPartition::new(&topic, 0), 0.into()..end.into());
        while let Some(fetched) = reader.next().await {
            let is_ours = |record: &&Message| record.key().is_some_and(|key| key.ends_with(fixture.group.as_bytes()));
            ours += fetched.unwrap().messages().iter().filter(is_ours).count();
        }
        (ours == 40).then_some(())
    })
    .await;
    let second = start(app(true)).await;
    eventually("the load", async || (deferred(&second).await == Some(10)).then_some(())).await;
    assert_eq!(done.len(), 10);
    second.handle().partition(&fixture.topic, 0).retry_waiting_now().await.unwrap();
    until("the rest", || done.len() == 20).await;
    second.stop().await.unwrap();
    assert_eq!(sorted(done.all()), Vec::from_iter((0..20).map(|offset| (offset, 3))));
}
