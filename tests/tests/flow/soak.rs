//! Short runs of the `soak` program, which judges its own history.

use std::process::Command;

#[track_caller]
fn assert_clean(flags: &str, says: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_soak")).args(flags.split(' ')).output().unwrap();
    let (verdict, progress) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && verdict.contains(says), "{progress}{verdict}");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn lanes_lose_nothing_while_three_processes_get_term_or_kill_30_times() {
    let flags = "--messages 50000 --faults 30 --interval 2 --kinds term,kill --partitions 6 \
        --mode virtual-partitions --protocol cooperative --brokers 1";
    assert_clean(flags, "clean: 50000 messages and 30 faults");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn deferral_keeps_key_order_through_outages_kills_and_a_broken_network() {
    let flags = "--messages 20000 --faults 12 --kinds term,kill,freeze,reset,lose-responses \
        --mode deferral --protocol cooperative --brokers 1";
    assert_clean(flags, "clean: 20000 messages and 12 faults");
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn transactions_and_parallel_keys_get_through_a_broken_network_under_both_protocols() {
    let flags = "--messages 6000 --faults 12 --kinds reset,lose-responses,black-hole,freeze-broker \
        --mode parallel-keys,transactional --protocol cooperative,kip-848 --brokers 1";
    let second = if karafka_tests::older_release().is_some() { "eager" } else { "kip-848" };
    assert_clean(&flags.replace("kip-848", second), "clean: 6000 messages and 12 faults");
}
