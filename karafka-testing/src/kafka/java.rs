//! Command lines for the JVM.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::process::Command;

use super::process::Label;

/// What a JVM is tuned for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tuning {
    QuickStart,
    FullSpeed,
}

/// A program of the JDK, from `JAVA_HOME` if that is set, as Maven does it.
pub(super) fn program(name: &str) -> Command {
    match env::var_os("JAVA_HOME").filter(|home| !home.is_empty()) {
        Some(home) => Command::new(Path::new(&home).join("bin").join(name)),
        None => Command::new(name),
    }
}

/// Runs `class` of Kafka, logging from `log_level` up to standard error.
pub(super) fn class(
    jars: &Path,
    class: &str,
    tuning: Tuning,
    log_level: &str,
    properties: &BTreeMap<String, String>,
) -> Command {
    let flags: &[&str] = match tuning {
        Tuning::QuickStart => &["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms256m", "-Xmx1g"],
        Tuning::FullSpeed => &["-XX:+UseG1GC", "-Xms2g", "-Xmx2g"],
    };
    let mut command = program("java");
    command
        .args(flags)
        // A JVM that is killed would leave this feature's file behind.
        .arg("-XX:-UsePerfData")
        .arg("-Djava.net.preferIPv4Stack=true")
        .arg("-Dfile.encoding=UTF-8")
        .arg("-Dorg.slf4j.simpleLogger.showDateTime=true")
        .arg("-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS")
        .arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}"))
        .args(properties.iter().map(|(key, value)| format!("-D{key}={value}")))
        .arg("-cp")
        .arg(jars.join("*"))
        .arg(class);
    command
}

pub(super) fn label(name: impl Into<String>, if_failed: &'static str) -> Label {
    Label {
        name: name.into(),
        if_missing: "install Java 17 or later, and put it on PATH or point JAVA_HOME at it",
        if_failed,
    }
}
