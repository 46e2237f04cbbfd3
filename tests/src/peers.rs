//! Other people's programs, which tests run beside ours.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::Log;

/// The folder of the peers' sources.
pub const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");

/// The program gets SIGTERM when the shell's input closes, so it ends even if this process is killed.
const WATCHDOG: &str = r#"exec 3<&0; "$@" <&3 & read -r _; kill $!; wait"#;

/// Runs a command, which must succeed, and returns what it printed.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Installs a peer into the cache, if it isn't there, and returns the program to run.
pub fn fetch(peer: &str) -> String {
    output_of(Command::new(format!("{PEERS}/fetch")).arg(peer))
}

/// A program that runs until this is dropped, which waits for its end.
#[derive(Debug)]
pub struct Peer {
    child: Child,
    reader: Option<std::thread::JoinHandle<()>>,
    /// The lines that it has printed.
    pub output: Log<String>,
}

impl Peer {
    /// Of the environment it gets only `PATH`, and what the command sets, so no cloud's credentials reach it.
    pub fn start(command: &Command) -> Self {
        let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let mut shell = Command::new("sh");
        shell.args(["-c", WATCHDOG, "watchdog"].map(OsStr::new)).arg(command.get_program()).args(command.get_args());
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).envs(variables);
        shell.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("the shell starts");
        let (pipe, output) = (BufReader::new(child.stdout.take().expect("it is piped")), Log::default());
        let lines = output.clone();
        let reader = std::thread::spawn(move || pipe.lines().map_while(Result::ok).for_each(|line| lines.push(line)));
        Self { child, reader: Some(reader), output }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = (self.child.wait(), self.reader.take().map(std::thread::JoinHandle::join));
    }
}
