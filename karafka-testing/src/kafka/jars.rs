//! Gets Kafka's jars through Maven, once for each machine.

use std::env;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::process::{Label, Process};
use super::version::{LATEST, Version};
use crate::error::{BrokerError, Result};

const COPY_GOAL: &str = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies";
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The folder that holds all the jars. It appears only when it is complete.
pub(super) fn resolve(version: Version) -> Result<PathBuf> {
    let cache = cache_folder()?;
    let jars = cache.join(format!("kafka-{version}"));
    if jars.is_dir() {
        return Ok(jars);
    }
    let failed = || BrokerError::io(format!("write to {} (KARAFKA_CACHE)", cache.display()));
    fs::create_dir_all(&cache).map_err(failed())?;
    // Two Mavens at once can corrupt the local repository that they share.
    let _lock = lock(&cache.join("download.lock")).map_err(failed())?;
    if !jars.is_dir() {
        let staging = tempfile::tempdir_in(&cache).map_err(failed())?;
        fs::write(staging.path().join("pom.xml"), include_str!("pom.xml")).map_err(failed())?;
        download(staging.path(), version)?;
        fs::rename(staging.path().join("jars"), &jars).map_err(failed())?;
    }
    Ok(jars)
}

fn download(project: &Path, version: Version) -> Result<()> {
    let mut maven = Command::new("mvn");
    maven
        .current_dir(project)
        .args(["--batch-mode", "--quiet", COPY_GOAL])
        .args(["-DincludeScope=runtime", "-DoutputDirectory=jars"])
        // Only one logger may be on the class path.
        .arg("-DexcludeArtifactIds=logback-classic,slf4j-log4j12,slf4j-reload4j")
        .args((version.to_string() == LATEST).then_some("-Ptools"))
        .arg(format!("-Dkafka.version={version}"));
    let label = Label {
        name: format!("Maven's download of Kafka {version}"),
        if_missing: "install Maven, which downloads Kafka, and put it on PATH",
        if_failed: "check that Maven can reach its repository",
    };
    Process::run(&mut maven, label, DOWNLOAD_TIMEOUT).map(drop)
}

fn cache_folder() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let in_home = if cfg!(target_os = "macos") { "Library/Caches/karafka" } else { ".cache/karafka" };
    let folder = variable("KARAFKA_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("karafka")))
        .or_else(|| Some(Path::new(&variable("HOME")?).join(in_home)))
        .ok_or_else(|| {
            BrokerError::invalid("environment without HOME", "set KARAFKA_CACHE to a folder for Kafka's jars")
        })?;
    path::absolute(&folder).map_err(BrokerError::io(format!("find {}", folder.display())))
}

/// Holds an exclusive lock until the file is closed, which the death of the process also does.
#[allow(unsafe_code)]
fn lock(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    // SAFETY: `flock` touches no memory, and the descriptor is open.
    while unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(file)
}
