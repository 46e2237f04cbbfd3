//! One consumer process: this program, run again with `--member`.

use std::collections::HashSet;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use karafka_core::prelude::*;
use karafka_core::{ErrorKind, Event, RunError, Topic};
use karafka_pro::prelude::*;
use parking_lot::Mutex;

use crate::journal::{Journal, Step};
use crate::options::{Mode, Protocol, SESSION, SHUTDOWN_TIMEOUT};
use crate::traffic::{Fate, LASTING_FAILURE, POISON, Payload};

pub(crate) const FLAG: &str = "--member";
/// The exit code of a stop that was orderly but for its last commit, which a rebalance or an outage can refuse.
pub(crate) const LAST_COMMIT_FAILED: u8 = 3;

/// A killed member's transaction holds up its successor for this long.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(3);

struct State {
    journal: Journal,
    ready: bool,
    calls: u64,
    /// The messages whose one failure in this process is over.
    stumbled: HashSet<(TopicPartition, Offset)>,
    /// Partitions whose jobs have been cancelled.
    cut_off: HashSet<TopicPartition>,
}

type Shared = Arc<Mutex<State>>;

pub(crate) fn run(arguments: &[String]) -> Result<ExitCode> {
    let [journal, brokers, slot, protocol, debug, modes @ ..] = arguments else {
        bail!("{FLAG} is for the soak's own use")
    };
    end_with_parent();
    let (protocol, journal) = (protocol.parse::<Protocol>()?, Journal::create(Path::new(journal))?);
    let state = State { journal, ready: false, calls: 0, stumbled: HashSet::new(), cut_off: HashSet::new() };
    let state = Arc::new(Mutex::new(state));

    let mut app = App::builder(protocol.group())
        .brokers(brokers)
        .kafka("topic.metadata.refresh.interval.ms", 1000)
        .kafka("reconnect.backoff.max.ms", 500)
        .commit_interval(Duration::from_millis(200))
        .shutdown_timeout(SHUTDOWN_TIMEOUT);
    let classic = app.clone().consumer_kafka("session.timeout.ms", SESSION.as_millis());
    let classic = classic.consumer_kafka("heartbeat.interval.ms", 200);
    app = match protocol {
        Protocol::Cooperative => classic,
        Protocol::Eager => classic.consumer_kafka("partition.assignment.strategy", "range"),
        Protocol::Static => classic.consumer_kafka("group.instance.id", format!("slot-{slot}")),
        Protocol::Kip848 => app.consumer_kafka("group.protocol", "consumer"),
    };
    if !debug.is_empty() {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(std::io::stderr).init();
        app = app.consumer_kafka("debug", debug);
    }
    for mode in modes {
        app = app.route(route(protocol, mode.parse()?, &state));
    }
    let app = app.on_event(move |event| state.lock().observe(event)).build()?;
    match tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?.block_on(app.run()) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(RunError::LastCommitFailed(_)) => Ok(LAST_COMMIT_FAILED.into()),
        Err(error) => Err(error.into()),
    }
}

#[cfg_attr(target_os = "linux", expect(unsafe_code, reason = "a frozen process can't watch its standard input"))]
fn end_with_parent() {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
    }
    std::thread::spawn(|| {
        std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        std::process::exit(2);
    });
}

fn route(protocol: Protocol, mode: Mode, state: &Shared) -> Route {
    let output = (mode == Mode::Transactional).then(|| protocol.output_topic().into());
    let route = Route::each_with(protocol.topic(mode), (Arc::clone(state), mode, output), handle)
        .backoff(Backoff::exponential(Duration::from_millis(10), Duration::from_millis(200)))
        .dead_letter_queue(DeadLetterQueue::new(protocol.dead_letter_topic()).max_retries(2));
    match mode {
        Mode::OneLane => route,
        Mode::VirtualPartitions => route.virtual_partitions(VirtualPartitions::by_key().max_partitions(8)),
        Mode::ParallelKeys => route.parallel_keys(ParallelKeys::by_key()),
        Mode::Deferral => route
            .parallel_keys(ParallelKeys::by_key())
            .defer(Defer::to(protocol.deferral_topic()).after(Duration::ZERO)),
        Mode::Transactional => route.transactional(Transactions::new("soak").producers(4).timeout(TRANSACTION_TIMEOUT)),
    }
}

async fn handle(
    (state, mode, output): (Shared, Mode, Option<Topic>),
    message: Message,
    ctx: Context,
) -> Result<(), Failure> {
    let payload = Payload::decode(message.payload()).map_err(Failure::fatal)?;
    let mut call = Call::start(&state, &message, &ctx).ok_or_else(Failure::interrupted)?;
    // Sent before the message can fail, so that a failure leaves a record to abort.
    if let Some(output) = output {
        let sending =
            ctx.producer().send(Record::to(output).payload(format!("{} {}", message.partition(), message.offset())));
        // The commit must wait for the others, too.
        if message.offset().get() % 8 == 0 {
            sending.await?;
        }
    }
    if !payload.work.is_zero() {
        tokio::time::sleep(payload.work).await;
    }
    let is_first_try = || state.lock().stumbled.insert((message.topic_partition().clone(), message.offset()));
    let result = match payload.fate {
        _ if mode == Mode::Deferral && is_down() => Err(Failure::unavailable("an outage")),
        Fate::Stumbles if is_first_try() => Err("a passing failure".into()),
        Fate::Passes | Fate::Stumbles => Ok(()),
        Fate::AlwaysFails => Err(LASTING_FAILURE.into()),
        Fate::Poison => Err(Failure::permanent(POISON)),
    };
    call.ending = if result.is_ok() { Step::Done } else { Step::Failed };
    result
}

/// What the route with deferral calls is down for one second in fifteen.
fn is_down() -> bool {
    crate::clock::now().as_secs().is_multiple_of(15)
}

/// A handler's call. It reports its end when dropped, so a cancelled one does too.
struct Call<'a> {
    state: &'a Shared,
    message: &'a Message,
    number: u64,
    ending: fn(u64, i64) -> Step,
}

impl<'a> Call<'a> {
    fn start(shared: &'a Shared, message: &'a Message, ctx: &Context) -> Option<Self> {
        let (mut state, partition) = (shared.lock(), message.topic_partition());
        // A job can be on its way into the handler while another thread cancels it.
        if state.cut_off.contains(partition) && ctx.is_revoked() {
            return None;
        }
        state.calls += 1;
        let number = state.calls;
        state.journal.step(partition, Step::Started(number, message.offset().get()));
        Some(Self { state: shared, message, number, ending: Step::Cancelled })
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let step = (self.ending)(self.number, self.message.offset().get());
        self.state.lock().journal.step(self.message.topic_partition(), step);
    }
}

impl State {
    fn observe(&mut self, event: &Event<'_>) {
        // Signals are being listened for by the time of the first event.
        if !std::mem::replace(&mut self.ready, true) {
            self.journal.note("starts");
        }
        match *event {
            Event::Assigned { partitions, .. } => {
                partitions.iter().for_each(|partition| self.journal.step(partition, Step::Assigned));
            }
            Event::Revoked { partitions, lost, .. } => {
                self.cut_off.extend(partitions.iter().filter(|_| lost).cloned());
                let step = if lost { Step::Lost } else { Step::Released };
                partitions.iter().for_each(|partition| self.journal.step(partition, step));
            }
            Event::Positioned { partition, offset, cause, .. } => {
                self.journal.note(format_args!("{partition} goes on from {offset} ({cause:?})"));
            }
            Event::PhaseChanged { phase, .. } => self.journal.note(format_args!("is {phase:?}")),
            Event::Error(error) if error.kind() != ErrorKind::HANDLER => {
                let last_commit = error.kind() == ErrorKind::COMMIT && error.offset().is_some();
                let abandoned = error.kind() == ErrorKind::ABANDONED;
                if let Some(partition) = error.partition().filter(|_| last_commit || abandoned) {
                    self.cut_off.extend(abandoned.then(|| partition.clone()));
                    self.journal.step(partition, Step::Hindered);
                }
                self.journal.note(format_args!("[{}] {error}", error.kind()));
            }
            _ => {}
        }
    }
}
