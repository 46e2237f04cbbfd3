//! Users' own routes and extensions under the simulator.

use karafka_core::extension::{Groups, Split};
use karafka_core::prelude::*;
use karafka_core::{LaneId, Source, Topic};
use karafka_pro::prelude::*;
use karafka_testing::{Fact, Guarantee, Simulation, Variant, Violation};

use crate::support::{SECOND, TOPIC, app};

/// Takes its time, fails now and then, and produces.
fn billing() -> Route {
    let charge = async |message: Message, ctx: Context| {
        let number: u32 = message.text()?.parse().permanent()?;
        tokio::time::sleep(SECOND / 100 * (number % 5)).await;
        if number.is_multiple_of(17) && ctx.attempt() == 1 {
            return Err("the database is away".into());
        }
        ctx.producer().send(Record::to("invoices").content_of(&message)).await?;
        Ok(())
    };
    Route::each(TOPIC, charge).dead_letter_queue(DeadLetterQueue::new("dlq"))
}

fn simulate(route: impl Fn() -> Route + Send + Sync + 'static) -> Simulation {
    let traffic = |topic: &Topic, number: u64| {
        let payload = if number.is_multiple_of(23) { "poison".into() } else { number.to_string() };
        Record::to(topic).key(format!("customer-{}", number % 7)).payload(payload)
    };
    Simulation::of(move || app(route()), traffic)
}

fn first_violation(simulation: &Simulation) -> Violation {
    (0..50).find_map(|seed| simulation.run(seed).violation().cloned()).expect("a seed shows the fault")
}

/// A faulty extension: it takes no notice of keys.
struct RoundRobin;

impl Split for RoundRobin {
    fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
        messages.iter().map(|message| LaneId::new((message.offset().get() % 3) as u16)).collect()
    }
}

#[test]
fn sound_routes_pass() {
    simulate(billing).assert_seeds(0..15);
    simulate(|| billing().virtual_partitions(VirtualPartitions::by_key())).assert_seeds(15..30);
    simulate(|| billing().parallel_keys(ParallelKeys::by_key())).assert_seeds(30..45);
}

#[test]
fn the_seeds_put_a_route_through_failures_dead_letters_and_lost_partitions() {
    let simulation = simulate(billing);
    let reports: Vec<_> = (0..15).map(|seed| simulation.run(seed)).collect();
    let has = |wanted: fn(&Fact) -> bool| {
        reports.iter().flat_map(|report| report.history().entries()).any(|entry| wanted(&entry.fact))
    };
    assert!(has(|fact| matches!(fact, Fact::Failed { .. })) && has(|fact| matches!(fact, Fact::GivenUp { .. })));
    assert!(has(|fact| *fact == Fact::Lost) && has(|fact| matches!(fact, Fact::Settled { .. })));
}

#[test]
fn a_partitioner_that_ignores_keys_is_caught_with_the_few_events_that_show_it() {
    let faulty = || simulate(|| billing().partitioner(|_| RoundRobin));
    let violation = first_violation(&faulty());
    assert_eq!((violation.guarantee(), violation.evidence().len()), (Guarantee::Order, 2), "{violation}");

    let complaint = Failure::catch(|| faulty().assert_seeds(0..50)).unwrap_err().to_string();
    assert!(complaint.contains("seed ") && complaint.contains(&violation.to_string()), "{complaint}");
    faulty().ordered_by(|_| None::<u8>).assert_seeds(0..15);
}

#[test]
fn a_faulty_variant_is_caught_under_scripted_handlers() {
    let simulation = Simulation::scripted([Variant::new("round robin", |route, _| route.partitioner(|_| RoundRobin))]);
    assert_eq!(first_violation(&simulation).guarantee(), Guarantee::Order);
}

#[test]
fn a_seed_gives_the_same_trace_every_time_and_another_seed_gives_another() {
    let lanes = Variant::new("lanes", |route, _| route.virtual_partitions(VirtualPartitions::by_key().balanced()));
    let keys = Variant::new("keys", |route, _| route.parallel_keys(ParallelKeys::by_key()));
    for simulation in [simulate(billing), Simulation::scripted([lanes, keys])] {
        let trace = |seed| simulation.run(seed).history().to_string();
        for seed in 0..15 {
            // Another thread has other seeds for its hash maps and its random numbers.
            let again = std::thread::scope(|scope| scope.spawn(|| trace(seed)).join().unwrap());
            assert!(trace(seed) == again, "seed {seed} ran in two ways");
        }
        assert!(trace(0) != trace(1));
    }
}
