//! The simulator, as `tests/run simulate` runs it.

use std::process::Command;

fn simulate(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    printed
}

#[test]
fn two_thousand_seeds_keep_the_guarantees() {
    assert!(simulate(&["0", "2000"]).starts_with("2000 seeds, 0 bad"));
}

#[test]
fn filters_keep_the_guarantees_and_their_own_promises() {
    assert!(simulate(&["filters", "0", "300"]).starts_with("300 seeds, 0 bad"));
}

#[test]
fn outages_and_deferral_keep_the_guarantees() {
    assert!(simulate(&["waits", "0", "500"]).starts_with("500 seeds, 0 bad"));
    for seed in ["612", "834", "916", "2715", "4891", "16525", "5560", "5002760"] {
        assert_eq!(simulate(&["waits", seed]), format!("seed {seed}: clean\n"));
    }
}

/// With assigned partitions, two recreate the topic before its first periodic refresh, with lower leader epochs.
/// In the third, the refresh after an assignment fails, and the topic is recreated before the next. In the fourth, a
/// truncation removes only offsets that are done and wait to be fetched again. In the last two, other lanes overtake
/// a message that kills the process.
#[test]
fn seeds_that_have_found_a_bug_stay_clean() {
    for seed in ["3329", "3736", "2007587", "3047461", "3064722", "3069903"] {
        assert_eq!(simulate(&[seed]), format!("seed {seed}: clean\n"));
    }
}

#[test]
fn a_topic_that_is_recreated_late_in_a_revocation_does_not_prolong_it() {
    assert_eq!(simulate(&["4317848"]), "seed 4317848: clean\n");
}

#[test]
fn a_handover_says_when_a_doubtful_session_leaves_holes_open() {
    let trace = simulate(&["4252680", "--trace"]);
    assert!(trace.contains("session may have expired, so its unfinished messages may not run"));
    assert!(trace.ends_with("seed 4252680: clean\n"));
}

#[test]
fn a_trace_is_the_same_in_every_process() {
    for seed in (0..12).map(|seed| seed.to_string()) {
        let trace = simulate(&[&seed, "--trace"]);
        assert!(trace.contains("Assigned") && trace.contains("faults stop"));
        assert!(trace == simulate(&[&seed, "--trace"]), "seed {seed} gave two traces");
    }
}
