//! A fleet on one machine. Each member is a process of its own, so you can kill one and watch the others take over.

use std::io;
use std::process::{Child, Command, ExitCode, Stdio};

use karafka_core::cli::Cli;
use karafka_core::settings::Settings;
use karafka_core::{Failure, Producer};

use crate::{app, start_broker, traffic};

const MEMBERS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to serve the console
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    http: String,
}

/// A member stops when its standard input closes, which happens however this process ends.
struct Member(Child);

impl Member {
    fn start(number: usize, brokers: &str) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("demo-member").stdin(Stdio::piped()).envs([
            ("KARAFKA_BROKERS", brokers),
            ("KARAFKA_FLEET_PROCESS_NAME", &format!("member-{number}")),
            ("KARAFKA_FLEET_REPORT_INTERVAL", "2s"),
            // The embedded broker is slow to rebalance a classic group.
            ("KARAFKA_CONSUMER_KAFKA_GROUP_PROTOCOL", "consumer"),
            ("RUST_LOG", "error"),
        ]);
        let child = command.spawn()?;
        println!("member-{number} is process {}", child.id());
        Ok(Self(child))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

pub(crate) async fn run_member() -> ExitCode {
    let server = Cli::new(app()).args(["server"]).on_start(|app| {
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            app.stop();
        });
    });
    server.run().await
}

pub(crate) async fn run(Arguments { http }: Arguments) -> Result<ExitCode, Failure> {
    let broker = start_broker()?;
    let (brokers, token) = (broker.brokers(), format!("{:08x}", fastrand::u32(..)));
    let members = (1..=MEMBERS).map(|number| Member::start(number, &brokers)).collect::<io::Result<Vec<_>>>()?;
    println!("The console is at http://{http}, and its token is {token}");
    println!("The other commands reach this fleet with --brokers {brokers}, such as `status`. Ctrl-C stops it.");

    let producer = Producer::builder().brokers(&brokers).build()?;
    let settings = Settings::new().set("brokers", &brokers).set("http.token", token).set("fleet.process_name", "demo");
    let code = tokio::select! {
        code = Cli::new(app().settings(settings)).args(["console", "--http", &http]).run() => code,
        ended = traffic::place_orders(&producer) => ended.map(|()| ExitCode::SUCCESS)?,
    };
    drop(members);
    // After some time it forgets the oldest messages, which is an error for a test but not here.
    let _ = broker.stop();
    Ok(code)
}
