//! Posts each message to its tenant's URL. The message's key is the tenant. A tenant gets its events
//! in order, and one that is slow, is down or answers with `Retry-After` holds up no other, even for a day.
//! An event with a `deliver-at` header is scheduled for that date.
//!
//! ```sh
//! cat > webhooks.toml <<END
//! [webhooks]
//! topic = "events"
//! tenants.acme = "http://localhost:3000/hooks"
//! END
//! cargo run -p webhooks -- server --brokers localhost:9092 --config webhooks.toml
//! ```
//!
//! These topics must exist: `events.dlq`, and with `cleanup.policy=compact` `events.deferred` and `events.schedule`.
//! Every command needs the table `[webhooks]`. To copy the program, turn on the feature `cli` of `karafka-core`.
//!
//! # How it works
//!
//! With parallel keys, up to 500 tenants are called at once, and a tenant that waits for a retry takes no slot. An
//! event that must wait for over a minute is deferred with the tenant's later events, so the wait outlasts a restart.
//! After a crash, the deliveries since the last commit repeat, with the same `Idempotency-Key` header.
//!
//! The receiver's answer decides what happens to an event:
//!
//! - 2xx: the event is done.
//! - 408, 429 or 5xx with `Retry-After`, in seconds or as a date: the handler returns `Failure::retry_after`. The event
//!   is sent again after that wait, which is kept between 1 s and a day. This uses up no attempt.
//! - One of those statuses without the header, no connection, or no answer in 15 s: the failure is retryable. The event
//!   is retried 20 times, 1 s to 1 hour apart, and then dead-lettered.
//! - Any other status, a redirect included: the failure is permanent, and the event is dead-lettered at once. So is an
//!   event whose key is not a tenant, whose payload isn't text, or whose `deliver-at` isn't an HTTP date.
//!
//! A scheduled event comes back to the topic at its `deliver-at` time, without its original headers. The tenant's other
//! events don't wait for it.
//!
//! # Limits
//!
//! - A tenant's later events go on after one is dead-lettered, so a replay delivers the dead letter out of order.
//! - If ten different events fail in a row, for any tenants, the route has an outage until a delivery succeeds.
//! - The tenants are read once, at the start.
//! - `HTTP_PROXY` and `HTTPS_PROXY` apply, except to loopback addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_core::{AppBuilder, cli};
use karafka_pro::prelude::*;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};

/// A receiver that asks for no wait is not called in a tight loop, and one that asks for a year
/// is asked again each day.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

struct Endpoint {
    client: Client,
    url: Url,
}

type Tenants = HashMap<Vec<u8>, Endpoint>;

fn connect(urls: HashMap<String, String>) -> Result<Tenants, Failure> {
    // A redirect would turn the POST into a GET, and let a tenant choose whom we call.
    let builder = || Client::builder().redirect(redirect::Policy::none());
    let (proxied, direct) = (builder().build()?, builder().no_proxy().build()?);
    let endpoint = |(tenant, url): (String, String)| {
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| format!("the tenant {tenant:?} needs an http or https URL"))?;
        let client = if is_loopback(&url) { &direct } else { &proxied }.clone();
        Ok((tenant.into_bytes(), Endpoint { client, url }))
    };
    urls.into_iter().map(endpoint).collect()
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

async fn deliver((tenants, schedule): (Arc<Tenants>, Schedule), event: Message, ctx: Context) -> Result<(), Failure> {
    // A crash repeats deliveries. This is the same each time, so that the receiver can tell.
    let place = format!("{}/{}", event.topic_partition(), event.offset());
    let id = event.header("schedule_id").and_then(|header| header.text()).unwrap_or(&place);
    if let Some(date) = event.header("deliver-at") {
        let time = httpdate::parse_http_date(date.text().unwrap_or_default()).permanent()?;
        // It comes back without the header, so the tenant's other events needn't wait for it.
        schedule.send_at(ctx.producer(), id, time, Record::to(event.topic()).content_of(&event)).await?;
        return Ok(());
    }
    let endpoint = event.key().and_then(|tenant| tenants.get(tenant)).ok_or("the key is no tenant").permanent()?;
    let request = endpoint.client.post(endpoint.url.clone()).body(event.text()?.to_owned());
    let request = request.header(CONTENT_TYPE, "application/json").header("Idempotency-Key", id);
    // The URL may hold a token, and errors go to the log and into dead letters.
    let response = request.send().await.map_err(reqwest::Error::without_url)?;

    let status = response.status();
    let answer = || format!("the receiver answered {status}");
    if status.is_success() {
        Ok(())
    } else if status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
    {
        Err(retry_after(&response).map_or_else(|| Failure::retryable(answer()), Failure::retry_after))
    } else {
        Err(Failure::permanent(answer()))
    }
}

/// The header is a number of seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default(),
    };
    Some(wait.clamp(SHORTEST_WAIT, LONGEST_WAIT))
}

/// The table `[webhooks]` of the settings.
#[derive(serde::Deserialize)]
struct Options {
    topic: String,
    /// Each tenant's URL.
    tenants: HashMap<String, String>,
}

fn app(settings: &Settings) -> Result<AppBuilder, Failure> {
    let Options { topic, tenants } = settings.section("webhooks")?;
    let schedule = Schedule::on(format!("{topic}.schedule"));
    let events = Route::each_with(&topic, (Arc::new(connect(tenants)?), schedule.clone()), deliver)
        .parallel_keys(ParallelKeys::by_key().concurrency(500))
        .timeout(Duration::from_secs(15))
        .backoff(Backoff::exponential(Duration::from_secs(1), Duration::from_secs(3600)))
        .defer(Defer::to(format!("{topic}.deferred")))
        .dead_letter_queue(DeadLetterQueue::new(format!("{topic}.dlq")).max_retries(20));
    Ok(App::builder("webhooks").route(events).route(schedule.dispatcher()))
}

#[tokio::main]
async fn main() -> ExitCode {
    let command = cli::Command::parse();
    match app(&command.settings()) {
        Ok(app) => command.run(app).await,
        Err(error) => cli::invalid_settings(error),
    }
}
