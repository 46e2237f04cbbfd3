//! `server`: runs the app, or some of its routes, until a signal stops it.

use std::net::SocketAddr;

use clap::Args;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::OnStart;
use super::error::CliError;
use super::loaded_app::LoadedApp;
use super::selection::Selection;
use crate::app::{App, Signals};
use crate::http::{Http, install_metrics};
use crate::settings::Settings;

#[derive(Args)]
pub(super) struct Arguments {
    /// Serve probes, metrics and the status page here, such as 127.0.0.1:8080 [default: the setting http.address]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    http: Option<SocketAddr>,
    #[command(flatten)]
    routes: Selection,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = Settings::new().set("http.address", text).http_address();
    address.ok_or("expected an IP address and a port, such as 127.0.0.1:8080 or 0.0.0.0:8080")
}

pub(super) async fn run(arguments: Arguments, session: LoadedApp, on_start: Vec<OnStart<'_>>) -> Result<(), CliError> {
    let (app, settings) = (with_selected_routes(&session, &arguments.routes)?, &session.builder.settings);
    let http = arguments.http.or(settings.http_address()).map(|address| {
        install_metrics();
        let http = Http::new().address(address);
        settings.http_token().map_or(http.clone(), |token| http.token(token))
    });
    // From here on a signal stops the app, and doesn't kill the process.
    let signals = Signals::listen(true)?;
    let running = app.start().await?;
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
