//! Pauses, seeks and commits that handlers ask for, and an operator's commands.

use std::time::{Duration, Instant, UNIX_EPOCH};

use karafka_core::prelude::*;
use karafka_core::{CommandError, PartitionState, PauseReason};
use karafka_tests::{Fixture, Gate, Log, Writer, until, until_eq};
use rdkafka::producer::BaseRecord;

use crate::support::{HOUR, Member, Seen, commit_reaches, millis, offsets};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn after_a_handlers_pause_its_unmarked_message_comes_again() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let (seen, visits) = (Seen::default(), Log::default());
    let state = (seen.clone(), visits.clone());
    let route = Route::each_with(&fixture.topic, state, |(seen, visits), message: Message, ctx| async move {
        seen.note(&message);
        if message.offset() == 3 {
            visits.push((Instant::now(), ctx.clone()));
            if let Some(pause) = [millis(300), HOUR].get(visits.len() - 1) {
                ctx.pause(*pause)?;
            }
        }
        Ok(())
    });
    let member = Member::start(fixture.app(), route).await;
    until_eq("the visit after the short pause", 2, || visits.len()).await;
    let [(first, _), (second, ctx)] = &visits.all()[..] else { panic!("{visits:?}") };
    assert!(*second - *first >= millis(300));
    assert_eq!(member.reaches(0, PartitionState::Paused).await.paused, Some(PauseReason::User));
    commit_reaches(&fixture, 0, 3).await;
    ctx.resume().unwrap();
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!(seen.of(0), [0, 1, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_handler_seeks_to_an_offset_a_time_the_start_and_the_end() {
    let time = |seconds| SeekTarget::Time(UNIX_EPOCH + Duration::from_secs(seconds));
    let cases = [
        (SeekTarget::Offset(Offset::new(4)), 4),
        (SeekTarget::Offset(Offset::new(17)), 17),
        (SeekTarget::Offset(Offset::new(20)), 20),
        (time(1007), 7),
        (time(5000), 20),
        (SeekTarget::Start, 2),
        (SeekTarget::End, 20),
    ];
    let fixture = Fixture::new(cases.len() as i32);
    let writer = Writer::new(&fixture.kafka.brokers(), &[]);
    for partition in 0..fixture.partitions {
        let record = || BaseRecord::to(&fixture.topic).partition(partition).payload(b"value".as_slice());
        (1000..1020).for_each(|seconds| writer.send(record().timestamp(seconds * 1000)));
        writer.flush();
        fixture.kafka.delete_records(&fixture.topic, partition, 2).unwrap();
    }
    let (seen, late_marks) = (Seen::default(), Log::default());
    let state = (seen.clone(), late_marks.clone());
    let route = Route::each_with(&fixture.topic, state, move |(seen, late_marks), message: Message, ctx| async move {
        let partition = message.partition().get();
        let first_visit = !seen.of(partition).contains(&10);
        seen.note(&message);
        if message.offset() == 10 && first_visit {
            ctx.seek(cases[partition as usize].0).await?;
            late_marks.push(ctx.mark_as_consumed(&message));
        }
        Ok(())
    });
    let member = Member::start(fixture.app(), route).await;
    fixture.caught_up().await;
    fixture.fill_all(1);
    fixture.caught_up().await;
    member.stop().await;

    for (partition, (target, next)) in (0..).zip(cases) {
        assert_eq!(seen.of(partition), [offsets(2..11), offsets(next..21)].concat(), "{target:?}");
    }
    assert_eq!(late_marks.pick(|mark| matches!(mark, Err(CommandError::Superseded(_))).then_some(())).len(), 7);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_awaited_commit_has_reached_the_broker() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 5);
    let (found, kafka, group) = (Log::default(), fixture.kafka.clone(), fixture.group.clone());
    let log = found.clone();
    let route = Route::each_blocking(&fixture.topic, move |message, ctx| {
        ctx.mark_as_consumed(&message)?;
        ctx.commit().wait()?;
        log.push(kafka.committed(&group, message.topic().as_str(), 0)?);
        Ok(())
    });
    let member = Member::start(fixture.app().commit_interval(HOUR), route).await;
    until_eq("the handler's commits", 5, || found.len()).await;
    member.stop().await;
    assert_eq!(found.all(), [1, 2, 3, 4, 5].map(Some));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_operator_pauses_seeks_and_resumes() {
    let (fixture, seen) = (Fixture::new(2), Seen::default());
    fixture.fill_all(10);
    let member = Member::start(fixture.app(), seen.route(&fixture.topic)).await;
    fixture.caught_up().await;
    let partition = member.handle.partition(&fixture.topic, 0);
    partition.pause().await.unwrap();
    fixture.fill_all(5);
    commit_reaches(&fixture, 1, 15).await;
    partition.seek(Offset::new(7)).await.unwrap();
    commit_reaches(&fixture, 0, 7).await;
    assert!(matches!(partition.seek(Offset::new(16)).await, Err(CommandError::OutOfRange { .. })));
    member.reaches(0, PartitionState::Paused).await;
    assert_eq!(seen.of(0), offsets(0..10));

    partition.resume().await.unwrap();
    fixture.caught_up().await;
    partition.pause_for(millis(100)).await.unwrap();
    fixture.fill(0, 1);
    fixture.caught_up().await;
    assert_eq!(seen.of(0), [offsets(0..10), offsets(7..16)].concat());
    for foreign in [member.handle.partition(&fixture.topic, 2), member.handle.partition("another", 0)] {
        assert!(matches!(foreign.pause().await, Err(CommandError::NotOwner(_))));
    }
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_success_of_a_job_that_an_operators_seek_overtook_marks_nothing() {
    let (fixture, seen, gate) = (Fixture::new(1), Seen::default(), Gate::default());
    fixture.fill(0, 10);
    let member = Member::start(fixture.app(), seen.gated_route(&fixture.topic, 8, &gate)).await;
    commit_reaches(&fixture, 0, 8).await;
    member.handle.partition(&fixture.topic, 0).seek(SeekTarget::Start).await.unwrap();
    commit_reaches(&fixture, 0, 0).await;
    assert_eq!(seen.of(0), offsets(0..9), "a job began beside the old one");
    gate.open();
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!(seen.of(0), [offsets(0..9), offsets(0..10)].concat());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn an_operator_retries_skips_and_dead_letters_failing_messages() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 6);
    let (seen, letters) = (Seen::default(), fixture.another_topic("dlq", 1));
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, _| async move {
        seen.note(&message);
        if [2, 4].contains(&message.offset().get()) { Err("refused".into()) } else { Ok(()) }
    });
    let route = route.backoff(Backoff::fixed(HOUR)).dead_letter_queue(DeadLetterQueue::new(&letters));
    let member = Member::start(fixture.app(), route).await;
    let partition = member.handle.partition(&fixture.topic, 0);
    member.reaches(0, PartitionState::Retrying).await;
    partition.retry_now().await.unwrap();
    until("the retry", || seen.len() == 4).await;
    for done_or_unknown in [1, 100] {
        assert!(matches!(partition.skip(done_or_unknown).await, Err(CommandError::Refused(_))));
    }
    partition.skip(2).await.unwrap();
    until("the next failure", || seen.len() == 6).await;
    partition.dead_letter(4).await.unwrap();
    assert_eq!(fixture.kafka.end_offset(&letters, 0).unwrap(), 1);
    fixture.caught_up().await;
    member.stop().await;
    assert_eq!(seen.of(0), [0, 1, 2, 2, 3, 4, 5]);
}
