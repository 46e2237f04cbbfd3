//! A short run of the `soak` program, which judges its own history.

use std::process::Command;

#[test]
#[ignore = "needs Java; run tests/run"]
fn lanes_lose_nothing_while_three_processes_get_term_or_kill_30_times() {
    let flags = "--messages 50000 --faults 30 --interval 2 --kinds term,kill --partitions 6 \
        --mode virtual-partitions --protocol cooperative --brokers 1";
    let output = Command::new(env!("CARGO_BIN_EXE_soak")).args(flags.split(' ')).output().unwrap();
    let (verdict, progress) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && verdict.contains("clean: 50000 messages and 30 faults"), "{progress}{verdict}");
}
