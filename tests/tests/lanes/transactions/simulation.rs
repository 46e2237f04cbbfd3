//! Transactional routes under the simulator's faults.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Simulation;
use karafka_tests::SUITES;

use super::{LETTERS, output_of};
use crate::support::{TOPIC, app};

fn suite() -> Simulation {
    SUITES.iter().find(|(name, _)| *name == "transactions").unwrap().1()
}

#[test]
fn each_message_gets_exactly_one_record_through_every_fault() {
    let (simulation, mut unseen) = (
        suite(),
        vec![
            "aborts",
            "times out",
            "is fenced",
            "unknown member",
            "illegal generation",
            "its commit lands: Never",
            "its commit lands: Now",
            "its commit lands: Late",
            "waits for a transaction",
            "has the dead letter",
            "outlasts its transaction",
        ],
    );
    // Few seeds have a message that outlasts its transaction, and 608 is one.
    for report in (0..200).chain([608]).map(|seed| simulation.run(seed)) {
        assert!(report.violation().is_none(), "{report}");
        if !unseen.is_empty() {
            let trace = report.history().to_string();
            unseen.retain(|what| !trace.contains(what));
        }
    }
    assert_eq!(unseen, [""; 0], "what no seed brought about");
}

#[test]
fn a_seed_gives_the_same_run_though_transactional_ids_are_random() {
    let simulation = suite();
    for seed in 0..10 {
        let [first, second] = [(); 2].map(|()| simulation.run(seed).history().to_string());
        assert_eq!(first.lines().zip(second.lines()).find(|(first, second)| first != second), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}

#[test]
fn a_users_transactional_route_can_be_simulated() {
    let handler = async |message: Message, ctx: Context| {
        ctx.producer().send(output_of(&message)).await?;
        if message.offset().get() % 17 == 16 { Err(Failure::permanent("no such customer")) } else { Ok(()) }
    };
    let route = Route::each(TOPIC, handler).transactional("shop").dead_letter_queue(DeadLetterQueue::new(LETTERS));
    Simulation::of(move || app(route.clone()), |topic, _| Record::to(topic)).assert_seeds(0..20);
}
