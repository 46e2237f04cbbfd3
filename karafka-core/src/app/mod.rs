//! An application: building, starting and stopping it.

#[cfg(feature = "admin")]
mod administration;
mod builder;
#[cfg(feature = "__driver")]
pub mod driver;
#[cfg(feature = "fleet")]
pub(crate) mod fleet;
mod handle;
mod listener;
mod logs;
mod plan;
mod producer;
mod reading;
mod recent_errors;
mod route_conflicts;
#[cfg(feature = "settings")]
mod settings;
mod signals;
mod tasks;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use builder::AppBuilder;
pub use handle::Handle;
use handle::HandleParts;
use listener::{Listener, await_pauses};
pub(crate) use plan::{AppPlan, MachineResources};
pub use producer::ProducerBuilder;
pub use recent_errors::RecentError;
pub(crate) use signals::Signals;

use crate::kafka::client::{ClientCore, ClientSettings, Librdkafka, StaleRequests};
use crate::model::error::KafkaError;
use crate::model::failure::Failure;
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::Now;
use crate::model::wakeup::Wakeup;
use crate::routing::handler::Threads;
use crate::telemetry::events::Phase;
use crate::telemetry::run_error::RunError;
use recent_errors::RecentErrors;

/// Routes and valid settings, ready to consume.
///
/// ```no_run
/// use karafka_core::prelude::*;
///
/// #[tokio::main]
/// async fn main() -> Result<(), Box<dyn std::error::Error>> {
///     let print = |message: Message, _: Context| async move {
///         println!("{}", message.text()?);
///         Ok(())
///     };
///     let app = App::builder("shop").brokers("localhost:9092").route(Route::each("orders", print)).build()?;
///     Ok(app.run().await?)
/// }
/// ```
///
/// # Rebalances
/// When the group revokes a partition, the app takes these steps within [`revoke_timeout`](AppBuilder::revoke_timeout):
///
/// 1. [`Context::is_stopping`](crate::Context::is_stopping) turns true, and a per-message handler gets no further
///    message.
/// 2. Running jobs finish. A new job starts only to fill a hole below work that is already done, and not even then if
///    the commit's metadata can describe the holes. No retry is waited for.
/// 3. A consumer's `revoked` hook runs, and its marks count.
/// 4. The last commit is sent and acknowledged.
/// 5. The partition is released.
///
/// The group's rebalance waits for these steps, and the client fetches none of its partitions meanwhile. So a long
/// handler should watch [`Context::stopping`](crate::Context::stopping).
///
/// # Lost assignments
/// An assignment is *lost* when the group has taken it without waiting, as after a session timeout. Another member may
/// own the partitions already. So jobs are cancelled at once, marks fail and nothing is committed. Idle consumer
/// instances get `revoked` with [`is_lost`](crate::Revocation::is_lost) true.
///
/// Two changes to a subscribed topic count as a loss too:
///
/// - If the topic is deleted or recreated, its partitions are lost.
/// - If the topic changes during a revocation, as by gaining partitions, librdkafka rejoins without waiting and the
///   group goes on. All the client's partitions are then lost, a `client.error` says so, and the client is recreated.
///   This doesn't happen under KIP-848.
///
/// # A member that is cut off
/// A member that can't reach its coordinator starts no handler call once its session may have expired, since the group
/// may have given its partitions to others. Calls that are running go on, and the partitions show as
/// [`Stalled`](crate::PartitionState::Stalled).
///
/// - Under KIP-848, the member stops one heartbeat interval before the session can end. It reads both times from the
///   group's config, which needs the `DescribeConfigs` ACL on the group. Without that ACL, the member stops after 5 s
///   of silence. When the coordinator answers again, the member leaves and rejoins, and its partitions count as lost.
/// - Under the classic protocol, the member stops when `session.timeout.ms` has passed. During a rebalance, that time
///   counts from its first unanswered commit. The member goes on when it gets a new assignment, or when a commit is
///   stored.
///
/// After such a stall, the coordinator can mistake a static member's own late request for a second process, and fence
/// the member. The member then rejoins with a new client. A member that is fenced without an earlier stall stops the
/// app, because another process has its `group.instance.id`.
///
/// # Sharing a group with another program
/// The app can be in one consumer group with a Java or librdkafka program, and each side reads the other's committed
/// offsets. What the other program has handled and not committed is repeated. Neither side understands the other's
/// commit metadata. So whenever a partition moves to the other program, that program repeats what parallel keys had
/// done beyond the commit, overwrites the offset metadata, and never sees the deferred messages.
///
/// A classic group refuses the app if they have no assignment strategy in common. The error and the app's
/// [health](Handle::health) then name the group's strategy, and the setting that fits it.
#[must_use = "call run() or start()"]
pub struct App(AppPlan);

impl App {
    /// Starts an app's settings. The name is the consumer group of the routes that name none.
    pub fn builder(name: impl Into<String>) -> AppBuilder {
        AppBuilder::new(name.into())
    }

    /// The app's subscription groups, each of which has one consumer.
    pub fn subscription_groups(&self) -> impl Iterator<Item = &SubscriptionGroup> {
        self.0.groups.iter().map(|plan| &*plan.group)
    }

    /// Consumes until SIGTERM or SIGINT, or a fatal error. SIGTSTP makes it [quiet](Handle::quiet).
    ///
    /// A second SIGTERM or SIGINT does nothing, since the stop that the first one began has a deadline. Because SIGTSTP
    /// is handled, Ctrl-Z doesn't suspend the process.
    ///
    /// # Errors
    /// As [`start`](Self::start) and [`Handle::stopped`].
    pub async fn run(self) -> Result<(), RunError> {
        let signals = Signals::listen(true)?;
        self.start().await?.run_until_signal(signals).await
    }

    /// Begins to consume, inside a program that deals with signals itself. It doesn't wait for
    /// the brokers: an outage is reported to observers and in [`Handle::health`].
    ///
    /// # Errors
    /// If there is no tokio runtime with timers, or a client or a thread can't be made.
    pub async fn start(self) -> Result<Running, RunError> {
        self.launch(true)
    }

    /// Starts the app without its consumers, for a process that only serves the console.
    #[cfg(feature = "cli")]
    pub(crate) fn start_without_consuming(self) -> Result<Running, RunError> {
        let running = self.launch(false)?;
        let (app, stopping) = (running.handle(), running.0.stopping());
        spawn(0, app, move |_| {
            crate::model::reply::block_on(stopping);
            Ok(())
        })?;
        Ok(running)
    }

    fn launch(self, consumes: bool) -> Result<Running, RunError> {
        let (mut app, errors) = (self.0, Arc::new(RecentErrors::default()));
        app.monitor.observers.push(Arc::clone(&errors) as _);
        let runtime = tokio::runtime::Handle::try_current().map_err(|error| RunError::System(error.to_string()))?;
        // Without timers, every job that has a timeout would panic and be retried for ever.
        Failure::catch(|| drop(tokio::time::sleep(Duration::ZERO)))
            .map_err(|_| RunError::System("the tokio runtime has no timers; build it with enable_all()".into()))?;
        let tokens = app.builder.tokens.as_ref().map(|provider| provider.on(runtime.clone()));
        let parts = HandleParts {
            backend: app.producer(),
            tasks: tasks::Tasks::new(runtime.clone()),
            shutdown_timeout: app.builder.shutdown_timeout,
            errors,
            #[cfg(feature = "fleet")]
            member: app.member(),
            #[cfg(feature = "http")]
            app: Self(app.clone()),
        };
        let (producer, awaits_pauses) = (parts.backend.producer(), app.builder.fleet_topic().is_some());
        let (logs, clock, threads) = (app.logs(runtime.clone()), Arc::new(SystemTime::now), Threads::detached());
        let resources = MachineResources { runtime, threads, producer, logs, clock, seed: fastrand::u64(..) };

        app.groups.retain(|_| consumes);
        let wakeups: Vec<_> = app.groups.iter().map(|_| Arc::new(Wakeup::default())).collect();
        let wake = |index: usize| {
            let wakeup = Arc::clone(&wakeups[index]);
            Arc::new(move || wakeup.wake()) as _
        };
        let machines = app.machines(&resources, wake, Now::system());
        let (mut groups, mut listeners) = (Vec::new(), Vec::new());
        for ((plan, (machine, mailbox)), wakeup) in app.groups.into_iter().zip(machines).zip(wakeups) {
            groups.push((Arc::clone(&plan.group), mailbox));
            let settings = Arc::new(plan.client_settings(tokens.clone()));
            // A member that joined before it may work would take partitions from those that can.
            let client = (!awaits_pauses).then(|| connect(&settings, &wakeup)).transpose()?;
            listeners.push(move |on_phase: &dyn Fn(Phase)| {
                let mut machine = machine;
                if client.is_none() && !await_pauses(&mut machine, &wakeup, on_phase) {
                    return machine.closed();
                }
                let client = client.map_or_else(|| connect(&settings, &wakeup), Ok)?;
                Listener::new(client, machine).run(&wakeup, on_phase)
            });
        }

        let running = Running(Handle::new(groups, parts));
        for (index, listen) in listeners.into_iter().enumerate() {
            spawn(index, running.handle(), listen)?;
        }
        #[cfg(feature = "fleet")]
        if awaits_pauses {
            running.0.member().start(&running.0)?;
        }
        Ok(running)
    }
}

fn connect(settings: &Arc<ClientSettings>, wakeup: &Arc<Wakeup>) -> Result<ClientCore<Librdkafka>, KafkaError> {
    ClientCore::connect(settings, wakeup, StaleRequests::None).map_err(|error| error.during("cannot make a consumer"))
}

/// `listen` is given what to tell of each phase.
fn spawn(
    index: usize,
    app: Handle,
    listen: impl FnOnce(&dyn Fn(Phase)) -> Result<(), RunError> + Send + 'static,
) -> Result<(), RunError> {
    let listen = move || {
        let result = Failure::catch(|| listen(&|phase| app.phase_changed(index, phase)));
        app.listener_ended(index, result.unwrap_or_else(|panic| Err(RunError::System(format!("a listener {panic}")))));
    };
    let spawned = std::thread::Builder::new().name("karafka-listener".into()).spawn(listen);
    spawned.map(drop).map_err(|error| RunError::System(format!("cannot start a listener's thread: {error}")))
}

impl fmt::Debug for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("App").field(&self.subscription_groups().collect::<Vec<_>>()).finish()
    }
}

/// An app that is consuming. Dropping this begins a stop, which nobody then waits for.
///
/// Stop the app before its tokio runtime shuts down. If the runtime goes first, running jobs are cancelled and no hook
/// runs. The app still commits what was done and leaves the group, if the process lives that long.
#[derive(Debug)]
#[must_use = "dropping it stops the app"]
pub struct Running(Handle);

impl Running {
    /// A handle to monitor and control the app.
    pub fn handle(&self) -> Handle {
        self.0.clone()
    }

    /// Runs a task beside the app, such as an HTTP API. It should end once [`Handle::stopping`] completes. A stop waits
    /// for it before the producer closes, and cancels it shortly before the shutdown timeout. If it fails or panics,
    /// the app stops with that error. It may succeed at any time.
    ///
    /// ```
    /// use karafka_core::{App, Failure, Handle, Record};
    ///
    /// async fn say_goodbye(app: Handle) -> Result<(), Failure> {
    ///     app.stopping().await;
    ///     app.producer().send(Record::to("audit").payload("stopping")).await?;
    ///     Ok(())
    /// }
    ///
    /// async fn serve(app: App) -> Result<(), Failure> {
    ///     let running = app.start().await?;
    ///     running.spawn("goodbye", say_goodbye(running.handle()));
    ///     Ok(running.until_signal().await?)
    /// }
    /// ```
    pub fn spawn(&self, name: impl Into<String>, task: impl Future<Output = Result<(), Failure>> + Send + 'static) {
        self.0.spawn(name.into(), task);
    }

    /// Finishes what is running, commits and leaves the group, within the shutdown timeout.
    ///
    /// # Errors
    /// As [`Handle::stopped`].
    pub async fn stop(self) -> Result<(), RunError> {
        self.0.stop();
        self.0.stopped().await
    }

    /// Handles signals until the app stops, as [`App::run`] does, for a program that needed a [`Handle`] first.
    ///
    /// # Errors
    /// As [`App::run`].
    pub async fn until_signal(self) -> Result<(), RunError> {
        self.run_until_signal(Signals::listen(true)?).await
    }

    pub(crate) async fn run_until_signal(self, signals: Signals) -> Result<(), RunError> {
        tokio::select! {
            result = self.0.stopped() => result,
            () = signals.forward(|| self.0.stop(), || self.0.quiet()) => self.0.stopped().await,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}
