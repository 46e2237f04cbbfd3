//! Metrics, as Prometheus would scrape them, and the lag in time.

mod counters;
mod gauges;
mod lag;
mod patterns;

use std::sync::Once;
use std::time::Duration;

use karafka_core::AppBuilder;
use karafka_core::prelude::*;
use karafka_testing::Harness;
use metrics::LocalRecorderGuard;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

const TOPIC: &str = "orders";
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// A recorder for one test's thread, since the tests share a process.
struct Prometheus {
    recorder: &'static PrometheusRecorder,
    _installed: LocalRecorderGuard<'static>,
}

impl Prometheus {
    fn install() -> Self {
        let recorder: &_ = Box::leak(Box::new(PrometheusBuilder::new().set_buckets(&[1.0]).unwrap().build_recorder()));
        Self { recorder, _installed: metrics::set_default_local_recorder(recorder) }
    }

    /// Installs it on a real app's listener too, at the first event there.
    fn follow(&self, app: AppBuilder) -> AppBuilder {
        let (recorder, once) = (self.recorder, Once::new());
        app.on_event(move |_| once.call_once(|| std::mem::forget(metrics::set_default_local_recorder(recorder))))
    }

    fn text(&self) -> String {
        self.recorder.handle().render()
    }

    /// The series of `karafka_{name}` that report, and have these labels, written as `a=1 b=2`.
    fn values(&self, name: &str, labels: &str) -> Vec<f64> {
        let (text, start) = (self.text(), format!("karafka_{name}{{"));
        let labels: Vec<_> = labels.split_whitespace().map(|label| label.replace('=', "=\"") + "\"").collect();
        let wanted = |line: &&str| line.starts_with(&start) && labels.iter().all(|label| line.contains(label));
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        text.lines().filter(wanted).map(value).filter(|value| !value.is_nan()).collect()
    }

    #[track_caller]
    fn assert(&self, name: &str, labels: &str, expected: u32) {
        assert_eq!(self.values(name, labels), [f64::from(expected)], "{name} {labels}");
    }
}

fn app(route: Route) -> AppBuilder {
    App::builder("shop").route(route)
}

async fn start(route: Route) -> Harness {
    Harness::builder(app(route)).start().await.unwrap()
}

fn orders(payloads: &str) -> impl Iterator<Item = Record> {
    payloads.split_whitespace().map(|payload| Record::to(TOPIC).payload(payload))
}

/// A route whose messages say how they fare. A retry comes after an hour.
fn scripted() -> Route {
    let handler = |message: Message, ctx: Context| async move {
        match message.text()? {
            "bad" => return Err(Failure::permanent("it makes no sense")),
            "flaky" if ctx.attempt() == 1 => return Err("the database is away".into()),
            "slow" => tokio::time::sleep(2 * SECOND).await,
            "endless" => std::future::pending().await,
            _ => {}
        }
        Ok(())
    };
    Route::each(TOPIC, handler).backoff(Backoff::fixed(HOUR).without_jitter())
}
