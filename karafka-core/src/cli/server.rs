//! `server`, which runs the app or some of its routes until a signal stops it, and `console`, which consumes nothing.

use std::net::SocketAddr;

use clap::Args;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::OnStart;
use super::error::CliError;
use super::loaded_app::LoadedApp;
use super::selection::Selection;
use crate::app::{App, Running, Signals};
use crate::http::{Http, install_metrics};
use crate::settings::Settings;

#[derive(Args)]
pub(super) struct Address {
    /// Serve probes, metrics and the console here, such as 127.0.0.1:8080 [default: the setting http.address]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    http: Option<SocketAddr>,
}

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    address: Address,
    #[command(flatten)]
    routes: Selection,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = Settings::new().set("http.address", text).http_address();
    address.ok_or("expected an IP address and a port, such as 127.0.0.1:8080 or 0.0.0.0:8080")
}

pub(super) async fn run(arguments: Arguments, session: LoadedApp, on_start: Vec<OnStart<'_>>) -> Result<(), CliError> {
    let (app, settings) = (with_selected_routes(&session, &arguments.routes)?, &session.builder.settings);
    let http = arguments.address.http.or(settings.http_address()).map(|address| http(settings).address(address));
    // From here on a signal stops the app, and doesn't kill the process.
    let signals = Signals::listen(true)?;
    serve(app.start().await?, http, on_start, signals).await
}

pub(super) async fn serve_console(address: Address, session: LoadedApp) -> Result<(), CliError> {
    session.require_fleet()?;
    let settings = &session.builder.settings;
    let http = address.http.or(settings.http_address()).into_iter().fold(http(settings), Http::address);
    let signals = Signals::listen(false)?;
    serve(session.builder.build()?.start_without_consuming()?, Some(http), Vec::new(), signals).await
}

fn http(settings: &Settings) -> Http {
    install_metrics();
    let http = settings.http_token().into_iter().fold(Http::new(), Http::token);
    settings.http_read_token().into_iter().fold(http, Http::read_token)
}

async fn serve(
    running: Running,
    http: Option<Http>,
    on_start: Vec<OnStart<'_>>,
    signals: Signals,
) -> Result<(), CliError> {
    // The server lives until the app has stopped, so that probes are answered meanwhile.
    let _server = match http {
        None => None,
        Some(http) => match http.serve(running.handle()).await {
            Ok(server) => {
                tracing::info!(target: "karafka", "serving HTTP at http://{}", server.address());
                Some(server)
            }
            Err(error) => {
                // The app logs any failure to stop. The error to return is the HTTP server's.
                let _ = running.stop().await;
                return Err(CliError::failed(error));
            }
        },
    };
    on_start.into_iter().for_each(|started| started(&running));
    Ok(running.run_until_signal(signals).await?)
}

/// Rebuilds the app with only the selected routes, so that they share the whole memory budget.
fn with_selected_routes(session: &LoadedApp, selection: &Selection) -> Result<App, CliError> {
    let chosen = selection.pick(&session.app)?;
    let mut builder = session.builder.clone();
    builder.apply_settings();
    // A pattern must not take over the topics of the routes that are left to other processes.
    builder.exclude_routed_topics();
    let mut routes = std::mem::take(&mut builder.routes);
    routes.retain(|route| {
        let group = builder.group_of(route);
        chosen.iter().any(|(its, other)| its.consumer_group() == group && other.topic == route.topic)
    });
    builder.routes = routes;
    Ok(builder.build()?)
}

/// Logs to standard error at the levels of `RUST_LOG`, unless the program has a subscriber.
pub(super) fn install_log(serving: bool) {
    if tracing::dispatcher::has_been_set() {
        return;
    }
    let level = if serving { LevelFilter::INFO } else { LevelFilter::WARN };
    let filter = EnvFilter::builder().with_default_directive(level.into()).from_env_lossy();
    // The subscriber would report a closed standard error on standard error, and panic.
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).log_internal_errors(false);
    // Another thread may have installed a subscriber meanwhile.
    let _ = log.try_init();
}
